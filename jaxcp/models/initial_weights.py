"""The values that a model from scratch, or a new adapter, starts with."""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import ParameterSpec, Weight, Weights, is_trainable, map_weights, with_weights


def initialize(model: Decoder, seed: int, zeros: bool = True) -> Decoder:
    """A copy in which the trainable weights that lacked values have their first. The mesh doesn't affect those."""
    empty = nnx.state(model, nnx.All(is_trainable, _has_no_values))

    def value(key: Array, path: str, spec: ParameterSpec) -> Array:
        if spec.init == "ones" or (zeros and spec.init == "zeros"):
            return spec.store(jnp.full(spec.full_shape, spec.init == "ones", jnp.float32))
        key = jax.random.fold_in(key, _stream(path))
        if callable(spec.init):
            return spec.store(spec.init(key, spec.full_shape))
        values = jax.random.normal(key, spec.full_shape) * model.spec.init_std
        if path == "embedding" and model.spec.pad_id is not None:
            values = values.at[model.spec.pad_id].set(0)
        return spec.store(values)

    def draw(key: Array) -> Weights:
        return map_weights(partial(value, key), empty)

    shardings = map_weights(lambda _, spec: spec.sharding, empty)
    model = with_weights(model, jax.jit(draw, out_shardings=shardings)(jax.random.key(seed)))
    for table, rows in ((model.embedding, model.embedding_rows), (model.head, model.head_rows)):
        if rows is not None:
            rows.copy_from(table)
    return model


def _has_no_values(_: object, weight: Weight) -> bool:
    return isinstance(weight.get_raw_value(), jax.ShapeDtypeStruct)


def _stream(path: str) -> int:
    """A weight's own random numbers. What is hashed must stay, so that a seed gives one model in every release."""
    name = path.replace("layers.0.", "layers.").replace(".o.", ".out.").replace("vision.", "tower.")
    return zlib.crc32(name.encode())
