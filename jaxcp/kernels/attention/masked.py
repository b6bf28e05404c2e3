"""A kernel applied to a whole mask, which has one range for each query, or two where prompts are shared."""

from dataclasses import dataclass
from typing import Any

from jaxcp.kernels.attention.interface import (
    NO_SUMS,
    Gradients,
    Kernel,
    Keys,
    Partial,
    PerQuery,
    Queries,
    Sums,
    nothing_seen,
)
from jaxcp.kernels.attention.mask import Mask, Ranges


@dataclass(frozen=True)
class MaskedKernel:
    """With two ranges it calls the kernel twice, and the results merge as those of two hops do."""

    kernel: Kernel

    def nothing_seen(self, q: Any, v: Keys) -> Partial:
        return nothing_seen(q, v)

    def forward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float,
        *, window: int | None = None, into: Partial | None = None,
    ) -> Partial:  # fmt: skip
        if isinstance(mask, Ranges):
            return self.kernel.forward(q, k, v, mask, scale, window=window, into=into)
        own = self.kernel.forward(q, k, v, mask.own, scale, window=window, into=into)
        return self.kernel.for_any_ranges.forward(q, k, v, mask.prompt, scale, into=own)

    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, window: int | None = None, into: Sums = NO_SUMS,
    ) -> Gradients:  # fmt: skip
        if isinstance(mask, Ranges):
            return self.kernel.backward(q, k, v, mask, scale, dout, lse, delta, window=window, into=into)
        own = self.kernel.backward(q, k, v, mask.own, scale, dout, lse, delta, window=window, into=into)
        return self.kernel.for_any_ranges.backward(q, k, v, mask.prompt, scale, dout, lse, delta, into=own)
