"""A training run, from its config to its saved model."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jaxcp.config.schema import Config
from jaxcp.data.loader import Loader
from jaxcp.data.rows import Batch
from jaxcp.errors import NonFiniteError
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer import find_tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.decoder import Decoder, initialize
from jaxcp.runtime.gpus import peak_flops
from jaxcp.runtime.memory import peak_memory
from jaxcp.runtime.mesh import make_mesh
from jaxcp.training import report
from jaxcp.training.console import Console
from jaxcp.training.evaluation import Evaluation
from jaxcp.training.fit import explaining_exhaustion, require_fit
from jaxcp.training.flops import Work, model_flops
from jaxcp.training.folder import RunFolder
from jaxcp.training.inputs import load_splits
from jaxcp.training.metrics import Line, Metrics
from jaxcp.training.optimizer import AdamW, TrainState
from jaxcp.training.saving import save_trained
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
    @explaining_exhaustion()
    def __init__(self, config: Config, config_file: Path | None) -> None:
        """Check everything that can be wrong, cheapest first. `output_dir` is not touched."""
        self.console, self.folder = Console(), RunFolder(config, config_file)
        source = open_source(config.model)
        self.setup = setup = set_up(config, source, make_mesh(dp=config.mesh.dp, cp=config.mesh.cp, tp=config.mesh.tp))
        self.tokenizer = find_tokenizer(config.model, source)
        rows = load_splits(setup, self.tokenizer, self.console)
        self.folder.protect(file for split in rows.values() for file in split.corpus.files)
        self.pretrained = None if source.name is None else Pretrained(source.name, setup.shapes)
        self.loader = Loader(rows["train"], setup.batch_size, config.train.seed if config.data.shuffle else None)
        self.schedule = Schedule(setup.config.train, self.loader.batches_per_epoch)
        report.introduce(self.console, setup, rows, self.schedule)
        self.program = setup.compile()
        require_fit(self.program, setup.mesh, "A training step")
        self.evaluation = Evaluation(setup, rows["eval"]) if "eval" in rows else None

    @explaining_exhaustion()
    def execute(self) -> TrainResult:
        setup, config = self.setup, self.setup.config
        model = self.pretrained.load() if self.pretrained else initialize(setup.shapes, config.train.seed)
        state = AdamW(config.train).start(model)
        with self.folder.writing(config, self.console.warn):
            peak = peak_flops(setup.mesh, config.model.dtype)
            metrics = Metrics(self.folder.metrics, self.loader.batches_per_epoch, setup.non_embedding_parameters, peak)
            state = self._train(state, metrics)
            summary = metrics.summary()
            with self.folder.writing_model() as folder:
                save_trained(folder, state.model, setup, self.pretrained, self.tokenizer, self.console.warn)
            metrics.log_end(summary)
        self.console.say(report.describe_end(metrics.lines))
        self.console.say(f"saved      {self.folder.model}")
        eval_loss = next((line["eval_loss"] for line in reversed(metrics.lines) if "eval_loss" in line), None)
        return TrainResult(self.folder.path, self.folder.model, metrics.lines, summary["train_loss"], eval_loss)

    def _train(self, state: TrainState, metrics: Metrics) -> TrainState:
        steps, spent = self.schedule.steps, 0.0
        with (
            self.loader.stream(range(steps), self.setup.step.place_microbatches) as batches,
            self.console.bar(steps) as show,
        ):
            self._evaluate_if_due(state.model, metrics)
            for number, batch in enumerate(batches, 1):
                began, rate = time.perf_counter(), self.schedule.learning_rate(number)
                with self._profiling(number):
                    state, loss, norm, work = self._step(number, state, batch, rate)
                metrics.count_step(loss, work.tokens, model_flops(self.setup.shapes, work))
                spent += time.perf_counter() - began
                left = spent / number * (steps - number)
                show(number, f"loss {loss:.4f}  {metrics.tokens / spent:,.0f} tokens/s  {report.duration(left)} left")
                if self.schedule.logs_at(number):
                    line = metrics.log_step(norm, rate, peak_memory(self.setup.mesh))
                    self.console.say(report.describe_step(line, steps, left))
                self._evaluate_if_due(state.model, metrics)
        return state

    def _step(self, number: int, state: TrainState, batch: Batch, rate: float) -> tuple[TrainState, float, float, Work]:
        state, result = self.program(state, batch, np.float32(rate))
        loss, norm, *work = (value.item() for value in jax.block_until_ready(result))
        if not math.isfinite(loss + norm):
            raise NonFiniteError(
                f"At step {number} the loss is {loss:.6g} and the gradient's norm is {norm:.6g}. The step was not "
                "applied, and no model was saved. Lower train.learning_rate, or check the model's weights."
            )
        return state, loss, norm, Work(*work)

    def _profiling(self, number: int) -> AbstractContextManager[None]:
        """The first step also sets up the devices' libraries, so it is not typical."""
        wanted = self.setup.config.train.profile and number == min(2, self.schedule.steps)
        return jax.profiler.trace(self.folder.profile) if wanted else nullcontext()

    def _evaluate_if_due(self, model: Decoder, metrics: Metrics) -> None:
        if self.evaluation and self.schedule.evaluates_at(metrics.step):
            line = metrics.log_evaluation(self.evaluation.loss(model, metrics.step))
            self.console.say(report.describe_evaluation(line, self.schedule.steps))
