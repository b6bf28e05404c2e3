"""Race jaxcp against Hugging Face `Trainer` on the CPU: the same weights, the same rows, float32.

    python benchmarks/race.py [--steps N] [--only WORKLOAD ...]

Each contestant is a process of its own. They take turns, one step each, while the others are paused, so that a machine
whose speed drifts treats them alike. Speed is the median over the steps after the first. Memory is the process's peak
resident size, from start to end.

`Trainer` has SDPA, fused AdamW and no gradient checkpointing, and takes a packed row as one microbatch per document.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from models import FAMILIES, MODELS, SPARSE

from jaxcp import make_mesh
from jaxcp.engine.flops import Work, attention_work, flop_rates
from jaxcp.hf.config.description import describe
from jaxcp.models.decoder import Decoder
from jaxcp.runtime.sharding import Placement

TRAINER_SIDE = Path(__file__).with_name("trainer_side.py")


@dataclass(frozen=True)
class Workload:
    seq_len: int
    packed: bool = False
    cp: tuple[int, ...] = (1,)
    model: str = "llama"

    def row(self, random: np.random.Generator) -> dict[str, list[int]]:
        """Packed lengths are log-normal, with median 512 and σ 1. The last document is cut to fill the row."""
        positions = [] if self.packed else list(range(self.seq_len))
        while len(positions) < self.seq_len:
            positions += range(max(2, round(random.lognormal(np.log(512), 1))))
        ids = random.integers(MODELS[self.model]["vocab_size"], size=self.seq_len)
        return {"input_ids": ids.tolist(), "position_ids": positions[: self.seq_len]}


WORKLOADS = {"2048": Workload(2048), "8192": Workload(8192, cp=(1, 2)), "packed-4096": Workload(4096, packed=True)}
WORKLOADS |= {family: Workload(4096, model=family) for family in FAMILIES}
WORKLOADS |= {family: Workload(8192, model=family) for family in SPARSE}


class Contestant:
    """A process that logs its steps to `out/metrics.jsonl`, and is paused except during its turn."""

    def __init__(self, name: str, command: list[str | Path], out: Path) -> None:
        self.name, self.seconds = name, []
        self._metrics, self._log = out / "metrics.jsonl", out.with_suffix(".log")
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAXCP_CACHE": str(out.parent / "cache")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log, env=environment)
        self.process.send_signal(signal.SIGSTOP)

    def losses(self) -> list[float]:
        whole_lines = self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []
        return [line["loss"] for line in map(json.loads, whole_lines) if "loss" in line]

    def take_step(self) -> None:
        began = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        while len(self.losses()) == len(self.seconds):
            if self.process.poll() is not None:
                sys.exit(self._log.read_text())
            time.sleep(0.01)
        self.process.send_signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - began)

    def finish(self) -> int:
        """Let it end, and return its peak memory in bytes."""
        self.process.send_signal(signal.SIGCONT)
        _, status, usage = os.wait4(self.process.pid, 0)
        if status:
            sys.exit(self._log.read_text())
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def take_turns(field: list[Contestant], steps: int, between: Callable[[], None] = lambda: None) -> list[int]:
    """Returns each one's peak memory."""
    try:
        for _ in range(steps):
            for contestant in field:
                contestant.take_step()
                between()
        return [contestant.finish() for contestant in field]
    finally:
        for contestant in field:
            contestant.process.kill()


def processor() -> str:
    """Virtual machines often hide the model's name, so its numbers and its widest vectors are given too."""
    info = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else []))
    fields = {key.strip(): value.strip() for key, _, value in lines}
    if "model name" not in fields or "flags" not in fields:
        return f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores"
    vectors = [name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in fields["flags"].split()]
    details = [f"family {fields['cpu family']}", f"model {fields['model']}", *vectors[:1]]
    return f"{fields['model name']} ({', '.join(details)}), {len(os.sched_getaffinity(0))} cores"


def product_rate() -> float:
    """The FLOP/s of one large float32 matrix product, right now: the most that any contestant could reach."""
    a, b = jnp.ones((4096, 576)), jnp.ones((576, 1536))
    seconds = timeit.repeat(lambda: (a @ b).block_until_ready(), number=1, repeat=9)
    return 2 * a.size * b.shape[1] / np.median(seconds)


def step_flops(model: str, row: dict[str, list[int]]) -> float:
    spec, tokens = describe(MODELS[model], {})[1], len(row["input_ids"])
    attention = float(attention_work(jnp.array(row["position_ids"]), spec))
    return np.dot(flop_rates(Decoder(spec, Placement(make_mesh()))), Work(tokens, tokens, attention))


def race(name: str, steps: int, scratch: Path) -> None:
    workload, random = WORKLOADS[name], np.random.default_rng(0)
    model, data, config = scratch / workload.model, scratch / f"{name}.jsonl", scratch / f"{name}.yaml"
    if not model.exists():
        subprocess.run([sys.executable, TRAINER_SIDE, "create", model, json.dumps(MODELS[workload.model])], check=True)
    rows, rates = [workload.row(random) for _ in range(steps)], []
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(data), "seq_len": workload.seq_len, "packing": False, "shuffle": False},
        "train": {"global_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no"},
    }
    config.write_text(json.dumps(settings))
    out = scratch / f"{name}-trainer"
    field = [Contestant("Trainer", [TRAINER_SIDE, "train", model, data, out], out)]
    for cp in workload.cp:
        out = scratch / f"{name}-cp{cp}"
        command = ["-m", "jaxcp.train", config, f"output_dir={out}", f"mesh.cp={cp}"]
        field.append(Contestant(f"jaxcp cp={cp}", command, out))
    peaks = take_turns(field, steps, lambda: rates.append(product_rate()))
    for contestant, peak in zip(field, peaks, strict=True):
        seconds = np.array(contestant.seconds[1:])
        busy = np.median([step_flops(workload.model, row) for row in rows[1:]] / seconds) / np.median(rates)
        lead = field[0].seconds[1:] / seconds
        gap = np.abs(np.divide(contestant.losses(), field[0].losses()) - 1).max()
        print(
            f"| {name} | {contestant.name} | {workload.seq_len / np.median(seconds):.0f} "
            f"| {np.median(lead):.2f}× ({lead.min():.2f}–{lead.max():.2f}) "
            f"| {busy:.0%} of {np.median(rates) / 1e9:.0f} "
            f"| {peak / 1e9:.2f} GB | {peak / peaks[0]:.2f}× | {gap:.0e} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=6, help="steps of one row each, the untimed first included")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    print(f"Processor: {processor()}\n")
    print("| Rows | Trained by | Tokens/s | Speed (range) | Of peak GFLOP/s | Peak memory | Memory | Loss gap |")
    print("|---" * 8 + "|")
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            race(name, args.steps, Path(scratch))


if __name__ == "__main__":
    main()
