"""The keys under `train`. Names and defaults are those of `TrainingArguments`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from jaxcp.config.fields import Count, Name, Section, Whole, listed
from jaxcp.errors import brief

SCHEDULE_OPTIONS = {
    "linear": (),
    "cosine": ("num_cycles",),
    "constant": (),
    "constant_with_warmup": (),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
    "warmup_stable_decay": (
        "num_decay_steps",
        "num_stable_steps",
        "warmup_type",
        "decay_type",
        "min_lr_ratio",
        "num_cycles",
    ),
}
_CURVES = ("linear", "cosine", "1-sqrt")
_Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr", "warmup_stable_decay"]


def _no(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads a bare no as false


def _flag_or_name(value: Any) -> Any:
    if value == "" or not isinstance(value, bool | str | None):
        raise ValueError(f"train.resume_from_checkpoint is {value!r}. Give true, false or a checkpoint's folder.")
    return value


def _trackers(value: Any) -> Any:
    return [name for name in listed(value) if name not in ("none", None)]


def _unfused(name: Any) -> Any:
    return "adamw_torch" if name == "adamw_torch_fused" else name


class TrainConfig(Section):
    global_batch_size: Count | None = None
    """Rows in a step. Give either this or the next key."""
    per_device_train_batch_size: Count | None = None
    """Rows in one `dp` group's microbatch. `cp` and `tp` never multiply it."""
    per_device_eval_batch_size: Count | None = None
    """Defaults to the training microbatch, and changes no number."""
    gradient_accumulation_steps: Count = 1
    """Microbatches in a step."""
    num_train_epochs: float = Field(3.0, gt=0)
    """Passes over the data."""
    max_steps: Whole = -1
    """Optimizer steps. Unless it is -1, it overrides the epochs."""
    learning_rate: float = Field(5e-5, ge=0)
    """The peak rate."""
    lr_scheduler_type: _Schedule = "linear"
    """The schedule. `constant` has no warm-up, as in `Trainer`."""
    lr_scheduler_kwargs: dict[str, Any] | None = None
    """`num_cycles` for the cosines; `min_lr` or `min_lr_rate` for `cosine_with_min_lr`; `num_decay_steps` and
    optionally `num_stable_steps`, `warmup_type`, `decay_type` and `min_lr_ratio` for `warmup_stable_decay`."""
    warmup_steps: float = Field(0, ge=0)
    """Steps of linear warm-up."""
    optim: Annotated[Literal["adamw_torch", "muon"], BeforeValidator(_unfused)] = "adamw_torch"
    """`muon` is Muon for the layers' matrices, and AdamW for the rest."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled decay. Biases and norms have none."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's β₁."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's β₂."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """AdamW's ε."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    average_tokens_across_devices: bool = True
    """`false` makes the result depend on `dp`."""
    gradient_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute layers in the backward pass: all, or as few as memory demands."""
    offload_activations: bool = False
    """Hold what checkpointing keeps in host memory."""
    recompute_attention: bool = False
    """Gradient checkpointing that recomputes attention too."""
    profile: bool = False
    """Trace the second step, or the only one."""
    logging_steps: float = Field(1, gt=0)
    """Steps between logged lines."""
    eval_strategy: Literal["steps", "epoch"] | None = None
    """`steps` goes by `eval_steps`, or else `logging_steps`."""
    eval_steps: float | None = Field(None, gt=0)
    """Steps between evaluations."""
    eval_on_start: bool = False
    """Evaluate before training too."""
    load_best_model_at_end: bool = False
    """Save the best evaluation's model."""
    metric_for_best_model: Name | None = None
    """With or without `eval_`; `loss` where one is needed. Its best checkpoint is never deleted."""
    greater_is_better: bool | None = None
    """Defaults to `false` only for a loss or a perplexity."""
    overwrite_output_dir: bool = False
    """Replace the run there, with its checkpoints."""
    save_strategy: Annotated[Literal["steps", "epoch", "best", "no"], BeforeValidator(_no)] = "steps"
    """When to write checkpoints, besides at the end. `no` writes only those for a signal, a failure or the best
    model."""
    save_steps: float = Field(500, gt=0)
    """Steps between checkpoints."""
    save_minutes: float | None = Field(30.0, gt=0)
    """Also save after this long, unless it is null or the strategy is `no`."""
    save_total_limit: Annotated[Whole, Field(ge=0)] | None = None
    """Checkpoints to keep. Null or 0 keeps all."""
    resume_from_checkpoint: Annotated[bool | str | None, BeforeValidator(_flag_or_name)] = None
    """Null continues if it can, `true` insists, `false` refuses to, and a folder names the checkpoint."""
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_trackers)] = []
    """A name, a list or `none`. Each needs the extra of its name."""
    run_name: Name | None = None
    """For Weights & Biases. Defaults to `output_dir`."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 42
    """Seeds the rows' order, dropout and initial weights."""

    @model_validator(mode="before")
    @classmethod
    def _best_metric_has_its_defaults(cls, keys: Any) -> Any:
        """They are filled in, since callbacks read them."""
        if not isinstance(keys, dict):
            return keys
        if keys.get("load_best_model_at_end") is True or keys.get("save_strategy") == "best":
            keys = keys | {"metric_for_best_model": keys.get("metric_for_best_model") or "loss"}
        if isinstance(metric := keys.get("metric_for_best_model"), str) and keys.get("greater_is_better") is None:
            keys = keys | {"greater_is_better": not metric.endswith(("loss", "perplexity"))}
        return keys

    @property
    def best_metric_key(self) -> str | None:
        """In a line of the metrics."""
        return self.metric_for_best_model and f"eval_{self.metric_for_best_model.removeprefix('eval_')}"

    @property
    def saves_best(self) -> bool:
        return self.load_best_model_at_end or self.save_strategy == "best"

    def conflicts(self) -> Iterator[str]:
        if (self.global_batch_size is None) == (self.per_device_train_batch_size is None):
            found = "neither is" if self.global_batch_size is None else "both are"
            yield (
                f"Of train.global_batch_size and train.per_device_train_batch_size, {found} set. "
                "Set exactly one, and leave the other out or null."
            )
        if self.max_steps < 1 and self.max_steps != -1:
            yield f"train.max_steps is {self.max_steps}. Give 1 or more, or -1 to go by num_train_epochs."
        for key in ("logging_steps", "eval_steps", "save_steps"):
            if (value := getattr(self, key) or 0) > 1 and value % 1:
                yield f"train.{key} is {value}. Give a whole number of steps, or a fraction below 1."
        yield from self._schedule_conflicts()

    def _schedule_conflicts(self) -> Iterator[str]:
        kind, given = self.lr_scheduler_type, self.lr_scheduler_kwargs or {}
        for option, value in given.items():
            if option not in SCHEDULE_OPTIONS[kind]:
                takes = ", ".join(SCHEDULE_OPTIONS[kind]) or "no options"
                yield f"train.lr_scheduler_kwargs has {option!r}, but the {kind} schedule takes {takes}."
            elif option.endswith("_type"):
                if value not in _CURVES:
                    yield f"train.lr_scheduler_kwargs.{option} is {brief(value)}. Give one of {', '.join(_CURVES)}."
            elif type(value) not in (int, float) or not 0 <= value < math.inf:
                yield f"train.lr_scheduler_kwargs.{option} is {brief(value)}. Give a number, 0 or more."
            elif option.endswith("_steps") and value % 1:
                yield f"train.lr_scheduler_kwargs.{option} is {value}. Give a whole number of steps."
        if kind == "cosine_with_min_lr" and ("min_lr" in given) == ("min_lr_rate" in given):
            yield f"{kind} needs exactly one of min_lr and min_lr_rate in train.lr_scheduler_kwargs."
        if kind == "warmup_stable_decay" and "num_decay_steps" not in given:
            yield f"{kind} needs num_decay_steps in train.lr_scheduler_kwargs."
