"""DeepSeek-V4's two RoPEs: a plain one for layers with only a window, and one that may be scaled for the others.

A config nests them in `rope_parameters`, as `main` and `compress`. Or it is flat: `rope_theta` is the first one's, and
`compress_rope_theta` and `rope_scaling` are the second one's.
"""

from dataclasses import replace
from typing import Any

from jaxcp.errors import UserError
from jaxcp.hf.config.rope import COMPRESS, RopeDefaults, Ropes, both_spellings, build_rope, merge_settings

COMPRESS_THETA = "compress_rope_theta"
_MAIN, _PARTIAL, _ROTATED_DIM = "main", "partial_rotary_factor", "qk_rope_head_dim"
_DEFAULT_COMPRESS_THETA = 160000.0

Fields = dict[str, Any]


def resolve_pooled_rope(
    source: Fields, overrides: Fields, defaults: RopeDefaults, max_positions: int, head_dim: int
) -> tuple[Fields, Ropes]:
    """The fields of the `config.json` to save, in both spellings, and what they mean."""
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(flat := overrides.get(key), dict) and "rope_theta" in flat:
            raise UserError(f"{key}.rope_theta could be either RoPE's. Set rope_theta, or {COMPRESS_THETA}")
    (old_main, old_compress), (new_main, new_compress) = (_apart(each, head_dim) for each in (source, overrides))
    main = merge_settings(old_main, new_main, defaults)
    compress = merge_settings(old_compress, new_compress, replace(defaults, theta=_DEFAULT_COMPRESS_THETA))
    if main["rope_type"] != "default" or main[_PARTIAL] != compress[_PARTIAL]:
        raise UserError(f"rope_parameters.{_MAIN} must have the type default, and the {_PARTIAL} of {COMPRESS}")
    names_yarn = source if merge_settings(old_compress, {}, defaults)["rope_type"] == "yarn" else overrides
    if compress["rope_type"] == "yarn" and not _nested(names_yarn):
        compress.setdefault("attention_factor", 1.0)  # as the flat spelling implies
    rope = build_rope(both_spellings(compress, max_positions)["rope_parameters"])
    if compress["rope_type"] == "yarn":
        compress["attention_factor"] = rope.magnitude()
    plain, scaled = (both_spellings(each, max_positions) for each in (main, compress))
    fields = plain | {
        "rope_parameters": {_MAIN: plain["rope_parameters"], COMPRESS: scaled["rope_parameters"]},
        "rope_scaling": scaled["rope_scaling"],
        COMPRESS_THETA: scaled["rope_theta"],
        _ROTATED_DIM: int(head_dim * main[_PARTIAL]),
    }
    return fields, Ropes(rope, build_rope(plain["rope_parameters"]), main[_PARTIAL])


def _nested(config: Fields) -> Fields:
    """As in `transformers`, a flat `rope_scaling` takes their place."""
    given = config.get("rope_scaling") or config.get("rope_parameters")
    is_nested = isinstance(given, dict) and any(isinstance(given.get(kind), dict) for kind in (_MAIN, COMPRESS))
    return given if is_nested and given else {}


def _apart(config: Fields, head_dim: int) -> tuple[Fields, Fields]:
    """A config for each of the two."""
    rotated = {_PARTIAL: config.get(_PARTIAL) or (config.get(_ROTATED_DIM) or 0) / head_dim or None}
    main, compress = ({"rope_theta": config.get(key)} | rotated for key in ("rope_theta", COMPRESS_THETA))
    if nested := _nested(config):
        for kind, part in ((_MAIN, main), (COMPRESS, compress)):
            part |= {"rope_parameters": nested[kind]} if nested.get(kind) else {}
        return main, compress
    flat = {
        key: config[key]
        for key in ("rope_scaling", "rope_parameters", "original_max_position_embeddings")
        if key in config
    }
    for key, settings in flat.items():
        is_mapping = isinstance(settings, dict)
        compress[key] = {name: x for name, x in settings.items() if name != "rope_theta"} if is_mapping else settings
    return main, compress
