"""Mistakes that lie between the sections of a config."""

from collections.abc import Iterable, Iterator

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.config.schema import DataConfig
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
