"""What a loss function is given, and what it returns. DPO, GRPO and users' own losses are all written with these."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxcp.data.batch import REFERENCE, Records
from jaxcp.errors import UserError, brief
from jaxcp.kernels.attention.mask import document_offsets
from jaxcp.objectives.objective import Sum

PerLabel = Float[Array, "batch seq"]


@dataclass(frozen=True)
class Mean:
    """A mean over the whole step, whatever the mesh, the packing and the accumulation.

    Args:
        values: One for each label, in the shape of `Labels.logprobs`. What stands at other tokens is never read.
        over: `labels` counts each label alike. `completions` and `records` first average the labels of each of those.
        completion: Take only the completions with this number.
    """

    values: ArrayLike
    over: Literal["labels", "completions", "records"] = "labels"
    completion: int | None = None


class Labels:
    """The labels of some records. Every array has the same shape, with a place for each label.

    Work on them element by element, or with the methods here. Their axes mean nothing to a loss, since they depend on
    how records are packed.
    """

    def __init__(self, logprobs: PerLabel, records: Records) -> None:
        self.logprobs = logprobs  # under the model that is trained, in float32
        self._records, self._is_label, self._completion_ids = records, records.places >= 0, records.completion_ids

    def __getitem__(self, name: str) -> PerLabel:
        """A column of the data. A record's or a completion's value stands at each of its labels."""
        if name not in self._records.columns:
            raise UserError(f"The loss reads the column {brief(name)}. Add it to objective.columns.")
        return self._records.columns[name]

    @property
    def reference_logprobs(self) -> PerLabel:
        """Under the model that the run started from."""
        if REFERENCE not in self._records.columns:
            raise UserError("The loss reads reference_logprobs. Set objective.reference=true.")
        return self._records.columns[REFERENCE]

    @property
    def completion(self) -> Int[Array, "batch seq"]:
        """Which of its record's completions a label is in, from 0. In a pair, the chosen one is 0."""
        return self._records.completions

    def sum_over_completion(self, values: ArrayLike) -> PerLabel:
        """At each label, the sum over the labels of its completion."""
        return self._sum(values, self._completion_ids)

    def mean_over_completion(self, values: ArrayLike) -> PerLabel:
        return self.sum_over_completion(values) / jnp.maximum(self.sum_over_completion(1.0), 1)

    def sum_over_record(self, values: ArrayLike) -> PerLabel:
        """At each label, the sum over the labels of all its record's completions."""
        return self._sum(values, self._records.record_ids)

    def _sum(self, values: ArrayLike, ids: Array) -> PerLabel:
        """Other tokens give nothing and get nothing, so a NaN there reaches no label, forward or backward."""
        return self._only(self._is_label, segment_totals(self._only(self._is_label, values), ids))

    @staticmethod
    def _only(where: Bool[Array, "batch seq"], values: ArrayLike) -> PerLabel:
        return jnp.where(where, jnp.asarray(values, jnp.float32), 0)

    def _part_of(self, mean: Mean, weights: ArrayLike) -> Sum:
        if jnp.shape(mean.values) != self.logprobs.shape:
            raise UserError(
                f"A Mean has values of the shape {jnp.shape(mean.values)}. Give one for each label, in the shape of "
                "labels.logprobs: jaxcp does the averaging."
            )
        if isinstance(mean.completion, int) and mean.completion < 0:
            raise UserError(f"A Mean has completion={mean.completion}. Completions count from 0.")
        chosen = True if mean.completion is None else self.completion == mean.completion
        counted = self._is_label & chosen
        values = self._only(counted, mean.values) * weights
        if mean.over == "labels":
            return Sum(values.sum(), counted.sum())
        if mean.over not in ("completions", "records"):
            raise UserError(f"A Mean is over {brief(mean.over)}. Give labels, completions or records.")
        ids = self._records.record_ids if mean.over == "records" else self._completion_ids
        sizes = segment_totals(self._only(counted, 1.0), ids)
        # As in TRL, a completion counts even if all of it is masked.
        share = sizes > 0 if mean.over == "records" else self._records.shares * chosen
        units = jnp.where(document_offsets(ids) == 0, share, 0)
        values = values if mean.over == "records" else values * self._records.shares
        return Sum((values / jnp.maximum(sizes, 1)).sum(), units.sum())


def part_of(mean: Mean, labels: Labels, weights: ArrayLike = 1.0) -> Sum:
    """What these labels add to the mean. It is no method, so that `Labels` offers users only what they need."""
    return labels._part_of(mean, weights)


def completion_lengths(labels: Labels) -> PerLabel:
    """At each label, how many its whole completion has, in any rows."""
    shares = labels._records.shares
    return labels.sum_over_completion(1.0) / jnp.where(shares > 0, shares, 1)


@jax.custom_vjp
def segment_totals(values: PerLabel, ids: Int[Array, "batch seq"]) -> PerLabel:
    """At each token, the sum over its run of equal ids. Tokens with the id 0 are in none, and get 0.

    In round n, each token adds what the token 2ⁿ before it has gathered, if that is in its run. A run's last token
    then has the total. Unlike differences of a running sum, this rounds the same wherever the run lies in its row;
    and unlike a scatter, it adds in the same order each time on a GPU.
    """
    offsets, length = document_offsets(ids), ids.shape[1]

    def one_round(number: Array, sums: PerLabel) -> PerLabel:
        return sums + jnp.where(offsets >= 1 << number, jnp.roll(sums, 1 << number, axis=1), 0)

    sums = jax.lax.fori_loop(0, (length - 1).bit_length(), one_round, values)
    ends_here = jnp.where(ids != jnp.roll(ids, -1, axis=1), jnp.arange(length)[None], length - 1)
    last = jax.lax.cummin(ends_here, axis=1, reverse=True)
    return jnp.where(ids == 0, 0, jnp.take_along_axis(sums, last, axis=1))


# Each total depends equally on every token of its run, so the gradient is the same sum.
segment_totals.defvjp(
    lambda values, ids: (segment_totals(values, ids), ids), lambda ids, dtotals: (segment_totals(dtotals, ids), None)
)
