"""Group relative policy optimization."""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxcp.objectives.function import Means
from jaxcp.objectives.labels import Labels, Mean, PerLabel, completion_lengths

_FARTHEST = 20  # of the reference's log-probability above the model's; from 88 on, the KL's value would overflow


def grpo_loss(
    labels: Labels, *, loss_type: str, epsilon: float, epsilon_high: float, delta: float, beta: float,
    by_sequence: bool, on_policy: bool, max_new_tokens: int,
) -> dict[str, Means]:  # fmt: skip
    logprobs, advantages, sampled = labels.logprobs, labels["advantages"], labels["logprobs"]
    # Where the data has no `logprobs`, the column is NaN, and the sampler is taken to be this very model.
    change = logprobs - jnp.where(jnp.isnan(sampled) | on_policy, stop_gradient(logprobs), sampled)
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
