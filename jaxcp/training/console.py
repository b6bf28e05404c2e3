"""Printing: live bars on a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxcp.errors import printable

_QUIET_SECONDS = 15  # between plain lines about a long wait


class Console:
    def __init__(self, quiet: bool = False, bars: bool = True) -> None:
        # A notebook gets plain lines too: a live bar there needs ipywidgets.
        self._out = rich.console.Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False, quiet=quiet
        )
        self._live = bars and not quiet and self._out.is_terminal and self._out.file.isatty()

    def say(self, text: str) -> None:
        self._out.print(self._encodable(text))

    def warn(self, text: str) -> None:
        self._out.print(self._encodable(f"warning: {text}"), style="yellow")

    def _encodable(self, text: str) -> str:
        return printable(text).encode(self._out.encoding, "backslashreplace").decode(self._out.encoding)

    @contextmanager
    def counting(self, doing: str, unit: str) -> Iterator[Callable[[int], None]]:
        """Show a count whose end is not known."""
        said = time.monotonic()
        with self._progress(TextColumn("{task.description}: {task.completed:,} " + unit)) as progress:
            task = progress.add_task(doing, total=None)

            def show(count: int) -> None:
                nonlocal said
                progress.update(task, completed=count)
                if not self._live and time.monotonic() - said > _QUIET_SECONDS:
                    said = time.monotonic()
                    self.say(f"{doing}: {count:,} {unit}")

            yield show

    @contextmanager
    def bar(self, total: int) -> Iterator[Callable[[int, str], None]]:
        """A bar under the printed lines, on a terminal only."""
        with self._progress(
            BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        ) as progress:
            task = progress.add_task("", total=total)
            yield lambda done, status: progress.update(task, completed=done, description=status)

    def _progress(self, *columns: rich.progress.ProgressColumn) -> Progress:
        return Progress(*columns, console=self._out, transient=True, disable=not self._live, refresh_per_second=2)
