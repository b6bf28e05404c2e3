"""Mistakes that lie between the sections of a config."""

from collections.abc import Iterable, Iterator

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.config.schema import Config, DataConfig
from jaxcp.config.training import TrainConfig
from jaxcp.errors import brief, did_you_mean


def between_sections(objective: ObjectiveConfig, data: DataConfig, train: TrainConfig) -> Iterator[str]:
    if not data.evaluates:
        asked = ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end", "metric_for_best_model")
        if key := next((key for key in asked if getattr(train, key)), None):
            yield f"train.{key} is {getattr(train, key)}, but data.eval is not set. Set it, or leave the key out."
    elif objective.type == "sft":  # another objective's metrics are known once its loss has been traced
        yield from unknown_best_metric(train, data, ("loss", "perplexity", "accuracy"))
    if objective.type != "sft":
        yield from _only_for_sft(objective.type, data, train)


def in_sampling(config: Config, trains: bool) -> Iterator[str]:
    """These depend on the functions that a program has given too."""
    objective, temperature = config.objective, config.generation.temperature
    is_given_twice = temperature and "temperature" in objective.model_fields_set
    if objective.type == "grpo" and is_given_twice and temperature != objective.temperature:
        yield f"generation.temperature is {temperature}, and objective.temperature is {objective.temperature}. Set one."
    if not trains:
        return
    if config.generation.eval_samples and not config.data.evaluates:
        yield "generation.eval_samples takes its prompts from data.eval, which is not set."
    if objective.samples and not objective.rollout_func and (temperature == 0 or config.num_generations == 1):
        yield "GRPO compares a prompt's samples, so it needs generation.num_generations above 1, and a temperature."
    if objective.samples or config.generation.eval_samples:
        config.require_own_sampling()
    unsampled = {
        "scale_rewards=batch": (objective.scale_rewards == "batch", "Give your own rollouts their advantages."),
        "mask_truncated_completions": (objective.mask_truncated_completions, "Give yours a completion_mask of zeros."),
        "reward_weights": (objective.reward_weights, "Give each of your own rollouts one reward."),
        "num_iterations": (objective.num_iterations > 1, "Take several steps on your own records."),
        "tools": (objective.all_tools, "Your own rollouts have their tools' results already."),
    }
    for key, (is_set, advice) in unsampled.items():
        if is_set and not objective.samples:
            yield f"objective.{key} is for a run that samples, with objective.reward_funcs. {advice}"


def unknown_best_metric(train: TrainConfig, data: DataConfig, metrics: Iterable[str]) -> Iterator[str]:
    sets = ("", *(f"{name}_" for name in data.eval_sets))
    known = [f"eval_{name}{metric}" for name in sets for metric in metrics]
    if train.best_metric_key not in (None, *known):
        yield (
            f"train.metric_for_best_model is {brief(train.metric_for_best_model)}. The metrics are "
            f"{', '.join(known)}.{did_you_mean(str(train.best_metric_key), known)}"
        )


def _only_for_sft(kind: str, data: DataConfig, train: TrainConfig) -> Iterator[str]:
    if data.overlong == "split":
        yield f"data.overlong is split, but objective.type={kind} keeps a record in one row. Give auto, drop or error."
    if not train.average_tokens_across_devices:
        yield f"train.average_tokens_across_devices=false is for sft. objective.type={kind} averages over the step."
    sources = [*(data.train or []), *(data.eval or [])]
    chosen = data.format != "auto" or data.text_column or any(each.format or each.text_column for each in sources)
    if chosen and kind != "custom":
        yield f"The data has a format or a text_column, which is for sft. objective.type={kind} reads its own columns."
