"""Running the parts as processes, so that all have ended by a deadline."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from .plan import Part
from .report import Report

MARK = "gpu-check: "  # before each line of a part's output that is meant for the report
CHECKING_SHARE = 0.42  # of the time. The timings get the rest, and what the checks leave
GRACE = 1.5  # a timing may take this many times its share of the time that is left
_UNTUNED = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


@dataclass
class Runner:
    report: Report
    command: list[str]  # which takes a section and its cases
    environment: dict[str, str]
    jobs: int
    _running: set[subprocess.Popen] = field(default_factory=set)

    def run_all(self, deadline: float) -> None:
        """With few cores, the last checks would not end before the timings are due. They go after those."""
        timings = [part for part in self.report.parts if part.alone]
        checks = [part for part in self.report.parts if not part.alone]
        if timings:
            now = time.monotonic()
            self._side_by_side(checks, now + CHECKING_SHARE * (deadline - now))
        for number, part in enumerate(timings):
            share = min(GRACE * part.seconds / sum(later.seconds for later in timings[number:]), 1)
            if (left := deadline - time.monotonic()) > 0:
                self._run(part, share * left)
        self._side_by_side(self.report.not_run, deadline)

    def _side_by_side(self, parts: Sequence[Part], end: float) -> None:
        def run_if_there_is_time(part: Part) -> None:
            if (left := end - time.monotonic()) >= part.seconds:
                self._run(part, left)

        pool = ThreadPoolExecutor(self.jobs)
        try:
            list(pool.map(run_if_there_is_time, parts))
        finally:  # Ctrl-C doesn't reach the parts, each of which has a session of its own
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(self._running):
                _kill(process)

    def _run(self, part: Part, seconds: float) -> None:
        command, began = [*self.command, part.section, *part.cases], time.monotonic()
        options = {"env": self._environment_of(part), "start_new_session": True, "errors": "replace"}
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, **options) as process,
        ):
            self._running.add(process)
            limit = threading.Timer(seconds, _kill, [process])
            limit.start()
            try:
                for line in process.stdout:
                    self._take(part, line)
                status = process.wait()
            finally:
                limit.cancel()
                _kill(process)
                self._running.discard(process)
            errors.seek(0)
            last_words = " ".join(errors.read().split())[-300:].replace("`", "'")
        took = time.monotonic() - began
        if status:
            why = f": not finished in {seconds:.0f} s" if took >= seconds else f" with status {status}: `{last_words}`"
            self.report.add_row(part, [" ".join(part.cases), f"FAILED{why}"])
        self.report.finish(part, took)

    def _take(self, part: Part, line: str) -> None:
        if line.startswith(MARK) and line.endswith("\n"):
            message = json.loads(line.removeprefix(MARK))
            if "target" in message:
                self.report.add_figure(**message)
            else:
                self.report.add_row(part, message["cells"])

    def _environment_of(self, part: Part) -> dict[str, str]:
        """Checks share the GPUs' memory. They skip XLA's tuning, which is slow, and would disturb that of the tiles."""
        if part.alone:
            return self.environment
        flags = f"{self.environment.get('XLA_FLAGS', '')} {_UNTUNED}".strip()
        shared = self.environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags}
        if part.all_gpus:
            return shared
        gpus, named = self.report.machine["gpus"], self.environment.get("CUDA_VISIBLE_DEVICES")
        number = self.report.parts.index(part) % gpus
        return shared | {"CUDA_VISIBLE_DEVICES": named.split(",")[number] if named else str(number)}


def _kill(process: subprocess.Popen) -> None:
    """With the processes that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
