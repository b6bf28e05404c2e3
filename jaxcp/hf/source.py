"""The model that a config asks for: its `config.json` under the user's overrides, and what that means."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxcp.config.schema import ModelConfig
from jaxcp.errors import UserError, brief, did_you_mean
from jaxcp.hf.families import FAMILIES, Family
from jaxcp.hf.hub import ADAPTER_CONFIG, DESCRIPTION_FILES, locate, read_json
from jaxcp.hf.rope import ROPE_KEYS, both_spellings, build_rope, check_settings, merge_settings
from jaxcp.models.spec import ModelSpec

# Fields that can't change a training step: bookkeeping, settings for generation, and notes left by other tools.
_INERT = re.compile(
    r"""_.* | .*_version | .*_token_id | unsloth.* | transformers\.js_config | is_llama_config | name_or_path
    | model_type | architectures | (torch_)?dtype | pretraining_tp | gradient_checkpointing | attn_implementation
    | use_cache | return_dict | output_(attentions|hidden_states|scores|past) | chunk_size_feed_forward
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | tokenizer_class
    | prefix | tie_encoder_decoder | is_decoder | max_sequence_length | model_max_length | cache_implementation
    | (max|min)_(length|new_tokens) | do_sample | temperature | top_[kp] | typical_p | early_stopping
    | num_(beams|beam_groups|return_sequences) | (length|repetition|diversity)_penalty | (encoder_)?no_repeat_ngram_size
    | bad_words_ids | (begin_)?suppress_tokens""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class ModelSource:
    name: str | None  # `model.path`; None from scratch
    folder: Path | None
    fields: dict[str, Any]  # the config.json to save
    spec: ModelSpec


def open_source(config: ModelConfig) -> ModelSource:
    """Read and check the model's description. No weights are downloaded or read."""
    folder = None if config.path is None else locate("model.path", config.path, DESCRIPTION_FILES)
    if folder is not None and (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        raise UserError(f"model.path is an adapter. Set it to the base model, and model.lora.path={config.path}.")
    own = {} if folder is None else read_json(folder / "config.json")
    try:
        fields, spec = describe(own, config.config)
    except UserError as error:
        places = [f"the config.json of {config.path}"] * (folder is not None) + ["model.config"] * bool(config.config)
        raise UserError(f"In {' with '.join(places)}: {error}.") from None
    return ModelSource(config.path, folder, fields, spec)


def describe(own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], ModelSpec]:
    fields = {key: value for key, value in (own | overrides).items() if key not in ROPE_KEYS}
    family = _family(fields)
    _refuse_unknown(fields, family)
    try:
        parsed = family.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise UserError(str(first["ctx"]["error"])) from None
        key, need = first["loc"][0], first["msg"].replace("Input should", "It must")
        raise UserError(f"{key} is {brief(first['input'])}. {need}: to override it, set model.config.{key}") from None
    rope = merge_settings(own, overrides)
    check_settings(rope)
    # A null that only switches an option off is left out: transformers acts on some keys by their mere presence.
    fields = {key: value for key, value in fields.items() if value is not None or key.endswith("_token_id")}
    fields |= parsed.model_dump(exclude_unset=True) | both_spellings(rope, parsed.max_position_embeddings)
    spec = parsed.spec(build_rope(fields["rope_parameters"]))
    if fields.get("layer_types") is None:
        fields.pop("layer_types", None)
    # Some families' classes in transformers take no null for these.
    sizes = {"head_dim": spec.mixer.head_dim, "num_key_value_heads": spec.mixer.kv_heads, "attention_dropout": 0.0}
    return fields | sizes | {"architectures": [family.architecture]}, spec


def _family(fields: dict[str, Any]) -> type[Family]:
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        named = f" ({brief(fields['architectures'])})" if fields.get("architectures") else ""
        raise UserError(f"model_type is {brief(kind)}{named}. The supported ones are {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    if fields.get("architectures") not in (None, [], [family.architecture]):
        raise UserError(
            f"architectures is {brief(fields['architectures'])}. Of {kind}, only {family.architecture} trains"
        )
    return family


def _refuse_unknown(fields: dict[str, Any], family: type[Family]) -> None:
    for key, value in fields.items():
        switched_off = value is None or value is False or value == {}
        if key not in family.model_fields and not _INERT.fullmatch(key) and not switched_off:
            near = did_you_mean(key, [*family.model_fields, *ROPE_KEYS])
            raise UserError(
                f"{key} is {brief(value)}, and jaxcp knows no such option of {family.architecture}.{near} "
                f"If the model is the same without it, set model.config.{key}=null"
            )
