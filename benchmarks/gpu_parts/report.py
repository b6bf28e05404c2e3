"""The Markdown report, which is on the disk and up to date whenever the check stops."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .plan import SECTIONS, TARGETS, Part


class Report:
    def __init__(self, path: Path, machine: dict[str, Any], parts: Sequence[Part]) -> None:
        self.path, self.machine, self.parts = path, machine, parts
        self._rows: dict[Part, list[list[str]]] = {part: [] for part in parts}
        self._finished: dict[Part, float] = {}
        self._figures: dict[str, tuple[str, str, str]] = {}
        self._lock = threading.RLock()
        self._write()

    def add_row(self, part: Part, cells: list[str]) -> None:
        with self._lock:
            self._rows[part].append(cells)
            print(_line(cells), flush=True)
            self._write()

    def add_figure(self, target: str, value: float | None, about: str, comparable: bool) -> None:
        """A figure is judged only on an H100, and only if it was measured at the target's sizes."""
        verdict = "not judged"
        if value is not None and comparable and "H100" in self.machine["kind"]:
            verdict = "met" if value >= TARGETS[target].least else "missed"
        with self._lock:
            self._figures[target] = "unknown" if value is None else f"{value:.1%}", about, verdict
            self._write()

    def finish(self, part: Part, seconds: float) -> None:
        with self._lock:
            self._finished[part] = seconds
            self._write()

    @property
    def failed(self) -> list[Part]:
        return [part for part, rows in self._rows.items() if any(row[-1].startswith("FAILED") for row in rows)]

    @property
    def not_run(self) -> list[Part]:
        return [part for part in self.parts if part not in self._finished]

    @property
    def passed(self) -> bool:
        return not self.failed and not self.not_run

    def summary(self) -> str:
        lines = ["Every part passed."] if self.passed else []
        if self.failed:
            lines.append(f"These parts FAILED: {'; '.join(map(_name, self.failed))}.")
        if self.not_run:
            lines.append(f"These parts were not run (see --minutes): {'; '.join(map(_name, self.not_run))}.")
        unmeasured = "not measured", "", ""
        rows = ([it.what, f"{it.least:.0%}", *self._figures.get(name, unmeasured)] for name, it in TARGETS.items())
        return "\n\n".join([*lines, _table("Target on an H100 | At least | Measured | On | Verdict", rows)])

    def _write(self) -> None:
        blocks = ["# jaxcp on GPUs", "{gpus} × {kind}, with {software}.".format(**self.machine), self.summary()]
        for name, section in SECTIONS.items():
            if parts := [part for part in self.parts if part.section == name]:
                rows = (row for part in parts for row in self._rows[part] or [[" ".join(part.cases), "not run"]])
                blocks += [f"## {section.title}", section.about, _table(section.columns, rows)]
        times = ([_name(part), f"{part.seconds:.0f}", f"{took:.0f}"] for part, took in self._finished.items())
        blocks += ["## Time", _table("Part | Seconds planned | Seconds taken", times)]
        self.path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _name(part: Part) -> str:
    return f"{part.section} {' '.join(part.cases)}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def _table(columns: str, rows: Iterable[list[str]]) -> str:
    return "\n".join([f"| {columns} |", "|---" * (columns.count("|") + 1) + "|", *map(_line, rows)])
