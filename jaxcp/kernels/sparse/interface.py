"""What every kernel for sparse attention offers. All heads share the keys, whose first features are the values."""

from typing import ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from jaxcp.kernels.attention.interface import Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges

SharedKeys = Float[Array, "batch keys dim"]
Chosen = Int[Array, "batch queries top_k"]  # numbers of keys, in any order, and then NONE
Matrices = Float[Array, "side side batch seq"]  # float32
NONE = -1  # where a query has fewer keys to choose from


class Selection(NamedTuple):
    """The keys that each query attends to. None is in two of these."""

    ranges: tuple[Ranges, ...] = ()
    chosen: Chosen | None = None


class SparseKernel(Protocol):
    name: ClassVar[str]

    def choose(
        self, q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...], top_k: int
    ) -> Chosen:
        """Each query's best candidates, by the sum over heads of weight × ReLU(q · key). Of equals, the first wins."""

    def forward(self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int) -> Partial:
        """The output, in the type of `q`, and the float32 `lse`: 0 and `NO_KEYS` for a query with no keys."""

    def backward(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float,
        dout: Queries, lse: PerQuery, delta: PerQuery,
    ) -> tuple[Queries, SharedKeys]:  # fmt: skip
        """dq in the type of `q`, and the keys' gradient in float32."""

    def balance(self, matrices: Matrices, rounds: int, eps: float) -> Matrices:
        """Sinkhorn's iterations, for the hyper-connections round DeepSeek-V4's sparse layers. It has a gradient.

        Each round divides the rows by their sums plus `eps`, and then the columns.
        """
