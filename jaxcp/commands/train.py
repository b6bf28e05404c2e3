"""A training run, from its config or its last checkpoint to its saved model."""

from collections.abc import Sequence
from pathlib import Path

from jaxcp.config.schema import Config
from jaxcp.loop.callbacks import Callback
from jaxcp.loop.loop import Loop, TrainResult
from jaxcp.loop.policy import Policy
from jaxcp.loop.starting import open_loop


def run_training(config: Config, config_file: Path | None, callbacks: Sequence[Callback] = ()) -> TrainResult:
    with open_loop(config, config_file, callbacks) as loop:
        if config.objective.samples:
            _sample_and_step(loop)
        elif not loop.begin():
            loader, numbers = loop.run.training_loader(), range(loop.metrics.step, loop.schedule.steps)
            with loader.stream(numbers) as batches:
                for number, batch in zip(numbers, batches, strict=True):
                    loop.step(batch, more=loop.run.statistics(loader, number))
                    if loop.between_steps():
                        break
        loop.finish()
    return loop.result()


def _sample_and_step(loop: Loop) -> None:
    policy = Policy(loop.run, loop.rewards, loop.callbacks.state)
    loop.evaluation, loop.is_online = policy, True
    finished = loop.begin()
    while not finished:
        policy.take_step(loop)
        finished = loop.between_steps()
