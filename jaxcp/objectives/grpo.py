"""Group relative policy optimization."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxcp.objectives.function import Means
from jaxcp.objectives.labels import Labels, Mean, PerLabel, completion_lengths

_FARTHEST = 20  # of the reference's log-probability above the model's; from 88 on, the KL's value would overflow


class Correction(NamedTuple):
    """TRL's, for a sampler whose probabilities are not quite the trainer's."""

    mode: str
    least: float | None
    most: float | None

    def weights(self, labels: Labels, gap: PerLabel) -> tuple[PerLabel, dict[str, Means]]:
        by_sequence, least, most = self.mode.startswith("sequence"), self.least or 0, self.most or math.inf
        raw = jnp.exp(labels.sum_over_completion(gap) if by_sequence else gap)
        is_outside = (raw < least) | (raw > most)
        weights = jnp.where(is_outside, 0, raw) if self.mode.endswith("mask") else jnp.clip(raw, least, most)
        over: Literal["completions", "labels"] = "completions" if by_sequence else "labels"
        return weights, {
            "sampling/sampling_logp_difference/mean": Mean(abs(gap)),
            "sampling/importance_sampling_ratio/mean": Mean(weights, over),
            "sampling/frac_modified_importance_sampling_ratio": Mean(is_outside, over),
        }


def grpo_loss(
    labels: Labels, *, loss_type: str, epsilon: float, epsilon_high: float, delta: float, beta: float,
    by_sequence: bool, old_column: str | None, correction: Correction | None, max_new_tokens: int,
) -> dict[str, Means]:  # fmt: skip
    """Without `old_column`, and where that is NaN, the completions are taken to come from these very weights."""
    logprobs, advantages = labels.logprobs, labels["advantages"]
    old = stop_gradient(logprobs)
    if old_column is not None:
        old = jnp.where(jnp.isnan(labels[old_column]), old, labels[old_column])
    change = logprobs - old
    ratio = jnp.exp(labels.mean_over_completion(change) if by_sequence else change)
    if loss_type == "cispo":
        loss = -stop_gradient(jnp.minimum(ratio, epsilon_high)) * advantages * logprobs
        clipped = {"cispo_clip_ratio": (ratio > epsilon_high) & (advantages > 0)}
    else:
        capped, near = jnp.where(ratio > delta, delta, ratio), jnp.clip(ratio, 1 - epsilon, 1 + epsilon_high)
        loss = -jnp.where(capped * advantages <= near * advantages, capped, near) * advantages
        low, high = (capped < 1 - epsilon) & (advantages < 0), (capped > 1 + epsilon_high) & (advantages > 0)
        clipped = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    means: dict[str, Means] = {
        name: Mean(values, over="completions" if by_sequence else "labels") for name, values in clipped.items()
    }
    if correction:
        weights, metrics = correction.weights(labels, jnp.nan_to_num(old - labels["logprobs"]))
        loss, means = loss * weights, means | metrics
    if beta:
        kl = _kl(logprobs, labels.reference_logprobs, weight=jnp.minimum(jnp.exp(change), delta))
        loss, means["kl"] = loss + beta * kl, Mean(kl)
    if loss_type == "dr_grpo":  # each completion's sum, over a length that is the same for all
        loss *= completion_lengths(labels) / max_new_tokens
    return means | {"loss": Mean(loss, over="completions" if loss_type in ("grpo", "dr_grpo") else "labels")}


def _kl(logprobs: PerLabel, reference: PerLabel, weight: PerLabel) -> PerLabel:
    """`(exp(d) − d − 1) · weight`, whose gradient is `−d · weight` where the weight is the probability ratio.

    That gradient is given directly. Worked out by the chain rule, it is the difference of two terms of the size of
    `exp(d)`, and their rounding would swamp a step. Under a capped weight they would not cancel at all.
    """
    distance, weight = stop_gradient((reference - logprobs, weight))
    bounded = jnp.minimum(distance, _FARTHEST)
    return (jnp.expm1(bounded) - bounded - distance * (logprobs - stop_gradient(logprobs))) * weight
