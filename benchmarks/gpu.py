"""Check and time every attention kernel on this machine's GPU, beside cuDNN, and time a whole training step.

    python benchmarks/gpu.py               prints Markdown tables; exits with 1 if a kernel is wrong
    python benchmarks/gpu.py --rehearse    tiny sizes on the CPU, with the fused kernel interpreted: tests this script

Attention has Llama-3.1-8B's heads, in bfloat16, forward and backward, on one GPU. cuDNN always attends the whole row
as one causal document. The step has that model's layer shapes and vocabulary, with `cp` over all GPUs.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from balance import packed_positions

from jaxcp import make_context, make_mesh, ring_attention
from jaxcp.config.load import load_config
from jaxcp.data.rows import Batch
from jaxcp.errors import one_line
from jaxcp.hf.source import open_source
from jaxcp.kernels.base import Kernel
from jaxcp.kernels.pallas import PallasKernel
from jaxcp.kernels.reference import TOLERANCE, kernel_errors
from jaxcp.kernels.select import fused_kernel
from jaxcp.kernels.xla import XlaKernel
from jaxcp.models.decoder import initialize
from jaxcp.runtime.gpus import peak_flops
from jaxcp.runtime.memory import gigabytes, peak_memory
from jaxcp.training.optimizer import AdamW
from jaxcp.training.setup import set_up

RECIPE = Path(__file__).parents[1] / "configs/llama-3.1-8b-128k.yaml"


@dataclass(frozen=True)
class Sizes:
    lengths: tuple[int, ...] = (2**13, 2**14, 2**15, 2**16, 2**17)
    heads: tuple[int, int] = (32, 8)
    checked_dims: tuple[int, ...] = (64, 128, 256)
    library: str = "cudnn"
    model: tuple[str, ...] = ()


TINY = ("hidden_size=64", "intermediate_size=64", "vocab_size=64")
REHEARSAL = Sizes((256,), (2, 1), (64,), "xla", tuple(f"model.config.{setting}" for setting in TINY))


def seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """The median, after one run that compiles and warms up."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


@contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    """On a small GPU the largest sizes run out of memory, and the other figures are still wanted."""
    try:
        yield
    except Exception as failure:
        print(f"FAILED: {what}: {one_line(failure)}", flush=True)


def check(kernels: list[Kernel], sizes: Sizes) -> list[Kernel]:
    """The kernels that are right."""
    print("| Kernel | Head size | Largest error against dense attention |\n|---|---|---|")
    wrong = []
    for kernel in kernels:
        for dim in sizes.checked_dims:
            error = np.nan
            with reporting_failure(kernel.name):
                error = np.max(list(kernel_errors(kernel, dim, jnp.bfloat16, group=4).values()))
            wrong += [] if error <= TOLERANCE["bfloat16"] else [kernel]
            print(f"| {kernel.name} | {dim} | {error:.1e} |", flush=True)
    return [kernel for kernel in kernels if kernel not in wrong]


@partial(jax.jit, static_argnums=0)
def both_passes(
    attention: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array
) -> object:
    out, pullback = jax.vjp(lambda *qkv: attention(*qkv, segment_ids=segments), q, k, v)
    return out, pullback(q)


def time_attention(kernels: list[Kernel], sizes: Sizes, length: int) -> bool:
    """Whether all results agree with the first one's on the same rows: cuDNN's if dense, the xla kernel's if packed."""

    def library(*qkv: jax.Array, segment_ids: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=sizes.library)

    heads, agree, baseline = (*sizes.heads, sizes.heads[1]), True, np.nan
    qkv = [jax.random.normal(jax.random.key(n), (1, length, heads[n], 128), jnp.bfloat16) for n in range(3)]
    cp = make_context(make_mesh(dp=1), length, attention="xla")
    ours = {kernel.name: partial(ring_attention, cp=replace(cp, kernel=kernel), dealt=True) for kernel in kernels}
    for rows, positions in (("dense", np.arange(length)), ("packed", packed_positions(length, seed=0))):
        segments, expected = jnp.asarray(np.cumsum(positions == 0)[None]), None
        for name, attention in (({f"{sizes.library} library": library} if rows == "dense" else {}) | ours).items():
            run = partial(both_passes, attention, *qkv, segments)
            with reporting_failure(f"{name} at {length:,} tokens"):
                took, results = seconds(run), [np.asarray(x, np.float32) for x in jax.tree.leaves(run())]
                baseline, expected = took if attention is library else baseline, expected or results
                gap = np.max(
                    [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected, strict=True)]
                )
                agree &= bool(gap <= 2 * TOLERANCE["bfloat16"])  # both sides are rounded
                flops = 12 * int((positions + 1).sum()) * heads[0] * 128 / took
                cells = f"{took * 1e3:.1f} | {flops / 1e12:.0f} | {baseline / took:.2f}× | {gap:.0e}"
                print(f"| {length:,} | {rows} | {name} | {cells} |", flush=True)
    return agree


def time_step(sizes: Sizes) -> None:
    """Four layers for each GPU, which is the whole model on eight."""
    gpus, length = jax.device_count(), sizes.lengths[-1]
    overrides = (
        f"model.path=null model.config.num_hidden_layers={min(32, 4 * gpus)} data.seq_len={length} mesh.cp={gpus}"
    )
    one_row = ("train.global_batch_size=1", "train.gradient_accumulation_steps=1")
    config = load_config(RECIPE, [*overrides.split(), *one_row, *sizes.model])
    setup = set_up(config, open_source(config.model), make_mesh(cp=gpus))
    program, state = setup.compile(), AdamW(config.train).start(initialize(setup.shapes, 0))
    ids = np.random.default_rng(0).integers(setup.source.spec.vocab, size=(1, length), dtype=np.int32)
    batch = setup.step.place_microbatches(Batch(ids, np.roll(ids, -1), np.arange(length, dtype=np.int32)[None]))
    results = []

    def step() -> object:
        nonlocal state
        state, result = program(state, batch, np.float32(1e-5))
        results.append(result)
        return result

    took = seconds(step)
    loss, _, work = jax.tree.map(lambda value: value.item(), results[-1])
    flops, peak = setup.model_flops(work) / took, peak_flops(setup.mesh, setup.config.model.dtype)
    print(
        f"\nA step of {len(setup.source.spec.layers)} layers and {length:,} tokens with cp={gpus}, "
        f"{setup.step.cp.kernel.name} kernel: {took:.2f} s, {flops / 1e12:.0f} TFLOP/s, "
        f"MFU {f'{flops / peak:.0%}' if peak else 'unknown'}, loss {loss:.2f}, "
        f"peak {gigabytes(peak_memory(setup.mesh) or np.nan)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if make_mesh().devices.flat[0].platform != "gpu" and not rehearse:
        parser.error("JAX finds no GPU. Install jaxcp with its extra cuda12 or cuda13, or pass --rehearse.")
    fused = PallasKernel(interpret=True) if rehearse else fused_kernel(jax.devices()[0])
    sizes, kernels = REHEARSAL if rehearse else Sizes(), [XlaKernel(tile=1024), fused]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    right = check(kernels, sizes)
    print(f"\n| Tokens | Rows | Kernel | ms | TFLOP/s | Speed of dense {sizes.library} | Gap in out, dq, dk, dv |")
    print("|---" * 7 + "|")
    agree = [time_attention(right, sizes, length) for length in sizes.lengths]
    with reporting_failure("the training step"):
        time_step(sizes)
    return int(right != kernels or not all(agree))


if __name__ == "__main__":
    sys.exit(main())
