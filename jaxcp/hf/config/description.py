"""What a `config.json` means under overrides, and the one to save. Whatever is not understood is refused.

`transformers` doesn't parse it here, because it passes over options that it doesn't know.
"""

import re
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from jaxcp.errors import SettingError, UserError, brief, did_you_mean
from jaxcp.hf.config.rope import Ropes
from jaxcp.hf.families import FAMILIES, WRAPPED_FAMILIES, Family
from jaxcp.hf.vision.encoders import VisionFamily
from jaxcp.hf.weights.layout import TEXT_MODEL, WRAPPED, CheckpointLayout
from jaxcp.models.spec import ModelSpec, VisionSpec

# Fields that can't change a training step: bookkeeping, settings for generation, and notes left by other tools.
_INERT = re.compile(
    r"""(bos|eos|sep|unk|decoder_start)_token_id | transformers_version | _?name_or_path
    | transformers\.js_config | is_llama_config
    | model_type | architectures | (torch_)?dtype | pretraining_tp | gradient_checkpointing | attn_implementation
    | use_cache | return_dict | output_(attentions|hidden_states|scores|past) | chunk_size_feed_forward
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | tokenizer_class
    | prefix | tie_encoder_decoder | is_decoder | max_sequence_length | model_max_length | cache_implementation
    | (max|min)_(length|new_tokens) | do_sample | temperature | top_[kp] | typical_p | early_stopping
    | num_(beams|beam_groups|return_sequences) | (length|repetition|diversity)_penalty | (encoder_)?no_repeat_ngram_size
    | bad_words_ids | (begin_)?suppress_tokens | remove_invalid_values | return_dict_in_generate
    | torchscript | use_bfloat16 | tf_legacy_loss
    | dual_chunk_attention_config | sparse_attention_config  # only servers read these""",
    re.VERBOSE,
)
_NOTES = re.compile(r"_.*|.*_version|.*_token_id|unsloth.*")  # as inert, but too wide to tell a misspelt override by
# Options of other families, or of the code that a model came from, whose `false` is what every family does anyway.
_OFF = re.compile(
    r"""(attention|mlp|qkv|add|use|lm_head)_bias | bias | use_(mrope|sliding_window|qk_norm|flash_attn|cache_\w+)
    | qk_norm | rope_interleaved | add_cross_attention | is_encoder_decoder | output_router_logits
    | use_bidirectional_attention""",
    re.VERBOSE,
)
_TEXT, _VISION = "text_config", "vision_config"
_OF_THE_WHOLE = re.compile(
    r"model_type|architectures|(text|vision)_config|(image|video|vision_\w+)_token_id|scale_factor"
)


