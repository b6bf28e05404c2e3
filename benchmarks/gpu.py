"""Check and time jaxcp on this machine's GPUs, in under ten minutes and with no download.

Each part is a process of its own under a time limit, so one that crashes or hangs stops no other. The checks run side
by side, since most of their time goes to compiling. The timings then have the GPUs to themselves, one at a time. The
Markdown report is rewritten whenever a part has a new line.

The exit status is 1 if a result is wrong, or if a part crashed or ran out of time. A missed target doesn't change it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_parts.plan import SECTIONS, all_parts, rehearsed_parts
from gpu_parts.report import Report
from gpu_parts.running import Runner

ROOT = Path(__file__).resolve().parents[1]
REHEARSAL = {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1", "JAX_NUM_CPU_DEVICES": "4"}


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--minutes", type=float, default=9.8, help="the limit for everything (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=min(cores, 16), help="checks at a time")
    parser.add_argument("--rehearse", action="store_true", help="test this script on the CPU, at tiny sizes")
    return parser.parse_args()


def main() -> int:
    args, began = parse_arguments(), time.monotonic()
    command = [sys.executable, "-P", "-m", "benchmarks.gpu_parts", *(["--rehearse"] if args.rehearse else [])]
    # Tiles that were tuned beside other processes must not reach the user's own cache.
    with tempfile.TemporaryDirectory(prefix="jaxcp-") as cache:
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "JAXCP_CACHE": cache} | (REHEARSAL if args.rehearse else {})
        try:
            found = subprocess.check_output([*command, "machine"], env=environment, timeout=12 * args.minutes)
        except subprocess.CalledProcessError:
            return 1
        except subprocess.TimeoutExpired as late:
            sys.exit(f"JAX did not start in {late.timeout:.0f} s.")
        machine = json.loads(found.splitlines()[-1])
        parts = rehearsed_parts() if args.rehearse else all_parts(machine["gpus"], machine["cudnn"])
        report = Report(args.report, machine, [part for part in parts if part.section in args.only])
        Runner(report, command, environment, args.jobs).run_all(began + 60 * args.minutes)
    print(f"\n{report.summary()}\n\nIt took {time.monotonic() - began:.0f} s. The report is in {args.report}.")
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
