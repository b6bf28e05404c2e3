"""Every config key, with its type, default and meaning. docs/config.md is generated from this file."""

import datetime
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    WrapValidator,
    model_serializer,
    model_validator,
)

from jaxcp.config.fields import Count, Name, Names, Section, Whole, listed
from jaxcp.config.generation import OF_OTHER_SAMPLERS, GenerationConfig
from jaxcp.config.objective import ObjectiveConfig
from jaxcp.config.training import TrainConfig
from jaxcp.errors import UserError, brief

MAX_SEQ_LEN = 2**24  # float32 counts positions exactly up to here


Format = Literal["auto", "input_ids", "text", "messages", "sharegpt", "completion", "alpaca"]


Token = Annotated[Whole, Field(ge=0)]


def _targets(names: Any) -> Any:
    if names not in (None, []) and not (names and all(isinstance(name, str) for name in listed(names))):
        raise ValueError(f"model.lora.target_modules is {brief(names)}. Give a list such as [q_proj, v_proj].")
    return names


def _token_ids(value: Any, check: Any) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError(f"model.lora.trainable_token_indices is {brief(value)}. Give a list of token ids.") from None


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"model.lora has {brief(text)}, a broken pattern: {error}.") from None


Pattern = Annotated[str, AfterValidator(_pattern)]


class LoraConfig(Section):
    r: Annotated[Count, Field(le=4096)] = 8
    """The rank. Any key here, or `lora: {}`, trains an adapter."""
    alpha: float = Field(8, gt=0)
    """Scales the adapter by `alpha / r`."""
    target_modules: Annotated[Any, AfterValidator(_targets)] = None
    """A list, a regular expression or `all-linear`. Defaults to PEFT's choice, or else attention's projections."""
    target_parameters: Names | None = None
    """Routed experts' matrices and routers, such as `experts.down_proj`. `[]` leaves them all frozen."""
    rank_pattern: dict[Pattern, Annotated[Count, Field(le=4096)]] = {}
    """Other ranks, by regular expressions for how a name ends."""
    alpha_pattern: dict[Pattern, Annotated[float, Field(gt=0)]] = {}
    """The same for `alpha`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Its masks are the same on any mesh, and are not PyTorch's. `target_parameters` have none."""
    use_rslora: bool = False
    """Scale by `alpha / √r`."""
    modules_to_save: Names = []
    """Modules that are trained whole."""
    ensure_weight_tying: bool = False
    """Keep the embedding and head tied when `modules_to_save` names either."""
    trainable_token_indices: Annotated[list[Token] | dict[str, list[Token]] | None, WrapValidator(_token_ids)] = None
    """Tokens whose rows are trained: a list, or one for each of `embed_tokens` and `lm_head`. Defaults to
    added tokens and a new end-of-turn token."""
    path: Name | None = None
    """A PEFT adapter to start from. It sets the keys above, except `dropout`."""
    frozen_dtype: Literal["auto", "bfloat16", "float32", "nf4"] = "auto"
    """The type of frozen matrices. `auto` is the compute type, or as they are stored if that is FP8 or FP4."""

    @property
    def is_plain(self) -> bool:
        """Whether it changes only projections, and its base is the model as published. Servers take no other."""
        changes_more = self.modules_to_save or self.trainable_token_indices or self.target_parameters
        return not (changes_more or self.rank_pattern or self.alpha_pattern or self.frozen_dtype == "nf4")


class ModelConfig(Section):
    path: Name | None = None
    """A folder or a hub name."""
    revision: Name | None = None
    """Its branch, tag or commit."""
    config: dict[str, Any] = {}
    """Overrides of `config.json`, or without `path` a model to train from scratch."""
    tokenizer: Name | None = None
    """A folder, a hub name or `bytes`. Defaults to `path`. Tokenized data needs none."""
    add_tokens: Names = []
    """Tokens that get the next free ids."""
    freeze: Names = []
    """Modules or patterns that are not trained and get no adapter."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute type: `auto` is bfloat16 on a GPU and float32, which never uses TF32, on a CPU. Master weights,
    optimizer state, softmax statistics and the loss are float32."""
    save_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """One type for all saved weights. `auto` saves none more coarsely than the run computed with it."""
    attention: Literal["auto", "xla", "triton", "cudnn"] = "auto"
    """The kernel for dense attention."""
    layer_kernels: Literal["auto", "xla", "triton"] = "auto"
    """The kernels for experts, recurrences and sparse attention."""
    lora: LoraConfig | None = None

    def conflicts(self) -> Iterator[str]:
        if self.path is None and not self.config:
            yield "Set model.path to a folder or hub name, or model.config to train from scratch."
        elif self.path is None and self.revision is not None:
            yield "model.revision is for a trained model, but model.path is not set."


