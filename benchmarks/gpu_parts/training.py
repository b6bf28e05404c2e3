"""A tiny model's real steps with the GPU's kernels, against float32 with the XLA kernels on one GPU."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jaxcp
from jaxcp.commands.verify import TOLERANCES, Trace, differences_between, trace
from jaxcp.config.load import load_config
from jaxcp.engine.build import make_engine
from jaxcp.engine.engine import Engine
from jaxcp.engine.kernels import kernels_by_problem
from jaxcp.kernels.trial import Trial
from jaxcp.loop.distributed import joined
from jaxcp.loop.run import Run, open_run
from jaxcp.models.spec import ModelSpec, RecurrentSpec, is_sparse
from jaxcp.runtime.cache import cache_folder

from ..models import IMAGE_SIZES, TINY_FOR_GPUS, TOKEN_SIDE
from .common import REHEARSAL, has_cudnn, mesh_of, row, verdict

STEPS, ROWS, SEQ_LEN = (1, 1, 128) if REHEARSAL else (2, 2, 2048)


def run(family: str) -> None:
    compare(family, family, "float32" if REHEARSAL else "bfloat16", {})


def compare(case: str, family: str, dtype: str, mesh: dict[str, Any]) -> None:
    """Kernels are asked for by name, so that none stands in for another."""
    run, wanted = reference(family)
    # cuDNN takes no heads of 512, no values that are narrower than the keys, and no more keys than queries.
    suits_cudnn = family not in ("gemma4_text", "deepseek_v3") and mesh.get("cp_style") != "allgather"
    cudnn = dtype == "bfloat16" and has_cudnn() and suits_cudnn
    model = {"dtype": dtype, "attention": "cudnn" if cudnn else "triton", "layer_kernels": "triton"}
    config = run.config.changed(model=model, mesh=mesh)
    # A run's checks of its kernels would take longer than the rest, and have a section of their own.
    passed = [] if REHEARSAL and dtype == "bfloat16" else [Trial("triton")]
    trials = {kind: passed if needed else [] for kind, needed in needs(run.engine.spec).items()}
    trials["attention"] = [*passed, *[Trial("cudnn")] * cudnn]
    devices = jaxcp.make_mesh(dp=config.mesh.dp, cp=config.mesh.cp, tp=config.mesh.tp)
    engine = make_engine(config, run.engine.source, devices, trials)
    differences = list(differences_between(trace(replace(run, engine=engine), STEPS), wanted, TOLERANCES[dtype], 0))
    errors = (np.max([it.error for it in differences if it.what.startswith(key)]) for key in TOLERANCES[dtype])
    loss, norm, gradient = (f"{error:.0e}" for error in errors)
    cells = loss, norm, f"{gradient}, {differences[-1].what.rpartition(' ')[2]}"
    row(case, mesh_of(engine), dtype, kernels_of(engine), *cells, verdict(all(it.ok for it in differences)))


@cache
def reference(family: str) -> tuple[Run, Trace]:
    exact = "model.dtype=float32", "model.attention=xla", "model.layer_kernels=xla", "mesh.dp=1"
    config = load_config(tiny_run(family), exact)
    with joined(config) as dist:
        run = open_run(config, dist.mesh(config.mesh), dist, splits=("train",))
        return run, trace(run, STEPS)


def needs(spec: ModelSpec) -> dict[str, bool]:
    """Whether the model has work for each kind of kernel."""
    return {
        "attention": bool(spec.dense_attention_layers),
        "experts": bool(spec.routers),
        "recurrence": any(isinstance(layer.mixer, RecurrentSpec) for layer in spec.layers),
        "sparse": any(map(is_sparse, spec.attentions)),
        "vision": spec.vision is not None,
    }


def kernels_of(engine: Engine) -> str:
    chosen = kernels_by_problem(engine.spec, engine.cp, engine.rows_per_device, engine.config.model.dtype)
    others = {"attention": next(iter(chosen.values()), None)}
    others["vision"] = engine.functions.patches and engine.functions.patches.kernel
    kinds = (kind for kind, needed in needs(engine.spec).items() if needed)
    return ", ".join(f"{kind} {(others.get(kind) or getattr(engine.execution, kind)).name}" for kind in kinds)


def tiny_run(family: str) -> dict[str, Any]:
    """A config, whose data is written here."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    folder, sees = Path(tempfile.mkdtemp(dir=cache_folder())), "vision_config" in TINY_FOR_GPUS[family]
    records = folder / "rows.jsonl"
    records.write_text("".join(json.dumps(record) + "\n" for record in _records(folder, sees)))
    return {
        "output_dir": str(folder / "run"),
        "model": {"config": TINY_FOR_GPUS[family]},
        "data": {"train": str(records), "seq_len": SEQ_LEN, "image_processor": IMAGE_SIZES if sees else {}},
        "train": {"global_batch_size": ROWS, "max_steps": STEPS},
    }


def _records(folder: Path, with_images: bool) -> Iterator[dict[str, list]]:
    """The longer ones may have an image, which is written to the folder. Token 0 stands for it."""
    random = np.random.default_rng(0)
    for number, length in enumerate((1000, 3, 300, 130, 520, 41, 9, 260) * 4):
        ids = random.integers(1, 256, size=max(length * SEQ_LEN // 2048, 3))
        if not (with_images and (side := len(ids) // (16 if REHEARSAL else 60))):
            yield {"input_ids": ids.tolist()}
            continue
        ids[5 : 5 + side**2] = 0
        pixels = random.integers(256, size=(side * TOKEN_SIDE, side * TOKEN_SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        yield {"input_ids": ids.tolist(), "images": [str(folder / f"{number}.png")]}
