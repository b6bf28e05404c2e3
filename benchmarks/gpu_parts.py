"""The parts of gpu.py. `gpu_parts.py [--rehearse] SECTION PART` runs one, and prints its rows of a Markdown table.

A rehearsal runs on the CPU at tiny sizes. Pallas's kernels are interpreted, and cuDNN's is left out.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from balance import packed_positions
from jaxcp.kernels.attention.pallas import PallasKernel
from models import IMAGE_SIZES, TINY_FOR_GPUS, TOKEN_SIDE
from PIL import Image

import jaxcp
from jaxcp.commands.verify import TOLERANCES
from jaxcp.config.load import load_config
from jaxcp.cp.make import context_without_kernels, with_kernels
from jaxcp.data.batch import Batch
from jaxcp.errors import one_line
from jaxcp.hf.source import open_source
from jaxcp.kernels.attention.interface import Kernel
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.attention.reference import TOLERANCE, kernel_errors
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.base import relative_error
from jaxcp.kernels.experts.pallas import PallasExperts
from jaxcp.kernels.experts.reference import expert_errors
from jaxcp.kernels.recurrence.pallas import PallasRecurrence
from jaxcp.kernels.recurrence.reference import recurrence_errors
from jaxcp.kernels.sparse.interface import Selection
from jaxcp.kernels.sparse.pallas import PallasSparse
from jaxcp.kernels.sparse.reference import sparse_errors
from jaxcp.kernels.trial import is_lean, worst_of_variants
from jaxcp.models.activations import ClampedSwiGLU, SquaredReLU, SwiGLU
from jaxcp.models.first_values import initialize
from jaxcp.runtime.gpus import peak_flops
from jaxcp.runtime.memory import gigabytes, peak_memory
from jaxcp.training.setup import set_up

REHEARSAL = "--rehearse" in sys.argv
RECIPES = Path(__file__).parents[1] / "configs"
STEPS = {  # the recipe, and the tokens in a row
    "dense": ("llama-3.1-8b-128k", 2**17),
    "experts": ("qwen3-30b-a3b-256k", 2**15),
    "recurrent": ("qwen3.5-9b-256k", 2**15),
}
IN_FLOAT32_TOO = (
    "nemotron_h",
    "qwen3_5_moe_text",
    "mistral",
    "deepseek_v4",
)  # together they reach every Pallas program
NO_CUDNN = "left out: needs a GPU of compute capability 9.0 or more"


def row(*cells: object) -> None:
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)


def verdict(*errors_and_limits: tuple[float, float]) -> str:
    return "right" if all(error <= limit for error, limit in errors_and_limits) else "FAILED"


@contextmanager
def reporting_failure(*cells: object) -> Iterator[None]:
    """On a small GPU the largest sizes run out of memory, and the other figures are still wanted."""
    try:
        yield
    except Exception as failure:
        row(*cells, f"FAILED: {type(failure).__name__}: {one_line(failure)}")


def median_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """After one run that compiles and warms up."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def device() -> jax.Device:
    return jaxcp.make_mesh(dp=1).devices.flat[0]


def fused(kind: type) -> object:
    if REHEARSAL:
        return kind(interpret=True)
    return kind.on(device()) if kind is PallasSparse else kind(lean=is_lean(device()))


def has_cudnn() -> bool:
    return not REHEARSAL and float(device().compute_capability) >= 9


def attention_kernel(name: str) -> Kernel:
    if name == "cudnn":
        from jaxcp.kernels.attention.cudnn import CudnnKernel  # apart, since it leans on private parts of JAX

        return CudnnKernel(rest=fused(PallasKernel))
    return fused(PallasKernel) if name == "pallas" else XlaKernel(tile=1024)


def require_gpu(_: str) -> None:
    if device().platform != "gpu" and not REHEARSAL:
        sys.exit("JAX finds no GPU. Install jaxcp with its extra cuda12 or cuda13, or pass --rehearse.")


def machine(_: str) -> None:
    software = f"jaxcp {jaxcp.__version__}, jax {jax.__version__}, {' '.join(device().client.platform_version.split())}"
    if has_cudnn():
        from jaxcp.kernels.attention import cudnn_calls

        software += f", cuDNN {cudnn_calls.version()}"
    row(f"{jax.device_count()} × {device().device_kind}", getattr(device(), "compute_capability", "none"), software)


