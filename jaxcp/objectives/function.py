"""An objective that is a function of the labels' log-probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.cp.context import CPContext
from jaxcp.data.batch import OLD, Batch, Records, empty_batch
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import UserError, brief
from jaxcp.models.decoder import Output
from jaxcp.models.embedding import Head
from jaxcp.objectives.labels import Labels, Mean, part_of
from jaxcp.objectives.logprobs import TokenValues, token_logprobs
from jaxcp.objectives.objective import GAP, Losses, Objective, Sums

Means = Mean | list[Mean]
LossFunction = Callable[[Labels], Means | Mapping[str, Means]]
Counts = dict[str, list[jax.Array]]


@dataclass(frozen=True)
class FunctionObjective(Objective):
    """Log-probabilities are a number for each token, so each device gets those of its whole rows."""

    function: LossFunction
    columns: tuple[str, ...] = ()
    temperature: float = 1.0

    def divisors(self, batch: Batch, cp: CPContext) -> Counts:
        """The counts don't depend on the log-probabilities, and XLA leaves out the totals."""
        sums = jax.vmap(self.sums)(jnp.zeros(batch.shape), batch)
        return {name: [jnp.maximum(part.terms.sum(), 1) for part in parts] for name, parts in sums.items()}

    def losses(self, output: Output, head: Head, batch: Batch, cp: CPContext, divisors: Counts) -> Losses:
        logprobs = token_logprobs(output.hidden, head, cp.shard_replicated(batch.targets, IGNORE), self.temperature)
        logprobs, records = cp.unshard_replicated(logprobs), batch.records
        assert records is not None
        return self._more_metrics(logprobs, records) | {
            name: jnp.stack([part.total / count for part, count in zip(parts, divisors[name], strict=True)]).sum()
            for name, parts in self.sums(logprobs, batch).items()
        }

    def _more_metrics(self, logprobs: TokenValues, records: Records) -> Losses:
        return {}

    def sums(self, logprobs: TokenValues, batch: Batch) -> Sums:
        """The data's weights multiply the loss, and no metric."""
        records = batch.records
        assert records is not None
        labels = Labels(_at_labels(logprobs, records), records)
        return {
            name: [part_of(mean, labels, records.weights if name == "loss" else 1.0) for mean in means]
            for name, means in _named_means(self.function(labels)).items()
        }

    def metric_names(self) -> list[str]:
        """`loss` is one of them."""
        batch = empty_batch((1, 2), self.columns)
        return list(jax.eval_shape(self.sums, batch.loss_weights, batch))

    def require_independent_of_packing(self) -> None:
        """Three made-up records must add up to the same in one batch as they do one at a time.

        A function that fails this has reduced over an axis, as `x.mean()` does. Each mesh would change its result.
        """

        def add_up(logprobs: jax.Array, batch: Batch) -> tuple[jax.Array, Sums]:
            sums = self.sums(logprobs, batch)
            return jnp.stack([part.total for part in sums["loss"]]).sum(), sums

        @jax.jit
        def outcome(logprobs: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
            gradient, sums = jax.grad(add_up, has_aux=True)(logprobs, batch)
            squares = jnp.where(batch.targets != IGNORE, gradient**2, 0).sum()
            return squares, jnp.stack(jax.tree.leaves(sums))

        def adds_up(flags: bool) -> bool:
            trials = (self._trial(records, flags) for records in ((1, 2, 3), (1,), (2,), (3,)))
            together, *alone = (np.hstack(outcome(*trial)) for trial in trials)
            return np.allclose(together, np.sum(alone, axis=0), rtol=1e-3, atol=1e-4, equal_nan=True)

        if not (adds_up(flags=False) and adds_up(flags=True)):
            raise UserError(
                "The loss function gives other results when records share a row or a batch, so the mesh and the "
                "packing would change them. Reduce only with sum_over_completion, mean_over_completion, "
                "sum_over_record and Mean. Compute statistics of a whole batch beforehand, as a column."
            )

    def _trial(self, records: tuple[int, ...], flags: bool) -> tuple[np.ndarray, Batch]:
        """Two records to a row, each with completions of 2 and 3 labels.

        The columns hold fractions, or with `flags` 0 and 1, since a loss may test them for equality.
        """
        completions, batch = np.array([0, 0, 1, 1, 1]), empty_batch((2, 12), self.columns)
        logprobs, own = np.zeros(batch.shape, np.float32), batch.records
        assert own is not None
        for place, number in enumerate(records):
            row, start = divmod(5 * place, 10)
            here, random = np.s_[row, start : start + 5], np.random.default_rng(number)
            batch.targets[here], logprobs[here] = 0, -random.random(5)
            own.places[here], own.weights[here], own.shares[here] = start + np.arange(5), 1, 1
            own.record_ids[here], own.completions[here] = number, completions
            own.completion_ids[here] = 2 * number + completions
            for column in own.columns.values():
                column[here] = random.random(5).round(0 if flags else 6)
        return logprobs, batch


@dataclass(frozen=True)
class OnPolicy(FunctionObjective):
    """For rollouts that the model has just sampled. Their number of rows varies, so a batch ends in empty ones."""

    all_count: bool = False  # whether a rollout with no advantage adds to the gradient or to a metric

    def needed_microbatches(self, batch: Batch) -> jax.Array:
        assert batch.records is not None
        counts = (batch.records.places >= 0) & (self.all_count | (batch.records.columns["advantages"] != 0))
        return jnp.where(counts.any((1, 2)), jnp.arange(batch.shape[0]) + 1, 0).max()

    def _more_metrics(self, logprobs: TokenValues, records: Records) -> Losses:
        own = records.columns.get(OLD, _at_labels(jax.lax.stop_gradient(logprobs), records))
        gaps = jnp.abs(own - records.columns["logprobs"])
        return {GAP: jnp.where((records.places >= 0) & ~jnp.isnan(records.columns["logprobs"]), gaps, 0).max()}


def _at_labels(logprobs: TokenValues, records: Records) -> jax.Array:
    return jnp.where(records.places >= 0, jnp.take_along_axis(logprobs, jnp.maximum(records.places, 0), axis=1), 0)


def _named_means(returned: Any) -> dict[str, list[Mean]]:
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    listed = {name: list(means) if isinstance(means, list | tuple) else [means] for name, means in named.items()}
    are_means = all(means and all(isinstance(mean, Mean) for mean in means) for means in listed.values())
    if not (are_means and "loss" in listed and all(isinstance(name, str) for name in listed)):
        found = {name: [type(mean).__name__ for mean in means] for name, means in listed.items()}
        raise UserError(
            f"The loss function returned {brief(found)}. It must return a jaxcp.Mean, a list of them to add up, or a "
            'dict that has such a "loss" and any metrics.'
        )
    return listed
