"""What a command works with: the engine, the model's files and the data, the same on every process."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from jaxcp.checkpoints.identity import ModelIdentity
from jaxcp.checkpoints.manifest import METRICS, Totals, read_manifest
from jaxcp.checkpoints.tensors import StoredTensors
from jaxcp.config.schema import Config
from jaxcp.data.batch import Batch, TreeShape
from jaxcp.data.images.rows import ImageRows
from jaxcp.data.images.tokens import expects_images
from jaxcp.data.loader import DataLoader
from jaxcp.data.order import require_known_shuffle
from jaxcp.data.rows import Rows
from jaxcp.data.splits import SplitReader, eval_split
from jaxcp.data.trees.stored import Sharing
from jaxcp.engine.build import make_engine, room_for_rollouts, try_kernels_for, usual_trees
from jaxcp.engine.engine import Engine
from jaxcp.engine.kernels import Trials, agree_on
from jaxcp.engine.memory import require_fit
from jaxcp.engine.optimizer import TrainState
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.hf.saved_model import SavedModel
from jaxcp.hf.source import ModelSource, open_source
from jaxcp.hf.tokenizer.tokenizer import Tokenizer, find_tokenizer
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.hf.weights.digests import WeightFiles
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.loop.distributed import DistributedContext
from jaxcp.loop.end_of_turn import trained_stops
from jaxcp.loop.evaluation import Evaluation
from jaxcp.loop.metrics import Line
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.reporting.summary import describe_pass_through
from jaxcp.loop.servers.server import Server
from jaxcp.loop.tools import Tools
from jaxcp.loop.vision import with_vision_if_needed
from jaxcp.models.decoder import Decoder
from jaxcp.models.initial_weights import initialize
from jaxcp.models.row import sharing_unsupported_reason
from jaxcp.models.weights import is_trainable, named_weights, trainable, with_weights
from jaxcp.objectives.function import FunctionObjective
from jaxcp.runtime.memory import device_capacity


@dataclass(frozen=True)
class Split:
    rows: Rows | None  # None on a process that is handed its batches
    count: int
    digest: str
    image_tokens: int  # in its fullest row
    trees: TreeShape  # the room that its rows need


@dataclass(frozen=True)
class Run:
    dist: DistributedContext
    engine: Engine
    reader: SplitReader
    splits: dict[str, Split]
    saved_model: SavedModel  # it has the tokenizer, and the weights to start from
    adapter: Pretrained | None  # to start from
    tools: Tools | None
    server: Server | None  # on process 0

    @property
    def config(self) -> Config:
        return self.engine.config

    @property
    def pretrained(self) -> Pretrained | None:
        return self.saved_model.pretrained

    @property
    def rows(self) -> dict[str, Rows]:
        """Those that this process has."""
        return {name: split.rows for name, split in self.splits.items() if split.rows is not None}

    @property
    def identity(self) -> ModelIdentity:
        digest = self.pretrained.digest if self.pretrained else None
        return ModelIdentity.of_config(self.config.model, self.engine.source.fields, digest)

    def initial_weights(self, zeros: bool = True) -> Decoder:
        """`zeros=False` gives a new adapter's B random values too."""
        if start := self.adapter if self.config.model.lora else self.pretrained:
            return self.load(start, self.frozen_weights(), is_trainable)
        model = self.frozen_weights()
        with self.dist.console.working("drawing", "random weights"):
            return initialize(model, self.config.train.seed, zeros)

    def frozen_weights(self) -> Decoder:
        """The model, with values for only the weights that are not trained."""
        model = self.engine.abstract_model
        if self.pretrained is None or not any(weight.spec.frozen for weight in named_weights(model).values()):
            return model
        return self.load(self.pretrained, model, ... if self.config.model.lora else nnx.Not(is_trainable))

    def load(self, files: Pretrained, into: Decoder, only: Any = ...) -> Decoder:
        with self.dist.preparing("loading", "the weights"):
            return files.load(into, only)

    def restore(self, checkpoint: Path, with_optimizer: bool = True) -> tuple[Totals, list[Line]]:
        """Into the engine. If the checkpoint is damaged, all processes raise `DamagedError`."""
        model, optimizer = self.engine.abstract_model, self.engine.optimizer
        with self.dist.preparing("loading", str(checkpoint)):
            stored = StoredTensors(checkpoint, read_manifest(checkpoint))
            lines = [json.loads(line) for line in (checkpoint / METRICS).read_bytes().splitlines()]
            state = stored.onto_mesh(optimizer.abstract_state(model) if with_optimizer else TrainState(model, ()))
        checksums = stored.checksums(state)
        with self.dist.preparing():
            stored.verify(checksums)
        self.engine.state = state._replace(model=with_weights(self.frozen_weights(), trainable(state.model)))
        return stored.manifest.progress, lines

    def compile_step(self, what: str, beside: int = 0) -> None:
        """With the same layers recomputed on every process. `beside` is what else a device holds."""
        dist, engine, asked = self.dist, self.engine, self.engine.recomputed_layers
        capacities = dist.cluster.gather(device_capacity(engine.mesh))
        with dist.preparing("compiling", what):
            program = engine.compile_step(None if None in capacities else min(capacities) - beside)
        dist.require_same_collectives(program, "the training step")
        if count := engine.recomputed_layers - asked:
            dist.console.say(f"recompute  {count} of {amount(len(engine.spec.layers), 'layer')}, so that a step fits")

    def compile_forward(self, beside: int = 0) -> None:
        """Early, so that a batch that is too large is found before training. `beside` is what else a device holds."""
        engine = self.engine
        with self.dist.preparing("compiling", "the evaluation"):
            what = f"Evaluating {engine.eval_batch.shape[0]} rows at a time (see train.per_device_eval_batch_size)"
            require_fit(engine.forward_program, engine.mesh, what, beside)
        self.dist.require_same_collectives(engine.forward_program, "the evaluation")

    def evaluation(self) -> Evaluation:
        splits = {name: self.splits[eval_split(name)] for name in self.config.data.eval_sets or [""]}
        return Evaluation(
            self.engine, {name: self.loader(split, self.engine.eval_batch) for name, split in splits.items()}
        )

    def training_loader(self) -> DataLoader:
        seed = self.config.train.seed if self.config.data.shuffle else None
        return self.loader(self.splits["train"], self.engine.train_batch, seed)

    def loader(self, split: Split, abstract: Batch, seed: int | None = None) -> DataLoader:
        dispatch = self.config.data.dispatch and self.dist.cluster.count > 1
        return DataLoader(
            split.rows,
            split.count,
            abstract,
            seed,
            dispatch,
            processor=self.reader.processor,
            in_step=self.dist.cluster.in_step,
        )

    def statistics(self, loader: DataLoader, number: int) -> dict[str, float]:
        """What the data adds to the metrics of a step on that batch."""
        if self.engine.train_batch.records is None:
            return {}
        found = loader.rows and loader.rows.statistics(loader.row_numbers(number))
        return self.dist.cluster.share(found) if loader.dispatch else found or {}

    def require_room_for_images(self, split: Split) -> None:
        with self.dist.cluster.together():
            if split.image_tokens > (room := self.engine.source.image_tokens):
                raise UserError(
                    f"A row of the records has {amount(split.image_tokens, 'image token')}, and the run has room for "
                    f"{room:,}. Raise data.image_tokens."
                )

    def split_of(self, records: Iterable[Any], scoring: bool) -> Split:
        read = partial(self.reader.of_records, records, scoring)
        return agreed_splits(self.dist, self.reader, lambda: {"train": read()}, "records")["train"]


