"""Every config key, with its type, default and meaning. docs/config.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _named(value: Any) -> Any:
    return str(value) if type(value) is int else value  # a folder may be called 2026


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _no(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads a bare no as false


def _flag_or_name(value: Any) -> Any:
    if value == "" or not isinstance(value, bool | str | None):
        raise ValueError(f"train.resume_from_checkpoint is {value!r}. Give true, false or a checkpoint's folder.")
    return value


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_named)]
Sources = Annotated[list[Name], Field(min_length=1), BeforeValidator(_listed)]

MAX_SEQ_LEN = 2**24  # float32 counts positions exactly up to here

SCHEDULE_OPTIONS = {
    "linear": (),
    "cosine": ("num_cycles",),
    "constant": (),
    "constant_with_warmup": (),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    path: Name | None = None
    """A Hugging Face model with safetensors weights: a folder or a hub name."""
    config: dict[str, Any] = {}
    """Fields of `config.json`. Alone: a model to train from scratch. With `path`: overrides of its own."""
    tokenizer: Name | None = None
    """A folder, a hub name, or the built-in `bytes`. Defaults to `path`. Tokenized data needs none."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute type: `auto` is bfloat16 on a GPU and float32 on a CPU. float32 never uses TF32. Master weights,
    optimizer state, softmax statistics and the loss are always float32."""
    save_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the saved weights: `auto` is the source's, or float32 from scratch."""
    attention: Literal["auto", "xla", "pallas"] = "auto"
    """The attention kernel: `auto` is the fused `pallas` on a GPU where it passes a check, and otherwise `xla`. A
    named one that can't run is an error."""

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.path is None and not self.config:
            raise ValueError("Set model.path to a folder or hub name, or model.config to train from scratch.")
        return self


class MeshConfig(Section):
    dp: Count | None = None
    """Data parallel: groups that take different rows. Defaults to the accelerators left over, or 1 on a CPU."""
    cp: Count = 1
    """Context parallel: devices that share each row's tokens."""
    tp: Count = 1
    """Tensor parallel: devices that share heads, feed-forward width and vocabulary. Must divide the query heads."""
    fsdp: Literal[False, True, "cp"] = False
    """`true` shards weights, gradients and optimizer state over `dp` and `cp` too. `cp` shards them over that axis
    alone, so that weights need not cross hosts."""
    cp_style: Literal["ring", "ulysses", "allgather"] = "ring"
    """How attention crosses the `cp` devices."""


class DataConfig(Section):
    train: Sources
    """A file, glob or folder, or a list of these."""
    eval: Sources | None = None
    """Like `train`. Evaluated every `train.eval_steps` and at the end."""
    seq_len: Annotated[Count, Field(le=MAX_SEQ_LEN)]
    """Tokens in a row, up to 16,777,216. `cp` need not divide it."""
    packing: bool = True
    """Put several documents in a row. They never see each other, and one that fits a row is never split."""
    overlong: Literal["split", "cut", "drop", "error"] = "split"
    """What to do with a document longer than a row."""
    shuffle: bool = True
    """Take the rows in a new order each epoch, by `train.seed`. `false` keeps the order of the files."""
    dispatch: bool = False
    """Only process 0 opens the data, and hands out the batches. The others ignore their data paths."""


