"""From a file, preset or mapping, and overrides, to a checked `Config`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxcp.config.conflicts import in_sampling
from jaxcp.config.mistakes import find_mistakes
from jaxcp.config.parse import MAX_CHARACTERS, MAX_DEPTH, parse_yaml
from jaxcp.config.schema import FIELDS, SECTIONS, Config
from jaxcp.config.trainer_keys import absorb_dataset_keys, absorb_trainer_keys, move_renamed_keys, put, renamed
from jaxcp.errors import MistakesError, UserError, brief, explaining_os_errors, one_line

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}


def config_file(source: ConfigSource) -> Path | None:
    return None if isinstance(source, Mapping) else Path(source).expanduser()


@explaining_os_errors()
def load_config(
    source: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    data: Mapping[str, Any] | None = None,
    trains: bool = True,
    loss: Callable[..., Any] | None = None,
    reward_funcs: Sequence[Any] = (),
    rollout_func: Callable[..., Any] | None = None,
    tools: Sequence[Any] = (),
) -> Config:
    """`data` has last words on that section. A command that never `trains` needs no batch size."""
    raw = _plain(source) if isinstance(source, Mapping) else _read(source)
    mistakes = list(move_renamed_keys(raw))
    for override in overrides:
        _apply(raw, override)
        mistakes += move_renamed_keys(raw)  # its value may be a mapping
    for name in SECTIONS:
        if raw.get(name) is None:
            raw[name] = {}
        if not isinstance(raw[name], dict):
            example = next(key for key in FIELDS if key.startswith(f"{name}."))
            raise UserError(f"{name} is {brief(raw[name])}, but it is a section, with keys such as {example}.")
    absorb_dataset_keys(raw)
    raw["data"] = raw["data"] | dict(data or {})
    if loss is not None and (kind := raw["objective"].setdefault("type", "custom")) != "custom":
        raise UserError(f"A loss function is given, and objective.type is {brief(kind)}. Set that to custom.")
    if (reward_funcs or rollout_func or tools) and (kind := raw["objective"].setdefault("type", "grpo")) != "grpo":
        raise UserError(f"reward_funcs, rollout_func and tools are for grpo, and objective.type is {brief(kind)}.")
    if not trains:
        _set_training_aside(raw)
    samples = bool(reward_funcs or rollout_func or raw["objective"].get("reward_funcs"))
    refusals, without_effect = absorb_trainer_keys(raw, samples)
    if mistakes := mistakes + refusals + find_mistakes(raw):
        raise UserError(mistakes[0]) if len(mistakes) == 1 else MistakesError(mistakes)
    config = Config.model_validate(raw)
    config._without_effect = tuple(without_effect)
    objective = config.objective if loss is None else config.objective.with_function(loss)
    config = config.model_copy(update={"objective": objective.with_sampling(reward_funcs, rollout_func, tools)})
    if mistake := next(in_sampling(config, trains), None):
        raise UserError(mistake)
    return _settled_for_grpo(config, trains) if objective.type == "grpo" else config


def _settled_for_grpo(config: Config, trains: bool) -> Config:
    objective, generation = config.objective, config.generation
    if generation.temperature:
        config = config.changed(objective={"temperature": generation.temperature})
    if trains and generation.server and objective.vllm_importance_sampling_correction is None:
        config = config.changed(objective={"vllm_importance_sampling_correction": True})
    if objective.samples and not trains:
        prompts = config.train.global_batch_size or 1
        config = config.changed(train={"global_batch_size": prompts, "per_device_train_batch_size": None})
    return config


def _set_training_aside(raw: dict[str, Any]) -> None:
    """A run's config must also serve to score other data."""
    train, data = raw["train"], raw["data"]
    if train.get("global_batch_size") is None:
        train["per_device_train_batch_size"] = train.get("per_device_train_batch_size") or 1
    if data.get("eval") is not None:
        data["eval_fraction"] = None
        train.pop("eval_strategy", None)
    if train.get("save_strategy") == "best":
        del train["save_strategy"]
    for key in ("load_best_model_at_end", "metric_for_best_model"):
        train.pop(key, None)


def _plain(value: Any) -> Any:
    """A copy of a config from Python, in the types that YAML would have given."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        path = PRESETS.get(str(source), path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            raw = parse_yaml(file.read(MAX_CHARACTERS + 1), str(source))
    except OSError as error:
        presets = ", ".join(PRESETS)
        raise UserError(
            f"Can't read the config {source}: {error.strerror}. Give a YAML file or a preset ({presets})."
        ) from None
    except UnicodeDecodeError as error:
        raise UserError(f"The config {source} is not UTF-8 ({one_line(error)}). Save it as UTF-8.") from None
    if not isinstance(raw, dict):
        raise UserError(f"The config {source} holds {brief(raw)}. It needs the sections {', '.join(SECTIONS)}.")
    return raw


def _apply(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *parents, last = key.strip().split(".")
    if not equals or not last or len(parents) >= MAX_DEPTH:
        raise UserError(f"{brief(override)} is not an override. Write key=value, such as mesh.cp=4.")
    # To YAML a leading star is an alias, which can't be meant here: it is a glob.
    value = text if text.startswith("*") else parse_yaml(text, f"The override {brief(override)}")
    put(raw, *renamed(key.strip(), value))
