"""What a command works with, opened and checked, cheapest first, and the same on every process."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from jaxcp.checkpoints.identity import ModelIdentity
from jaxcp.checkpoints.manifest import METRICS, read_manifest
from jaxcp.checkpoints.tensors import WEIGHTS, StoredTensors, tensor_checksums
from jaxcp.commands.end_of_turn import trained_end_of_turn
from jaxcp.commands.process import Process
from jaxcp.commands.splits import Split, SplitReader, eval_split
from jaxcp.config.schema import Config
from jaxcp.data.batch import Batch
from jaxcp.data.feed import Feed
from jaxcp.data.rows import Rows
from jaxcp.errors import UserError
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer import Tokenizer, find_tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.decoder import Decoder
from jaxcp.models.first_values import initialize
from jaxcp.models.weights import Weights, trainable, with_weights
from jaxcp.objectives.function import FunctionObjective
from jaxcp.reporting.summary import describe_pass_through
from jaxcp.training.evaluation import Evaluation, Scorer
from jaxcp.training.fit import require_fit
from jaxcp.training.kernels import agree_on
from jaxcp.training.metrics import Line, Totals
from jaxcp.training.setup import Setup, set_up, try_kernels_for


class Restored(NamedTuple):
    path: Path
    model: Decoder
    moments: dict[str, Weights]
    totals: Totals
    lines: list[Line]


@dataclass(frozen=True)
class Job:
    process: Process
    setup: Setup
    tokenizer: Tokenizer | None
    splits: dict[str, Split]
    pretrained: Pretrained | None
    adapter: Pretrained | None  # to start from
    end_of_turn: int | None  # the token that ends the replies which are trained on

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def rows(self) -> dict[str, Rows]:
        """Those that this process has."""
        return {name: split.rows for name, split in self.splits.items() if split.rows is not None}

    @property
    def identity(self) -> ModelIdentity:
        source, digest = self.setup.source, self.pretrained.digest if self.pretrained else None
        return ModelIdentity.of_config(self.config.model, source.fields, digest)

    def first_weights(self, zeros: bool = True) -> Decoder:
        """`zeros=False` gives a new adapter's B random values too."""
        if start := self.adapter if self.config.model.lora else self.pretrained:
            return self.load(start, self.frozen_weights())
        model = self.frozen_weights()
        with self.process.working("drawing", "random weights"):
            return initialize(model, self.config.train.seed, zeros)

    def frozen_weights(self) -> Decoder:
        """The model, with values for only the weights that are not trained."""
        model = self.setup.abstract_model
        return self.load(self.pretrained, model) if self.pretrained and self.config.model.lora else model

    def load(self, files: Pretrained, into: Decoder) -> Decoder:
        with self.process.preparing("loading", "the weights"):
            return files.load(into)

    def restore(self, checkpoint: Path, moments: Sequence[str] = ()) -> Restored:
        """If the checkpoint is damaged, all processes raise `DamagedError`."""
        with self.process.preparing("loading", str(checkpoint)):
            manifest, like = read_manifest(checkpoint), trainable(self.setup.abstract_model)
            lines = [json.loads(line) for line in (checkpoint / METRICS).read_bytes().splitlines()]
            stored = {part: StoredTensors(checkpoint, manifest, part) for part in (WEIGHTS, *moments)}
            parts = {part: tensors.onto_mesh(like) for part, tensors in stored.items()}
        sums = {part: tensor_checksums(weights) for part, weights in parts.items()}
        with self.process.preparing():
            for part, tensors in stored.items():
                tensors.verify(sums[part])
        model = with_weights(self.frozen_weights(), parts.pop(WEIGHTS))
        return Restored(checkpoint, model, parts, manifest.progress, lines)

    def training_feed(self) -> Feed:
        return self.feed("train", self.setup.train_batch, self.config.train.seed if self.config.data.shuffle else None)

    def compile_scorer(self, beside: int) -> Scorer:
        """Early, so that a batch that is too large is found before training. `beside` is what else a device holds."""
        setup = self.setup
        with self.process.preparing("compiling", "the evaluation"):
            scorer = Scorer(setup.step, setup.abstract_model, setup.step.abstract_batch(setup.eval_batch_size))
            what = f"Evaluating {setup.eval_batch_size} rows at a time (see train.per_device_eval_batch_size)"
            require_fit(scorer.program, setup.mesh, what, beside)
        return scorer

    def evaluation(self, scorer: Scorer) -> Evaluation:
        names = self.config.data.eval_sets or [""]
        return Evaluation(scorer, {name: self.feed(eval_split(name), scorer.batch) for name in names})

    def feed(self, name: str, abstract: Batch, seed: int | None = None) -> Feed:
        split, cluster = self.splits[name], self.process.cluster
        return Feed(split.rows, split.count, abstract, seed, dispatch=self.config.data.dispatch and cluster.count > 1)


def open_job(config: Config, mesh: Mesh, process: Process, splits: tuple[str, ...] = ("train", "eval")) -> Job:
    lora, cluster, console = config.model.lora, process.cluster, process.console
    if lora and config.model.path is None:  # `plan` needs only the shapes
        raise UserError("model.lora is for a trained model, but model.path is not set.")
    with process.preparing("opening", "the model"):
        source = open_source(config.model)
        tokenizer = find_tokenizer(config.model, source.folder, config.data.chat_template)
    with process.preparing("checking", "and timing the GPU's kernels"):
        trials = try_kernels_for(config, source, mesh)
    trials = agree_on(cluster.gather(trials))
    with process.preparing():
        setup = set_up(config, source, mesh, trials)
        if config.objective.function and isinstance(objective := setup.step.objective, FunctionObjective):
            objective.require_independent_of_packing()
    data = SplitReader.for_model(config, tokenizer, setup.spec, console).on_every_process(process, splits)
    end = process.on_first(lambda: trained_end_of_turn(tokenizer, data.get("train"), console.warn), interruptible=True)
    with process.preparing("finding", "the weights"):
        if lora and end is not None and end not in source.stops():
            untrained = tuple(sorted({end, *source.untrained_tokens}))
            setup = set_up(config, replace(source, untrained_tokens=untrained), mesh, trials)
        model, family, source = setup.abstract_model, source.family, setup.source
        pretrained = None if source.name is None else Pretrained(source.name, model, family, source=source)
        adapter = Pretrained(lora.path, model, family, adapter=True) if lora and lora.path else None
    if pretrained and pretrained.pass_through:
        console.say(describe_pass_through(pretrained.pass_through))
    facts = {f"the model's {key}": value for key, value in source.fields.items()}
    facts["the digest of the weights"] = [files.digest for files in (pretrained, adapter) if files]
    facts["the trained token rows"] = lora and setup.config.flat()["model.lora.trainable_token_indices"]
    cluster.require_same(facts, "Give every host the same model.")
    return Job(process, setup, tokenizer, data, pretrained, adapter, end)
