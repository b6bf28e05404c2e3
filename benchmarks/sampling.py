"""Race jaxcp's sampler against `transformers`' `generate`, and its online GRPO against TRL's, on the CPU.

    python benchmarks/sampling.py [--steps N] [--model NAME] [--only group short online context]

The method is race.py's, and so is the default model. A step of `group` draws 8 samples of 128 tokens from a prompt of
2,048, and one of `online` also trains on them. `short` draws one from a prompt of 32. `context` has no
peer: it times a token of 8 samples after prompts of several lengths.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from models import LLAMA
from race import TRAINER_SIDE, Contestant, processor, take_turns

import jaxcp
from jaxcp.engine.sampler import Sampler

NEW = 128
SIZES = {"group": (2048, 8), "short": (32, 1), "online": (2048, 8)}  # the prompt's tokens, and the samples


def parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(np.mean(np.array(ids) % 2)) for ids in completion_ids]


def our_side(kind: str, model: str, data: str, out: str) -> None:
    (length, count), records = SIZES[kind], list(map(json.loads, Path(data).read_text().splitlines()))
    config = {
        "output_dir": out,
        "model": {"path": model, "dtype": "float32"},
        "generation": {"max_new_tokens": NEW, "num_generations": count},
        "data": {"seq_len": length + (count * (NEW + 1) if kind == "online" else NEW), "shuffle": False},
        "train": {"global_batch_size": 1, "max_steps": len(records), "learning_rate": 1e-6, "save_strategy": "no"},
    }
    if kind == "online":
        jaxcp.Trainer(config, "train.logging_steps=1", train_dataset=records, reward_funcs=parity).train()
        return
    with jaxcp.Trainer(config | {"output_dir": f"{out}-run"}).online() as run:
        Path(out).mkdir()
        for record in records:
            (line,) = run.generate([record])
            with Path(out, "metrics.jsonl").open("a") as file:
                print(json.dumps({"loss": sum(map(len, line["completion_ids"]))}), file=file)


def seconds_per_token(model: str, length: int, scratch: Path) -> float:
    """The sampler yields after each run of its loop, which draws 16."""

    def timed(*arguments: Any) -> Iterator[Any]:
        for finished in sample(*arguments):
            times.append(time.perf_counter())
            yield finished

    config = {"output_dir": scratch / "context", "model": {"path": model}, "data": {"seq_len": length + NEW}}
    trainer, times, sample = (
        jaxcp.Trainer(config, "num_generations=8", f"max_completion_length={NEW}"),
        [],
        Sampler.sample,
    )
    with patch.object(Sampler, "sample", timed), redirect_stdout(None):
        trainer.generate([{"prompt_ids": [100] * length}])
    return float(np.median(np.diff(times))) / 16


def field_for(kind: str, model: str, steps: int, scratch: Path) -> list[Contestant]:
    (length, count), data = SIZES[kind], scratch / f"{kind}.jsonl"
    prompts = np.random.default_rng(0).integers(100, LLAMA["vocab_size"], size=(steps, length)).tolist()
    data.write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in prompts))
    peers = {"TRL": "grpo"} if kind == "online" else {"`generate`": "generate"}
    peers |= {"`generate`, given the prompt's cache": "generate_from_cache"} if kind == "group" else {}
    return [
        *(
            Contestant(name, [TRAINER_SIDE, job, model, data, out, str(count), str(NEW)], out)
            for name, job in peers.items()
            for out in [scratch / f"{kind}-{job}"]
        ),
        Contestant("jaxcp", [__file__, "--side", kind, model, data, scratch / kind], scratch / kind),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="the untimed first included")
    parser.add_argument("--model", help="a folder or a hub name")
    parser.add_argument("--only", nargs="+", choices=[*SIZES, "context"], default=[*SIZES, "context"])
    parser.add_argument("--side", nargs=4, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).side:
        return our_side(*args.side)
    print(f"Processor: {processor()}\n\n| Race | By | Seconds a step | Speed (range) | Peak memory |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as scratch:
        if not (model := args.model):
            model = str(Path(scratch, "model"))
            subprocess.run([sys.executable, TRAINER_SIDE, "create", model, json.dumps(LLAMA)], check=True)
        for kind in filter(SIZES.__contains__, args.only):
            field = field_for(kind, model, args.steps, Path(scratch))
            for each, peak in zip(field, take_turns(field, args.steps), strict=True):
                lead, seconds = np.divide(field[0].seconds[1:], each.seconds[1:]), np.median(each.seconds[1:])
                speed = f"{np.median(lead):.2f}× ({lead.min():.2f}–{lead.max():.2f})"
                print(f"| {kind} | {each.name} | {seconds:.1f} | {speed} | {peak / 1e9:.2f} GB |", flush=True)
            if kind != "online" and any(each.losses() != [SIZES[kind][1] * NEW] * args.steps for each in field):
                print("Some samples ended early. Tokens drawn:", [each.losses() for each in field])
        for length in (1024, 4096, 16384) if "context" in args.only else ():
            print(f"After {length:,} tokens, one takes {1000 * seconds_per_token(model, length, Path(scratch)):.0f} ms")


if __name__ == "__main__":
    main()
