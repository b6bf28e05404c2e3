"""Compile every Triton program for an A100, an H100 and a B200, at the recipes' shapes. It needs Triton, and no GPU.

    python benchmarks/compile_kernels.py [WORD ...] [--gpus 80 90 100] [--all-tiles]

It prints what the compiler made of each program's first tiles, or of all that tuning may choose. The exit status is 1
if one spills registers in an innermost loop, needs more memory than the GPU has, or doesn't use its newest matrix
instruction.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from machine_code import Compiled, compile_launch

from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.workload import Workload

FAMILIES = ("attention", "experts", "recurrence", "sparse")
NEWEST = {90: "wgmma", 100: "tcgen05"}
COLUMNS = "Case | Program | GPU | Tiles | Matrix instructions | TMA | Registers | Spilled (in a loop) | Shared memory"


def cases(words: list[str]) -> Iterator[tuple[str, Callable[[Launcher], Any], Workload]]:
    """Each module of `kernel_cases` has a `KERNEL`, and in `CASES` a workload for each model."""
    for family in [word for word in words if word in FAMILIES] or FAMILIES:
        module = importlib.import_module(f"kernel_cases.{family}")
        for name, workload in module.CASES.items():
            if all(word in f"{family} {name}" for word in words if word not in FAMILIES):
                yield name, module.KERNEL, workload


def faults(found: Compiled, launcher: Launcher, first: bool) -> list[str]:
    """Tiles after the first, and those of decoding, may be too small for the newest instruction's 64 rows."""
    newest = NEWEST.get(launcher.capability)
    checks = {
        "spills in a loop": found.spills_in_loop,
        "too much shared memory": found.shared > launcher.shared_kib * 1024,
        "too much tensor memory": found.tensor_memory > 512,
        f"no {newest}": first and newest and found.matrix and newest not in found.matrix,
    }
    return [fault for fault, present in checks.items() if present]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"only these of {', '.join(FAMILIES)}, and cases with these words")
    parser.add_argument("--gpus", nargs="+", type=int, default=[80, 90, 100], help="compute capabilities")
    parser.add_argument("--all-tiles", action="store_true")
    args, failed = parser.parse_args(), False
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for name, kernel, workload in cases(args.words):
        for launcher in map(Launcher, args.gpus):
            for launch, tiles in workload.launches(kernel, launcher):
                if not (first := tiles is launch.candidates[0]) and not args.all_tiles:
                    continue
                found = compile_launch(launch, tiles, launcher.capability)
                wrong = faults(found, launcher, first and launch.name != "attention_decode")
                cells = name, launch.name, f"sm{launcher.capability}", tiles, ", ".join(found.matrix) or "none"
                cells += "yes" if found.tma else "no", found.registers, f"{found.spilled} B ({found.spills_in_loop})"
                cells += (f"{found.shared / 1024:.0f} KiB" + "".join(f" **{fault}**" for fault in wrong),)
                print("|", " | ".join(map(str, cells)), "|", flush=True)
                failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
