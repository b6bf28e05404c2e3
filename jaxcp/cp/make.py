"""Building a `CPContext`: first how the ranks share attention, and then the kernels, which the layout must suit."""

import itertools
from dataclasses import replace

import jax.numpy as jnp
from jax.sharding import AxisType, Mesh
from jax.typing import DTypeLike

from jaxcp.cp.context import STYLES, CPContext
from jaxcp.cp.layout import Layout, Stripes
from jaxcp.cp.ulysses import share_heads
from jaxcp.errors import UserError, brief
from jaxcp.kernels.attention.interface import Kernel, Problem
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.select import choose_kernels, try_attention
from jaxcp.kernels.trial import agree, is_described
from jaxcp.runtime.cache import cache_folder
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.mesh import AXES, any_device
from jaxcp.runtime.sharding import shard_count

_contexts = itertools.count()


def make_context(
    mesh: Mesh,
    seq_len: int,
    *,
    style: str = "ring",
    ulysses: int | None = None,
    attention: str = "auto",
    head_dim: int = 128,
    dtype: DTypeLike = jnp.bfloat16,
) -> CPContext:
    """The context for rows of `seq_len` tokens on `mesh`. Every process of the mesh must make the same call.

    Args:
        style: `ring`, `ulysses`, `hybrid` or `allgather`.
        ulysses: Under `hybrid`, the ranks in each Ulysses group. Defaults to the most that one host has.
        attention: The kernel: `auto`, `xla`, `triton` or `cudnn`.
        head_dim, dtype: What a GPU kernel is checked and timed with before it is chosen.
    """
    cp, device = context_without_kernels(mesh, seq_len, style, ulysses), any_device(mesh)
    kv_heads = cp.ulysses * shard_count(mesh, "heads")  # the caller's heads are not known yet
    problem = device_problem(cp, 1, 4 * kv_heads, kv_heads, head_dim, jnp.dtype(dtype).name, None)
    trials = try_attention(attention, device, problem, cache_folder() / "kernels")
    if trials and mesh.is_multi_process and not is_described(device):
        trials = agree(Cluster(f"context-{next(_contexts)}").gather(trials))
    return with_kernels(cp, choose_kernels("attention", attention, device, trials))


def context_without_kernels(
    mesh: Mesh, seq_len: int, style: str, ulysses: int | None, heads: int | None = None
) -> CPContext:
    """One that says what a kernel will be asked. Until `with_kernels`, it has the plain XLA one."""
    if style not in STYLES:
        raise UserError(f"The style is {brief(style)}. It must be one of {', '.join(STYLES)}.")
    if mesh.axis_names != AXES or set(mesh.axis_types) != {AxisType.Auto}:
        raise UserError(
            f"The mesh has the axes {mesh.axis_names} of types {mesh.axis_types}. "
            f"It needs {AXES}, all of type Auto: jaxcp.make_mesh builds one."
        )
    if seq_len < 1:
        raise UserError(f"seq_len is {seq_len}. It must be 1 or more.")
    ranks, kernel = mesh.shape[CPContext.axis], XlaKernel(tile=128)
    if ulysses is not None and (style != "hybrid" or ulysses < 1 or ranks % ulysses):
        raise UserError(
            f"ulysses is {ulysses} and the style is {style!r}. It is for 'hybrid', and must divide cp={ranks}."
        )
    group = ulysses or (default_group(mesh, heads) if style == "hybrid" else ranks if style == "ulysses" else 1)
    return CPContext(mesh, Layout.fit(seq_len, ranks, kernel.tile), kernel, style, group)


def with_kernels(cp: CPContext, kernels: tuple[Kernel, ...]) -> CPContext:
    """The best kernel decides the layout. Those after it are kept if they can work in that."""
    best, layout = kernels[0], Layout.fit(cp.layout.seq_len, cp.layout.ranks, kernels[0].tile)
    if cp.ring_ranks > 1 and best.needs_stripes:
        layout = Stripes.like(layout, cp.ulysses)
    spares = (kernel for kernel in kernels[1:] if best.needs_stripes or not kernel.needs_stripes)
    return replace(cp, layout=layout, kernel=best, spares=tuple(spares))


def device_problem(
    cp: CPContext, rows: int, heads: int, kv_heads: int, head_dim: int, dtype: str, window: int | None
) -> Problem:
    """What each device asks of its kernel, for `rows` rows in a `dp` group and a model with these heads."""
    tp, tokens = shard_count(cp.mesh, "heads"), cp.ulysses * cp.layout.local_len
    _, heads, kv_heads = share_heads(heads // tp, cp.whole_kv_heads(kv_heads) // tp, cp.ulysses)
    keys = cp.layout.padded_len if cp.style == "allgather" else tokens
    sizes = rows, tokens, keys, heads // cp.ulysses, kv_heads // cp.ulysses, head_dim, head_dim
    return Problem(*sizes, dtype, cp.short_window(window), cp.ring_ranks)


def default_group(mesh: Mesh, heads: int | None) -> int:
    """The most neighbouring `cp` ranks that lie on one host, and that divide a `tp` rank's query heads."""
    ranks, shared = mesh.shape[CPContext.axis], (heads or 0) // shard_count(mesh, "heads")
    sizes = (size for size in range(1, ranks + 1) if ranks % size == 0 and shared % size == 0)
    return max(size for size in sizes if size == 1 or on_one_host(mesh, size))


def on_one_host(mesh: Mesh, group: int) -> bool:
    """Whether each group of so many neighbouring `cp` ranks is. A host of GPUs may have a process for each."""
    device = any_device(mesh)
    key = "slice_index" if device.platform == "gpu" and not is_described(device) else "process_index"
    groups = mesh.devices.swapaxes(1, 2).reshape(-1, group)
    return all(len({getattr(each, key, each.process_index) for each in devices}) == 1 for devices in groups)
