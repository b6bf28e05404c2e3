"""What a command works with, opened and checked, cheapest first, and the same on every process."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxcp.checkpoints.identity import ModelIdentity
from jaxcp.checkpoints.manifest import METRICS, read_manifest
from jaxcp.checkpoints.tensors import WEIGHTS, StoredTensors, tensor_checksums
from jaxcp.commands.end_of_turn import trained_stops
from jaxcp.commands.process import Process
from jaxcp.commands.splits import Split, SplitReader, eval_split
from jaxcp.commands.tower import with_tower_if_needed
from jaxcp.config.schema import Config
from jaxcp.data.batch import Batch
from jaxcp.data.feed import Feed
from jaxcp.data.images.tokens import expects_images
from jaxcp.data.order import require_known_shuffle
from jaxcp.data.rows import Rows
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.hf.digests import WeightFiles
from jaxcp.hf.image_processor import ImageProcessor
from jaxcp.hf.source import ModelSource, open_source
from jaxcp.hf.tokenizer import Tokenizer, find_tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.decoder import Decoder
from jaxcp.models.first_values import initialize
from jaxcp.models.weights import Weights, is_trainable, named_weights, trainable, with_weights
from jaxcp.objectives.function import FunctionObjective
from jaxcp.reporting.summary import describe_pass_through
from jaxcp.runtime.memory import device_capacity
from jaxcp.training.evaluation import Evaluation, Scorer
from jaxcp.training.fit import require_fit
from jaxcp.training.kernels import Trials, agree_on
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
    stops: list[int]  # the tokens that end the replies which are trained on
    processor: ImageProcessor | None = None  # of a model that can be trained on images

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def rows(self) -> dict[str, Rows]:
        """Those that this process has."""
        return {name: split.rows for name, split in self.splits.items() if split.rows is not None}

    @property
    def reader(self) -> SplitReader:
        return SplitReader.for_model(self.config, self.tokenizer, self.setup.spec, self.process.console, self.processor)

    @property
    def identity(self) -> ModelIdentity:
        source, digest = self.setup.source, self.pretrained.digest if self.pretrained else None
        return ModelIdentity.of_config(self.config.model, source.fields, digest)

    def first_weights(self, zeros: bool = True) -> Decoder:
        """`zeros=False` gives a new adapter's B random values too."""
        if start := self.adapter if self.config.model.lora else self.pretrained:
            return self.load(start, self.frozen_weights(), is_trainable)
        model = self.frozen_weights()
        with self.process.working("drawing", "random weights"):
            return initialize(model, self.config.train.seed, zeros)

    def frozen_weights(self) -> Decoder:
        """The model, with values for only the weights that are not trained."""
        model = self.setup.abstract_model
        if self.pretrained is None or not any(weight.spec.frozen for weight in named_weights(model).values()):
            return model
        return self.load(self.pretrained, model, ... if self.config.model.lora else nnx.Not(is_trainable))

    def load(self, files: Pretrained, into: Decoder, only: Any = ...) -> Decoder:
        with self.process.preparing("loading", "the weights"):
            return files.load(into, only)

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

    def compile_step(self, what: str, beside: int = 0) -> jax.stages.Compiled:
        """With the same layers recomputed on every process. `beside` is what else a device holds."""
        process = self.process
        capacities = process.cluster.gather(device_capacity(self.setup.mesh))
        with process.preparing("compiling", what):
            setup, program = self.setup.fitted(None if None in capacities else min(capacities) - beside)
        process.require_same_collectives(program, "the training step")
        if count := setup.recomputed_layers - self.setup.recomputed_layers:
            process.say(f"recompute  {count} of {amount(len(setup.spec.layers), 'layer')}, so that a step fits")
        return program

    def compile_scorer(self, beside: int) -> Scorer:
        """Early, so that a batch that is too large is found before training. `beside` is what else a device holds."""
        setup = self.setup
        with self.process.preparing("compiling", "the evaluation"):
            scorer = Scorer(setup.step, setup.abstract_model, setup.step.abstract_batch(setup.eval_batch_size))
            what = f"Evaluating {setup.eval_batch_size} rows at a time (see train.per_device_eval_batch_size)"
            require_fit(scorer.program, setup.mesh, what, beside)
        self.process.require_same_collectives(scorer.program, "the evaluation")
        return scorer

    def evaluation(self, scorer: Scorer) -> Evaluation:
        names = self.config.data.eval_sets or [""]
        return Evaluation(scorer, {name: self.feed(eval_split(name), scorer.batch) for name in names})

    def feed(self, name: str, abstract: Batch, seed: int | None = None) -> Feed:
        split, cluster = self.splits[name], self.process.cluster
        dispatch = self.config.data.dispatch and cluster.count > 1
        return Feed(
            split.rows, split.count, abstract, seed, dispatch, processor=self.processor, in_step=cluster.in_step
        )