def kernel(name: str) -> None:
    if name == "cudnn" and not has_cudnn():
        return row(name, NO_CUDNN)
    device()
    kinds = {"experts": PallasExperts, "deltanet": PallasRecurrence, "mamba": PallasRecurrence, "sparse": PallasSparse}
    checked = fused(kinds[name]) if name in kinds else attention_kernel(name)
    for about, dtype, errors in kernel_cases(name)[: 1 if REHEARSAL else None]:
        with reporting_failure(name, f"{about}, {dtype}"):
            found = worst_of_variants(partial(errors, dtype=dtype), checked)
            error, allowed = np.max(list(found.values())), TOLERANCE[dtype]
            row(name, f"{about}, {dtype}", f"{error:.1e}", f"{allowed:.1e}", verdict((error, allowed)))


def kernel_cases(name: str) -> list[tuple[str, str, Callable[..., dict[str, float]]]]:
    """Each in bfloat16, at the published models' sizes, and the first in float32 too."""
    if name == "experts":
        cases = {
            "SwiGLU": partial(
                expert_errors, activation=SwiGLU(), width=64 if REHEARSAL else 2048, inner=768, bias=False
            ),
            "gpt-oss's": partial(
                expert_errors, activation=ClampedSwiGLU(1.702, 7.0), width=2880, inner=2880, bias=True
            ),
            "Nemotron's": partial(expert_errors, activation=SquaredReLU(), width=2688, inner=1856, bias=False),
        }
    elif name == "sparse":
        errors = partial(sparse_errors, index_dim=128, **({"heads": 2, "queries": 20} if REHEARSAL else {"heads": 64}))
        cases = {
            "DeepSeek-V4's": partial(errors, key_dim=512, value_dim=512),
            "GLM-5's": partial(errors, key_dim=576, value_dim=512),
            "GLM-5's with LoRA": partial(errors, key_dim=584, value_dim=520),
        }
    elif name in ("deltanet", "mamba"):
        sizes = {"value_dim": 128, "in_group": 2} if name == "deltanet" else {"value_dim": 64, "in_group": 8}
        errors = partial(recurrence_errors, delta_rule=name == "deltanet", **sizes)
        cases = {"keys of 128": partial(errors, key_dim=128)}
    else:
        errors = partial(kernel_errors, group=4)
        cases = {f"heads of {dim}": partial(errors, head_dim=dim) for dim in (128, 64, 256)}
        cases |= (
            {"keys of 192, values of 128": partial(errors, head_dim=192, value_dim=128)} if name == "pallas" else {}
        )
    found = [(about, "bfloat16", errors) for about, errors in cases.items()]
    return found if name == "cudnn" else [*found, (found[0][0], "float32", found[0][2])]


