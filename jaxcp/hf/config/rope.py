"""RoPE's settings, in the old spelling (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`)."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from jaxcp.errors import UserError, brief, did_you_mean
from jaxcp.models.mixers.rope import LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

ROPE_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "original_max_position_embeddings",
    "partial_rotary_factor",
)

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
_OPTIONAL = {
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", "attention_factor"),
    "proportional": ("factor", _PARTIAL),
}
_FOR_SERVERS = ("attn_factor", "extrapolation_factor", "apply_yarn_scaling", "finetuned")  # transformers reads none
_KNOWN = {"rope_type", "rope_theta", _ORIGINAL, _PARTIAL, *_FOR_SERVERS}.union(*_REQUIRED.values(), *_OPTIONAL.values())
_FULL, _SLIDING = "full_attention", "sliding_attention"
COMPRESS = "compress"  # DeepSeek-V4's name for the RoPE that is scaled


@dataclass(frozen=True)
class RopeDefaults:
    """A family's."""

    theta: float = 10000.0
    scaling: dict[str, Any] = field(default_factory=dict)  # where its config has no mapping of settings
    rotated: float | None = None  # the part of each head that is turned; None if it is always the whole
    inert: tuple[str, ...] = ()  # settings that are only passed on
    sliding_theta: float | None = None  # set if layers with a window have a RoPE of their own
    sliding_key: str | None = None  # the old spelling of that θ
    longrope_from: int | None = None  # set if LongRoPE is the only scaling: the default of the original positions

    @property
    def keys(self) -> tuple[str, ...]:
        return (*ROPE_KEYS, self.sliding_key) if self.sliding_key else ROPE_KEYS


class Ropes(NamedTuple):
    full: Rope | None = None
    sliding: Rope | None = None  # None if layers with a window have the same
    rotated: float = 1
    latent_scale: float = 1  # by which YaRN's `mscale_all_dim` multiplies the scores of latent attention
    growth: tuple[float, int] | None = None  # see `AttentionSpec`


def resolve_rope(
    source: dict[str, Any], overrides: dict[str, Any], defaults: RopeDefaults, max_positions: int
) -> tuple[dict[str, Any], Ropes]:
    """The fields of the `config.json` to save, and what they mean."""
    if defaults.longrope_from is not None:
        return _with_only_longrope(source, overrides, defaults, max_positions)
    if defaults.sliding_theta is None:
        fields = both_spellings(merge_settings(source, overrides, defaults), max_positions)
        settings = fields["rope_parameters"]
        latent_scale = _attention_factor(settings.get("factor", 1), settings.get("mscale_all_dim", 0)) ** 2
        return fields, Ropes(build_rope(settings), None, fields.get(_PARTIAL, 1), latent_scale)
    (full, sliding), (new_full, new_sliding) = (_by_layer_type(each, defaults) for each in (source, overrides))
    fields = both_spellings(merge_settings(full, new_full, defaults), max_positions)
    local = both_spellings(merge_settings(sliding, new_sliding, RopeDefaults(defaults.sliding_theta)), max_positions)
    both = {_FULL: fields["rope_parameters"], _SLIDING: local["rope_parameters"]}
    fields |= {"rope_parameters": both} | ({defaults.sliding_key: local["rope_theta"]} if defaults.sliding_key else {})
    return fields, Ropes(build_rope(both[_FULL]), build_rope(both[_SLIDING]))


def full_attention_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a saved config."""
    settings = fields["rope_parameters"]
    return settings.get(_FULL) or settings.get(COMPRESS) or settings


def _by_layer_type(config: dict[str, Any], defaults: RopeDefaults) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config for full attention and one for windows. Settings that name no type of layer are for full attention."""
    full, nested, scaling = dict(config), config.get("rope_parameters"), config.get("rope_scaling")
    sliding = {"rope_theta": config.get(defaults.sliding_key or "")}
    if isinstance(nested, dict) and nested and nested.keys() <= {_FULL, _SLIDING}:
        del full["rope_parameters"]
        for kind, part in ((_FULL, full), (_SLIDING, sliding)):
            part |= {"rope_parameters": nested[kind]} if nested.get(kind) else {}
        if scaling and isinstance(scaling, dict) and isinstance(nested.get(_FULL), dict):
            full["rope_scaling"] = nested[_FULL] | scaling
    return full, sliding