def reader_for(
    config: Config, source: ModelSource, console: Console
) -> tuple[SplitReader, Tokenizer | None, ImageProcessor | None]:
    tokenizer = find_tokenizer(config.model, source.folder, config.data)
    processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
    sharing = Sharing.NOTHING if sharing_unsupported_reason(source.spec) else Sharing.ALL
    if config.data.first_rules and sharing is Sharing.ALL:
        sharing = Sharing.NOTHING if source.spec.is_recurrent else Sharing.TRUNK
    return SplitReader(config, tokenizer, source.spec.vocab, console, sharing, processor), tokenizer, processor


def tools_for(
    config: Config, source: ModelSource, tokenizer: Tokenizer | None, processor: ImageProcessor | None
) -> Tools | None:
    if not config.objective.all_tools:
        return None
    return Tools(config, tokenizer, source.fields["model_type"], expects_images(processor))


def agreed_splits(
    dist: DistributedContext,
    reader: SplitReader,
    read: Callable[[], dict[str, Rows]],
    what: str = "files and tokenizer",
) -> dict[str, Split]:
    cluster, dispatch, processor = dist.cluster, reader.config.data.dispatch, reader.processor
    with dist.preparing():
        rows = read() if cluster.is_main_process or not dispatch else {}
        facts = {
            name: (
                len(each),
                each.digest(),
                int(ImageRows(each, processor).tokens_by_row.max()) if processor else 0,
                each.tree_shape,
            )
            for name, each in rows.items()
        }
    if dispatch:
        facts = cluster.share(facts)
    cluster.require_same(
        {f"the digest of data.{name}": digest for name, (_, digest, *_) in facts.items()},
        f"Give every host the same {what}, or set data.dispatch=true.",
    )
    return {name: Split(rows.get(name), *known[:3], TreeShape(*known[3])) for name, known in facts.items()}


