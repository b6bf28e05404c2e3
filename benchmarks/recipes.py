"""Compile each recipe for H100s, and hold it to the memory that docs/benchmarks.md gives. It needs the extra `plan`.

    python benchmarks/recipes.py [WORD ...]      only the cases whose name has one of these words

It prints that page's table. The exit status is 1 if a figure is more than 5% from the page's, or if a step has more
than 50 waits or 60,000 launches. Under expert parallelism each GPU goes through all the GPUs' tokens, and may have
200,000. A wait is a loop or branch that depends on data, for which the host must ask the GPU.
"""

import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import jax
from models import LLAMA

from jaxcp.commands.plan.estimate import Target
from jaxcp.commands.plan.tower import source_with_images
from jaxcp.commands.plan.traffic import computations
from jaxcp.config.load import load_config
from jaxcp.hf.source import open_source
from jaxcp.reporting.console import Console
from jaxcp.runtime.gpus import GPUS, PER_HOST
from jaxcp.runtime.memory import Need
from jaxcp.training.setup import set_up

ROOT = Path(__file__).parents[1]
CASES = [path.stem for path in sorted(ROOT.glob("configs/*.yaml"))] + ["qwen3-8b-1m train.recompute_attention=true"]
SHAPES = {"smollm2-8k": LLAMA | {"num_hidden_layers": 30}}  # of models whose recipe doesn't repeat them
MOST_LAUNCHES, MOST_WITH_EXPERT_PARALLELISM, MOST_WAITS, MARGIN = 60_000, 200_000, 50, 0.05


def launches_and_waits(hlo: str) -> Counter[str]:
    """A loop of unknown length counts as one turn."""
    program = computations(hlo)

    @cache
    def within(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for _, _, operation, _, line in program[name]:
            known = re.search(r"known_trip_count\D+(\d+)", line)
            found["launches"] += operation in ("fusion", "custom-call", "copy", "sort")
            found["waits"] += operation == "conditional" or (operation == "while" and not known)
            if operation in ("while", "call"):
                body = within(re.search(r"(?:body|to_apply)=%([\w.-]+)", line)[1])
                found.update({key: count * int(known[1] if known else 1) for key, count in body.items()})
        return found

    return within("ENTRY")


def label(case: str) -> str:
    recipe, *overrides = case.split()
    return f"[{recipe}](../configs/{recipe}.yaml)" + "".join(f" with `{override}`" for override in overrides)


def documented(case: str) -> list[float]:
    """The GB on each GPU and on the host."""
    lines = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8").splitlines()
    row = next((line for line in lines if line.startswith(f"| {label(case)} |")), "")
    return [float(size) for size in re.findall(r"([\d.]+) GB", row)]


def holds(case: str) -> bool:
    recipe, *overrides = case.split()
    config = load_config(ROOT / f"configs/{recipe}.yaml")
    config = config.changed(model={"path": None, "config": config.model.config or SHAPES[recipe]})
    config = load_config(config.model_dump(), overrides)
    mesh = Target(GPUS["h100"], None, None).mesh(config.mesh)
    source, _ = source_with_images(config, open_source(config.model), Console(quiet=True))
    program = set_up(config, source, mesh).compile()
    need, counts = Need.of(program), launches_and_waits(program.as_text())
    device, host = need.device / 1e9, need.host * min(mesh.size, PER_HOST) / 1e9
    cells = mesh.size, f"{device:.3g} GB", f"{host:.0f} GB", f"{counts['launches']:,}", counts["waits"]
    print(f"| {label(case)} |", " | ".join(map(str, cells)), "|", flush=True)
    given = documented(case)
    near = given and all(abs(a - b) <= MARGIN * b + 0.01 for a, b in zip((device, host), given, strict=True))
    most = MOST_WITH_EXPERT_PARALLELISM if config.mesh.expert_parallel else MOST_LAUNCHES
    return bool(near) and counts["launches"] <= most and counts["waits"] <= MOST_WAITS


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    chosen = [case for case in CASES if any(word in case for word in sys.argv[1:] or [""])] or sys.exit(__doc__)
    print("| Recipe | H100s | On each GPU | On the host | Launches | Waits |\n|---|---|---|---|---|---|")
    if failed := [case for case in chosen if not holds(case)]:
        sys.exit(f"These are not as documented: {', '.join(failed)}.")
