"""The speed of attention on one GPU and in a ring, beside cuDNN's public call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxcp
from jaxcp.cp.context import CPContext
from jaxcp.cp.make import context_without_kernels, with_kernels
from jaxcp.kernels.select import build_kernel
from jaxcp.kernels.workload import TOLERANCE
from jaxcp.runtime.sharding import partition_spec

from .common import (
    HALF,
    REHEARSAL,
    device,
    figure,
    has_cudnn,
    least_seconds,
    ranks,
    reporting_failure,
    row,
    verdict,
)
from .kernels import trial_of

HEADS, DIM = (1, 1, 1) if REHEARSAL else (32, 8, 8), 128
FULL_LENGTH = 64 if REHEARSAL else 2**17  # the ring and the targets are for this length alone
WHOLE, PACKED = "one document", "packed"


def run(case: str) -> None:
    length = int(case)
    rows = {WHOLE: np.arange(length), PACKED: _packed(length)}
    qkv = [jax.random.normal(jax.random.key(n), (1, length, heads, DIM), HALF) for n, heads in enumerate(HEADS)]
    wanted = {kind: _both_passes(_baseline, [x[:, _longest(rows[kind])] for x in qkv]) for kind in rows}
    jax.block_until_ready(wanted)
    baseline, seconds = least_seconds(partial(_both_passes, _baseline, qkv), 2), dict[tuple[str, int, str], float]()
    trials, ring = [trial_of("attention-128")], 2 if REHEARSAL else ranks()
    for name in ("triton", "cudnn") if has_cudnn() else ("triton",):
        for gpus in sorted({1, ring if length == FULL_LENGTH else 1}):
            with reporting_failure(name, gpus, f"{length:,}"):
                cp = context_without_kernels(jaxcp.make_mesh(dp=1, cp=gpus), length, "ring", None)
                cp = with_kernels(cp, (build_kernel("attention", name, device(), trials),))
                for kind, took, gap in _measure(cp, qkv, rows, wanted):
                    flops, one = 12 * int((rows[kind] + 1).sum()) * HEADS[0] * DIM, seconds.get((name, 1, kind))
                    speed = f"{took * 1e3:.1f}", f"{flops / took / gpus / 1e12:.0f}", f"{baseline / took:.2f}×"
                    efficiency = f"{one / took / gpus:.0%}" if one else ""
                    right = gap <= 2 * TOLERANCE[HALF]  # both sides are rounded
                    row(name, gpus, f"{length:,}", kind, *speed, efficiency, f"{gap:.0e}", verdict(right))
                    seconds |= {(name, gpus, kind): took} if right else {}
            if length == FULL_LENGTH:
                _report_targets(seconds, baseline, ring)


def _report_targets(seconds: dict[tuple[str, int, str], float], baseline: float, ring: int) -> None:
    """Those that have their figures by now."""
    tokens, alone = f"{FULL_LENGTH:,} tokens", seconds.get(("triton", 1, WHOLE))
    if alone:
        figure("attention", baseline / alone, tokens)
    if ring > 1 and alone and (together := seconds.get(("triton", ring, WHOLE))):
        figure("ring", alone / together / ring, f"{ring} GPUs, {tokens}", comparable=ring == 8)
    ours, theirs = (seconds.get((name, ring, PACKED)) for name in ("triton", "cudnn"))
    if ring > 1 and ours and theirs:
        figure("packed ring", theirs / ours, f"{ring} GPUs, {tokens}")


def _measure(
    cp: CPContext, qkv: Sequence[Array], rows: dict[str, np.ndarray], wanted: dict[str, list[Array]]
) -> Iterator[tuple[str, float, float]]:
    """(kind of row, seconds, difference). The tokens are sharded beforehand, as a model's are."""
    attend, unshard = partial(jaxcp.ring_attention, cp=cp, sharded=True), jax.jit(cp.unshard)
    by_token = jax.NamedSharding(cp.mesh, partition_spec("batch", "seq"))
    sharded = list(map(jax.jit(cp.shard), jax.device_put(list(qkv), by_token)))
    for kind, positions in rows.items():
        segments = np.cumsum(positions == 0, dtype=np.int32)[None]
        run = partial(_both_passes, attend, sharded, segment_ids=jnp.asarray(segments))
        found = (jax.device_put(unshard(x), device())[:, _longest(positions)] for x in run())
        gap = np.max([_difference(got, want) for got, want in zip(found, wanted[kind], strict=True)])
        yield kind, least_seconds(run, 2), float(gap)


@partial(jax.jit, static_argnums=0)
def _both_passes(attend: Callable[..., Array], qkv: list[Array], **options: Array) -> list[Array]:
    out, pullback = jax.vjp(partial(attend, **options), *qkv)
    return [out, *pullback(qkv[0])]


@jax.jit
def _difference(got: Array, want: Array) -> Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


def _baseline(*qkv: Array) -> Array:
    if REHEARSAL:
        return jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in qkv), is_causal=True).astype(HALF)
    return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")


def _packed(length: int) -> np.ndarray:
    """Positions. The documents' lengths are log-normal, with a sixteenth of the row as their median and σ 1.2."""
    sizes = np.random.default_rng(0).lognormal(np.log(length / 16), 1.2, size=100).astype(int) + 1
    return np.concatenate([np.arange(size) for size in sizes])[:length]


def _longest(positions: np.ndarray) -> slice:
    end = int(positions.argmax()) + 1
    return slice(end - int(positions.max()) - 1, end)
