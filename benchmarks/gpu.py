"""Check and time jaxcp on this machine's GPU, in under ten minutes and with no download.

Each part runs as a process of its own (see gpu_parts.py), under a time limit, so one that crashes or hangs stops no
other. The checks share the GPU and run side by side. The timings then run one at a time. The Markdown report is
rewritten whenever a part has a new line. The exit status is 1 if any part failed or did not finish.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from models import TINY_FOR_GPUS

PARTS = Path(__file__).with_name("gpu_parts.py")
CHECKING_SHARE = 0.4  # of the time; whatever the checks leave goes to the timings
GRACE = 1.5  # a timing may take this many times its even share of the time that is left


@dataclass
class Section:
    name: str  # of the function in gpu_parts.py
    title: str
    about: str
    columns: str
    parts: list[str]  # each is the argument of one process
    timed: bool = False
    rows: dict[str, list[str]] = field(default_factory=dict)

    def markdown(self) -> str:
        table = [f"| {self.columns} |", "|---" * (self.columns.count("|") + 1) + "|"]
        table += [row for part in self.parts for row in self.rows.get(part, [f"| {part} | not run yet |"])]
        return "\n".join([f"## {self.title}\n", f"{self.about}\n", *table])


def all_sections(families: list[str]) -> list[Section]:
    return [
        Section("machine", "Machine", "What was tested.", "GPUs | Capability | Software", ["machine"]),
        Section(
            "kernel",
            "Kernels",
            "The largest relative error of an output or a gradient, against a plain float32 computation.",
            "Kernel | Case | Error | Allowed | Verdict",
            ["cudnn", "pallas", "xla", "experts", "deltanet", "mamba", "sparse"],
        ),
        Section(
            "family",
            "Training",
            "Two steps of a tiny model on packed rows: the largest relative difference from float32 on the CPU.",
            "Family | Type | Kernels | Loss | Gradient norm | Verdict",
            families,
        ),
        Section(
            "attention",
            "Attention",
            "Llama-3.1-8B's heads in bfloat16, forward and backward. The baseline is cuDNN's public call on the whole "
            "row as one document. The targets on an H100 are 0.95× on one document, and 3× on packed rows of 131,072.",
            "Kernel | Tokens | Row | ms | TFLOP/s | Speed of the baseline | Difference from it | Verdict",
            ["cudnn", "pallas"],
            timed=True,
        ),
        Section(
            "sparse",
            "Sparse attention",
            "A layer of GLM-5 in bfloat16, for the last 4,096 queries of a document of 131,072 tokens.",
            "Kernel | Work | ms | TFLOP/s",
            ["pallas"],
            timed=True,
        ),
        Section(
            "step",
            "Steps",
            "A recipe's step, cut to four layers for each GPU, with the vocabulary cut in proportion. The targets on "
            "an H100 are an MFU of 45% for the dense model, and 30% for the others.",
            "Model | Layers | Tokens | Kernels | Seconds | TFLOP/s | MFU | Peak memory",
            ["dense", "experts", "recurrent"],
            timed=True,
        ),
    ]


class Report:
    def __init__(self, path: Path, sections: list[Section]) -> None:
        self.path, self.sections, self._lock = path, sections, threading.Lock()
        self._write()

    def add(self, section: Section, part: str, row: str) -> None:
        with self._lock:
            section.rows.setdefault(part, []).append(row)
            print(row, flush=True)
            self._write()

    @property
    def failed(self) -> bool:
        return any("FAILED" in section.markdown() for section in self.sections)

    def _write(self) -> None:
        text = "\n\n".join(["# jaxcp on a GPU", *(section.markdown() for section in self.sections)])
        self.path.write_text(text + "\n", encoding="utf-8")


def run_part(report: Report, section: Section, part: str, command: list[str], seconds: float) -> None:
    """Lines of output that start with "|" are the part's rows."""
    if seconds <= 0:
        return report.add(section, part, f"| {part} | FAILED: no time was left |")
    shared = {} if section.timed else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    options = {"env": os.environ | shared, "start_new_session": True, "encoding": "utf-8", "errors": "replace"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, **options) as process,
    ):
        began, limit = time.monotonic(), threading.Timer(seconds, kill, [process])
        limit.start()
        try:
            for line in process.stdout:
                if line.startswith("|"):
                    report.add(section, part, line.rstrip())
            status = process.wait()
        finally:
            limit.cancel()
            kill(process)
        errors.seek(0)
        last_words = " ".join(errors.read().split())[-300:].replace("|", "/").replace("`", "'")
    if status and time.monotonic() - began >= seconds:
        report.add(section, part, f"| {part} | FAILED: not finished in {seconds:.0f} s |")
    elif status:
        report.add(section, part, f"| {part} | FAILED with status {status}: `{last_words}` |")


def kill(process: subprocess.Popen) -> None:
    """With the processes that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_all(report: Report, command: list[str], seconds: float, jobs: int) -> None:
    began = time.monotonic()
    parts = [(section, part) for section in report.sections for part in section.parts]
    timings = [(section, part) for section, part in parts if section.timed]
    checks_end = began + seconds * (CHECKING_SHARE if timings else 1)

    def check(section: Section, part: str) -> None:
        run_part(report, section, part, [*command, section.name, part], checks_end - time.monotonic())

    with ThreadPoolExecutor(jobs) as pool:
        for done in [pool.submit(check, section, part) for section, part in parts if not section.timed]:
            done.result()
    for number, (section, part) in enumerate(timings):
        left = began + seconds - time.monotonic()
        allowed = min(left, GRACE * left / (len(timings) - number))
        run_part(report, section, part, [*command, section.name, part], allowed)


def main() -> int:
    names = [section.name for section in all_sections([])]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the sections to run")
    parser.add_argument("--families", nargs="+", choices=TINY_FOR_GPUS, default=list(TINY_FOR_GPUS))
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for everything (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=min(cores, 16), help="checks at a time")
    parser.add_argument("--rehearse", action="store_true", help="test this script on the CPU, at tiny sizes")
    args = parser.parse_args()
    command = [sys.executable, str(PARTS), *(["--rehearse"] if args.rehearse else [])]
    if status := subprocess.run([*command, "require_gpu", "-"], check=False).returncode:
        return status
    report = Report(args.report, [section for section in all_sections(args.families) if section.name in args.only])
    run_all(report, command, 60 * args.minutes, args.jobs)
    print(f"\n{'Some parts FAILED' if report.failed else 'Every part passed'}. The report is in {args.report}.")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
