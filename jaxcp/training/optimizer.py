"""The optimizer: an optax chain of clipping and AdamW, with `Trainer`'s rule for weight decay."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxcp.config.training import TrainConfig
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import Weights, map_weights, trainable, with_weights
from jaxcp.runtime.mesh import any_device

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm\d*($|\.)")


class TrainState(NamedTuple):
    model: Decoder
    opt_state: optax.OptState


def decays(name: str) -> bool:
    """Decay goes by a tensor's Hugging Face name, not by its rank."""
    return not _NO_DECAY.search(name.lower())


def moments(opt_state: optax.OptState) -> dict[str, Weights]:
    """The parts of the state that have a value for each trainable weight, by optax's names: AdamW's `mu` and `nu`."""
    parts = jax.tree.leaves_with_path(opt_state, is_leaf=_is_moment)
    return {path[-1].name: part for path, part in parts if _is_moment(part)}


def steps_taken(state: TrainState) -> Array:
    return optax.tree.get(state.opt_state, "count")


def _is_moment(part: object) -> bool:
    return isinstance(part, nnx.State)


@dataclass(frozen=True)
class Optimizer:
    config: TrainConfig

    def abstract_state(self, model: Decoder) -> TrainState:
        """Shapes and shardings only. Moments lie where their weights do, and counters on every device."""

        def placed(part: Any) -> Any:
            if _is_moment(part):
                return map_weights(lambda _, spec: spec.placeholder(), part)
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=NamedSharding(model.mesh, PartitionSpec()))

        opt_state = jax.eval_shape(self._chain(0).init, trainable(model))
        return TrainState(model, jax.tree.map(placed, opt_state, is_leaf=_is_moment))

    def start(self, model: Decoder) -> TrainState:
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state(model).opt_state)
        return TrainState(model, jax.jit(self._chain(0).init, out_shardings=shardings)(trainable(model)))

    def resume(self, model: Decoder, saved: dict[str, Weights], step: int) -> TrainState:
        """From the `moments` of a checkpoint. The rest of the state only counts steps."""

        def restored(path: Any, part: Any) -> Any:
            if _is_moment(part):
                return saved[path[-1].name]
            return jax.make_array_from_callback((), part.sharding, lambda _: np.array(step, part.dtype))

        abstract = self.abstract_state(model).opt_state
        return TrainState(model, jax.tree.map_with_path(restored, abstract, is_leaf=_is_moment))

    def update(self, state: TrainState, grads: Weights, learning_rate: Array, apply: Array) -> TrainState:
        """Where `apply` is false, the state comes back as it was."""
        chain, weights, opt_state = self._chain(learning_rate), trainable(state.model), state.opt_state
        updates, new_opt_state = chain.update(grads, opt_state, weights)
        weights = optax.tree.where(apply, optax.apply_updates(weights, updates), weights)
        if any_device(state.model.mesh).platform == "cpu":
            # There each result is a loop of its own, and all read the old moments, so XLA would copy those. Moving the
            # weights first lets it update the moments in place afterwards.
            weights, grads, opt_state = jax.lax.optimization_barrier((weights, grads, opt_state))
            _, new_opt_state = chain.update(grads, opt_state, weights)
        return TrainState(with_weights(state.model, weights), optax.tree.where(apply, new_opt_state, opt_state))

    def _chain(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        config = self.config
        clip = optax.stateless(self._clip) if config.max_grad_norm > 0 else optax.identity()
        betas = config.adam_beta1, config.adam_beta2
        adamw = optax.adamw(
            learning_rate, *betas, config.adam_epsilon, weight_decay=config.weight_decay, mask=_decay_mask
        )
        return optax.chain(clip, adamw)

    def _clip(self, grads: Any, _: Any) -> Any:
        """`optax.clip_by_global_norm`, but with the 1e-6 that torch adds to the norm."""
        return optax.tree.scale(jnp.minimum(self.config.max_grad_norm / (optax.tree.norm(grads) + 1e-6), 1), grads)


def _decay_mask(weights: Weights) -> Weights:
    return map_weights(lambda _, spec: decays(spec.name) and not (spec.buffer or spec.constant), weights)
