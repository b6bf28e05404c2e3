"""cuDNN's attention as a kernel over ranges.

cuDNN takes a list of documents, each a causal block of queries and keys, and a constant window. Its buffers and its
launch grow with that list's length, which is fixed when the step compiles, whatever the rows hold. So:

    ranges → causal blocks → the few longest go to cuDNN      most of the work, where documents are long
                           → the rest go to another kernel    which takes any ranges, and adds to the same sums

A hop of the ring consists of causal blocks only where tokens go to the ranks one at a time, in stripes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxcp.kernels.attention import cudnn_calls
from jaxcp.kernels.attention.cudnn_calls import Documents
from jaxcp.kernels.attention.interface import (
    NO_KEYS,
    NO_SUMS,
    Gradients,
    Kernel,
    Keys,
    Partial,
    PerQuery,
    Problem,
    Queries,
    Sums,
    merge,
    nothing_seen,
)
from jaxcp.kernels.attention.mask import Mask, Ranges

T = TypeVar("T")

_MOST_FEATURES = 256


@dataclass(frozen=True)
class CudnnKernel(Kernel):
    name = "cudnn"
    tile = 128
    needs_stripes = True
    rest: Kernel  # for the short documents
    documents: int = 4  # for each row. The others then have at most a sixteenth of the work of a row of one document
    # Of q in one call. The backward pass's workspace may take 8 bytes for each of them and each of a row's documents.
    most_elements: int = 2**27

    @property
    def in_small_pieces(self) -> "CudnnKernel":
        return replace(self, most_elements=1)

    @property
    def for_any_ranges(self) -> Kernel:
        return self.rest

    def unsupported_reason(self, problem: Problem) -> str | None:
        dim, window, ring = problem.key_dim, problem.window, problem.ring
        if problem.dtype not in ("bfloat16", "float16"):
            return f"does not take {problem.dtype}"
        if dim > _MOST_FEATURES or dim % 8:
            return f"takes heads of up to {_MOST_FEATURES} features in multiples of 8, and these have {dim}"
        if problem.value_dim != dim:
            return f"takes packed values only as wide as the keys, and these have {problem.value_dim} and {dim}"
        if problem.keys != problem.queries:
            return "needs as many keys as queries, which the allgather style does not give it"
        if window is not None and window % ring:
            return f"needs a window that the ring's {ring} ranks divide, and this one is {window}"
        if problem.queries < self.documents:
            return f"needs {self.documents} tokens of each row or more"
        if problem.batch * problem.queries * dim >= 2**31:
            return "counts a head's features in 32 bits, and these rows have too many"
        return self.rest.unsupported_reason(problem)

    def forward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float,
        *, window: int | None = None, into: Partial | None = None, rounded: bool = False,
    ) -> Partial:  # fmt: skip
        documents = longest_documents(_own(mask), window, len(q) * self.documents)
        document, place, taken = _locate(documents.first_query, documents.length, q)

        def some_heads(heads: _Heads, sums: Partial) -> Partial:
            out, stats = cudnn_calls.forward(heads.of(q), heads.of_keys(k), heads.of_keys(v), documents, scale, window)
            more = _written(out, taken), jnp.where(taken[..., None], stats[document, :, place], NO_KEYS)
            out, lse = merge(None if into is None else (heads.of(sums[0]), heads.of(sums[1])), more)
            return heads.put(sums[0], out), heads.put(sums[1], lse)

        out, lse = nothing_seen(q, v)
        sums = self._over_heads(some_heads, q, k, into or (out.astype(_type_of_sums(q, mask, rounded)), lse))
        return self.rest.forward(q, k, v, _without(mask, taken), scale, window=window, into=sums)

    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, window: int | None = None, into: Sums = NO_SUMS, rounded: bool = False,
    ) -> Gradients:  # fmt: skip
        documents = longest_documents(_own(mask), window, len(q) * self.documents)
        taken = _locate(documents.first_query, documents.length, q)[2]
        keys_taken = _locate(documents.first_key, documents.length, k)[2]

        def some_heads(heads: _Heads, sums: Gradients) -> Gradients:
            douts = heads.of(dout)
            saved = _by_document(heads.of(lse), documents), _output_with(heads.of(delta), douts), douts
            inputs = heads.of(q), heads.of_keys(k), heads.of_keys(v)
            dq, dk, dv = cudnn_calls.backward(*inputs, documents, scale, window, *saved)
            return (
                heads.put(sums[0], heads.of(sums[0]) + _written(dq, taken).astype(sums[0].dtype)),
                heads.add_to_keys(sums[1], _written(dk, keys_taken)),
                heads.add_to_keys(sums[2], _written(dv, keys_taken)),
            )

        zeros = jnp.zeros(q.shape, _type_of_sums(q, mask, rounded)), jnp.zeros(k.shape), jnp.zeros(v.shape)
        dq, dk, dv = (zero if old is None else old for zero, old in zip(zeros, into, strict=True))
        sums = self._over_heads(some_heads, q, k, (dq, dk, dv))
        return self.rest.backward(q, k, v, _without(mask, taken), scale, dout, lse, delta, window=window, into=sums)

    def _over_heads(self, step: Callable[["_Heads", T], T], q: Queries, k: Keys, sums: T) -> T:
        """A few heads at a time, which bounds cuDNN's workspace and keeps its offsets within 32 bits."""
        heads, group = q.shape[2], q.shape[2] // k.shape[2]
        even = [n for n in range(1, heads + 1) if heads % n == 0 and (n % group == 0 or group % n == 0)]
        count = max(n for n in even if n == 1 or q.size // heads * n <= self.most_elements)
        if count == heads:
            return step(_Heads(0, count, group), sums)
        return jax.lax.fori_loop(0, heads // count, lambda n, sums: step(_Heads(n * count, count, group), sums), sums)


@dataclass(frozen=True)
class _Heads:
    """Some neighbouring query heads: whole groups, or a part of one."""

    first: Array | int
    count: int
    group: int

    def of(self, x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.first, self.count, axis=2)

    def of_keys(self, x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.first // self.group, -(-self.count // self.group), axis=2)

    def put(self, x: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), self.first, axis=2)

    def add_to_keys(self, x: Array, more: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, self.of_keys(x) + more, self.first // self.group, axis=2)


def _own(mask: Mask) -> Ranges:
    return mask if isinstance(mask, Ranges) else mask.own


def _without(mask: Mask, taken: Bool[Array, "batch seq"]) -> Mask:
    """What is left for the other kernel. cuDNN takes only causal blocks, and so none of a tree's earlier ranges."""
    return mask.only(~taken) if isinstance(mask, Ranges) else mask._replace(own=mask.own.only(~taken))


def _type_of_sums(q: Queries, mask: Mask, rounded: bool) -> DTypeLike:
    """With one range, a query belongs to one kernel alone, so nothing is added to its rounded result."""
    return q.dtype if rounded and isinstance(mask, Ranges) else jnp.float32


def longest_documents(ranges: Ranges, window: int | None, count: int) -> Documents:
    """The `count` longest causal blocks in all the rows.

    A block's first query sees one key. Each later one sees the next key too, and loses what has left the window.
    """
    batch, tokens = ranges.start.shape
    row = jnp.arange(batch)[:, None] * tokens
    (start, end), index = ((bound + row).ravel() for bound in ranges), jnp.arange(batch * tokens)
    start_before, end_before = jnp.roll(start, 1), jnp.roll(end, 1)
    expected = start_before if window is None else jnp.maximum(start_before, end - window)
    follows = (index % tokens > 0) & (start_before < end_before) & (end == end_before + 1) & (start == expected)
    first = jax.lax.cummax(jnp.where(follows, 0, index))
    is_last = ~jnp.roll(follows, -1) & (end - start == 1)[first]
    length, last = jax.lax.top_k(jnp.where(is_last, index - first + 1, 0), count)
    first_query, length = jax.lax.sort_key_val(jnp.where(length > 0, first[last], len(index)), length)
    return Documents(first_query, start.at[first_query].get(mode="fill", fill_value=len(index)), length)


def _locate(
    first: Int[Array, " documents"], length: Int[Array, " documents"], x: Array
) -> tuple[Int[Array, "batch seq"], Int[Array, "batch seq"], Bool[Array, "batch seq"]]:
    """For each token of `x`: its document, its place in that, and whether it is in any."""
    index = jnp.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2])
    document = jnp.maximum((index[..., None] >= first[None, None]).sum(-1) - 1, 0)
    place = index - first[document]
    return document, place, (place >= 0) & (place < length[document])


def _written(x: Array, taken: Bool[Array, "batch seq"]) -> Array:
    return jnp.where(taken[..., None, None], x.astype(jnp.float32), 0)


def _by_document(lse: PerQuery, documents: Documents) -> cudnn_calls.Stats:
    place = jnp.arange(lse.shape[1])[None]
    gathered = lse.reshape(-1, lse.shape[2]).at[documents.first_query[:, None] + place].get(mode="clip")
    return jnp.where((place < documents.length[:, None])[..., None], gathered, 0).mT


def _output_with(delta: PerQuery, dout: Queries) -> Queries:
    """The backward pass uses `out` only for `delta = Σ dout · out`. This multiple of `dout` has that sum.

    So the real output need not be sent to the device that has its heads. `dout` may be too small to be squared.
    """
    wide = dout.astype(jnp.float32)
    peak = jnp.maximum(jnp.abs(wide).max(-1, keepdims=True), 1e-30)
    unit = wide / peak
    return (unit * (delta[..., None] / peak / jnp.maximum(jnp.square(unit).sum(-1, keepdims=True), 1))).astype(
        dout.dtype
    )