def open_run(
    config: Config,
    mesh: Mesh,
    dist: DistributedContext,
    splits: tuple[str, ...] = ("train", "eval"),
    weights: Path | None = None,
    online: bool = False,
    prompts: bool = False,
) -> Run:
    """Everything is checked, the cheapest first. `weights` is a checkpoint or saved model that is to be scored."""
    lora, cluster, console = config.model.lora, dist.cluster, dist.console
    for key in ("lora", "freeze") if config.model.path is None else ():  # `plan` takes these, as it needs only shapes
        if getattr(config.model, key):
            raise UserError(f"model.{key} is for a trained model, but model.path is not set.")
    config = config.changed(data={"date": config.data.date or cluster.share(date.today().isoformat())})
    with dist.preparing("opening", "the model"):
        if config.data.shuffle and "train" in splits:
            require_known_shuffle()
        reader, tokenizer, processor = reader_for(config, source := open_source(config.model), console)
        tools = tools_for(config, source, tokenizer, processor)
        reader = replace(reader, prompts=prompts, tools=tools.as_json if tools else ())
        samples = prompts or online or config.generation.eval_samples
        server = Server(config) if samples and config.generation.server and cluster.is_main_process else None
    # Mistakes should show before the data is read. But which tensors there are to adapt or freeze depends on that.
    engine = _engine(config.changed(model={"lora": None, "freeze": []}) if processor else config, source, mesh, dist)
    data = agreed_splits(dist, reader, partial(reader.read, splits)) if splits else {}
    rows = data["train"].rows if "train" in data else None
    find_stops = partial(trained_stops, tokenizer, rows, expects_images(processor), console.warn)
    stops = dist.on_main_process(find_stops, interruptible=True) if online or "train" in data else []
    with dist.preparing():
        image_tokens = {name: split.image_tokens for name, split in data.items()}
        source = with_vision_if_needed(source, processor, config, image_tokens, weights)
        if untrained := lora and set(stops) - set(source.stops()):
            source = replace(source, untrained_tokens=tuple(sorted({*untrained, *source.untrained_tokens})))
    if processor or untrained:
        engine = _engine(config, source, mesh, dist, None if source.spec.vision else engine.trials)
    pretrained, adapter = _weight_files(engine, dist)
    if lora and pretrained and (source.quantization or pretrained.packings):
        engine = _engine(config, replace(source, packings=pretrained.packings), mesh, dist, engine.trials)
    for trees in (*(split.trees for split in data.values()), *[usual_trees(config, source.spec)] * online):
        engine.make_room(trees)
    if online and prompts:
        longest = max((int(split.rows.spans.length.max()) for split in data.values() if split.rows), default=0)
        engine.make_room(*room_for_rollouts(engine, cluster.share(longest)))
    saved_model = SavedModel(
        engine.config.model, engine.source, tokenizer, pretrained, stops, processor, _in_nf4(engine)
    )
    return Run(dist, engine, reader, data, saved_model, adapter, tools, server)


def _in_nf4(engine: Engine) -> list[str]:
    specs = (weight.spec for weight in named_weights(engine.abstract_model).values())
    return [name for spec in specs if spec.packing and spec.packing.code == "nf4" for name in spec.names]


def _engine(
    config: Config, source: ModelSource, mesh: Mesh, dist: DistributedContext, trials: Trials | None = None
) -> Engine:
    if trials is None:
        with dist.preparing("checking", "and timing the GPU's kernels"):
            trials = try_kernels_for(config, source, mesh)
        trials = agree_on(dist.cluster.gather(trials))
    with dist.preparing():
        engine = make_engine(config, source, mesh, trials)
        if config.objective.function and isinstance(objective := engine.functions.objective, FunctionObjective):
            objective.require_independent_of_packing()
    return engine


def _weight_files(engine: Engine, dist: DistributedContext) -> tuple[Pretrained | None, Pretrained | None]:
    """The model's and the adapter's, with their digests. The processes divide the hashing among them."""
    model, source, lora, cluster = engine.abstract_model, engine.source, engine.config.model.lora, dist.cluster
    with dist.preparing("finding", "the weights"):
        pretrained = None if source.name is None else Pretrained(source.name, model, source.family, source=source)
        adapter = Pretrained(lora.path, model, source.family, adapter=True) if lora and lora.path else None
    for weights in filter(None, (pretrained, adapter)):
        with dist.preparing():
            files = WeightFiles(weights.folder, weights.stem)
        everyone = cluster.gather(files.remembered)
        with dist.preparing("hashing", "the weights"):
            share = files.share_of(cluster.index, everyone)
        weights.digest = files.digest(cluster.gather(share))
    if pretrained and pretrained.pass_through:
        dist.console.say(describe_pass_through(pretrained.pass_through))
    facts = {f"the model's {key}": value for key, value in source.fields.items()}
    facts["the digest of the weights"] = [each.digest for each in (pretrained, adapter) if each]
    facts["the trained token rows"] = lora and engine.config.flat()["model.lora.trainable_token_indices"]
    cluster.require_same(facts, "Give every host the same model.")
    return pretrained, adapter