def language_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a saved config.json, the part that describes the language model."""
    return fields.get(_TEXT) or fields


def is_wrapped(fields: dict[str, Any]) -> bool:
    """Whether the language model is part of one that also sees."""
    return language_fields(fields) is not fields


def family_of(fields: dict[str, Any]) -> type[Family]:
    """Of a saved config.json."""
    return (WRAPPED_FAMILIES if is_wrapped(fields) else FAMILIES)[fields["model_type"]]


def published_layout(fields: dict[str, Any]) -> CheckpointLayout:
    """That of the tensors which go with a saved config.json."""
    family = family_of(fields)
    if family.wrapper and is_wrapped(fields):
        return replace(family.checkpoint_layout, prefix=family.wrapper.prefix)
    return family.checkpoint_layout


def whole_layout(fields: dict[str, Any]) -> CheckpointLayout:
    """The names of the parameters in the class of `transformers` that has the vision encoder."""
    family = family_of(fields)
    if family.wrapper is None or not is_wrapped(fields):
        return CheckpointLayout()
    prefix = TEXT_MODEL if family.wrapper.prefix == TEXT_MODEL else WRAPPED
    return CheckpointLayout(prefix, pass_through=family.checkpoint_layout.pass_through)


def describe_vision(fields: dict[str, Any]) -> tuple[VisionFamily, VisionSpec]:
    """Of a saved config.json that has one which can be trained."""
    wrapper, given, text = family_of(fields).wrapper, fields.get(_VISION) or {}, language_fields(fields)
    assert wrapper and wrapper.vision
    kind = wrapper.vision
    try:
        if not isinstance(given, dict):
            raise ValueError(f"it is {brief(given)}, and must be a mapping")
        own: dict[Any, Any] = {kind.aliases.get(key, key): value for key, value in given.items()}
        for key in sorted(own.keys() - {*kind.model_fields, *kind.inert}):
            if own[key] not in (None, False, {}) and not _INERT.fullmatch(key) and not _NOTES.fullmatch(key):
                raise ValueError(f"{key} is {brief(own[key])}, and jaxcp knows no such option of the encoder")
        parsed = kind.model_validate(own | {key: fields[key] for key in kind.outer if key in fields})
        width = text.get("hidden_size", family_of(fields).model_fields["hidden_size"].default)
        if getattr(parsed, "out_hidden_size", width) != width:
            raise ValueError(f"out_hidden_size must be the language model's hidden_size, {width}")
        return parsed, parsed.spec(text["rope_parameters"])
    except ValidationError as error:
        first = error.errors()[0]
        mistake = f"{first['loc'][0]} is {brief(first['input'])}. {first['msg']}"
    except ValueError as error:
        mistake = str(error)
    raise SettingError(f"The model can't be trained on images: in its vision_config, {mistake}.")


def describe_saved(fields: dict[str, Any]) -> ModelSpec:
    """Of a config.json that jaxcp wrote. An earlier release let any unknown field pass if it was false."""
    known = family_of(fields).model_fields
    return describe(
        fields, {key: None for key, x in language_fields(fields).items() if x is False and key not in known}
    )[1]


def describe(own: dict[str, Any] | None, overrides: dict[str, Any]) -> tuple[dict[str, Any], ModelSpec]:
    """The config.json to save, and its meaning. A model from scratch has no config of its `own`."""
    if own is None:
        own, overrides = overrides, {}
        if (family := WRAPPED_FAMILIES.get(str(own.get("model_type")))) is None:
            _refuse_misspelt_nulls(own)
        elif family in FAMILIES.values():
            kind = own["model_type"]
            raise UserError(f"model_type is {kind}, which has a vision encoder. From scratch, use {_text_type(family)}")
        else:
            overrides = {key: x for key, x in own.items() if not _OF_THE_WHOLE.fullmatch(key)}
            own = {key: x for key, x in own.items() if key not in overrides}
    try:
        if str(own.get("model_type")) in WRAPPED_FAMILIES:
            return _describe_wrapped(own, overrides)
        return _describe_language(own, overrides, _family(own | overrides))
    except ValidationError as error:
        first = error.errors()[0]
        need = re.sub(r"^(Input|String|List) should", "It must", first["msg"].removeprefix("Value error, "))
        key = first["loc"][0]
        raise UserError(f"{key} is {brief(first['input'])}. {need}: to override it, set model.config.{key}") from None
    except ValueError as error:
        raise UserError(str(error)) from None


def _describe_wrapped(own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], ModelSpec]:
    """Overrides are the language model's, but for `vision_config`. The rest of the config stays as it is."""
    family, outer = WRAPPED_FAMILIES[own["model_type"]], dict(own)
    wrapper, kind = family.wrapper, _text_type(family)
    assert wrapper
    _require_architecture(own, wrapper.architecture)
    text, nested = own.get(_TEXT) or {}, overrides.get(_TEXT) or {}
    if not isinstance(text, dict) or not isinstance(nested, dict):
        raise UserError(f"{_TEXT} is {brief(nested if isinstance(text, dict) else text)}. It must be a mapping")
    if wrapper.inseparable and text.get("model_type", kind) != kind:
        raise UserError(f"{_TEXT} has the model_type {brief(text['model_type'])}. Only {kind} is supported there")
    is_tied = bool(own.get("tie_word_embeddings"))
    tied = {"tie_word_embeddings": is_tied} if is_tied or (wrapper.inseparable and not wrapper.loads_whole) else {}
    text = text | tied | {"model_type": kind, "architectures": None}
    text.setdefault("quantization_config", outer.pop("quantization_config", None))
    if overrides.get("model_type") == own["model_type"]:
        overrides = overrides | {"model_type": kind}
    if wrapper.vision and isinstance(vision := overrides.get(_VISION), dict) and isinstance(own.get(_VISION, {}), dict):
        outer[_VISION] = own.get(_VISION, {}) | vision
        overrides = {key: x for key, x in overrides.items() if key != _VISION}
    overrides = {key: x for key, x in (overrides | nested).items() if key != _TEXT}
    fields, spec = _describe_language(text, overrides, family if wrapper.inseparable else _family(text | overrides))
    for key in filter(fields.get, wrapper.ignores):
        raise UserError(f"{key} is set, and {wrapper.architecture} passes over it. Set model.config.{key}=null")
    del fields["architectures"]
    outer |= {"vocab_size": spec.vocab} if wrapper.inseparable and "vocab_size" in outer else {}
    return outer | {_TEXT: fields, "tie_word_embeddings": spec.tied, "architectures": [wrapper.architecture]}, spec


