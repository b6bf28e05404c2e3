"""What the loop asks of the rest of a run. `reporting/` and `checkpoints/` provide it."""

from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, NoReturn, Protocol

from jaxcp.models.decoder import Decoder
from jaxcp.training.metrics import Line, Totals
from jaxcp.training.optimizer import TrainState

SaveReason = Literal["due", "clock", "last"]


class Requests(NamedTuple):
    """What a process asks for between two steps. All processes then act on the highest value of each."""

    signal: int = 0  # to save and stop for
    timed_checkpoint: int = 0
    raise_failure: int = 0  # a write has failed on this process
    should_training_stop: int = 0  # these three come from callbacks
    should_evaluate: int = 0
    should_save: int = 0


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def working(self, verb: str, what: str) -> AbstractContextManager[None]:
        """Announces the block if it takes a while."""


class Saver(Protocol):
    """Every process makes the same calls."""

    def requests(self, longest_step: float | None, another_step: bool) -> Requests: ...

    def raise_failure(self) -> None:
        """Raise, on all processes, what has gone wrong in writing on any."""

    def save(self, state: TrainState, totals: Totals, reason: SaveReason, best_step: int | None) -> bool:
        """Whether a checkpoint was begun. That of `best_step` is never deleted."""

    def trust(self, step: int) -> None:
        """The weights after this step gave a finite loss and gradient, so their checkpoint may replace older ones."""

    def would_replace(self) -> bool:
        """Whether the run's last weights would take the place of a checkpoint or of a finished model."""

    def rescue(
        self, error: BaseException, state: TrainState, totals: Totals, best_step: int | None, diverged: bool
    ) -> None:
        """Save a run that has failed. No run continues by itself from weights that have `diverged`."""

    def stop(self, signal: int, step: int) -> NoReturn: ...

    def save_model(self, model: Decoder, step: int, lines: list[Line]) -> int | None:
        """Returns the step that was taken as the best, if the best model was asked for."""
