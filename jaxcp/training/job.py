"""What a command works with, opened and checked, cheapest first, and the same on every process."""

from dataclasses import dataclass

from jax.sharding import Mesh

from jaxcp.config.schema import Config
from jaxcp.data.loader import Order
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer import Tokenizer, find_tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.decoder import Decoder, initialize
from jaxcp.training.feed import Feed
from jaxcp.training.inputs import Split, load_splits
from jaxcp.training.process import Process
from jaxcp.training.setup import Setup, set_up


@dataclass(frozen=True)
class Job:
    process: Process
    setup: Setup
    tokenizer: Tokenizer | None
    splits: dict[str, Split]
    pretrained: Pretrained | None
    weights_digest: str | None

    def first_weights(self) -> Decoder:
        if self.pretrained is None:
            return initialize(self.setup.shapes, self.setup.config.train.seed)
        with self.process.preparing():
            return self.pretrained.load()

    def training_feed(self) -> Feed:
        config, size = self.setup.config, self.setup.batch_size
        count = config.train.gradient_accumulation_steps
        return self._feed("train", size, (count, size // count), config.train.seed if config.data.shuffle else None)

    def evaluation_feed(self) -> Feed:
        return self._feed("eval", self.setup.eval_batch_size, (self.setup.eval_batch_size,), None)

    def _feed(self, name: str, size: int, shape: tuple[int, ...], seed: int | None) -> Feed:
        split, dispatch = self.splits[name], self.setup.config.data.dispatch and self.process.cluster.count > 1
        return Feed(split.rows, Order(split.count, size, seed), self.setup.step, shape, dispatch)


def open_job(config: Config, mesh: Mesh, process: Process) -> Job:
    with process.preparing():
        source = open_source(config.model)
        setup = set_up(config, source, mesh)
        tokenizer = find_tokenizer(config.model, source)
    splits = load_splits(setup, tokenizer, process)
    with process.preparing():
        pretrained = None if source.name is None else Pretrained(source.name, setup.shapes)
        digest = pretrained.digest() if pretrained else None
    facts = {f"the model's {key}": value for key, value in source.fields.items()}
    facts |= {"the digest of model.path's weights": digest, "the attention kernel": setup.step.cp.kernel.name}
    process.cluster.require_same(facts, "Give every host the same model, and the same kind of device.")
    return Job(process, setup, tokenizer, splits, pretrained, digest)
