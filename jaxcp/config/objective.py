"""The keys under `objective`. Apart from `type`, `columns`, `reference` and the default of `delta`, they are TRL's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from jaxcp.config.fields import Count, Name, Names, Section, listed
from jaxcp.errors import brief, did_you_mean

# The first of each is the default.
LOSS_TYPES = {
    "dpo": ("sigmoid", "sigmoid_norm", "hinge", "ipo", "sft"),
    "grpo": ("dapo", "grpo", "cispo", "dr_grpo", "bnpo"),
}
OF_THE_CORRECTION = tuple(f"vllm_importance_sampling_{key}" for key in ("correction", "mode", "clip_min", "clip_max"))
_KEYS = {
    "sft": (),
    "dpo": ("beta", "loss_type", "loss_weights", "disable_dropout"),
    "grpo": (
        *("beta", "loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level"),
        *("scale_rewards", "temperature", "disable_dropout"),
        *("reward_funcs", "reward_weights", "mask_truncated_completions", "num_iterations"),
        *("tools", "max_tool_calling_iterations", *OF_THE_CORRECTION),
    ),
    "custom": ("columns", "reference", "scale_rewards", "temperature", "disable_dropout"),
}


def _scaling(value: Any) -> Any:
    return {True: "group", False: "none", None: "none"}[value] if isinstance(value, bool | None) else value


class ObjectiveConfig(Section):
    type: Literal["sft", "dpo", "grpo", "custom"] = "sft"
    """What is minimized."""
    beta: float | None = Field(None, ge=0)
    """How strongly the model is held near the reference. Defaults to 0.1 under `dpo`, and 0 under `grpo`."""
    loss_type: Annotated[list[Name], Field(min_length=1), BeforeValidator(listed)] | None = None
    """One of the objective's losses, or under `dpo` a list to add up."""
    loss_weights: Annotated[list[float], BeforeValidator(listed)] | None = None
    """A weight for each loss in that list, 1 by default."""
    epsilon: float = Field(0.2, ge=0)
    """How far below 1 GRPO's ratio is clipped."""
    epsilon_high: float | None = Field(None, ge=0)
    """How far above 1 it is clipped. Defaults to `epsilon`. Under `cispo` it is the cap itself, 5 by default."""
    delta: float | None = Field(10.0, gt=0)
    """Caps the ratio, so that one unlikely token can't take over a step. TRL's default is null, which is no cap."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each label has its own ratio, or each completion has one."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """Whether advantages are divided by the standard deviation of their group's rewards, or of the step's."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits under `grpo` and `custom`. Give the sampler's."""
    disable_dropout: bool | None = None
    """Turn LoRA's dropout off, as `dpo` does by default."""
    reward_funcs: Names = []
    """Each is `FILE.py:NAME` or `MODULE:NAME`. With any, the records are prompts, which the model samples from."""
    reward_weights: Annotated[list[float], BeforeValidator(listed)] | None = None
    """A weight for each reward function, 1 by default."""
    mask_truncated_completions: bool = False
    """Train on no sample that ran out of tokens."""
    num_iterations: Count = 1
    """Steps on each batch of samples."""
    tools: Names = []
    """Functions that the model may call, named as reward functions are."""
    max_tool_calling_iterations: Count | None = None
    """The most turns of a rollout whose calls are answered."""
    vllm_importance_sampling_correction: bool | None = None
    """Weigh the loss by the trainer's probability over the sampler's. Defaults to true under `generation.server`."""
    vllm_importance_sampling_mode: Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"] = (
        "sequence_mask"
    )
    """Whose ratio that is, and whether one outside the next two keys is set to 0 or clipped."""
    vllm_importance_sampling_clip_min: float | None = Field(None, ge=0)
    """Null is no bound."""
    vllm_importance_sampling_clip_max: float | None = Field(3.0, gt=0)
    """Null is no bound."""
    columns: Names = []
    """The columns that a `custom` loss reads."""
    reference: bool = False
    """Whether a `custom` loss reads the reference's log-probabilities."""
    _function: Callable[..., Any] | None = PrivateAttr(None)
    _reward_callables: tuple[Callable[..., Any], ...] = PrivateAttr(())
    _rollout_func: Callable[..., Any] | None = PrivateAttr(None)
    _tool_callables: tuple[Callable[..., Any], ...] = PrivateAttr(())

    @property
    def reward_callables(self) -> tuple[Callable[..., Any], ...]:
        return self._reward_callables

    @property
    def rollout_func(self) -> Callable[..., Any] | None:
        return self._rollout_func

    @property
    def samples(self) -> bool:
        """Whether the model that is trained samples the rollouts."""
        return bool(self.reward_funcs or self._reward_callables or self._rollout_func)

    @property
    def all_tools(self) -> list[Any]:
        return list(self._tool_callables or self.tools)

    @property
    def needs_whole_completions(self) -> bool:
        """Whether a label's loss depends on the other labels of its completion."""
        is_corrected = self.vllm_importance_sampling_correction and "sequence" in self.vllm_importance_sampling_mode
        return self.importance_sampling_level == "sequence" or bool(is_corrected)

    def with_sampling(
        self, rewards: Sequence[Any], rollout_func: Callable[..., Any] | None, tools: Sequence[Any]
    ) -> "ObjectiveConfig":
        """Any `rewards` and `tools` take the place of those that the keys name."""
        copy = self.model_copy(update={key: [] for key, x in (("reward_funcs", rewards), ("tools", tools)) if x})
        copy._reward_callables, copy._rollout_func, copy._tool_callables = tuple(rewards), rollout_func, tuple(tools)
        return copy

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's own loss."""
        return self._function

    def with_function(self, function: Callable[..., Any]) -> "ObjectiveConfig":
        copy = self.model_copy()
        copy._function = function
        return copy

    def resolved(self) -> "ObjectiveConfig":
        """With the defaults that depend on `type` filled in."""
        defaults = {
            "beta": 0.1 if self.type == "dpo" else 0.0,
            "loss_type": list(LOSS_TYPES.get(self.type, ())[:1]),
            "epsilon_high": 5.0 if self.loss_type == ["cispo"] else None,
            "disable_dropout": self.type == "dpo",
        }
        unset = (key for key in defaults if key in _KEYS[self.type] and getattr(self, key) is None)
        return self.model_copy(update={key: defaults[key] for key in unset})

    @property
    def uses_reference(self) -> bool:
        return self.type == "dpo" or self.reference or (self.type == "grpo" and bool(self.beta))

    @property
    def completion_names(self) -> tuple[str, ...]:
        """Empty where they go by number."""
        return ("chosen", "rejected") if self.type == "dpo" else ()

    @property
    def data_columns(self) -> tuple[str, ...]:
        """Those that the loss reads."""
        return ("advantages", "logprobs") if self.type == "grpo" else tuple(dict.fromkeys(self.columns))

    def conflicts(self) -> Iterator[str]:
        for key, field in type(self).model_fields.items():
            if key not in ("type", *_KEYS[self.type]) and getattr(self, key) not in (field.default, None):
                kinds = " or ".join(kind for kind, keys in _KEYS.items() if key in keys)
                yield f"objective.{key} is for {kinds}, and objective.type is {self.type}. Change one."
        if self.type in LOSS_TYPES:
            yield from self._loss_conflicts(LOSS_TYPES[self.type])

    def _loss_conflicts(self, known: tuple[str, ...]) -> Iterator[str]:
        names = self.loss_type or known[:1]
        for name in names:
            if name not in known:
                advice = did_you_mean(name, known) or " Any other can be written as jaxcp.Trainer(loss=…)."
                yield (
                    f"objective.loss_type has {brief(name)}, which is not supported. "
                    f"Those of {self.type} are {', '.join(known)}.{advice}"
                )
        if self.type == "grpo" and len(names) > 1:
            yield f"objective.loss_type is {brief(names)}. Under grpo, give one."
        if self.type == "dpo" and self.loss_weights is not None and len(self.loss_weights) != len(names):
            yield f"objective.loss_weights is {brief(self.loss_weights)}. Give one for each of {', '.join(names)}."
        if self.type == "dpo" and self.beta == 0 and set(names) != {"sft"}:
            yield "objective.beta is 0, with which dpo learns nothing. Give more, such as 0.1."