class MeshConfig(Section):
    dp: Count | None = None
    """Groups that take different rows. Defaults to the accelerators left over, or on a CPU to 1 or the processes
    left over."""
    cp: Count = 1
    """Devices that share each row's tokens."""
    tp: Count = 1
    """Devices that share heads, feed-forward width and vocabulary."""
    fsdp: Literal[False, True, "cp"] = False
    """Shard weights, gradients and optimizer state over `dp` and `cp`, or over `cp` alone."""
    expert_parallel: bool = False
    """Spread the experts over the `dp` × `cp` ranks, which need not divide them."""
    cp_style: Literal["auto", "ring", "ulysses", "hybrid", "allgather"] = "auto"
    """How attention crosses devices. `hybrid` is Ulysses inside groups, and a ring between them."""
    ulysses: Count | None = None
    """The size of those groups, which must divide `cp`. Defaults to the most on one host that divide a `tp` rank's
    query heads."""

    def conflicts(self) -> Iterator[str]:
        if self.ulysses is not None and self.cp_style != "hybrid":
            yield (
                f"mesh.ulysses is {self.ulysses}, but mesh.cp_style is {self.cp_style}. "
                "Set mesh.cp_style=hybrid, or mesh.ulysses=null."
            )
        if self.cp % (self.ulysses or 1):
            yield f"mesh.ulysses is {self.ulysses}, which does not divide mesh.cp={self.cp}. Change one."


class Source(Section):
    """An entry of `data.train` or `data.eval`. A bare name stands for `{path: NAME}`."""

    path: Name
    """A file, glob, folder or hub dataset."""
    weight: float | None = Field(None, gt=0)
    """Its relative share of the tokens. Give every source one, or none."""
    split: Name | None = None
    """Defaults to `train`, or in `data.eval` to `validation` or `test`."""
    subset: Name | None = None
    """Of a hub dataset that has several."""
    revision: Name | None = None
    """A hub dataset's branch, tag or commit."""
    name: Annotated[Name, Field(pattern=r"^[\w.-]+$")] | None = None
    """The eval set that it belongs to, whose metrics are `eval_NAME_loss` and the like."""
    format: Format | None = None
    """In place of `data.format`."""
    text_column: Name | None = None
    """In place of `data.text_column`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": value}

    @model_serializer
    def _as_written(self) -> Any:
        given = {key: value for key, value in self if value is not None}
        return given if len(given) > 1 else self.path


def _named_sets(value: Any) -> Any:
    """A mapping that is no source gives each set's name its sources."""
    if not isinstance(value, dict) or "path" in value:
        return listed(value)
    each = ((name, source) for name, sources in value.items() for source in listed(sources))
    return [(source if isinstance(source, dict) else {"path": source}) | {"name": name} for name, source in each]


Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(listed)]


def _iso_date(value: Any) -> str:
    return datetime.date.fromisoformat(str(value)).isoformat()


