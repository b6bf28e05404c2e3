"""The optimizer: an optax chain of clipping and AdamW or Muon, with `Trainer`'s rule for weight decay.

The chain is given whole weights, however they are sharded, and its state may hold arrays of any shape.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxcp.config.training import TrainConfig
from jaxcp.engine.muon import is_hidden_matrix, scale_by_sharded_muon
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import ParameterSpec, Weight, Weights, map_weights, trainable, with_weights
from jaxcp.runtime.mesh import any_device

WEIGHTS = "weights"
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm\d*($|\.)")


class TrainState(NamedTuple):
    model: Decoder
    opt_state: optax.OptState


class StateArray(NamedTuple):
    """One of the arrays that training changes."""

    part: str  # `WEIGHTS`, or optax's name for that part of its state, such as `mu`
    key: str  # the Hugging Face name of the weight's first tensor; or, if it belongs to no weight, where it lies
    value: Any
    spec: ParameterSpec | None  # of the weight, if it has that shape

    @property
    def name(self) -> str:
        return f"{self.part}.{self.key}"

    @property
    def counts_steps(self) -> bool:
        return self.part == "count"


def map_state(function: Callable[[StateArray], Any], state: TrainState) -> TrainState:
    """The state with `function`'s result in place of each array that training changes."""

    def of_node(path: KeyPath, node: Any) -> Any:
        part = next((key.name for key in reversed(path) if isinstance(key, GetAttrKey)), WEIGHTS)
        if not isinstance(node, Weight):
            return function(StateArray(part, keystr(path, simple=True, separator="."), node, None))
        spec = node.spec
        return jax.tree.map(
            lambda x: function(StateArray(part, spec.names[0], x, spec if x.shape == spec.stored_shape else None)), node
        )

    weights, opt_state = jax.tree.map_with_path(
        of_node, (trainable(state.model), state.opt_state), is_leaf=lambda node: isinstance(node, Weight)
    )
    return TrainState(with_weights(state.model, weights), opt_state)


def state_arrays(state: TrainState) -> list[StateArray]:
    found: list[StateArray] = []
    map_state(lambda each: found.append(each) or each.value, state)  # type: ignore[func-returns-value]
    return found


def steps_taken(state: TrainState) -> Array:
    return optax.tree.get_all_with_path(state.opt_state, "count")[0][1]


def decays(name: str) -> bool:
    """Decay goes by a tensor's Hugging Face name, not by its rank."""
    return not _NO_DECAY.search(name.lower())


@dataclass(frozen=True)
class Optimizer:
    config: TrainConfig
    dtype: str = "float32"  # of Muon's matrix products

    def abstract_state(self, model: Decoder) -> TrainState:
        """Shapes and shardings only. What has a weight's shape lies where that does, and the rest on every device."""

        def placed(each: StateArray) -> jax.ShapeDtypeStruct:
            sharding = each.spec.sharding if each.spec else NamedSharding(model.mesh, PartitionSpec())
            return jax.ShapeDtypeStruct(each.value.shape, each.value.dtype, sharding=sharding)

        return map_state(placed, TrainState(model, jax.eval_shape(self._chain(0).init, trainable(model))))

    def start(self, model: Decoder) -> TrainState:
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state(model).opt_state)
        return TrainState(model, jax.jit(self._chain(0).init, out_shardings=shardings)(trainable(model)))

    def update(self, state: TrainState, grads: Weights, learning_rate: Array, apply: ArrayLike) -> TrainState:
        """Where `apply` is false, the state comes back as it was."""
        chain, before, opt_state = self._chain(learning_rate), trainable(state.model), state.opt_state
        updates, new_opt_state = chain.update(grads, opt_state, before)
        weights = optax.tree.where(apply, optax.apply_updates(before, updates), before)
        if any_device(state.model.mesh).platform == "cpu":
            # There each result is a loop of its own, and all read the old moments, so XLA would copy those. Moving the
            # weights first lets it update the moments in place afterwards.
            weights, grads, opt_state = jax.lax.optimization_barrier((weights, grads, opt_state))
            _, new_opt_state = chain.update(grads, opt_state, before)
        return TrainState(with_weights(state.model, weights), optax.tree.where(apply, new_opt_state, opt_state))

    def rule(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        config = self.config
        direction = optax.scale_by_adam(config.adam_beta1, config.adam_beta2, config.adam_epsilon)
        if config.optim == "muon":
            direction = optax.partition({"adam": direction, "muon": scale_by_sharded_muon(self.dtype)}, _labels)
        decay = optax.add_decayed_weights(config.weight_decay, _decay_mask)
        return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))

    def _chain(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        clip = optax.stateless(self._clip) if self.config.max_grad_norm > 0 else optax.identity()
        return optax.chain(clip, self.rule(learning_rate))

    def _clip(self, grads: Any, _: Any) -> Any:
        """`optax.clip_by_global_norm`, but with the 1e-6 that torch adds to the norm."""
        return optax.tree.scale(jnp.minimum(self.config.max_grad_norm / (optax.tree.norm(grads) + 1e-6), 1), grads)


def _labels(weights: Weights) -> Weights:
    return map_weights(lambda _, spec: "muon" if is_hidden_matrix(spec) else "adam", weights)


def _decay_mask(weights: Weights) -> Weights:
    return map_weights(lambda _, spec: decays(spec.name) and not (spec.buffer or spec.constant), weights)
