"""How long a run is, its learning rates, and when it logs, evaluates and saves: `Trainer`'s arithmetic, on the host.

The rate is an argument of the step. An optax schedule would log float32 where `Trainer` logs float64, and would compile
the run's length into the program, so that a longer run would miss the compilation cache.
"""

import math
from dataclasses import dataclass
from typing import Any

from jaxcp.config.training import TrainConfig


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        config = self.config
        return config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * self.steps_per_epoch)

    def learning_rate(self, step: int) -> float:
        """The rate that `step`, counted from 1, uses."""
        peak, kind = self.config.learning_rate, self.config.lr_scheduler_type
        options = self.config.lr_scheduler_kwargs or {}
        done, warmup = step - 1, self._in_steps(self.config.warmup_steps)
        if kind == "warmup_stable_decay":
            floor = options.get("min_lr_ratio", 0)
            return peak * (floor + (1 - floor) * self._stable_then_decaying(done, warmup, options))
        if kind != "constant" and done < warmup:
            return peak * (done / warmup)
        progress = (done - warmup) / max(1, self.steps - warmup)
        if kind == "linear":
            return peak * (1 - progress)
        if kind in ("cosine", "cosine_with_min_lr"):
            floor = options.get("min_lr", peak * options.get("min_lr_rate", 0))
            return floor + (peak - floor) * (1 + math.cos(2 * math.pi * options.get("num_cycles", 0.5) * progress)) / 2
        return peak

    def _stable_then_decaying(self, done: int, warmup: int, options: dict[str, Any]) -> float:
        """From 0 up to 1, and back down."""
        decay = options["num_decay_steps"]
        since_stable = done - warmup - options.get("num_stable_steps", self.steps - warmup - decay)
        if done < warmup:
            return _falling(options.get("warmup_type", "linear"), 1 - done / warmup, cycles=0.5)
        if 0 <= since_stable < decay:
            return _falling(options.get("decay_type", "cosine"), since_stable / decay, options.get("num_cycles", 0.5))
        return float(since_stable < 0)

    def logs_at(self, step: int) -> bool:
        return step % self._in_steps(self.config.logging_steps) == 0

    def evaluates_at(self, step: int) -> bool:
        config = self.config
        if step == 0:
            return config.eval_on_start
        if config.eval_strategy == "epoch":
            every: float | None = self.steps_per_epoch
        else:
            every = config.eval_steps or (config.logging_steps if config.eval_strategy == "steps" else None)
        return step == self.steps or (every is not None and step % self._in_steps(every) == 0)

    def saves_at(self, step: int) -> bool:
        strategy = self.config.save_strategy
        every = self.steps_per_epoch if strategy == "epoch" else self._in_steps(self.config.save_steps)
        return strategy in ("steps", "epoch") and step % every == 0

    def _in_steps(self, amount: float) -> int:
        return int(amount) if amount >= 1 else math.ceil(self.steps * amount)


def _falling(curve: str, progress: float, cycles: float) -> float:
    if curve == "cosine":
        return (1 + math.cos(2 * math.pi * cycles * progress)) / 2
    return 1 - (progress if curve == "linear" else math.sqrt(progress))
