"""All-gather attention: queries stay, and every device gets the whole row's keys and values for one layer at a time."""

import jax
from jaxtyping import Array

from jaxcp.cp.style import Style
from jaxcp.kernels.base import Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges


class AllGather(Style):
    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> tuple[Queries, PerQuery]:
        return self.kernel.forward(q, self._gather(k), self._gather(v), ranges, self.scale)

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]:
        dq, dk, dv = self.kernel.backward(q, self._gather(k), self._gather(v), ranges, self.scale, dout, lse, delta)
        return dq, self._sum_home(dk), self._sum_home(dv)

    def _gather(self, x: Array) -> Array:
        return self.in_text_order(jax.lax.all_gather(x, self.axis, axis=1, tiled=True))

    def _sum_home(self, x: Array) -> Array:
        return jax.lax.psum_scatter(self.in_dealt_order(x), self.axis, scatter_dimension=1, tiled=True)
