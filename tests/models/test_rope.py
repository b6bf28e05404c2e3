import copy

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.hf.config.description import describe
from jaxcp.models.mixers.rope import Rope
from tests.support import TINY, reference_libraries

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
SETTINGS = {
    "unset": {},
    "old default": {"rope_theta": 500000, "rope_scaling": None},
    "old linear": {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "old llama3": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"} | LLAMA3},
    "new llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3},
    "new yarn": {"rope_parameters": YARN | {"rope_theta": 1e6}},
    "yarn from the model's positions": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "yarn with its factor implied": {"rope_scaling": YARN | {"factor": None}},
    "yarn with an attention factor": {"rope_scaling": YARN | {"attention_factor": 1.3, "truncate": False}},
    "yarn with an mscale of 0": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.0}},
    "yarn with mscale": {
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16, "beta_slow": 2}
    },
}


def reference_rotary(fields):
    _, transformers = reference_libraries()
    config = transformers.LlamaConfig(**copy.deepcopy(fields))
    return transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_each_type_and_spelling_has_the_values_of_transformers_and_is_saved_so(settings):
    fields = TINY | {"head_dim": 64} | settings

    saved, spec = describe(fields, {})

    old_spelling = {key: value for key, value in saved.items() if key != "rope_parameters"}
    for written in (fields, saved, old_spelling):
        reference = reference_rotary(written)
        np.testing.assert_allclose(spec.attentions[0].rope.frequencies(64), reference.inv_freq, rtol=3e-7)
        assert spec.attentions[0].rope.magnitude() == pytest.approx(reference.attention_scaling)


def test_angles_are_float32_up_to_a_million_even_for_bfloat16():
    positions = np.array([[255, 257, 4097, 1_000_001]])

    turned = Rope(10000.0).rotation(jnp.asarray(positions), 2).apply(jnp.ones((1, 4, 1, 2), jnp.bfloat16))

    want = np.stack([np.cos(positions) - np.sin(positions), np.cos(positions) + np.sin(positions)], -1)
    assert turned.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(turned[:, :, 0]), want, atol=2**-8)
