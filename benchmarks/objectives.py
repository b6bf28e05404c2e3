"""What sharing tokens saves, on the CPU.

    python benchmarks/objectives.py [--steps N] [--only dpo grpo recurrent agent]

`dpo` races TRL's DPO. The others race jaxcp's own SFT on the same sequences apart: a GRPO group, the same on a Gated
DeltaNet model, and an agent's run whose reasoning is dropped from later turns.

A prompt has 4,096 tokens and a completion 128, and a step takes one record. The method and the models are race.py's.
Both DPO trainers compute the reference before their first step, which is not timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from models import LLAMA, MODELS
from race import TRAINER_SIDE, Contestant, processor, take_turns

PROMPT, COMPLETION, GROUP = 4096, 128, 8
TURNS, REASONING, ANSWER, TOOL = 12, 128, 64, 128
random = np.random.default_rng(0)


def tokens(*shape: int) -> list[Any]:
    return random.integers(LLAMA["vocab_size"], size=shape).tolist()


def write(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def ours(name: str, kind: str, data: Path, seq_len: int, rows: int = 1) -> Contestant:
    settings = {
        "output_dir": str(out := data.with_name(f"jaxcp-{data.stem}")),
        "model": {"path": str(data.with_name("model")), "dtype": "float32"},
        "objective": {"type": kind},
        "data": {"train": str(data), "seq_len": seq_len, "packing": False, "shuffle": False},
        "train": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": rows, "num_train_epochs": 1}
        | {"learning_rate": 1e-6, "save_strategy": "no"},
    }
    out.with_suffix(".yaml").write_text(json.dumps(settings))
    return Contestant(name, ["-m", "jaxcp.train", out.with_suffix(".yaml")], out)


def dpo(steps: int, scratch: Path) -> list[Contestant]:
    sizes = {"prompt_ids": PROMPT, "chosen_ids": COMPLETION, "rejected_ids": COMPLETION}
    data = write(scratch / "pairs.jsonl", [{name: tokens(size) for name, size in sizes.items()} for _ in range(steps)])
    theirs = [
        Contestant(name, [TRAINER_SIDE, "dpo", scratch / "model", data, scratch / scored, scored], scratch / scored)
        for name, scored in (("TRL's DPO, scoring only labels", "labels"), ("TRL's DPO as released", "all"))
    ]
    return [*theirs, ours("jaxcp's DPO", "dpo", data, PROMPT + 2 * (COMPLETION + 1))]


def grpo(steps: int, scratch: Path) -> list[Contestant]:
    groups = [
        {"prompt_ids": tokens(PROMPT), "completion_ids": tokens(GROUP, COMPLETION), "rewards": list(range(GROUP))}
        for _ in range(steps)
    ]
    documents = [
        {"input_ids": group["prompt_ids"] + completion, "labels": [-100] * PROMPT + completion}
        for group in groups
        for completion in group["completion_ids"]
    ]
    return [
        ours("jaxcp's SFT on the 8", "sft", write(scratch / "documents.jsonl", documents), PROMPT + COMPLETION, GROUP),
        ours("jaxcp's GRPO", "grpo", write(scratch / "groups.jsonl", groups), PROMPT + GROUP * (COMPLETION + 1)),
    ]


def agent(steps: int, scratch: Path) -> list[Contestant]:
    """Apart, the shortest sequence shares a row with the longest, and so on, which leaves no padding."""
    runs = []
    for _ in range(steps):
        context, sequences = tokens(PROMPT), []
        for _ in range(TURNS):
            reply = tokens(REASONING + ANSWER)
            sequences.append({"input_ids": context + reply, "labels": [-100] * len(context) + reply})
            context = context + reply[REASONING:] + tokens(TOOL)
        runs.append(sequences)
    pairs = [(run[n], run[-1 - n]) for run in runs for n in range(TURNS // 2)]
    rows = [
        {key: one[key] + other[key] for key in one} | {"seq_lengths": [len(one["labels"]), len(other["labels"])]}
        for one, other in pairs
    ]
    tree = PROMPT + (TURNS - 1) * (ANSWER + TOOL) + TURNS * (REASONING + ANSWER + 1)
    return [
        ours("The 12 turns apart", "sft", write(scratch / "apart.jsonl", rows), len(rows[0]["labels"]), TURNS // 2),
        ours("Their tree", "sft", write(scratch / "trees.jsonl", [{"sequences": run} for run in runs]), tree),
    ]


def main() -> None:
    races = {"dpo": dpo, "grpo": grpo, "recurrent": grpo, "agent": agent}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5, help="the untimed first included")
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    args = parser.parse_args()
    print(f"Processor: {processor()}\n\n| Trained by | Seconds a step | Speed (range) | Peak memory |\n{'|---' * 4}|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            model = json.dumps(MODELS["qwen3_5_text"] if name == "recurrent" else LLAMA)
            subprocess.run([sys.executable, TRAINER_SIDE, "create", Path(scratch, "model"), model], check=True)
            field = races[name](args.steps, Path(scratch))
            for contestant, peak in zip(field, take_turns(field, args.steps), strict=True):
                lead = np.divide(field[0].seconds[1:], contestant.seconds[1:])
                speed = f"{np.median(lead):.2f}× ({lead.min():.2f}–{lead.max():.2f})"
                print(
                    f"| {contestant.name} | {np.median(contestant.seconds[1:]):.1f} | {speed} | {peak / 1e9:.2f} GB |"
                )
            if name in ("dpo", "agent"):
                print(f"Largest gap in the loss: {np.ptp([each.losses() for each in field], axis=0).max():.0e}")


if __name__ == "__main__":
    main()
