"""Each way to share a step among the GPUs, against one GPU's step."""

import io
import re
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from jaxcp.commands.verify import TOLERANCES
from jaxcp.train import train

from .common import REHEARSAL, has_cudnn, ranks, reporting_failure, row, verdict
from .training import compare, reference, tiny_run


def meshes(cp: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each case, the family and its config's `mesh`."""
    return {
        "ring": ("llama", {"cp": cp, "cp_style": "ring"}),
        "allgather": ("llama", {"cp": cp, "cp_style": "allgather"}),
        "ulysses": ("llama", {"cp": cp, "cp_style": "ulysses", "fsdp": True}),
        "hybrid": ("llama", {"cp": cp, "cp_style": "hybrid", "ulysses": 2}),
        "expert_parallel": ("qwen3_moe", {"cp": cp, "expert_parallel": True, "fsdp": True}),
        "dp_tp": ("qwen3_moe", {"dp": min(cp // 2, 2), "cp": max(cp // 4, 1), "tp": 2, "fsdp": True}),
        "recurrent": ("qwen3_5_text", {"cp": cp}),
        "sparse": ("glm_moe_dsa", {"cp": cp}),
    }


def run(case: str) -> None:
    """Float32 shows a small mistake that bfloat16's rounding would hide. cuDNN takes only the latter."""
    if case == "command":
        return command()
    family, mesh = meshes(2 if REHEARSAL and case != "hybrid" else ranks())[case]
    dtypes = ["float32", "bfloat16"] if has_cudnn() and case in ("ring", "ulysses", "hybrid") else ["float32"]
    if REHEARSAL:
        dtypes = ["bfloat16" if case == "ring" else "float32"]
    for dtype in dtypes:
        with reporting_failure(case, "", dtype):
            compare(case, family, dtype, mesh)


def command() -> None:
    """A run that finds a kernel faulty goes on with another. Here that is a failure."""
    wanted, said, cp = reference("llama")[1].steps, io.StringIO(), ranks()
    with redirect_stdout(said), redirect_stderr(said):
        result = train(tiny_run("llama"), "mesh.dp=1", f"mesh.cp={cp}", "train.logging_steps=1", "train.save_steps=1")
    if faulty := re.search(r"WARNING: (the \w+ \w+ kernel.*)", said.getvalue()):
        return row("command", f"FAILED: {faulty[1]}")
    steps = list(zip((line for line in result.metrics if "loss" in line), wanted, strict=True))
    gaps = {key: np.max([abs(got[key] / want[key] - 1) for got, want in steps]) for key in ("loss", "grad_norm")}
    dtype = "float32" if REHEARSAL else "bfloat16"
    used = re.search(r"^attention .*?(\w+) kernel", said.getvalue(), re.MULTILINE)
    right = all(gap <= TOLERANCES[dtype][key] for key, gap in gaps.items())
    cells = f"attention {used[1] if used else 'unknown'}", *(f"{gap:.0e}" for gap in gaps.values()), ""
    row("command", f"cp {cp}", dtype, *cells, verdict(right))
