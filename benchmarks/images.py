"""Figures for images, with a small Qwen3-VL.

python benchmarks/images.py plan       the vision encoder's activations and FLOPs on a device, with cp of 1 and 8
python benchmarks/images.py prepare    the time and memory to prepare 1,000 images, and 10,000
python benchmarks/images.py race       against `Trainer`, by the method of race.py
"""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from models import IMAGE_SIZES, SEEING, TOKEN_SIDE
from PIL import Image
from race import TRAINER_SIDE, Contestant, processor, take_turns

from jaxcp import make_mesh
from jaxcp.config.load import load_config
from jaxcp.data.splits import SplitReader
from jaxcp.hf.source import open_source
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.loop.reporting.console import Console
from jaxcp.plan import plan as plan_step


def config_for(folder: Path, records: int, images: int, side: int, text: int) -> dict[str, Any]:
    """Each record has so many square JPEG files of its own, each followed by so many tokens of text."""
    random, model, count = np.random.default_rng(0), folder / "model", (side // TOKEN_SIDE) ** 2
    model.mkdir()
    (model / "config.json").write_text(json.dumps(SEEING))
    (model / "preprocessor_config.json").write_text(
        json.dumps(IMAGE_SIZES | {"image_processor_type": "Qwen2VLImageProcessor"})
    )
    with (folder / "rows.jsonl").open("w") as file:
        for record in range(records):
            paths = [str(folder / f"{record}-{number}.jpg") for number in range(images)]
            for path in paths:
                Image.fromarray(random.integers(256, size=(16, 16, 3), dtype="u1")).resize((side, side)).save(path)
            ids = [x for _ in paths for x in (*[0] * count, *random.integers(1, 49152, text).tolist())]
            file.write(json.dumps({"input_ids": ids, "images": paths}) + "\n")
    return {
        "output_dir": str(folder / "run"),
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": file.name, "seq_len": len(ids), "shuffle": False},
        "train": {"global_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no"},
    }


def plan(scratch: Path) -> None:
    make_mesh(cp=8)
    figures = (("Activations", "activation_bytes", "GB", 2), ("FLOPs", "flops_per_device", "GFLOPs", 0))
    print("| Images in a row | Of | `cp=1` | `cp=8` | Share |\n|---|---|---|---|---|")
    for images, side in ((1, 3616), (200, 256)):
        config = config_for(Path(tempfile.mkdtemp(dir=scratch)), 1, images, side, text=2)
        encoders = [plan_step(config, f"mesh.cp={cp}", host_gb=10**4, quiet=True).tower for cp in (1, 8)]
        for name, key, unit, digits in figures:
            whole, part = (vision[key] / 1e9 for vision in encoders)
            cells = (
                f"{images} of {side} × {side}",
                name,
                f"{whole:,.{digits}f} {unit}",
                f"{part:,.{digits}f} {unit}",
                f"{part / whole:.3f}",
            )
            print("|", " | ".join(cells), "|", flush=True)


def read(raw: dict[str, Any]) -> tuple[float, float, int]:
    """(seconds from the files, seconds from the cache, peak bytes)"""
    config, seconds = load_config(raw), []
    source = open_source(config.model)
    images = ImageProcessor.of(source.fields, source.folder, {})
    images.views(64, 64)  # loads it
    reader = SplitReader(config, None, source.spec.vocab, Console(quiet=True), processor=images)
    for _ in range(2):
        began = time.perf_counter()
        reader.read(["train"])
        seconds.append(time.perf_counter() - began)
    return seconds[0], seconds[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def prepare(scratch: Path) -> None:
    print("| Images | Seconds | From the cache | Peak memory |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        for images in (1000, 10000):
            config = config_for(Path(tempfile.mkdtemp(dir=scratch)), images // 4, 4, side=512, text=64)
            took, again, peak = apart.submit(read, config).result()
            print(f"| {images:,} | {took:.1f} | {again:.2f} s | {peak / 1e9:.2f} GB |", flush=True)


def race(scratch: Path, steps: int = 5) -> None:
    config = config_for(scratch, steps, images=8, side=512, text=256)
    model, data = config["model"]["path"], config["data"]["train"]
    subprocess.run([sys.executable, TRAINER_SIDE, "create", model, json.dumps(SEEING)], check=True)
    (scratch / "run.yaml").write_text(json.dumps(config))
    field = [
        Contestant("Trainer", [TRAINER_SIDE, "images", model, data, scratch / "trainer"], scratch / "trainer"),
        Contestant("jaxcp", ["-m", "jaxcp.train", scratch / "run.yaml"], scratch / "run"),
    ]
    print("| Trained by | Tokens/s | Speed (range) | Peak memory | Loss gap |\n|---|---|---|---|---|")
    for contestant, peak in zip(field, take_turns(field, steps), strict=True):
        seconds = np.array(contestant.seconds[1:])
        lead, gap = field[0].seconds[1:] / seconds, np.abs(np.divide(contestant.losses(), field[0].losses()) - 1).max()
        print(
            f"| {contestant.name} | {config['data']['seq_len'] / np.median(seconds):.0f} "
            f"| {np.median(lead):.2f}× ({lead.min():.2f}–{lead.max():.2f}) | {peak / 1e9:.2f} GB | {gap:.0e} |"
        )


if __name__ == "__main__":
    part = {"plan": plan, "prepare": prepare, "race": race}.get(" ".join(sys.argv[1:])) or sys.exit(__doc__)
    print(f"Processor: {processor()}\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JAXCP_CACHE": f"{folder}/cache", "JAX_PLATFORMS": "cpu"}
        part(Path(folder))