def family(name: str) -> None:
    """Through the command that users run. Kernels are asked for by name, so that a faulty one is an error."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, sees = Path(scratch), "vision_config" in TINY_FOR_GPUS[name]
        (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records(folder, sees)))
        config = {
            "output_dir": "run",
            "model": {"config": TINY_FOR_GPUS[name]},
            "mesh": {"dp": 1},
            "data": {"train": "rows.jsonl", "seq_len": 1024, "image_processor": IMAGE_SIZES if sees else {}},
            "train": {"global_batch_size": 2, "max_steps": 2, "save_strategy": "no", "overwrite_output_dir": True},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        _, wanted = train(folder, {"JAX_PLATFORMS": "cpu"})
        for dtype in ("bfloat16", "float32") if name in IN_FLOAT32_TOO and not REHEARSAL else ("bfloat16",):
            latent = name == "deepseek_v3"  # cuDNN takes no values that are narrower than the keys
            attention = "cudnn" if dtype == "bfloat16" and has_cudnn() and not latent else "pallas"
            kernels = [] if REHEARSAL else [f"model.attention={attention}", "model.layer_kernels=pallas"]
            with reporting_failure(name, dtype):
                used, found = train(folder, {}, f"model.dtype={dtype}", *kernels)
                gaps = {key: np.abs(found[key] / wanted[key] - 1).max() for key in wanted}
                checked = verdict(*((gap, TOLERANCES[dtype][key]) for key, gap in gaps.items()))
                row(name, dtype, used, *(f"{gap:.0e}" for gap in gaps.values()), checked)


def records(folder: Path, with_images: bool) -> Iterator[dict[str, list]]:
    """The longer ones may have an image, which is written to the folder. Token 0 stands for it."""
    random = np.random.default_rng(0)
    for number, length in enumerate((700, 3, 300, 130, 520, 41, 9, 260) * 2):
        ids, side = random.integers(1, 256, size=length), length // 60
        if not (with_images and side):
            yield {"input_ids": ids.tolist()}
            continue
        ids[5 : 5 + side**2] = 0
        pixels = random.integers(256, size=(side * TOKEN_SIDE, side * TOKEN_SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        yield {"input_ids": ids.tolist(), "images": [f"{number}.png"]}


def train(folder: Path, environment: dict[str, str], *overrides: str) -> tuple[str, dict[str, np.ndarray]]:
    """The kernels that the run names, and each step's loss and gradient norm."""
    command, environment = [sys.executable, "-m", "jaxcp.train", "run.yaml", *overrides], os.environ | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-200:])
    used = re.findall(r"^(attention|experts|recurrence|tower) .*?(\w+) kernel", done.stdout, re.MULTILINE)
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    numbers = {key: np.array([line[key] for line in lines if "loss" in line]) for key in ("loss", "grad_norm")}
    return ", ".join(f"{kind} {name}" for kind, name in used), numbers


@partial(jax.jit, static_argnums=0)
def both_passes(attend: Callable[..., jax.Array], qkv: list[jax.Array], **options: jax.Array) -> list[jax.Array]:
    out, pullback = jax.vjp(partial(attend, **options), *qkv)
    return [out, *pullback(qkv[0])]


def baseline(*qkv: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="xla" if REHEARSAL else "cudnn")