class DataConfig(Section):
    train: Sources | None = None
    """A source, or a list of them, read in order. `predict`, `plan` and online runs need none."""
    eval: Annotated[list[Source], Field(min_length=1), BeforeValidator(_named_sets)] | None = None
    """The same, or a mapping from names to such sets. A run ends by evaluating it."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out this part of `train` instead."""
    format: Format = "auto"
    """Which columns to train on."""
    text_column: Name | None = None
    """Train on this column as text."""
    weight_column: Name | None = None
    """A column with a loss weight for each record or token."""
    ignore_columns: Names = []
    """Columns, or keys of messages, to pass over."""
    bad_rows: Literal["error", "skip"] = "error"
    """What to do with a bad record."""
    allow_dropped: Annotated[list[Literal["reasoning", "tool_calls", "messages"]], BeforeValidator(listed)] = []
    """What the chat template may drop."""
    chat_template: Name | None = None
    """A Jinja file, Jinja itself, or a model whose template to take."""
    chat_template_kwargs: dict[str, Any] = {}
    """Options for the template, such as `enable_thinking`. A record's own take their place."""
    date: Annotated[str, BeforeValidator(_iso_date)] | None = None
    """The date that a template prints, such as `2026-03-01`. Defaults to the run's first day."""
    image_processor: dict[str, Any] = {}
    """Overrides of `preprocessor_config.json`."""
    image_tokens: Annotated[Count, Field(le=MAX_SEQ_LEN)] | None = None
    """The most image tokens in a row, for an online run or for `plan` with no data."""
    seq_len: Annotated[Count, Field(le=MAX_SEQ_LEN)]
    """Tokens in a row, up to 16,777,216."""
    packing: bool = True
    """Put several documents in a row. One that fits is never split."""
    overlong: Literal["auto", "split", "cut", "drop", "error"] = "auto"
    """What to do with a document longer than a row."""
    shuffle: bool = True
    """Reorder the rows each epoch."""
    dispatch: bool = False
    """Only process 0 opens the data."""
    _first_rules: bool = PrivateAttr(False)

    @property
    def first_rules(self) -> bool:
        """Whether rows are filled as in a run that the first release began: it cut pairs and rollouts, gave a row to
        a document with no label left, shared only a prompt, and took a conversation as one sequence."""
        return self._first_rules

    def under_first_rules(self) -> "DataConfig":
        copy = self.model_copy()
        copy._first_rules = True
        return copy

    @property
    def evaluates(self) -> bool:
        return self.eval is not None or self.eval_fraction is not None

    @property
    def eval_sets(self) -> list[str]:
        """Their names; none if `eval` is one set."""
        return list(dict.fromkeys(source.name for source in self.eval or [] if source.name))

    def conflicts(self) -> Iterator[str]:
        if self.eval_fraction is not None and (self.eval is not None or self.train is None):
            yield "data.eval_fraction takes rows from data.train. Set that, and leave data.eval out."
        if len({source.weight is None for source in self.train or []}) > 1:
            yield "Some sources of data.train have a weight. Give every one a weight, or none."
        if any(source.weight for source in self.eval or []):
            yield "A source of data.eval has a weight, but evaluation takes every row once. Leave it out."
        if len({source.name is None for source in self.eval or []}) > 1:
            yield "Some sources of data.eval have a name. Give every one a name, or none."
        if any(source.name for source in self.train or []):
            yield "A source of data.train has a name, which is for sets of data.eval. A hub dataset's is its subset."


class LaunchConfig(Section):
    coordinator: str | None = None
    """`HOST:PORT` of process 0."""
    num_processes: Count | None = None
    """How many processes there are."""
    process_id: Annotated[Whole, Field(ge=0)] | None = None
    """This one's number, from 0."""
    timeout_seconds: Annotated[Count, Field(le=86400)] = 300
    """How long to wait for the others, at the start or after a failure."""


class Config(Section):
    output_dir: Name
    """The run's folder. Nothing else is written, except caches."""
    model: ModelConfig
    mesh: MeshConfig = MeshConfig()
    objective: ObjectiveConfig = ObjectiveConfig.model_validate({})
    generation: GenerationConfig = GenerationConfig.model_validate({})
    data: DataConfig
    train: TrainConfig
    launch: LaunchConfig = LaunchConfig()
    _without_effect: tuple[str, ...] = PrivateAttr(())

    @property
    def num_generations(self) -> int:
        return self.generation.num_generations or (8 if self.objective.type == "grpo" else 1)

    @property
    def sampling_temperature(self) -> float:
        return self.objective.temperature if self.generation.temperature is None else self.generation.temperature

    def require_own_sampling(self) -> None:
        if keys := [key for key in self._without_effect if key in OF_OTHER_SAMPLERS]:
            raise UserError(f"{keys[0]} is set, and jaxcp's sampler has no such setting. Leave it out.")

    def notes(self) -> Iterator[str]:
        if self._without_effect:
            yield f"note       these keys change no result here, and are passed over: {', '.join(self._without_effect)}"

    def changed(self, **sections: dict[str, Any]) -> "Config":
        """A copy with these keys of these sections, which are not checked."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        )

    def flat(self) -> dict[str, Any]:
        """Each key that is the same on every process, with its value."""
        nested = self.model_dump(exclude={"launch", "output_dir"})
        dotted = {f"{name}.{key}": value for name, section in nested.items() for key, value in section.items()}
        lora = {f"model.lora.{key}": value for key, value in (dotted.pop("model.lora") or {}).items()}
        return {"output_dir": self.output_dir} | dotted | lora


SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "mesh": MeshConfig,
    "objective": ObjectiveConfig,
    "generation": GenerationConfig,
    "data": DataConfig,
    "train": TrainConfig,
    "launch": LaunchConfig,
}
INNER: dict[str, type[Section]] = {"model.lora": LoraConfig, "data.train": Source, "data.eval": Source}
FIELDS = {"output_dir": Config.model_fields["output_dir"]} | {
    f"{name}.{key}": field for name, part in (SECTIONS | INNER).items() for key, field in part.model_fields.items()
}
