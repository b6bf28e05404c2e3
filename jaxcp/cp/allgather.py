"""All-gather attention: queries stay, and every device gets the whole row's keys and values for one layer at a time."""

from dataclasses import dataclass

import jax
from jaxtyping import Array

from jaxcp.cp.layout import Layout
from jaxcp.cp.style import LayerAttention
from jaxcp.kernels.attention.interface import Gradients, Keys, Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Mask


@dataclass(frozen=True)
class AllGather:
    axis: str
    layout: Layout
    layer: LayerAttention

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> Partial:
        k, v = self._gather(k), self._gather(v)
        return self.layer.kernel(q, k, v).forward(q, k, v, ranges, self.layer.scale, rounded=True)

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Mask, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        k, v = self._gather(k), self._gather(v)
        kernel = self.layer.kernel(q, k, v)
        dq, dk, dv = kernel.backward(q, k, v, ranges, self.layer.scale, dout, lse, delta, rounded=True)
        return dq, self._sum_home(dk), self._sum_home(dv)

    def _gather(self, x: Array) -> Array:
        return self.layout.in_text_order(jax.lax.all_gather(x, self.axis, axis=1, tiled=True))

    def _sum_home(self, x: Array) -> Array:
        return jax.lax.psum_scatter(self.layout.in_shard_order(x), self.axis, scatter_dimension=1, tiled=True)