def packed(length: int) -> np.ndarray:
    """Positions. The documents are as long, for their row, as those of a typical row of 131,072 tokens."""
    starts = np.unique(np.flatnonzero(packed_positions(2**17, seed=0) == 0) * length // 2**17)
    return np.concatenate([np.arange(size) for size in np.diff(starts, append=length)])


def attention(name: str) -> None:
    if name == "cudnn" and not has_cudnn():
        return row(name, NO_CUDNN)
    mesh, heads = jaxcp.make_mesh(dp=1), (2, 1, 1) if REHEARSAL else (32, 8, 8)
    for length in (256,) if REHEARSAL else (2**17, 2**15, 2**13):
        cp = with_kernels(context_without_kernels(mesh, length, "ring", None), (attention_kernel(name),))
        ours = partial(jaxcp.ring_attention, cp=cp, sharded=True)
        qkv = [jax.random.normal(jax.random.key(n), (1, length, heads[n], 128), jnp.bfloat16) for n in range(3)]
        for kind, positions in (("one document", np.arange(length)), ("packed", packed(length))):
            with reporting_failure(name, f"{length:,}", kind):
                run = partial(both_passes, ours, qkv, segment_ids=jnp.asarray(np.cumsum(positions == 0)[None]))
                took, gap = median_seconds(run), difference_on_longest_document(run(), qkv, positions)
                speed = median_seconds(partial(both_passes, baseline, qkv), repeats=2) / took
                flops = 12 * int((positions + 1).sum()) * heads[0] * 128 / took
                cells = f"{took * 1e3:.1f}", f"{flops / 1e12:.0f}", f"{speed:.2f}×", f"{gap:.0e}"
                row(name, f"{length:,}", kind, *cells, verdict((gap, 2 * TOLERANCE["bfloat16"])))  # both are rounded


def difference_on_longest_document(results: list[jax.Array], qkv: list[jax.Array], positions: np.ndarray) -> float:
    """The largest relative one in the output and the gradients, from the baseline on that document alone."""
    end = positions.argmax() + 1
    document = slice(end - positions.max() - 1, end)
    wanted = both_passes(baseline, [x[:, document] for x in qkv])
    pairs = zip(results, wanted, strict=True)
    return float(np.max([relative_error(got[:, document], want.astype(jnp.float32)) for got, want in pairs]))


def sparse(name: str) -> None:
    queries, length, top_k, heads = (4, 64, 16, 2) if REHEARSAL else (2**12, 2**17, 2048, 64)
    kernel, ends = fused(PallasSparse), jnp.arange(length - queries, length)[None] + 1

    def random(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(shape[-1]), (1, *shape), jnp.bfloat16)

    index = random(queries, heads // 2, 128), random(queries, heads // 2).astype(jnp.float32), random(length, 128)
    choose = partial(jax.jit(kernel.choose, static_argnums=4), *index, (Ranges(0 * ends, ends),), top_k)
    given = random(queries, heads, 576), random(length, 576), Selection(chosen=choose()), 1 / 16
    forward = partial(jax.jit(kernel.forward, static_argnums=(3, 4)), *given, 512)
    out, lse = forward()
    backward = partial(jax.jit(kernel.backward, static_argnums=3), *given, out, lse, lse)
    attending = 2 * queries * top_k * heads * (576 + 512)
    passes = {"choosing": (choose, queries * length * heads * 128), "forward": (forward, attending)}
    for work, (run, flops) in (passes | {"backward": (backward, 2 * attending)}).items():
        with reporting_failure(name, work):
            took = median_seconds(run)
            row(name, work, f"{took * 1e3:.1f}", f"{flops / took / 1e12:.0f}")


def step(name: str) -> None:
    """With `cp` over all GPUs. On eight, a model of 32 layers is whole."""
    recipe, length = STEPS[name]
    device()
    gpus, config = jax.device_count(), load_config(RECIPES / f"{recipe}.yaml", ["model.path=null"])
    fields = config.model.config
    layers = min(4 * gpus, fields["num_hidden_layers"])
    vocab = fields["vocab_size"] * layers // fields["num_hidden_layers"] // 128 * 128
    cut = {"config": fields | {"num_hidden_layers": layers, "vocab_size": vocab}}
    if REHEARSAL:
        length, cut = 256, {"config": TINY_FOR_GPUS[fields["model_type"]]}
    one_row = {"global_batch_size": 1, "gradient_accumulation_steps": 1}
    config = config.changed(model=cut, mesh={"cp": gpus}, data={"seq_len": length}, train=one_row)
    setup = set_up(config, open_source(config.model), jaxcp.make_mesh(cp=gpus))
    program, state = setup.compile(), setup.optimizer.start(initialize(setup.abstract_model, 0))
    ids = np.random.default_rng(0).integers(setup.spec.vocab, size=(1, 1, length), dtype=np.int32)
    ones, positions = np.ones_like(ids), np.arange(length, dtype=np.int32)[None, None]
    batch = Batch(ids, np.roll(ids, -1), ones.astype(np.float32), ones, positions)
    batch = jax.device_put(batch, setup.train_batch.input_ids.sharding)
    results = []

    def one_step() -> object:
        nonlocal state
        state, result = program(state, batch, np.float32(1e-5))
        results.append(result)
        return result

    took = median_seconds(one_step, repeats=2)
    loss, _, work, _ = jax.tree.map(lambda value: value.item(), results[-1])
    if not np.isfinite(loss):
        sys.exit(f"The loss is {loss}.")
    flops, peak, execution = (
        setup.model_flops(work) / took,
        peak_flops(setup.mesh, setup.config.model.dtype),
        setup.execution,
    )
    kernels = {"dense": "", "experts": f", {execution.experts.name}", "recurrent": f", {execution.recurrence.name}"}[
        name
    ]
    sizes = len(setup.source.spec.layers), f"{length:,}", setup.cp.kernel.name + kernels
    speed = f"{took:.2f}", f"{flops / 1e12:.0f}", f"{flops / peak:.0%}" if peak else "unknown"
    row(f"{name}: {recipe}", *sizes, *speed, gigabytes(peak_memory(setup.mesh) or np.nan))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    if REHEARSAL:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    sections = {part.__name__: part for part in (require_gpu, machine, kernel, family, attention, sparse, step)}
    try:
        sections[sys.argv[-2]](sys.argv[-1])
    except jaxcp.UserError as error:
        sys.exit(str(error))