def open_job(
    config: Config,
    mesh: Mesh,
    process: Process,
    splits: tuple[str, ...] = ("train", "eval"),
    weights: Path | None = None,
    online: bool = False,
) -> Job:
    """`weights` is a checkpoint or saved model that will be loaded in place of the first ones."""
    lora, cluster, console = config.model.lora, process.cluster, process.console
    for key in ("lora", "freeze") if config.model.path is None else ():  # `plan` takes these, as it needs only shapes
        if getattr(config.model, key):
            raise UserError(f"model.{key} is for a trained model, but model.path is not set.")
    config = config.changed(data={"date": config.data.date or cluster.share(date.today().isoformat())})
    with process.preparing("opening", "the model"):
        if config.data.shuffle and "train" in splits:
            require_known_shuffle()
        source = open_source(config.model)
        tokenizer = find_tokenizer(config.model, source.folder, config.data)
        processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
    # Mistakes should show before the data is read. But which tensors there are to adapt or freeze depends on that.
    setup = _set_up(config.changed(model={"lora": None, "freeze": []}) if processor else config, source, mesh, process)
    data = SplitReader.for_model(config, tokenizer, setup.spec, console, processor).on_every_process(process, splits)
    in_parts = expects_images(processor)
    find_stops = partial(trained_stops, tokenizer, data.get("train"), in_parts, console.warn)
    stops = process.on_first(find_stops, interruptible=True) if online or "train" in data else []
    with process.preparing():
        image_tokens = {name: split.image_tokens for name, split in data.items()}
        source = with_tower_if_needed(source, processor, config, image_tokens, weights)
        if untrained := lora and set(stops) - set(source.stops()):
            source = replace(source, untrained_tokens=tuple(sorted({*untrained, *source.untrained_tokens})))
    if processor or untrained:
        setup = _set_up(config, source, mesh, process, None if source.spec.tower else setup.trials)
    with process.preparing("finding", "the weights"):
        model, family, source = setup.abstract_model, source.family, setup.source
        pretrained = None if source.name is None else Pretrained(source.name, model, family, source=source)
        adapter = Pretrained(lora.path, model, family, adapter=True) if lora and lora.path else None
    for files in filter(None, (pretrained, adapter)):
        files.digest = _digest(files, process)
    if pretrained and pretrained.pass_through:
        console.say(describe_pass_through(pretrained.pass_through))
    facts = {f"the model's {key}": value for key, value in source.fields.items()}
    facts["the digest of the weights"] = [files.digest for files in (pretrained, adapter) if files]
    facts["the trained token rows"] = lora and setup.config.flat()["model.lora.trainable_token_indices"]
    cluster.require_same(facts, "Give every host the same model.")
    return Job(process, setup, tokenizer, data, pretrained, adapter, stops, processor)


def _digest(weights: Pretrained, process: Process) -> str:
    with process.preparing():
        files = WeightFiles(weights.folder, weights.stem)
    everyone = process.cluster.gather(files.remembered)
    with process.preparing("hashing", "the weights"):
        share = files.share_of(process.cluster.index, everyone)
    return files.digest(process.cluster.gather(share))


def _set_up(config: Config, source: ModelSource, mesh: Mesh, process: Process, trials: Trials | None = None) -> Setup:
    if trials is None:
        with process.preparing("checking", "and timing the GPU's kernels"):
            trials = try_kernels_for(config, source, mesh)
        trials = agree_on(process.cluster.gather(trials))
    with process.preparing():
        setup = set_up(config, source, mesh, trials)
        if config.objective.function and isinstance(objective := setup.step.objective, FunctionObjective):
            objective.require_independent_of_packing()
    return setup