def _text_type(family: type[Family]) -> str:
    inseparable = family.wrapper and family.wrapper.inseparable
    return inseparable or next(kind for kind, other in FAMILIES.items() if other is family)


def _describe_language(
    own: dict[str, Any], overrides: dict[str, Any], family: type[Family]
) -> tuple[dict[str, Any], ModelSpec]:
    fields = family.resolve_aliases(own) | family.resolve_aliases(overrides)
    if family.rope:
        fields = {key: value for key, value in fields.items() if key not in family.rope.keys}
    _refuse_unknown(fields, family, own)
    parsed = family.model_validate(fields)
    # A null that only switches an option off is left out: transformers acts on some keys by their mere presence.
    fields = {key: value for key, value in fields.items() if value is not None or key.endswith("_token_id")}
    fields |= parsed.model_dump(exclude_unset=True) | parsed.resolved() | {"architectures": [family.architecture]}
    for key in (*family.dropped, "quantization_config"):
        fields.pop(key, None)
    if fields.get("layer_types") is None:
        fields.pop("layer_types", None)
    if family.rope is None:
        return fields, parsed.spec(Ropes())
    rope_fields, ropes = parsed.resolve_rope(own, overrides)
    return fields | rope_fields, parsed.spec(ropes)


def _family(fields: dict[str, Any]) -> type[Family]:
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        named = f" ({brief(fields['architectures'])})" if fields.get("architectures") else ""
        supported = ", ".join([*FAMILIES, *WRAPPED_FAMILIES])
        raise UserError(f"model_type is {brief(kind)}{named}. The supported ones are {supported}")
    _require_architecture(fields, FAMILIES[kind].architecture)
    return FAMILIES[kind]


def _require_architecture(fields: dict[str, Any], architecture: str) -> None:
    if fields.get("architectures") not in (None, [], [architecture]):
        raise UserError(
            f"architectures is {brief(fields['architectures'])}. Of {fields['model_type']}, only {architecture} trains"
        )


def _known(family: type[Family]) -> set[str]:
    return {*family.model_fields, *family.inert, *family.dropped, *(family.rope.keys if family.rope else ())}


def _refuse_unknown(fields: dict[str, Any], family: type[Family], own: dict[str, Any]) -> None:
    """A field of the model's `own` may be a note, or be switched off. An override that it lacks is a mistake."""
    known = _known(family)
    for key, value in fields.items():
        if key in known or _INERT.fullmatch(key) or (value is False and _OFF.fullmatch(key)):
            continue
        if key not in own or not (value is None or value == {} or _NOTES.fullmatch(key)):
            remedy = f"If the model is the same without it, set model.config.{key}=null"
            raise UserError(
                f"{key} is {brief(value)}, and jaxcp knows no such option of {family.architecture}."
                f"{did_you_mean(key, known)} {remedy if key in own else 'Leave it out'}"
            )


def _refuse_misspelt_nulls(fields: dict[str, Any]) -> None:
    """From scratch, a null may come from a pasted config.json. One that is nearly a known field's name did not."""
    known = _known(_family(fields))
    for key in (key for key, value in fields.items() if value is None and key not in known):
        if not _INERT.fullmatch(key) and not _NOTES.fullmatch(key) and (near := did_you_mean(key, known, cutoff=0.9)):
            raise UserError(f"{key} is no field of this model.{near} Correct it, or leave it out")
