"""Compile each recipe for H100s, and hold it to the figures that docs/benchmarks.md gives. It needs the extra `plan`.

    python benchmarks/recipes.py [WORD ...]      only the cases whose name has one of these words

It prints that page's table. The exit status is 1 if a step's memory is more than 5% from the page's, if it has 5% more
launches or any more waits, or if less of its traffic overlaps with matrix work. A wait is a loop or branch that depends
on data, for which the host must ask the GPU.
"""

import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import jax
from models import LLAMA

from jaxcp.commands.plan.estimate import Target
from jaxcp.commands.plan.vision import source_with_images
from jaxcp.config.load import load_config
from jaxcp.engine.build import make_engine, usual_trees
from jaxcp.engine.traffic import computations, overlapped_share, transfers
from jaxcp.hf.source import open_source
from jaxcp.loop.reporting.console import Console
from jaxcp.runtime.gpus import GPUS, PER_HOST
from jaxcp.runtime.memory import Need

ROOT = Path(__file__).parents[1]
# Finding the fewest layers to recompute takes three or four compilations, so these give only their least memory.
AT_LEAST = "gpt-oss-20b-128k", "llama-3.1-8b-dpo-128k", "nemotron-3-nano-256k", "qwen3-vl-8b-128k"
FOR_A_CPU = "smollm2-grpo"
RECIPES = [path.stem for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem != FOR_A_CPU]
CASES = [recipe + " train.gradient_checkpointing=true" * (recipe in AT_LEAST) for recipe in RECIPES]
CASES.append("qwen3-8b-1m train.recompute_attention=true")
CASES.append("qwen3-30b-a3b-256k mesh.expert_parallel=true train.gradient_checkpointing=true")
CASES.append("qwen3-8b-1m train.optim=muon")
SHAPES = {"smollm2-8k": LLAMA | {"num_hidden_layers": 30}}  # of models whose recipe doesn't repeat them
COLUMNS = "H100s", "Layers recomputed", "On each GPU", "On the host", "Launches", "Waits", "Traffic", "Overlapped"
MARGIN = 0.05


def launches_and_waits(hlo: str) -> Counter[str]:
    """A loop of unknown length counts as one turn."""
    program = computations(hlo)

    @cache
    def within(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for instruction, _, operation, _, line in program[name]:
            known = re.search(r"known_trip_count\D+(\d+)", line)
            found["launches"] += operation in ("fusion", "custom-call", "copy", "sort") or "fusion-start" in instruction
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
    """The numbers of its row, in the order of `COLUMNS`."""
    lines = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8").splitlines()
    row = next((line for line in lines if line.startswith(f"| {label(case)} |")), "").removeprefix(f"| {label(case)} |")
    return [float(number) for number in re.findall(r"[\d.]+", row.replace(",", ""))]


def holds(case: str) -> bool:
    recipe, *overrides = case.split()
    config = load_config(ROOT / f"configs/{recipe}.yaml")
    config = config.changed(model={"path": None, "config": config.model.config or SHAPES[recipe]})
    config, target = load_config(config.model_dump(), overrides), Target(GPUS["h100"], None, None)
    mesh = target.mesh(config.mesh)
    source, _ = source_with_images(config, open_source(config.model), Console(quiet=True))
    engine = make_engine(config, source, mesh)
    engine.make_room(usual_trees(config, source.spec))
    program = engine.compile_step(target.capacity(mesh))
    hlo, need = program.as_text(), Need.of(program)
    counts, moved = launches_and_waits(hlo), transfers(hlo)
    device, host = need.device / 1e9, need.host * min(mesh.size, PER_HOST) / 1e9
    sent, overlapped = sum(each.size for each in moved) / 1e9, 100 * (overlapped_share(moved) or 0)
    cells = mesh.size, engine.recomputed_layers, f"{device:.3g} GB", f"{host:.0f} GB", f"{counts['launches']:,}"
    cells += counts["waits"], f"{sent:,.0f} GB", f"{overlapped:.0f}%"
    print(f"| {label(case)} |", " | ".join(map(str, cells)), "|", flush=True)
    if len(given := documented(case)) != len(COLUMNS):
        return False
    _, _, *memory, launches, waits, _, least_overlapped = given
    near = all(abs(a - b) <= MARGIN * b + 0.01 for a, b in zip((device, host), memory, strict=True))
    few = counts["launches"] <= (1 + MARGIN) * launches and counts["waits"] <= waits
    return near and few and overlapped >= (1 - MARGIN) * least_overlapped


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    chosen = [case for case in CASES if any(word in case for word in sys.argv[1:] or [""])] or sys.exit(__doc__)
    print(f"| Recipe | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    if failed := [case for case in chosen if not holds(case)]:
        sys.exit(f"These are not as documented: {', '.join(failed)}.")
