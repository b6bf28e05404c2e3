"""What checkpoints survive, and what they cost.

kills   SIGKILL a run at random moments, continue it each time on another mesh, and compare it with an unbroken one
stall   how long a save holds up the training of SmolLM2-135M
"""

import argparse
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
from safetensors.numpy import load_file

MODEL = {"model_type": "llama", "vocab_size": 97, "hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 6, "num_key_value_heads": 3}
MESHES = [  # with the number of processes
    ("", 1),
    ("mesh.cp=5 mesh.fsdp=true", 1),
    ("mesh.tp=2 train.gradient_accumulation_steps=2", 1),
    ("mesh.dp=2 mesh.cp=2 mesh.fsdp=cp", 1),
    ("mesh.dp=2 mesh.tp=2 mesh.fsdp=true", 1),
    ("mesh.cp=2 mesh.fsdp=true data.dispatch=true", 2),
]
ON_TWO = [(mesh, 2) for mesh in (MESHES[-1][0], "mesh.dp=2 mesh.tp=2", "mesh.dp=2 mesh.cp=2 mesh.fsdp=cp")]


def start(folder: Path, overrides: str, processes: int = 1) -> list[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launch = f"launch.coordinator=127.0.0.1:{probe.getsockname()[1]} launch.num_processes={processes}"
    caches = {"JAXCP_CACHE": "tokens", "JAX_COMPILATION_CACHE_DIR": "xla"}
    env = os.environ | caches | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-m", "jaxcp.train", "run.yaml", *overrides.split(), *launch.split()]
    with (folder / "log").open("w") as log:
        return [
            subprocess.Popen([*command, f"launch.process_id={rank}"], cwd=folder, env=env, stdout=log, stderr=log)
            for rank in range(processes)
        ]


def finish(folder: Path, overrides: str) -> None:
    if start(folder, overrides)[0].wait():
        sys.exit((folder / "log").read_text())


def steps(run: Path | str) -> list[dict]:
    with fsspec.open(f"{run}/metrics.jsonl", "rt") as lines:
        return [line for line in map(json.loads, lines) if "loss" in line]


def is_saving(run: str) -> bool:
    files, root = fsspec.url_to_fs(run, use_listings_cache=False)
    folders = {name.removeprefix(f"{root}/").partition("/")[0] for name in files.find(root)}
    whole = {name for name in folders if "." not in name and files.exists(f"{root}/{name}/checkpoint.json")}
    return any(name.startswith("checkpoint-") for name in folders - whole)


def reads_alike(folder: Path, run: str) -> bool:
    """Whether `export` and `predict` make of the run's checkpoint what they make of the unbroken one's."""
    found = []
    for name, where in (("killed", run), ("whole", str(folder / "unbroken"))):
        for command in (f"export {where} {name}", f"predict run.yaml output_dir={where} data.eval=rows.jsonl"):
            subprocess.run([sys.executable, "-m", "jaxcp", *command.split()], cwd=folder, check=True)
        with fsspec.open(f"{where}/predictions.jsonl", "rt") as lines:
            losses = [json.loads(line)["loss"] for line in lines]
        found.append(np.concatenate([losses, *map(np.ravel, load_file(folder / name / "model.safetensors").values())]))
    print(f"largest gap in exported weights and predicted losses: {(gap := np.abs(found[0] - found[1]).max()):.1e}")
    return bool(gap < 1e-4)


def kills(folder: Path, count: int, bucket: str | None) -> int:
    chance, run = random.Random(0), bucket or str(folder / "run")
    documents = [{"input_ids": chance.choices(range(97), k=chance.randint(2, 60))} for _ in range(300)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    train = {"global_batch_size": 4, "max_steps": 40 * count, "learning_rate": 1e-4, "save_total_limit": 2}
    config = {"model": {"config": MODEL}, "data": {"train": "rows.jsonl", "seq_len": 64}, "train": train}
    (folder / "run.yaml").write_text(json.dumps(config | {"output_dir": run}))
    finish(folder, "output_dir=unbroken")

    moments, mesh, start_up = Counter[str](), None, 0.0
    for kill in range(count):
        mesh = chance.choice([other for other in (ON_TWO if bucket else MESHES) if other != mesh])
        processes, began = start(folder, f"train.save_steps=3 {mesh[0]}", mesh[1]), time.monotonic()
        early = kill % 5 == 4  # the others fall in the first seconds of training
        while not early and "loss" not in (folder / "log").read_text() and processes[0].poll() is None:
            time.sleep(0.005)
            start_up = time.monotonic() - began
        time.sleep(chance.uniform(start_up / 2, start_up) if early else chance.uniform(0, 5 if bucket else 1))
        if any(process.poll() is not None for process in processes):
            sys.exit(f"The run ended before kill {kill + 1}:\n{(folder / 'log').read_text()}")
        for process in processes:
            process.kill()
            process.wait()
        said = (folder / "log").read_text()
        moment = "starting" if "loss" not in said else "saving" if is_saving(run) else "between saves"
        moments.update([moment, *["found damage"] * said.count("damaged")])
        print(f"kill {kill + 1}: {moment}, {mesh[1]} × {mesh[0] or 'one device'}", flush=True)
    finish(folder, "")

    got, want = steps(run), steps(folder / "unbroken")
    once = [line["step"] for line in got] == [line["step"] for line in want]
    gap = max(abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(got, want, strict=False))
    print(f"{dict(moments)}; each of {len(want)} steps logged once: {once}; largest relative gap in loss: {gap:.1e}")
    return int(not once or gap > 2e-5 or "found damage" in moments or not reads_alike(folder, run))


def stall(folder: Path, seq_len: int) -> int:
    """A step after a save bears its copy to the host, and shares the cores with its writing."""
    config = {
        "output_dir": "run",
        "model": {"path": "HuggingFaceTB/SmolLM2-135M"},
        "data": {"train": "python-manual:train", "seq_len": seq_len},
        "train": {"global_batch_size": 1, "max_steps": 10, "save_steps": 3, "save_total_limit": 1},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    finish(folder, "")
    lines, seconds = steps(folder / "run"), {}
    for before, line in itertools.pairwise(lines):
        tokens = line["num_input_tokens_seen"] - before["num_input_tokens_seen"]
        seconds[line["step"]] = tokens / line["tokens_per_second"]
    plain = statistics.median(took for step, took in seconds.items() if step % 3 != 1)
    extra = [took - plain for step, took in seconds.items() if step % 3 == 1]
    size = sum(file.stat().st_size for file in (folder / "run/checkpoint-10").rglob("*"))
    print(f"A step of {seq_len:,} tokens takes {plain:.1f} s. A save of {size / 1e9:.2f} GB adds, each time:")
    print(", ".join(f"{took:.1f} s ({took / plain:.2f} steps)" for took in extra))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kills", "stall"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--bucket", metavar="ADDRESS", help="for kills: an unused output_dir, for two processes")
    parser.add_argument("--seq-len", type=int, default=1024)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        return kills(folder, args.kills, args.bucket) if args.what == "kills" else stall(folder, args.seq_len)


if __name__ == "__main__":
    sys.exit(main())
