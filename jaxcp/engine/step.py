"""What the engine compiles: one training step, and the evaluation of one batch."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from jaxcp.cp.branches import Branches
from jaxcp.cp.context import CPContext
from jaxcp.data.batch import NO_TREES, PADDING, Batch, TreeShape, abstract_batch, abstract_images
from jaxcp.engine.flops import Work, count_work, patch_pairs_work
from jaxcp.engine.images import encode, with_images
from jaxcp.engine.optimizer import Optimizer, TrainState, steps_taken
from jaxcp.kernels.attention.mask import document_offsets
from jaxcp.models.adapters.dropout import token_seeds
from jaxcp.models.decoder import Context, Decoder, Inputs, Output
from jaxcp.models.decoder_layer import ExecutionConfig
from jaxcp.models.spec import VisionSpec
from jaxcp.models.weights import Weights, map_weights, trainable, with_weights
from jaxcp.objectives.logprobs import Scalar, logprobs_and_predictions
from jaxcp.objectives.objective import GAP, Losses, Objective, Sums
from jaxcp.runtime.flags import step_options
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import constrain, partition_spec

_Inputs = tuple[Batch, Array | None]  # a microbatch, and its tokens' seeds for dropout
NEEDED_MICROBATCHES = "needed_microbatches"  # names their loop in the compiled program

_Found = tuple[Losses, Weights]


class StepResult(NamedTuple):
    loss: Scalar
    grad_norm: Scalar
    work: Work
    metrics: Losses  # the objective's own


class Scores(NamedTuple):
    """For each token, of the one after it. The first two are 0 where there is no label."""

    logprobs: Float[Any, "batch seq"]
    predictions: Int[Any, "batch seq"]
    targets: Int[Any, "batch seq"]
    loss_weights: Float[Any, "batch seq"]
    position_ids: Int[Any, "batch seq"]
    counts: Int[Any, "batch seq"]  # how many sequences have the label. `loss_weights` is their sum


@dataclass(frozen=True, eq=False)  # hashed by identity, as a static argument
class StepFunctions:
    """Batches are [microbatch, row, token] in training and [row, token] in evaluation.

    Their rows go over `dp`. Each row is whole, and the same on every `cp` and `tp` peer.
    """

    cp: CPContext
    execution: ExecutionConfig
    objective: Objective
    optimizer: Optimizer
    has_dropout: bool = False
    patches: CPContext | None = None  # for the vision encoder, if there are images
    vision: VisionSpec | None = None

    @property
    def mesh(self) -> Mesh:
        return self.cp.mesh

    def abstract_batch(self, *rows: int, trees: TreeShape = NO_TREES) -> Batch:
        sharding = NamedSharding(self.mesh, partition_spec(*(None,) * (len(rows) - 1), "batch", None))
        batch = abstract_batch((*rows, self.cp.seq_len), sharding, self.objective.columns, trees)
        if self.patches is None or self.vision is None:
            return batch
        slots = self.patches.seq_len // self.vision.merged
        return batch._replace(images=abstract_images(batch, slots, self.vision.token_bytes))

    def compile(self, model: Decoder, batch: Batch, tune: bool) -> jax.stages.Compiled:
        """`train`, from shapes alone. The program takes over the memory of the state that it is given."""
        state = self.optimizer.abstract_state(model)
        train = jax.jit(self.train, donate_argnums=0, out_shardings=(jax.tree.map(lambda x: x.sharding, state), None))
        lowered = train.lower(state, batch, jax.ShapeDtypeStruct((), jnp.float32))
        return lowered.compile(step_options(any_device(self.mesh), tune))

    def train(self, state: TrainState, batch: Batch, learning_rate: Scalar) -> tuple[TrainState, StepResult]:
        """Where the loss, a metric, the gradient or the rate is not finite, the state comes back as it was."""
        grads, result = self.backward(state, batch)
        finite = jnp.isfinite(jnp.stack([result.loss, result.grad_norm, learning_rate, *result.metrics.values()])).all()
        return self.optimizer.update(state, grads, learning_rate, apply=finite), result

    def backward(self, state: TrainState, batch: Batch) -> tuple[Weights, StepResult]:
        seeds = token_seeds(self.optimizer.config.seed, steps_taken(state), batch.shape) if self.has_dropout else None
        losses, grads = self.gradients(state.model, batch, seeds)
        work = count_work(batch, state.model.spec, patch_pairs_work(state.model))
        return grads, StepResult(losses.pop("loss"), optax.tree.norm(grads), work, losses)

    def evaluate(self, model: Decoder, batch: Batch) -> tuple[Scores, Sums]:
        """Both are whole on every device. The scores are in the order of the shards."""
        output, sharded = self.forward(model, batch)
        logprobs, predictions = logprobs_and_predictions(
            output.hidden, model.output, sharded.targets, self.objective.temperature
        )
        counts = self.cp.shard_replicated(batch.label_counts, 0)
        scores = Scores(logprobs, predictions, sharded.targets, sharded.loss_weights, sharded.position_ids, counts)
        sums = self.objective.sums(self.cp.unshard_replicated(logprobs), batch)
        return jax.tree.map(lambda x: constrain(x, self.mesh), (scores, sums))

    def forward(self, model: Decoder, batch: Batch, seeds: Array | None = None) -> tuple[Output, Batch]:
        inputs, sharded = self.inputs(model, batch, seeds)
        return model(inputs, Context(self.cp, self.execution)), sharded

    def inputs(self, model: Decoder, batch: Batch, seeds: Array | None = None) -> tuple[Inputs, Batch]:
        """Each `cp` rank keeps its own tokens. The second result has those, without records or a tree."""
        shard, images, tree = self.cp.shard_replicated, batch.images, batch.tree
        offsets, earlier = document_offsets(batch.segment_ids), tree.earlier if tree else ()
        batch = jax.tree.map(shard, batch._replace(records=None, images=None, tree=None), PADDING)
        own_seeds = None if seeds is None else shard(seeds, fill=0)[..., None]
        own_earlier = jax.tree.map(partial(shard, fill=0), earlier)
        inputs = Inputs(batch.input_ids, shard(offsets, fill=-1), batch.position_ids, own_earlier, own_seeds)
        if tree and model.spec.is_recurrent:
            forks = reduce(jnp.maximum, (ranges.end for ranges in earlier)) - 1
            inputs = inputs._replace(branches=Branches(offsets, forks, tree.forks))
        if images is not None and model.vision is not None and self.patches is not None:
            features = encode(model.vision, images, self.patches, self.execution, seeds)
            inputs = with_images(inputs, model, images, features, self.cp, self.patches)
        return inputs, batch

    def gradients(self, model: Decoder, batch: Batch, seeds: Array | None = None) -> _Found:
        """The step's loss and metrics, and the gradients of the trainable weights, summed over the microbatches."""
        weights, divisors = trainable(model), self.objective.divisors(batch, self.cp)

        def loss_of(weights: Weights, microbatch: Batch, seeds: Array | None) -> tuple[Scalar, Losses]:
            whole = with_weights(model, weights)
            output, _ = self.forward(whole, microbatch, seeds)
            losses = self.objective.losses(output, whole.output, microbatch, self.cp, divisors)
            return losses["loss"], losses

        def of_microbatch(inputs: _Inputs) -> _Found:
            grads, losses = jax.grad(loss_of, has_aux=True)(weights, *inputs)
            return losses, jax.lax.with_sharding_constraint(grads, map_weights(lambda _, spec: spec.sharding, weights))

        def accumulate(total: Weights, inputs: _Inputs) -> tuple[Weights, Losses]:
            losses, grads = of_microbatch(inputs)
            return optax.tree.add(total, grads), losses

        def accumulate_next(number: Array, sums: _Found) -> _Found:
            grads, losses = accumulate(sums[1], jax.tree.map(lambda x: x[number], (batch, seeds)))
            return {
                name: (jnp.maximum if name == GAP else jnp.add)(x, losses[name]) for name, x in sums[0].items()
            }, grads

        if (needed := self.objective.needed_microbatches(batch)) is not None:
            nothing = dict.fromkeys((*divisors, GAP), jnp.zeros(())), optax.tree.zeros_like(weights)
            with jax.named_scope(NEEDED_MICROBATCHES):
                return jax.lax.fori_loop(0, needed, accumulate_next, nothing)
        if batch.shape[0] == 1:  # a running sum would hold a second copy of the gradients
            return of_microbatch(jax.tree.map(lambda x: x[0], (batch, seeds)))
        grads, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(weights), (batch, seeds))
        return jax.tree.map(jnp.sum, losses), grads