def _with_only_longrope(
    source: dict[str, Any], overrides: dict[str, Any], defaults: RopeDefaults, max_positions: int
) -> tuple[dict[str, Any], Ropes]:
    """Phi keeps the original positions outside the mapping, and its older readers allow only three keys inside."""
    settings = merge_settings({_ORIGINAL: defaults.longrope_from} | source, overrides, defaults)
    original, kind = settings.pop(_ORIGINAL, defaults.longrope_from), settings["rope_type"]
    if kind not in ("default", "longrope"):
        raise UserError(f"the RoPE type is {kind}. This family has only default and longrope")
    given = {key: x for key, x in settings.items() if key not in ("rope_type", "rope_theta", _PARTIAL)}
    fields = both_spellings(settings | ({_ORIGINAL: original} if kind == "longrope" else {}), max_positions)
    fields |= {_ORIGINAL: original, "rope_scaling": {"type": kind} | given if kind == "longrope" else None}
    rope = build_rope(fields["rope_parameters"])
    if "factor" not in given:  # it must follow a later change of max_position_embeddings
        fields["rope_parameters"].pop("factor", None)
    return fields, Ropes(rope, None, fields[_PARTIAL])


def merge_settings(source: dict[str, Any], overrides: dict[str, Any], defaults: RopeDefaults) -> dict[str, Any]:
    """The RoPE settings of `source` under `overrides`, as one `rope_parameters`. Either may use either spelling."""
    old, new = _settings(source), _settings(overrides)
    for key in sorted(map(str, new.keys() - old.keys() - _KNOWN - set(defaults.inert))):
        raise UserError(f"RoPE has no setting {key}.{did_you_mean(key, _KNOWN)} Leave it out")
    if not source.get("rope_scaling") and not source.get("rope_parameters"):
        old |= defaults.scaling
    if "rope_type" in new and new["rope_type"] != old.get("rope_type"):  # another type's settings don't carry over
        old = {key: old[key] for key in ("rope_theta", _PARTIAL, *defaults.inert) if key in old}
    settings = {"rope_type": "default", "rope_theta": defaults.theta} | old | new
    settings = {key: value for key, value in settings.items() if value is not None}
    if defaults.rotated is not None:
        settings.setdefault(_PARTIAL, defaults.rotated)
    if settings.get("rope_type") in ("su", "yarn") and "long_factor" in settings:  # LongRoPE's earlier names
        settings["rope_type"] = "longrope"
    if settings["rope_type"] == "proportional" != defaults.scaling.get("rope_type"):
        raise UserError("the RoPE type is proportional, which this family doesn't have")
    passed_on = (*defaults.inert, *_FOR_SERVERS)
    _check({key: value for key, value in settings.items() if key not in passed_on}, defaults.rotated is not None)
    return settings


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Where a config says a thing twice, the same one wins as in `transformers`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, dict):
        raise UserError(f"{key} is {brief(nested)}. It must be a mapping, such as {{rope_type: yarn, factor: 4.0}}")
    settings = {key: config[key] for key in ("rope_theta", _PARTIAL) if config.get(key) is not None}
    settings |= nested
    if config.get(_ORIGINAL) is not None:
        settings[_ORIGINAL] = config[_ORIGINAL]
    if "type" in settings:
        settings.setdefault("rope_type", settings.pop("type"))
    if not nested and ("rope_scaling" in config or "rope_parameters" in config):
        settings["rope_type"] = "default"
    return settings


