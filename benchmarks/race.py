"""Race jaxcp against Hugging Face `Trainer` on the CPU: the same weights, the same rows, float32.

    python benchmarks/race.py [--steps N] [--only WORKLOAD ...]

Each contestant runs alone, in a process of its own. Speed is the median over the steps after the first. Memory is the
process's peak resident size, from start to end.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# SmolLM2-135M's widths, with 4 of its 30 layers.
MODEL = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
TRAINER_SIDE = Path(__file__).with_name("trainer_side.py")


@dataclass(frozen=True)
class Workload:
    seq_len: int
    packed: bool = False
    cp: tuple[int, ...] = (1,)

    def row(self, random: np.random.Generator) -> dict[str, list[int]]:
        """Packed lengths are log-normal, with median 512 and σ 1. The last document is cut to fill the row."""
        positions = [] if self.packed else list(range(self.seq_len))
        while len(positions) < self.seq_len:
            positions += range(max(2, round(random.lognormal(np.log(512), 1))))
        ids = random.integers(MODEL["vocab_size"], size=self.seq_len)
        return {"input_ids": ids.tolist(), "position_ids": positions[: self.seq_len]}


WORKLOADS = {"2048": Workload(2048), "8192": Workload(8192, cp=(1, 2)), "packed-4096": Workload(4096, packed=True)}


@dataclass(frozen=True)
class Result:
    speeds: list[float]
    peak_bytes: int
    losses: list[float]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


def measure(command: list[str | Path], out: Path) -> Result:
    """Run a contestant that writes `out/metrics.jsonl`."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAXCP_CACHE": str(out.parent / "cache")}
    with out.with_suffix(".log").open("w") as log:
        process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(out.with_suffix(".log").read_text())
    steps = [line for line in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()) if "loss" in line]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result([line["tokens_per_second"] for line in steps[1:]], peak, [line["loss"] for line in steps])


def race(name: str, steps: int, scratch: Path) -> None:
    workload, random = WORKLOADS[name], np.random.default_rng(0)
    model, data, config = scratch / "model", scratch / f"{name}.jsonl", scratch / f"{name}.yaml"
    data.write_text("".join(json.dumps(workload.row(random)) + "\n" for _ in range(steps)))
    settings = {
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(data), "seq_len": workload.seq_len, "packing": False, "shuffle": False},
        "train": {"global_batch_size": 1, "num_train_epochs": 1},
    }
    config.write_text(json.dumps(settings))
    out = scratch / f"{name}-trainer"
    trainer = measure([TRAINER_SIDE, "train", model, data, out], out)
    show(name, "Trainer", trainer, trainer)
    for cp in workload.cp:
        out = scratch / f"{name}-cp{cp}"
        ours = measure(["-m", "jaxcp.train", config, f"output_dir={out}", f"mesh.cp={cp}"], out)
        show(name, f"jaxcp cp={cp}", ours, trainer)


def show(workload: str, contestant: str, result: Result, trainer: Result) -> None:
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(result.losses, trainer.losses, strict=True))
    print(
        f"| {workload} | {contestant} | {result.speed:.0f} ({min(result.speeds):.0f}–{max(result.speeds):.0f}) "
        f"| {result.speed / trainer.speed:.2f}× | {result.peak_bytes / 1e9:.2f} GB "
        f"| {result.peak_bytes / trainer.peak_bytes:.2f}× | {gap:.0e} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=6, help="steps of one row each, the untimed first included")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    print("| Rows | Trained by | Tokens/s (range) | Speed | Peak memory | Memory | Largest gap in loss |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, TRAINER_SIDE, "create", f"{scratch}/model", json.dumps(MODEL)], check=True)
        for name in args.only:
            race(name, args.steps, Path(scratch))


if __name__ == "__main__":
    main()
