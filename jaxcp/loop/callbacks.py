"""Letting a program watch and steer a run, with the names and arguments of `transformers.TrainerCallback`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcp.config.training import TrainConfig
from jaxcp.loop.best import Best
from jaxcp.loop.metrics import Line, Metrics


@dataclass(frozen=True)
class TrainerState:
    global_step: int
    max_steps: int
    epoch: float
    num_input_tokens_seen: int
    log_history: list[Line]
    is_world_process_zero: bool
    best_metric: float | None  # of the evaluations before the one that is being reported
    best_global_step: int | None


@dataclass
class TrainerControl:
    """Set on any process, these take effect on all, before the next step."""

    should_training_stop: bool = False  # evaluate, save and finish
    should_evaluate: bool = False
    should_save: bool = False


class Callback:
    """Override any of these. They are called on every process. `args` is the config's `train` section."""

    def on_train_begin(
        self, args: TrainConfig, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None: ...

    def on_step_end(self, args: TrainConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None: ...

    def on_log(
        self, args: TrainConfig, state: TrainerState, control: TrainerControl, logs: Line, **kwargs: Any
    ) -> None:
        """For each line of metrics.jsonl."""

    def on_evaluate(
        self, args: TrainConfig, state: TrainerState, control: TrainerControl, metrics: Line, **kwargs: Any
    ) -> None: ...

    def on_save(self, args: TrainConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """When a checkpoint is begun. It is written in the background."""

    def on_train_end(self, args: TrainConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None: ...


@dataclass
class Callbacks:
    listeners: Sequence[Callback]
    args: TrainConfig
    metrics: Metrics
    max_steps: int
    is_main_process: bool
    best: Best
    control: TrainerControl = field(default_factory=TrainerControl)
    failure: BaseException | None = None  # of a listener, which the loop raises when the processes next meet

    def forget_requests(self) -> None:
        """Once they are met. A request to stop stays."""
        self.control.should_evaluate = self.control.should_save = False

    def catch_up(self) -> None:
        """Go through a continued run's earlier evaluations, so that early stopping counts on as in an unbroken run."""
        for line in self.metrics.lines:
            if (value := line.get(self.args.best_metric_key or "")) is not None:
                for listener in self.listeners:
                    if count := getattr(listener, "check_metric_value", None):  # `EarlyStoppingCallback`'s
                        count(self.args, self.state(), self.control, value)
                self.best.update(line)

    def call(self, event: str, **more: Line) -> None:
        """A listener that fails hears no more. The others do, so that the step is still shown and tracked."""
        state = self.state()
        for listener in self.listeners:
            try:
                if method := getattr(listener, event, None):
                    method(self.args, state, self.control, **more)
            except BaseException as error:
                self.failure = self.failure or error
                self.listeners = [other for other in self.listeners if other is not listener]

    def state(self) -> TrainerState:
        metrics, best = self.metrics, self.best
        return TrainerState(
            metrics.step,
            self.max_steps,
            metrics.epoch,
            metrics.tokens,
            metrics.lines,
            self.is_main_process,
            best.metric,
            best.step,
        )


def events_that_never_fire(listeners: Sequence[Callback]) -> Iterator[str]:
    """A warning for each listener that has written a method for one."""
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for listener in listeners:
        own = (vars(kind) for kind in type(listener).__mro__ if kind.__name__ != "TrainerCallback")
        if never := sorted({name for names in own for name in names if name.startswith("on_")} - set(events)):
            yield (
                f"{type(listener).__name__} has {' and '.join(never)}, which jaxcp never calls. "
                f"Its events are {', '.join(events)}."
            )