def both_spellings(settings: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """Fields of `config.json` that mean `settings` to old and new versions of `transformers`."""
    if settings["rope_type"] in ("llama3", "yarn", "longrope"):
        settings = {_ORIGINAL: max_positions} | settings
        settings = {"factor": max_positions / settings[_ORIGINAL]} | settings
    settings = {key: float(x) if type(x) is int and key != _ORIGINAL else x for key, x in settings.items()}
    scaling = {key: value for key, value in settings.items() if key != "rope_theta"}
    return {
        "rope_parameters": settings,
        "rope_theta": settings["rope_theta"],
        "rope_scaling": None if settings["rope_type"] == "default" else scaling,
    } | {key: settings[key] for key in settings.keys() & {_PARTIAL}}


def extended(settings: dict[str, Any], positions: int, wanted: int) -> dict[str, Any]:
    """An override that takes a model from `positions` to `wanted`. Scaling that it was trained with keeps its type."""
    kind, original = settings["rope_type"], settings.get(_ORIGINAL, positions)
    if kind in ("default", "yarn"):
        return {
            "rope_type": "yarn",
            "factor": round(max(wanted / original, settings.get("factor", 1)), 3),
            _ORIGINAL: original,
        }
    more = {_ORIGINAL: original} if kind in ("llama3", "longrope") else {}
    return {"rope_type": kind, "factor": round(settings.get("factor", 1) * wanted / positions, 3)} | more


def _check(settings: dict[str, Any], in_part: bool) -> None:
    kind = settings.get("rope_type")
    if not isinstance(kind, str) or kind not in _REQUIRED:
        raise UserError(f"the RoPE type is {brief(kind)}. The supported ones are {', '.join(_REQUIRED)}")
    known = ("rope_theta", *_REQUIRED[kind], *_OPTIONAL.get(kind, ()), _ORIGINAL, *([_PARTIAL] if in_part else []))
    for key, value in settings.items():
        if key == "rope_type" or (key, value) == (_PARTIAL, 1):
            continue
        if key in known and key.startswith("mscale") and value == 0:  # which turns it off
            continue
        if key not in known:
            raise UserError(
                f"RoPE has {key}={brief(value)}, but the type {kind} takes only {', '.join(known)}. "
                f"To pass over it, as transformers does, set model.config.rope_scaling.{key}=null"
            )
        least = 1 if key == "rope_theta" else 0
        many = key in _REQUIRED["longrope"]
        numbers: list[Any] = value if many and isinstance(value, list) else [None if many else value]
        if key != "truncate" and not all(type(x) in (int, float) and least < x < math.inf for x in numbers):
            what = "a list of numbers" if many else "a number"
            raise UserError(f"RoPE has {key}={brief(value)}. It must be {what} above {least}")
    for key in ("rope_theta", *_REQUIRED[kind]):
        if key not in settings:
            raise UserError(f"RoPE of the type {kind} needs {key}")
    if settings.get(_PARTIAL, 1) > 1:
        raise UserError(f"RoPE has {_PARTIAL}={settings[_PARTIAL]}. It must be 1 or less")
    if kind == "llama3" and settings["high_freq_factor"] <= settings["low_freq_factor"]:
        raise UserError(f"RoPE has high_freq_factor={settings['high_freq_factor']}. It must exceed low_freq_factor")


def build_rope(settings: dict[str, Any]) -> Rope:
    """`settings` is the `rope_parameters` of `both_spellings`."""
    theta, get = settings["rope_theta"], settings.get
    if settings["rope_type"] == "default":
        return Rope(theta)
    if settings["rope_type"] == "proportional":
        return ProportionalRope(theta, get("factor", 1), get(_PARTIAL, 1))
    factor = settings["factor"]
    if settings["rope_type"] == "linear":
        return LinearRope(theta, factor)
    if settings["rope_type"] == "llama3":
        return Llama3Rope(theta, factor, settings[_ORIGINAL], settings["low_freq_factor"], settings["high_freq_factor"])
    if settings["rope_type"] == "longrope":
        original, factors = settings[_ORIGINAL], (tuple(settings[key]) for key in _REQUIRED["longrope"])
        magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        return LongRope(theta, next(factors), next(factors), original, get("attention_factor", magnitude))
    attention_factor = partial(_attention_factor, factor)
    implied = (
        attention_factor(settings["mscale"]) / attention_factor(settings["mscale_all_dim"])
        if get("mscale") and get("mscale_all_dim")
        else attention_factor(1)
    )
    return YarnRope(
        theta,
        factor,
        settings[_ORIGINAL],
        beta_slow=get("beta_slow", 1),
        beta_fast=get("beta_fast", 32),
        truncate=bool(get("truncate", True)),
        attention_factor=get("attention_factor", implied),
    )


def _attention_factor(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
