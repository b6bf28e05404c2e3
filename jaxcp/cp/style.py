"""What the styles of context parallelism share."""

from dataclasses import dataclass
from typing import Protocol

import jax

from jaxcp.errors import UserError
from jaxcp.kernels.attention.interface import Gradients, Kernel, Keys, Partial, PerQuery, Problem, Queries
from jaxcp.kernels.attention.latent import ExpandingKernel, LatentQueries, expand
from jaxcp.kernels.attention.mask import Mask


class Style(Protocol):
    """Attention as one device runs it inside `shard_map`: its own tokens in, and its own results out.

    `ranges` count in the order of the text. Sums are float32, and the caller rounds each result to its type once.
    `q` may be `LatentQueries`, and then `k` and `v` are the latents and the rotated keys.
    """

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> Partial: ...

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Mask, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients: ...


@dataclass(frozen=True)
class LayerAttention:
    """One layer's constants, and the kernels that it may use, the fastest first."""

    kernels: tuple[Kernel, ...]
    scale: float
    window: int | None

    def kernel(self, q: Queries, k: Keys, v: Keys, ring: int = 1) -> Kernel | ExpandingKernel:
        if not isinstance(q, LatentQueries):
            return kernel_for(self.kernels, Problem.of(q, k, v, self.window, ring))
        k, v = jax.eval_shape(expand, q, k, v)
        return ExpandingKernel(kernel_for(self.kernels, Problem.of(q, k, v, self.window, ring)))


def kernel_for(kernels: tuple[Kernel, ...], problem: Problem) -> Kernel:
    """The first that can do it."""
    for kernel in kernels:
        if (reason := kernel.unsupported_reason(problem)) is None:
            return kernel
    raise UserError(f"The {kernel.name} attention kernel {reason}. Ask for 'auto' or 'xla'.")
