"""The engine owns the mesh, the weights, the optimizer state and the compiled programs.

It knows nothing of files, epochs or consoles. Until it is given weights it has only their shapes, which is all that
compiling and `plan` need.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp.config.schema import Config
from jaxcp.cp.context import CPContext
from jaxcp.data.batch import NO_TREES, Batch, TreeShape
from jaxcp.engine.decoding import Copies, Decoding
from jaxcp.engine.drawing import Drawing
from jaxcp.engine.flops import Work, flop_rates
from jaxcp.engine.kernels import Trials
from jaxcp.engine.optimizer import Optimizer, TrainState
from jaxcp.engine.recomputation import fewest_recomputed
from jaxcp.engine.sampler import Sampler
from jaxcp.engine.step import Scores, StepFunctions, StepResult
from jaxcp.hf.source import ModelSource
from jaxcp.models.decoder import Decoder
from jaxcp.models.decoder_layer import ExecutionConfig
from jaxcp.models.spec import ModelSpec
from jaxcp.models.stacks import patterns
from jaxcp.models.weights import Weight, Weights, named_weights, trainable, with_weights
from jaxcp.objectives.objective import Sums
from jaxcp.runtime.flags import step_options
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import shard_count

_PROMPTS_FOR_A_SLOT = 4  # at most, in a row. More keep the slots busier, and each has a copy of every state
_TOKENS_BETWEEN_WAITS = 16  # for the host, which hands out the slots


@dataclass
class Engine:
    """Build one with `make_engine`."""

    config: Config  # with dp, the dtype, LoRA's targets and the global batch size worked out
    source: ModelSource
    abstract_model: Decoder  # shapes and shardings, with no values
    functions: StepFunctions
    trials: Trials  # of the kernels, on these devices
    trees: TreeShape = NO_TREES  # the room for them in its batches
    microbatches: int = 0  # in a step that samples its rollouts, and so has as many as those need
    state: TrainState = field(init=False, repr=False)  # what a checkpoint saves
    step_programs: dict[tuple[TreeShape, int], jax.stages.Compiled] = field(
        init=False, repr=False, default_factory=dict
    )
    _reference: Weights = field(init=False, repr=False)
    _copies: tuple[Decoder, Copies] | None = field(init=False, repr=False, default=None)  # until their room is needed

    def start(self, model: Decoder) -> None:
        """With these weights, and the optimizer state of a first step."""
        self.state = self.optimizer.start(model)

    def forward(self, batch: Batch, model: Decoder | None = None) -> tuple[Scores, Sums]:
        """Of a batch like `eval_batch`, on the host and in the order of the text. `model` may have other weights."""
        self._copies = None
        scores, sums = jax.device_get(self.forward_program(self.state.model if model is None else model, batch))
        return jax.tree.map(lambda x: self.cp.layout.in_text_order(x)[:, : self.cp.seq_len], scores), sums

    def step(self, batch: Batch, learning_rate: float) -> StepResult:
        """One update on a batch like `train_batch`. If a number is not finite, the state stays as it was."""
        self._copies = None
        self.state, result = self.step_programs[batch.tree_shape, batch.shape[0]](
            self.state, batch, np.float32(learning_rate)
        )
        return _as_numbers(result)

    def forward_backward(self, batch: Batch) -> tuple[Weights, StepResult]:
        """The first half of `step`. The halves hold all the gradients between them, which `step` need not."""
        self._copies = None
        gradients, result = jax.jit(self.functions.backward)(self.state, batch)
        return gradients, _as_numbers(result)

    def optim_step(self, gradients: Weights, learning_rate: float) -> None:
        self.state = jax.jit(self.optimizer.update, donate_argnums=0)(self.state, gradients, learning_rate, True)

    def sampler(self, prompts: int, count: int, pauses: tuple[int, ...] = ()) -> Sampler:
        """For the present weights, on batches like `prompt_batch`. Drop it before a step, which needs its room."""
        decoding, model = replace(self.decoding(prompts, count), pauses=pauses), self.state.model
        if self._copies is None or self._copies[0] is not model:
            self._copies = model, decoding.copies(model)
        return Sampler(decoding, *self._copies)

    def decoding(self, prompts: int, count: int) -> Decoding:
        """For `count` samples of so many prompts. A row's room for them is a power of two, so that few are compiled."""
        settings, each = self.config.generation, -(-prompts // shard_count(self.mesh, "batch"))
        each = min(1 << (each - 1).bit_length(), _PROMPTS_FOR_A_SLOT * settings.batch_size)
        slots, new_tokens = min(each * count, settings.batch_size), min(settings.max_new_tokens, self.cp.seq_len)
        drawing = Drawing(self.config.sampling_temperature, settings.top_k, settings.top_p)
        slots += -slots % self.cp.layout.ranks
        return Decoding(self.functions, drawing, each, slots, new_tokens, min(new_tokens, _TOKENS_BETWEEN_WAITS))

    def keep_reference(self, weights: Weights) -> None:
        """A copy of these trainable weights, which `reference` has in place of the present ones."""
        self._reference = jax.tree.map(jnp.copy, weights)

    def reference(self) -> Decoder:
        return with_weights(self.state.model, self._reference)

    def compile_step(self, budget: int | None = None, tune: bool = True) -> jax.stages.Compiled:
        """If it is left to jaxcp, as few layers are recomputed as let a step fit `budget` bytes.

        All processes must give the same budget. Where it isn't known, nothing is recomputed.
        """
        model, batch, device = self.abstract_model, self.train_batch, any_device(self.mesh)
        if self.config.train.gradient_checkpointing == "auto" and not self.execution.checkpointing and budget:
            # A pattern of layers is recomputed a whole repeat at a time.
            counts = [n for first, *_ in patterns(model.layers, model.periods) for n in first.numbers]
            count, self.step_programs[self._room] = fewest_recomputed(
                # XLA can't tune what is far too large.
                lambda n: self._recomputing(n).compile(model, batch, tune=False),
                [*counts, len(self.spec.layers)],
                budget,
                self.functions.patches is not None,
            )
            self.functions = self._recomputing(count)
            if step_options(device, tune) == step_options(device, False):
                return self.step_program
        self.step_programs[self._room] = self.functions.compile(model, batch, tune)
        return self.step_program

    def make_room(self, trees: TreeShape, microbatches: int = 0) -> None:
        """For such trees in its batches. If it lacked that, its programs must be compiled again."""
        trees = self.trees.holding(trees if self.spec.is_recurrent else trees._replace(forks=0))
        for name in ("eval_batch", "forward_program") if trees != self.trees else ():
            vars(self).pop(name, None)
        self.trees, self.microbatches = trees, max(self.microbatches, microbatches)

    @property
    def has_step_program(self) -> bool:
        return self._room in self.step_programs

    @property
    def has_forward_program(self) -> bool:
        return "forward_program" in vars(self)

    @property
    def _room(self) -> tuple[TreeShape, int]:
        return self.trees, self.microbatches or self.config.train.gradient_accumulation_steps

    @property
    def step_program(self) -> jax.stages.Compiled:
        return self.step_programs[self._room]

    @cached_property
    def forward_program(self) -> jax.stages.Compiled:
        return jax.jit(self.functions.evaluate).lower(self.abstract_model, self.eval_batch).compile()

    @property
    def mesh(self) -> Mesh:
        return self.cp.mesh

    @property
    def cp(self) -> CPContext:
        return self.functions.cp

    @property
    def execution(self) -> ExecutionConfig:
        return self.functions.execution

    @property
    def optimizer(self) -> Optimizer:
        return self.functions.optimizer

    @property
    def spec(self) -> ModelSpec:
        return self.source.spec

    @property
    def batch_size(self) -> int:
        return self.config.train.global_batch_size or 0

    @property
    def microbatch_size(self) -> int:
        if self.config.objective.samples:
            return shard_count(self.mesh, "batch")
        return self.batch_size // self.config.train.gradient_accumulation_steps

    @property
    def rows_per_device(self) -> int:
        """In a microbatch."""
        return self.microbatch_size // shard_count(self.mesh, "batch")

    @property
    def train_batch(self) -> Batch:
        """Its shape and sharding."""
        return self.functions.abstract_batch(self._room[1], self.microbatch_size, trees=self.trees)

    @cached_property
    def eval_batch(self) -> Batch:
        each = self.config.train.per_device_eval_batch_size or self.rows_per_device
        return self.functions.abstract_batch(each * shard_count(self.mesh, "batch"), trees=self.trees)

    @property
    def prompt_batch(self) -> Batch:
        return self.functions.abstract_batch(shard_count(self.mesh, "batch"))._replace(records=None)

    @property
    def bytes_per_device(self) -> dict[str, int]:
        state = self.optimizer.abstract_state(self.abstract_model)
        parts = {"weights": state.model, "optimizer": state.opt_state, "gradients": trainable(state.model)}
        return {kind: sum(map(shard_bytes, jax.tree.leaves(part))) for kind, part in parts.items()}

    @property
    def parameters(self) -> int:
        return _parameters(named_weights(self.abstract_model).values())

    @property
    def trained_parameters(self) -> int:
        weights = named_weights(trainable(self.abstract_model)).values()
        return _parameters(weight for weight in weights if not weight.spec.constant)

    @property
    def non_embedding_parameters(self) -> int:
        """As `Trainer` counts them: an untied head is in."""
        model, vision = self.abstract_model, self.spec.vision
        tables = _parameters([model.embedding, *([model.per_layer.table] if model.per_layer else [])])
        return self.parameters - tables - (vision.table_side**2 * vision.width if vision else 0)

    @cached_property
    def flop_rates(self) -> Work:
        return flop_rates(self.abstract_model)

    @property
    def recomputed_layers(self) -> int:
        return self.execution.checkpointing * (len(self.spec.layers) - self.execution.kept_layers)

    def _recomputing(self, layers: int) -> StepFunctions:
        execution = replace(self.execution, checkpointing=layers > 0, kept_layers=len(self.spec.layers) - layers)
        return replace(self.functions, execution=execution)


def _as_numbers(result: StepResult) -> StepResult:
    return jax.tree.map(lambda value: value.item(), jax.block_until_ready(result))


def _parameters(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.spec.full_shape) for weight in weights if not weight.spec.buffer)


def shard_bytes(x: jax.ShapeDtypeStruct) -> int:
    """A counter takes no room worth counting."""
    return x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) if x.shape else 0
