"""A training run, from its config to its saved model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jaxcp.config.schema import Config
from jaxcp.data.loader import Loader
from jaxcp.errors import NonFiniteError
from jaxcp.hf.names import tensor_names
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer import find_tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.hf.weights_out import save_model
from jaxcp.models.decoder import Decoder, initialize
from jaxcp.models.weights import named_weights
from jaxcp.runtime.mesh import make_mesh
from jaxcp.training import report
from jaxcp.training.console import Console
from jaxcp.training.folder import RunFolder
from jaxcp.training.inputs import load_rows
from jaxcp.training.metrics import Line, Metrics
from jaxcp.training.optimizer import AdamW, TrainState
from jaxcp.training.schedule import Schedule
from jaxcp.training.setup import set_up


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    output_dir: Path
    model_dir: Path
    metrics: list[Line]  # the lines of metrics.jsonl
    train_loss: float
    eval_loss: float | None  # the last one; None without `data.eval`


class Run:
    def __init__(self, config: Config) -> None:
        """Check everything that can be wrong, cheapest first. `output_dir` is not touched."""
        self.console, self.folder = Console(), RunFolder(config)
        source = open_source(config.model)
        self.setup = setup = set_up(config, source, make_mesh(dp=config.mesh.dp, cp=config.mesh.cp, tp=config.mesh.tp))
        self.tokenizer = find_tokenizer(config.model, source)
        splits = {"train": config.data.train, "eval": config.data.eval}
        self.rows = {
            split: load_rows(split, names, setup, self.tokenizer, self.console)
            for split, names in splits.items()
            if names
        }
        self.folder.protect(file for rows in self.rows.values() for file in rows.corpus.files)
        self.pretrained = None if source.name is None else Pretrained(source.name, setup.shapes)
        self.loader = Loader(self.rows["train"], setup.batch_size, config.train.seed if config.data.shuffle else None)
        self.schedule = Schedule(setup.config.train, self.loader.batches_per_epoch)
        self._evaluate_batch = jax.jit(setup.step.evaluate)

    def execute(self) -> TrainResult:
        setup, config = self.setup, self.setup.config
        self._introduce()
        model = self.pretrained.load() if self.pretrained else initialize(setup.shapes, config.train.seed)
        state = AdamW(config.train).start(model)
        step = setup.step.compile(state, setup.batch_size)
        self.folder.begin(config)
        metrics = Metrics(self.folder.metrics, self.loader.batches_per_epoch, setup.non_embedding_parameters)
        state = self._train(state, step, metrics)
        summary = metrics.summary()
        self._save(state.model)
        metrics.log_end(summary)
        self.folder.finish()
        self.console.say(report.describe_end(metrics.lines))
        self.console.say(f"saved      {self.folder.model}")
        eval_loss = next((line["eval_loss"] for line in reversed(metrics.lines) if "eval_loss" in line), None)
        return TrainResult(self.folder.path, self.folder.model, metrics.lines, summary["train_loss"], eval_loss)

    def _train(self, state: TrainState, step: Callable, metrics: Metrics) -> TrainState:
        schedule, steps, spent = self.schedule, self.schedule.steps, 0.0
        with (
            self.loader.stream(range(steps), self.setup.step.place_microbatches) as batches,
            self.console.bar(steps) as show,
        ):
            self._evaluate_if_due(state.model, metrics)
            for number, batch in enumerate(batches, 1):
                began, rate = time.perf_counter(), schedule.learning_rate(number)
                state, result = step(state, batch, np.float32(rate))
                loss, norm, tokens = (value.item() for value in jax.block_until_ready(result))
                if not math.isfinite(loss + norm):
                    raise NonFiniteError(
                        f"At step {number} the loss is {loss:.6g} and the gradient's norm is {norm:.6g}. "
                        "The step was not applied, and no model was saved. "
                        "Lower train.learning_rate, or check the model's weights."
                    )
                metrics.count_step(loss, tokens)
                spent += time.perf_counter() - began
                left = spent / number * (steps - number)
                show(number, f"loss {loss:.4f}  {metrics.tokens / spent:,.0f} tokens/s  {report.duration(left)} left")
                if schedule.logs_at(number):
                    self.console.say(report.describe_step(metrics.log_step(norm, rate), steps, left))
                self._evaluate_if_due(state.model, metrics)
        return state

    def _evaluate_if_due(self, model: Decoder, metrics: Metrics) -> None:
        if "eval" not in self.rows or not self.schedule.evaluates_at(metrics.step):
            return
        loader = Loader(self.rows["eval"], self.setup.eval_batch_size)
        with loader.stream(range(loader.batches_per_epoch), self.setup.step.place) as batches:
            loss = sum(float(self._evaluate_batch(model, batch)) for batch in batches) / loader.rows.labels
        if not math.isfinite(loss):
            raise NonFiniteError(f"At step {metrics.step} the eval loss is {loss}. No model was saved.")
        self.console.say(report.describe_evaluation(metrics.log_evaluation(loss), self.schedule.steps))

    def _introduce(self) -> None:
        policy = self.setup.config.data.overlong
        data = [line for split, rows in self.rows.items() for line in report.describe_rows(split, rows, policy)]
        for line in (*report.describe_setup(self.setup), *data, report.describe_schedule(self.setup, self.schedule)):
            self.console.say(line)
        for warning in report.warnings(self.setup):
            self.console.warn(warning)
        if self.folder.held_unfinished_run:
            self.console.warn(f"{self.folder.path} holds an unfinished run, which this one replaces.")

    def _save(self, model: Decoder) -> None:
        asked = self.setup.config.model.save_dtype
        names = [name for path, weight in named_weights(model).items() for name in tensor_names(path, weight.slot)]
        if asked == "auto" and self.pretrained:
            dtypes = self.pretrained.dtypes
        else:
            dtypes = dict.fromkeys(names, "float32" if asked == "auto" else asked)
        with self.folder.writing_model() as folder:
            save_model(folder, model, self.setup.source, dtypes)
            if self.tokenizer:
                self.tokenizer.save(folder)
