"""Printing: live bars on a terminal, plain lines anywhere else."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from jaxcp.errors import printable
from jaxcp.formatting import amount

_QUIET_SECONDS = 15  # between plain lines about a long wait
_BRIEF_SECONDS = 2  # work that ends sooner is not announced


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

    def show(self, *pieces: tuple[str, str]) -> None:
        """One line of (text, style)."""
        self._out.print(Text.assemble(*((self._encodable(text), style) for text, style in pieces)))

    def _encodable(self, text: str) -> str:
        return printable(text).encode(self._out.encoding, "backslashreplace").decode(self._out.encoding)

    @contextmanager
    def working(self, verb: str, what: str) -> Iterator[None]:
        """If the block takes a while, say what it does, as in ("compiling", "the training step"), and repeat that."""
        began, done = time.monotonic(), threading.Event()

        def announce() -> None:
            wait, so_far = _BRIEF_SECONDS, ""
            while not done.wait(wait):
                seconds = round(time.monotonic() - began)
                self.say(f"{verb:<10} {what}{so_far.format(seconds)}")
                wait, so_far = max(_QUIET_SECONDS, seconds // 4), ", {:,} s so far"

        announcer = threading.Thread(target=announce, daemon=True)
        announcer.start()
        try:
            yield
        finally:
            done.set()
            announcer.join()

    @contextmanager
    def reading(self, doing: str) -> Iterator[Callable[[float, int], None]]:
        """Show what part of some files is done, and how many records that is."""
        said = time.monotonic()
        columns = BarColumn(bar_width=24), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        with self._progress(*columns) as progress:
            task = progress.add_task(doing, total=1)

            def show(part: float, count: int) -> None:
                nonlocal said
                progress.update(task, completed=part, description=f"{doing}: {amount(count, 'record')}")
                if not self._live and time.monotonic() - said > _QUIET_SECONDS:
                    said = time.monotonic()
                    self.say(f"{doing}: {part:.0%}, {amount(count, 'record')}")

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
