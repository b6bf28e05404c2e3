"""What the engine compiles to sample: the forward pass over a row of prompts, and a loop that draws a few tokens.

The forward pass goes a layer at a time, with the weights as training has them. The loop has its own copy of any that
`fsdp` shards or that is stored in another type, so that none is gathered or cast again for each token.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Int, UInt32

from jaxcp.cp.decoding import PromptKeys, SlotContext, head_axis
from jaxcp.data.batch import Batch
from jaxcp.engine.drawing import Drawing, Drawn
from jaxcp.engine.step import StepFunctions
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.base import contract
from jaxcp.models.cache import Continuing, Note, Recording, admitted, slot_shape
from jaxcp.models.decoder import Context, Decoder, Inputs
from jaxcp.models.decoder_layer import Carry, ExecutionConfig, Layer
from jaxcp.models.embedding import capped
from jaxcp.models.layers import Hidden
from jaxcp.models.row import RowContext
from jaxcp.models.weights import ParameterSpec, Weight
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import constrain, partition_spec

Call = Callable[..., Any]  # is given a program and its arguments. `plan` only compiles them
Copies = list[list[Array | None]]  # for the model without its layers, and then for each layer; None is not copied


class Prompts(NamedTuple):
    """A row of them for each `dp` group, once the model has read it."""

    ranges: Ranges  # [batch, prompts], without their last tokens
    last_tokens: Int[Array, "batch prompts"]
    rope_shifts: Int[Array, "batch prompts"]  # of later tokens' positions for RoPE: images take fewer than tokens
    notes: list[list[Note]]  # for each layer


class Slots(NamedTuple):
    """Where each slot stands. The host keeps this, and changes it between two runs of the loop."""

    prompt: Int[Any, "batch slots"]  # in its row; -1 if the slot is idle
    drawn: Int[Any, "batch slots"]  # how many tokens so far
    token: Int[Any, "batch slots"]  # the last of those
    seeds: UInt32[Any, "batch slots 4"]  # the run's seed, the step, the record and the sample
    given: Int[Any, "batch slots turns"]  # a tool's tokens, which take the place of the next draws; then -1

    @classmethod
    def idle(cls, rows: int, decoding: "Decoding") -> "Slots":
        shape = rows, decoding.slots
        prompt, drawn, token = np.full((3, *shape), -1, np.int32)
        return cls(
            prompt, drawn, token, np.zeros((*shape, 4), np.uint32), np.full((*shape, decoding.turns), -1, np.int32)
        )


@dataclass(frozen=True)
class Decoding:
    functions: StepFunctions
    drawing: Drawing
    prompts: int  # the most in a row
    slots: int  # in each `dp` group; a multiple of `cp`
    new_tokens: int  # the most that a slot draws
    turns: int  # of the loop, between two visits of the host
    pauses: tuple[int, ...] = ()  # once it has drawn one of these, a slot waits for the host

    def read(self, model: Decoder, batch: Batch, ranges: Ranges, call: Call = operator.call) -> Prompts:
        carry, row, by_layer, *last = call(_begin, self.functions, model, batch, ranges)
        execution, notes = replace(self.functions.execution, checkpointing=True), []  # which bounds the activations
        for number, (stack, place) in enumerate(_layers(model)):
            more, own = tuple(_at(each, number) for each in by_layer), replace(row, window=self._window(model, number))
            carry, its_own = call(_read_layer, execution, model.layers[stack], place, carry, own, more, ranges)
            notes.append(its_own)
        return Prompts(ranges, last[0], last[1], notes)

    def copies(self, model: Decoder, call: Call = operator.call) -> Copies:
        copy = partial(call, _copy, self.functions.execution)
        return [copy(_without_layers(model), None), *(copy(model.layers[stack], at) for stack, at in _layers(model))]

    def slot_shapes(self, prompts: Prompts) -> list[list[jax.ShapeDtypeStruct]]:
        def like(note: Note) -> jax.ShapeDtypeStruct:
            shape, mesh = slot_shape(note, self.slots, self.new_tokens), self.functions.mesh
            sharding = NamedSharding(mesh, partition_spec("batch", "seq", head_axis(mesh, shape[2])))
            return jax.ShapeDtypeStruct(shape, jax.tree.leaves(note)[0].dtype, sharding=sharding)

        return [list(map(like, notes)) for notes in prompts.notes]

    @partial(jax.jit, static_argnums=0, donate_argnums=4)
    def run(
        self, model: Decoder, copies: Copies, prompts: Prompts, held: list[list[Array]], slots: Slots
    ) -> tuple[list[list[Array]], Drawn]:
        """What the slots then hold, and [turn, batch, slot] of what they have drawn, on every device."""
        mesh, execution = self.functions.mesh, self.functions.execution
        slots = jax.tree.map(lambda x: constrain(x, mesh, "batch", "seq"), slots)
        (start, end), last, shift = jax.tree.map(lambda x: jnp.take_along_axis(x, slots.prompt, 1), prompts[:3])
        own, begins = Ranges(start, end).only(slots.prompt >= 0), jnp.where(slots.drawn == 0, slots.prompt, -1)
        pairs = zip(prompts.notes, held, strict=True)
        held = [[admitted(note, x, begins) for note, x in zip(*pair, strict=True)] for pair in pairs]

        def one_turn(state: tuple[Array, Array, list[list[Array]]], turn: Array) -> tuple[Any, Drawn]:
            (token, waits, held), position = state, own.end - own.start + slots.drawn + turn
            shell = _assembled(execution, _without_layers(model), None, copies[0])
            inputs = Inputs(token, jnp.where(waits, -1, position), position + shift)
            carry, row = shell.begin(inputs, Context(self._cp, execution), lengths=position + 1)
            embeddings, updated = shell.layer_embeddings(carry, inputs), []
            for number, (stack, place) in enumerate(_layers(model)):
                layer = _assembled(execution, model.layers[stack], place, copies[1 + number])
                shared = [note if isinstance(note, PromptKeys) else None for note in prompts.notes[number]]
                windowed = replace(row, window=self._window(model, number))
                carry, its_own = _continue_layer(
                    execution, layer, carry, windowed, _at(embeddings, number), own, shared, held[number]
                )
                updated.append(its_own)
            seeds = jnp.concatenate([slots.seeds, position.astype(jnp.uint32)[..., None]], 2)
            drawn = jax.vmap(jax.vmap(self.drawing.draw))(_logits(shell, shell.finish(carry)), seeds)
            given = slots.given[..., turn]
            waits |= (given < 0) & jnp.isin(drawn.tokens, jnp.array(self.pauses, jnp.int32))
            return (jnp.where(given < 0, drawn.tokens, given), waits, updated), drawn

        first = jnp.where(slots.drawn == 0, last, slots.token)
        (_, _, held), drawn = jax.lax.scan(one_turn, (first, slots.prompt < 0, held), jnp.arange(self.turns))
        held = jax.tree.map(lambda x: constrain(x, mesh, "batch", "seq", head_axis(mesh, x.shape[2])), held)
        return held, jax.tree.map(lambda x: constrain(x, mesh), drawn)

    @property
    def _cp(self) -> SlotContext:
        kernel = self.functions.cp.kernel.for_any_ranges
        return SlotContext.like(self.functions.cp, self.slots, XlaKernel(512) if kernel.name == "xla" else kernel)

    def _window(self, model: Decoder, number: int) -> int | None:
        return self.functions.cp.short_window(model.spec.layers[number].window)


@partial(jax.jit, static_argnums=0)
def _begin(functions: StepFunctions, model: Decoder, batch: Batch, ranges: Ranges) -> tuple[Any, ...]:
    inputs, _ = functions.inputs(model, batch)
    last, shifts = partial(jnp.take_along_axis, indices=ranges.end, axis=1), jnp.zeros_like(ranges.end)
    if inputs.position_ids.ndim == 3 and batch.images is not None:
        shifts = last(batch.images.positions.max(2)) - last(batch.position_ids)
    carry, row = model.begin(inputs, Context(functions.cp, functions.execution))
    return carry, row, (inputs.added, model.layer_embeddings(carry, inputs)), last(batch.input_ids), shifts


def _at(by_layer: tuple[Hidden, ...], number: int) -> Hidden | None:
    return by_layer[number] if number < len(by_layer) else None


@partial(jax.jit, static_argnums=0)
def _read_layer(
    execution: ExecutionConfig, stack: Layer, place: int, carry: Carry, row: RowContext,
    its_own: tuple[Hidden | None, Hidden | None], ranges: Ranges,
) -> tuple[Carry, list[Note]]:  # fmt: skip
    (added, embedding), recording = its_own, Recording.of(row, prompts=ranges)
    carry = jax.tree.map(lambda x: x[place], stack)(carry, recording, execution, embedding)
    hidden = constrain(carry.hidden if added is None else carry.hidden + added, row.cp.mesh, "batch", "seq", "embed")
    return carry._replace(hidden=hidden, load=None), recording.notes


@partial(jax.jit, static_argnums=0)  # so that each kind of layer is traced once
def _continue_layer(
    execution: ExecutionConfig, layer: Layer, carry: Carry, row: RowContext, embedding: Hidden | None, prompt: Ranges,
    shared: list[PromptKeys | None], held: list[Array],
) -> tuple[Carry, list[Array]]:  # fmt: skip
    continuing = Continuing.of(row, prompt=prompt, cache=zip(shared, held, strict=True))
    return layer(carry, continuing, replace(execution, checkpointing=False), embedding), continuing.updated


def _logits(model: Decoder, hidden: Hidden) -> Array:
    weight, rows, cap = model.output
    logits = contract("bsd,vd->bsv", hidden, weight.fetch(hidden.dtype))
    if rows is not None:
        trained = contract("bsd,vd->bsv", hidden, rows.adapter.fetch(hidden.dtype))
        logits = logits.at[..., jnp.array(rows.ids)].set(trained)
    return constrain(capped(logits, cap), model.mesh, "batch", "seq", None)


def _layers(model: Decoder) -> list[tuple[int, int]]:
    """For each layer in turn, its stack and its place in that."""
    found = ((n, stack, place) for stack, layer in enumerate(model.layers) for place, n in enumerate(layer.numbers))
    return [(stack, place) for _, stack, place in sorted(found)]


def _without_layers(model: Decoder) -> Decoder:
    shell = jax.tree.map(lambda x: x, model)
    shell.layers, shell.vision = nnx.List(), nnx.data(None)
    return shell


def _in_the_loop(execution: ExecutionConfig, spec: ParameterSpec) -> ParameterSpec:
    dtype = jnp.dtype(execution.dtype).name if spec.is_large and not spec.packing else spec.dtype
    return replace(spec, placement=spec.placement.unsharded, layers=None, dtype=dtype)


def _is_weight(node: object) -> bool:
    return isinstance(node, Weight)


@partial(jax.jit, static_argnums=0)
def _copy(execution: ExecutionConfig, module: nnx.Module, place: int | None) -> list[Array | None]:
    """A CPU's matrix product can't read a layer where it lies in its stack, and would copy it for each token."""

    def copy(weight: Weight) -> Array | None:
        old, new, value = weight.spec, _in_the_loop(execution, weight.spec), weight.get_value()
        is_sliced = place is not None and any_device(old.mesh).platform == "cpu"
        if not (is_sliced or old.is_gathered or old.dtype != new.dtype):
            return None
        value = value if place is None else value[place]
        return new.store(old.fetch_packed(value) if old.packing else old.fetch(value, new.dtype))

    return list(map(copy, jax.tree.leaves(module, is_leaf=_is_weight)))


def _assembled(execution: ExecutionConfig, module: Any, place: int | None, copies: list[Array | None]) -> Any:
    weights, structure = jax.tree.flatten(module, is_leaf=_is_weight)
    values = (weight.get_value() if place is None else weight.get_value()[place] for weight in weights)
    return jax.tree.unflatten(
        structure,
        (
            Weight(value if copy is None else copy, spec=_in_the_loop(execution, weight.spec))
            for weight, value, copy in zip(weights, values, copies, strict=True)
        ),
    )
