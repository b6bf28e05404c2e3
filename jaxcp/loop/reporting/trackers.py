"""Where metrics go besides metrics.jsonl: the plot, TensorBoard, and Weights & Biases. Only process 0 sends them."""

import importlib.util
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from jaxcp.config.schema import Config
from jaxcp.config.training import TrainConfig
from jaxcp.errors import UserError, one_line
from jaxcp.loop.callbacks import Callback
from jaxcp.loop.metrics import Line, Metrics

Send = Callable[[Line], None]

_LIBRARIES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_PLOT_SECONDS = 120


def require_trackers(config: TrainConfig) -> None:
    for name in config.report_to:
        if importlib.util.find_spec(_LIBRARIES[name]) is None:
            raise UserError(
                f"train.report_to has {name}, which needs {_LIBRARIES[name]}: install jaxcp's extra {name}."
            )


class Trackers(ExitStack, Callback):
    """A callback that passes each line on to whatever `open` has opened. Leaving its `with` block closes those."""

    def __init__(self, config: Config, metrics: Metrics, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._config, self._metrics, self._warn = config, metrics, warn
        self._sends: list[Send] = []
        self._drawn = time.monotonic()

    def open(self, output_dir: Path, plot: Path, tensorboard: Path) -> None:
        names, step = self._config.train.report_to, self._metrics.step
        self.callback(self._draw, plot)
        self._sends.append(lambda _: self._draw(plot, every=_PLOT_SECONDS))
        if "tensorboard" in names:
            self._sends.append(self.enter_context(_tensorboard(tensorboard, step)))
        if "wandb" in names:
            self._sends.append(self.enter_context(_wandb(self._config, output_dir, step)))

    def on_log(self, args: Any, state: Any, control: Any, logs: Line, **kwargs: Any) -> None:
        for send in self._sends:
            send(logs)

    def show(self, samples: list[Line]) -> None:
        for send in self._sends if samples else ():
            send({"step": samples[0]["step"], "samples": samples})

    def _draw(self, path: Path, every: float = 0) -> None:
        if not self._metrics.lines or time.monotonic() - self._drawn < every:
            return
        from jaxcp.loop.reporting.plots import draw_run  # slow to import

        partial = path.with_suffix(".partial")
        try:
            draw_run(self._metrics.lines).savefig(partial, format="png")
            partial.replace(path)
        except OSError as error:
            self._warn(f"Can't write {path}: {error.strerror}.")
        self._drawn = time.monotonic()


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    purge = step + 1 if step else None  # hides the steps that a continued run takes again
    with closing(SummaryWriter(str(folder), purge_step=purge, flush_secs=10)) as writer:

        def send(line: Line) -> None:
            for name, value in scalars(line).items():
                writer.add_scalar(name, value, line["step"])
            for number, sample in enumerate(line.get("samples", ())):  # indented, since it is read as Markdown
                text = f"{sample['prompt']}⟦{sample['completion']}⟧"
                writer.add_text(f"samples/{number}", "\n".join(f"    {x}" for x in text.splitlines()), line["step"])

        yield send


@contextmanager
def _wandb(config: Config, folder: Path, step: int) -> Iterator[Send]:
    """A continued run goes on under the same id."""
    import wandb

    known = folder / "wandb" / "id"
    if step == 0 or not known.exists():
        known.parent.mkdir(exist_ok=True)
        known.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    where: dict[str, Any] = {
        "project": os.environ.get("WANDB_PROJECT", "jaxcp"),
        "dir": folder,
        "id": known.read_text(),
    }
    try:
        run = wandb.init(name=config.train.run_name or config.output_dir, config=config.flat(), resume="allow", **where)
    except wandb.Error as error:
        raise UserError(f"Weights & Biases said: {one_line(error)} Log in, or set WANDB_MODE=offline.") from None
    with run:
        run.define_metric("*", step_metric="train/global_step")  # its own step can't go back to a checkpoint's

        def send(line: Line) -> None:
            rows = [[each["prompt"], each["completion"]] for each in line.get("samples", ())]
            table = {"samples": wandb.Table(columns=["prompt", "completion"], data=rows)} if rows else {}
            run.log(scalars(line) | table | {"train/global_step": line["step"]})

        yield send


def scalars(line: Line) -> dict[str, float]:
    """Under `train/` and `eval/`, as `Trainer` has them."""
    found = {
        f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}": float(value)
        for key, value in line.items()
        if key != "step" and isinstance(value, int | float)
    }
    by_position = line.get("eval_loss_by_position", [])
    return found | {f"eval_by_position/from_{part['start']:08}": part["loss"] for part in by_position}
