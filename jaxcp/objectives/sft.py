"""Supervised fine-tuning: the weighted cross-entropy, averaged over the labels whose weight is not 0."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.cp.context import CPContext
from jaxcp.data.batch import Batch
from jaxcp.data.tokenized import IGNORE
from jaxcp.models.decoder import Output
from jaxcp.models.embedding import Head
from jaxcp.objectives.logprobs import cross_entropy
from jaxcp.objectives.objective import Losses, Objective
from jaxcp.runtime.sharding import mesh_axes, partition_spec

PerRow = Float[Array, " batch"]


@dataclass(frozen=True)
class SFT(Objective):
    average_across_devices: bool = True

    def divisors(self, batch: Batch, cp: CPContext) -> PerRow:
        """For each row of a microbatch, the count of the step's labels.

        The sum is over `dp` only. Peers along `cp` and `tp` still hold the same rows, and would count them again.
        """

        def on_device(counts: Array) -> Array:
            own, axes = counts.sum(), mesh_axes("batch")
            count = jax.lax.psum(own, axes) if self.average_across_devices else own * jax.lax.axis_size(axes)
            return jnp.full(counts.shape[1], jnp.maximum(count, 1).astype(jnp.float32))

        rows, out = partition_spec(None, "batch"), partition_spec("batch")
        return jax.shard_map(on_device, mesh=cp.mesh, in_specs=rows, out_specs=out)(batch.label_counts)

    def losses(self, output: Output, head: Head, batch: Batch, cp: CPContext, divisors: PerRow) -> Losses:
        scale = 1 / divisors
        targets, weights = cp.shard_replicated(batch.targets, IGNORE), cp.shard_replicated(batch.loss_weights, 0)
        loss = cross_entropy(output.hidden, head, targets, weights * scale[:, None])
        if output.balance_loss is not None:
            loss += (output.balance_loss * batch.label_counts.sum(-1) * scale).sum()
        return {"loss": loss}
