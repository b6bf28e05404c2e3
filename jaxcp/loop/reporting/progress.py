"""A run's steps and evaluations on the console, with a bar under them on a terminal."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxcp.formatting import amount, duration
from jaxcp.loop.callbacks import Callback
from jaxcp.loop.metrics import Line, Metrics, eval_sets, objective_metrics
from jaxcp.loop.reporting.console import Console

_DETAILS = re.compile(r".*/(chosen|rejected|low_mean|high_mean|min_length|max_length)|reward_std|frac_.*")


@dataclass(frozen=True)
class ShowProgress(Callback):
    console: Console
    move_bar: Callable[[int, str], None]
    metrics: Metrics
    steps: int

    def on_step_end(self, *_: Any, **__: Any) -> None:
        speed = self.metrics.pace()[1]
        self.move_bar(self.metrics.step, f"loss {self.metrics.last_loss:z.4f}  {speed:,.0f} tokens/s  {self._left()}")

    def on_log(self, args: Any, state: Any, control: Any, logs: Line, **kwargs: Any) -> None:
        step = f"step {logs['step']:>{len(str(self.steps))}}/{self.steps}"
        if "eval_loss" in logs:
            self.console.say(f"{step}  {describe_scores(logs)}")
        elif "loss" in logs:
            mfu = f"  MFU {logs['mfu']:.0%}" if "mfu" in logs else ""
            self.console.say(
                f"{step}  loss {logs['loss']:z.4f}{_headlines(logs)}  grad norm {logs['grad_norm']:.3f}  "
                f"lr {logs['learning_rate']:.2e}  "
                f"{logs['tokens_per_second']:,.0f} tokens/s{mfu}  {self._left()}"
            )

    def _left(self) -> str:
        return f"{duration(self.metrics.pace()[0] * (self.steps - self.metrics.step))} left"


def describe_scores(line: Line) -> str:
    if "eval_perplexity" in line:
        more = f"  perplexity {line['eval_perplexity']:.4g}  accuracy {line['eval_accuracy']:.1%}"
    else:
        of_sets = tuple(f"eval_{name}_" for name in eval_sets(line))
        more = _headlines({key.removeprefix("eval_"): x for key, x in line.items() if not key.startswith(of_sets)})
    sets = "".join(f"  {name} loss {line[f'eval_{name}_loss']:z.4f}" for name in eval_sets(line))
    return f"eval loss {line['eval_loss']:z.4f}{more}{sets}"


def _headlines(line: Line) -> str:
    """The first few of the objective's own metrics."""
    names = [name for name in objective_metrics(line) if not _DETAILS.fullmatch(name)]
    return "".join(f"  {name} {line[name]:.4g}" for name in names[:3])


def describe_end(lines: list[Line]) -> str:
    name = "reward" if any("eval_reward" in line for line in lines) else "loss"
    last, evals = lines[-1], [f"{line[f'eval_{name}']:z.4f}" for line in lines if f"eval_{name}" in line]
    first_and_last = evals if len(evals) < 2 else [evals[0], evals[-1]]
    return (
        f"done       {amount(last['step'], 'step')} and {amount(last['num_input_tokens_seen'], 'token')} in "
        f"{duration(last['train_runtime'])}, mean loss {last['train_loss']:z.4f}"
        + (f", eval {name} {' to '.join(first_and_last)}" if evals else "")
        + (f"; the model is that of step {last['best_step']:,}, the best" if "best_step" in last else "")
    )
