"""The errors that users see as one message, with no traceback."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

SHOWN_AS: dict[str, str] = {}  # how the paths of a bucket's local copies start, and how its addresses do


class UserError(ValueError):
    """A mistake in the config, data, model or mesh. The message says what was found and what would work."""

    def __init__(self, message: str) -> None:
        super().__init__(_with_addresses(message))


class BucketError(UserError):
    """A bucket can't be reached, or refuses. That says nothing about what it holds."""


class MistakesError(UserError):
    """Several mistakes, found together."""

    def __init__(self, mistakes: list[str], where: str = "The config") -> None:
        heading = f"{where} has {len(mistakes)} mistakes:"
        super().__init__("\n  - ".join([heading, *map(printable, mistakes)]))


class SettingError(UserError):
    """A record shows that the config doesn't suit the data. `data.bad_rows=skip` does not pass over it."""


class NonFiniteError(FloatingPointError):
    """A loss or gradient was NaN or infinite."""


class DamagedError(UserError):
    """A checkpoint can't be read, or is not what was written."""


class ClusterError(RuntimeError):
    """Another process has failed or is lost, or this one failed where the others can't be told."""


class Stopped(SystemExit):
    """A signal stopped the run. The code is 128 + its number."""


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 120


def brief(value: object) -> str:
    """`value` for a message: quoted, escaped, and short however large it is."""
    return _BRIEF.repr(_with_addresses(value) if isinstance(value, str) else value)


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    """A sentence that offers the nearest of `known`, with a space before it; empty if none is near."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]}?" if near else ""


def one_line(error: BaseException) -> str:
    """What a library said, fit to stand inside our message."""
    return " ".join(str(error).split())[:400]


def without_locations(said: str) -> str:
    """TensorStore ends its messages with the places in its source that they have passed."""
    return re.split(r" \[[\w \[\]]+='", said)[0]


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """A path that can't be read, or is too long, is the user's to mend."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"Can't use {brief(str(error.filename))}: {error.strerror}.") from None


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file's name can't steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in _with_addresses(text))


def _with_addresses(text: str) -> str:
    for start, scheme in list(SHOWN_AS.items()):
        text = text.replace(start, scheme)
    return text
