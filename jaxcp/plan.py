"""Say what a config's step needs, and whether it fits, by compiling it. No weights are read, and no data but images."""

import json
import os
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from jaxcp.cli import config_parser, exit_status
from jaxcp.config.load import ConfigSource, load_config
from jaxcp.errors import UserError, brief

if TYPE_CHECKING:
    from jaxcp.commands.plan.estimate import Plan


def plan(
    config: ConfigSource,
    *overrides: str,
    gpu: str | None = None,
    gpus: int | None = None,
    host_gb: float | None = None,
    quiet: bool = False,
) -> "Plan":
    """Do what `python -m jaxcp.plan CONFIG [key=value …]` does.

    Args:
        config, overrides: As for `train`.
        gpu: Plan for this GPU, which need not be present, instead of this machine's devices.
        gpus: How many of it. Defaults to the size of the mesh.
        host_gb: The memory of each host, in GB. Defaults to this machine's, or to unknown with `gpu`.
        quiet: Print nothing.
    """
    checked = load_config(config, overrides)
    from jaxcp.commands.plan.advice import suggest
    from jaxcp.commands.plan.estimate import Target, estimate
    from jaxcp.commands.plan.report import describe_plan, verdict
    from jaxcp.commands.plan.vision import source_with_images
    from jaxcp.hf.source import open_source
    from jaxcp.loop.reporting.console import Console
    from jaxcp.loop.reporting.summary import describe_engine
    from jaxcp.runtime.compiled import keep_compiled_programs
    from jaxcp.runtime.gpus import GPUS
    from jaxcp.runtime.host import host_capacity

    if (gpu is not None or gpus is not None) and (gpu or "").lower() not in GPUS:
        raise UserError(f"--gpu is {brief(gpu)}. It must be one of {', '.join(GPUS)}.")
    if (gpus is not None and not 1 <= gpus <= 4096) or (host_gb is not None and not 0 < host_gb < 1e9):
        raise UserError(f"--gpus is {gpus} and --host-gb is {host_gb}. Give 1 to 4,096 GPUs, and a size above 0.")
    host_memory = int(host_gb * 1e9) if host_gb else None if gpu else host_capacity()
    target = Target(GPUS[gpu.lower()] if gpu else None, gpus, host_memory)
    console = Console(quiet=quiet)
    say = console.say
    if gpu is None:  # a program for a GPU that is not there can't be loaded again
        keep_compiled_programs(console.warn, writes=True)

    source, views = source_with_images(checked, open_source(checked.model), console)
    with console.working("compiling", "the training step"):
        result, engine = estimate(checked, source, target, views)
    for line in (*describe_engine(engine), *describe_plan(result)):
        say(line)
    if not result.fits:
        with console.working("searching", "for settings that fit"):
            found = suggest(result, checked, engine, target, lambda args: say(f"trying     {' '.join(args)}"))
        result = replace(result, suggestion=found)
    say(verdict(result))
    return result


def main(argv: list[str] | None = None) -> int:
    parser = config_parser("plan", __doc__, "run.yaml data.seq_len=262144 mesh.cp=8 --gpu h100 --gpus 8")
    parser.add_argument("--gpu", help="plan for a100, h100, h200 or b200, not for this machine's devices")
    parser.add_argument("--gpus", type=int, help="how many of that GPU (default: the size of the mesh)")
    parser.add_argument("--host-gb", type=float, help="the memory of each host")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)
    if args.gpu:
        os.environ.setdefault("JAX_PLATFORMS", "cpu")  # take no memory from real GPUs, which may be training

    def command() -> None:
        result = plan(args.config, *args.overrides, gpu=args.gpu, gpus=args.gpus, host_gb=args.host_gb, quiet=args.json)
        if args.json:
            print(json.dumps(asdict(result)))

    return exit_status(command)


if __name__ == "__main__":
    sys.exit(main())
