import json
from pathlib import Path

import pytest

from jaxcp import UserError
from jaxcp.config.load import load_config
from jaxcp.config.schema import ModelConfig
from jaxcp.hf.config.description import describe
from jaxcp.hf.families import FAMILIES
from jaxcp.hf.source import open_source
from jaxcp.models.mixers.rope import LinearRope, Rope
from tests.support import TINY, reference_libraries, tiny


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_defaults_are_those_of_transformers_and_all_that_it_writes_is_understood(family):
    _, transformers = reference_libraries()
    given = {"head_dim": 128} if family == "glm4_moe" else {}  # its default leaves an odd number of features to rotate
    written = transformers.AutoConfig.for_model(family, **given).to_dict()

    assert describe({"model_type": family} | given, {})[1] == describe(json.loads(json.dumps(written)), {})[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "gpt2.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout is 0.1"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"sliding_window": 8}, "sliding_window.*LlamaForCausalLM"),
        ({"hiden_size": 8}, "hiden_size.*hidden_size"),
        ({"is_causal": False}, "is_causal"),
        ({"use_softmax": False}, "use_softmax"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ({"head_dim": 3}, "head_dim"),
        (tiny("deepseek_v3", num_key_value_heads=3), "num_key_value_heads is 3"),
        (tiny("deepseek_v3", scoring_func="softmax"), "scoring_func"),
        (tiny("deepseek_v32", index_head_dim=2), "index_head_dim is 2"),
        (tiny("glm_moe_dsa", indexer_types=["shared", "full"]), "first layer"),
        (tiny("deepseek_v4", compress_ratios=[4]), "compress_ratios has 1"),
        (tiny("deepseek_v4", hc_mult=0), "hc_mult"),
        (tiny("deepseek_v4", output_router_logits=True), "output_router_logits"),
        ({"pad_token_id": 97}, "pad_token_id is 97"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.*yarn"),
        ({"rope_scaling": {"factor": 2}}, "factor.*default"),
        ({"rope_scaling": {"rope_type": "linear"}}, "needs factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": "2"}}, "factor='2'"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn'"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types has 1"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"model_type": "qwen3_moe", "num_local_experts": 4}, "num_experts_per_tok is 8, and there are 4"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}, "awq.*mxfp4"),
        ({"model_type": "qwen3_5"}, "From scratch, use qwen3_5_text"),
        ({"model_type": "qwen3_5_text", "head_dim": 12}, "partial_rotary_factor is 3"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads is 5"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "hybrid_override_pattern is 'MX'"),
        ({"model_type": "nemotron_h", "layers_block_type": ["conv"]}, "conv.*linear_attention"),
        ({"model_type": "nemotron_h"}, "num_hidden_layers is 2.*pattern"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, words):
    with pytest.raises(UserError, match=words):
        open_source(ModelConfig(config=TINY | change))


def test_bookkeeping_and_options_that_are_off_change_nothing():
    notes = {"_name_or_path": "x", "torch_dtype": "float16", "unsloth_fixed": True, "use_mrope": False, "odd": 1}
    assert describe(TINY | notes, {"odd": None})[1] == describe(TINY, {})[1]


@pytest.mark.parametrize("value", [False, None, {}, 3])
@pytest.mark.parametrize("key", ["tie_word_embedding", "eos_tokn_id", "_odd"])
def test_a_misspelt_override_is_refused_whatever_its_value(key, value):
    with pytest.raises(UserError, match=key):
        describe(TINY, {key: value})


def test_fields_that_only_servers_read_are_kept():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    served = {"dual_chunk_attention_config": {"chunk_size": 64}, "rope_scaling": rope | {"attn_factor": 0.8}}

    saved, spec = describe(TINY | served, {})

    assert spec == describe(TINY | {"rope_scaling": rope}, {})[1]
    assert saved["dual_chunk_attention_config"] == {"chunk_size": 64} and saved["rope_scaling"]["attn_factor"] == 0.8


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
        ({"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}, (4096, None)),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, (None, None)),
        ({"model_type": "qwen3", "sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}, (None, 8)),
    ],
)
def test_each_layer_has_its_window_and_keeps_it_when_saved(fields, windows):
    saved, spec = describe(TINY | fields, {})
    assert spec.layers == describe(saved, {})[1].layers
    assert tuple(layer.window for layer in spec.layers) == windows


@pytest.mark.parametrize(
    "source",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
    ],
)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_theta": 1e6}, LinearRope(1e6, 2)),
        ({"rope_parameters": {"rope_theta": 1e6}}, LinearRope(1e6, 2)),
        ({"rope_scaling": {"factor": 8}}, LinearRope(5e5, 8)),
        ({"rope_scaling": None}, Rope(5e5)),
    ],
)
def test_a_rope_override_in_either_spelling_changes_only_what_it_names(source, overrides, rope):
    assert describe(TINY | source, overrides)[1].attentions[0].rope == rope


def test_a_folder_that_is_missing_or_has_no_config_is_named(tmp_path):
    with pytest.raises(UserError, match=r"model\.path.*absent"):
        open_source(ModelConfig(path=str(tmp_path / "absent")))
    with pytest.raises(UserError, match=r"config\.json"):
        open_source(ModelConfig(path=str(tmp_path)))


def test_a_null_leaves_the_familys_default_as_transformers_will_read_it():
    overrides = {"rope_parameters": {"partial_rotary_factor": None}}
    assert describe({"model_type": "qwen3_5_text"}, overrides)[1].attentions[0].rotated_dim == 64


def test_an_override_wins_whichever_of_a_fields_names_it_uses():
    experts = describe(TINY | {"model_type": "qwen3_moe", "num_local_experts": 9}, {"num_experts": 11})[1]
    listed = TINY | {"model_type": "nemotron_h", "layers_block_type": ["mamba", "attention"]}

    assert experts.layers[0].feed_forward.router.experts == 11
    assert describe(listed, {})[0]["hybrid_override_pattern"] == "M*"
    assert len(describe(listed, {"hybrid_override_pattern": "M-M"})[1].layers) == 3


@pytest.mark.parametrize("recipe", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_recipes_shapes_mean_the_same_once_saved(recipe):
    fields, spec = describe({"model_type": "llama"} | load_config(recipe).model.config, {})
    assert describe(json.loads(json.dumps(fields)), {}) == (fields, spec)


def test_kimi_k2_is_saved_as_deepseek_v3_without_its_own_code():
    fields, spec = describe(tiny("deepseek_v3", model_type="kimi_k2", auto_map={"AutoModel": "theirs.Model"}), {})

    assert (fields, spec) == describe(tiny("deepseek_v3"), {})


@pytest.mark.parametrize(
    "sharing", [{"index_topk_freq": 3, "index_skip_topk_offset": 3}, {"index_topk_pattern": "FSFSSFF"}]
)
def test_the_layers_that_share_an_indexer_are_those_of_transformers(sharing):
    fields = {"model_type": "glm_moe_dsa", "num_hidden_layers": 7} | sharing

    want = reference_libraries()[1].AutoConfig.for_model(**fields).indexer_types

    assert ["full" if layer.mixer.indexer else "shared" for layer in describe(fields, {})[1].layers] == want


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"rope_scaling": {"factor": 8.0}},
        {"compress_rope_theta": 500.0},
        {"rope_parameters": {"compress": {"factor": 4.0}}},
    ],
)
def test_deepseek_v4s_two_ropes_mean_the_same_to_transformers_once_saved(nested, overrides):
    _, transformers = reference_libraries()
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    both = {"main": {"rope_type": "default", "rope_theta": 70.0}, "compress": yarn | {"rope_theta": 900.0}}
    flat = {"rope_theta": 70.0, "compress_rope_theta": 900.0, "rope_scaling": yarn}
    own = tiny("deepseek_v4", compress_ratios=[0, 4], **({"rope_parameters": both} if nested else flat))

    fields, spec = describe(own, overrides)

    plain, scaled = (layer.mixer.rope for layer in spec.layers)
    assert (plain, scaled.theta) == (Rope(70.0), overrides.get("compress_rope_theta", 900))
    assert scaled.factor == overrides.get("rope_scaling", yarn)["factor"] and (scaled.magnitude() > 1) == nested
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    theirs = transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4RotaryEmbedding(config)
    for kind, rope in (("main", plain), ("compress", scaled)):
        assert rope.frequencies(4) == pytest.approx(getattr(theirs, f"{kind}_inv_freq").numpy())
        assert rope.magnitude() == pytest.approx(getattr(theirs, f"{kind}_attention_scaling"))
    assert describe(json.loads(json.dumps(fields)), {})[1] == spec