class TrainConfig(Section):
    global_batch_size: Count | None = None
    """Rows in one optimizer step, on any mesh. Give exactly one of this and `per_device_train_batch_size`."""
    per_device_train_batch_size: Count | None = None
    """Rows in a microbatch of one `dp` group. Multiplied by `dp` and the accumulation, never by `cp` or `tp`."""
    per_device_eval_batch_size: Count | None = None
    """Rows that one `dp` group evaluates at a time. Defaults to its training microbatch, and changes no number."""
    gradient_accumulation_steps: Count = 1
    """Microbatches in a step. Times `dp`, it must divide the global batch size."""
    num_train_epochs: float = Field(3.0, gt=0)
    """Passes over the data."""
    max_steps: Whole = -1
    """Optimizer steps. Unless it is -1, it overrides `num_train_epochs`."""
    learning_rate: float = Field(5e-5, ge=0)
    """The peak rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"] = "linear"
    """The schedule. `constant` has no warm-up, as in `Trainer`."""
    lr_scheduler_kwargs: dict[str, Annotated[float, Field(ge=0)]] | None = None
    """`num_cycles` for the cosines, and one of `min_lr` and `min_lr_rate` for `cosine_with_min_lr`."""
    warmup_steps: float = Field(0, ge=0)
    """Steps of linear warm-up; below 1, a fraction of the run."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decay. Biases and norm weights have none."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's β₁."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's β₂."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """AdamW's ε."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    average_tokens_across_devices: bool = True
    """`false` makes each `dp` group divide by its own label count, so that the result depends on `dp`."""
    gradient_checkpointing: bool = False
    """Keep only each layer's input and attention output, and compute the rest again in the backward pass. The
    feed-forward then runs in chunks of tokens."""
    offload_activations: bool = False
    """Gradient checkpointing, with what it keeps held in host memory."""
    profile: bool = False
    """Record a JAX profiler trace of the second step (or the only one) in `output_dir/profile`."""
    logging_steps: float = Field(1, gt=0)
    """Steps between logged lines; below 1, a fraction of the run."""
    eval_strategy: Literal["steps", "epoch"] | None = None
    """`epoch` evaluates after each epoch. `steps` evaluates every `eval_steps`, or else every `logging_steps`."""
    eval_steps: float | None = Field(None, gt=0)
    """Steps between evaluations; below 1, a fraction of the run."""
    eval_on_start: bool = False
    """Evaluate before training too, as step 0."""
    overwrite_output_dir: bool = False
    """Replace the run in `output_dir`, finished or not, and its checkpoints."""
    save_strategy: Annotated[Literal["steps", "epoch", "no"], BeforeValidator(_no)] = "steps"
    """When to write a checkpoint: every `save_steps` or after each epoch, and at the end. With `no`, only when a signal
    stops the run."""
    save_steps: float = Field(500, gt=0)
    """Steps between checkpoints; below 1, a fraction of the run."""
    save_total_limit: Annotated[Whole, Field(ge=0)] | None = None
    """Keep only this many of the newest checkpoints. Null or 0 keeps all."""
    resume_from_checkpoint: Annotated[bool | str | None, BeforeValidator(_flag_or_name)] = None
    """Null continues from the newest checkpoint in `output_dir`, if there is one. `true` insists on one, `false`
    refuses to continue, and a checkpoint's folder names it."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 42
    """Seeds the order of the rows, and weights made from scratch."""

    @model_validator(mode="after")
    def _steps_make_sense(self) -> Self:
        if (self.global_batch_size is None) == (self.per_device_train_batch_size is None):
            found = "neither is" if self.global_batch_size is None else "both are"
            raise ValueError(
                f"Of train.global_batch_size and train.per_device_train_batch_size, {found} set. "
                "Set exactly one, and leave the other out or null."
            )
        if self.max_steps < 1 and self.max_steps != -1:
            raise ValueError(f"train.max_steps is {self.max_steps}. Give 1 or more, or -1 to go by num_train_epochs.")
        for key in ("logging_steps", "eval_steps", "save_steps"):
            if (value := getattr(self, key) or 0) > 1 and value % 1:
                raise ValueError(f"train.{key} is {value}. Give a whole number of steps, or a fraction below 1.")
        return self

    @model_validator(mode="after")
    def _schedule_has_its_options(self) -> Self:
        kind, given = self.lr_scheduler_type, self.lr_scheduler_kwargs or {}
        for option in given:
            if option not in SCHEDULE_OPTIONS[kind]:
                takes = ", ".join(SCHEDULE_OPTIONS[kind]) or "no options"
                raise ValueError(f"train.lr_scheduler_kwargs has {option!r}, but the {kind} schedule takes {takes}.")
        if kind == "cosine_with_min_lr" and ("min_lr" in given) == ("min_lr_rate" in given):
            raise ValueError(f"{kind} needs exactly one of min_lr and min_lr_rate in train.lr_scheduler_kwargs.")
        return self


class LaunchConfig(Section):
    coordinator: str | None = None
    """`HOST:PORT` of process 0. This and the next two are also read from SLURM, Open MPI and torchrun."""
    num_processes: Count | None = None
    """How many processes there are: one for each host, or one for each GPU."""
    process_id: Annotated[Whole, Field(ge=0)] | None = None
    """Which this one is, from 0."""
    timeout_seconds: Annotated[Count, Field(le=86400)] = 300
    """How long to wait for the others to start."""


class Config(Section):
    output_dir: Name
    """The run's folder. Nothing else is written, caches in the user's cache folder aside."""
    model: ModelConfig
    mesh: MeshConfig = MeshConfig()
    data: DataConfig
    train: TrainConfig
    launch: LaunchConfig = LaunchConfig()

    def flat(self) -> dict[str, Any]:
        """Each key that is the same on every process, with its value."""
        nested = self.model_dump(exclude={"launch", "output_dir"})
        dotted = {f"{name}.{key}": value for name, section in nested.items() for key, value in section.items()}
        return {"output_dir": self.output_dir} | dotted

    @model_validator(mode="after")
    def _evaluation_has_data(self) -> Self:
        for key in ("eval_strategy", "eval_steps", "eval_on_start"):
            if (value := getattr(self.train, key)) and self.data.eval is None:
                raise ValueError(f"train.{key} is {value}, but data.eval is not set. Set it, or leave the key out.")
        return self


SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "mesh": MeshConfig,
    "data": DataConfig,
    "train": TrainConfig,
    "launch": LaunchConfig,
}
KEYS = ["output_dir", *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields)]
