"""The host's part of sampling: it gives each sample a slot, and the slot to the next sample when that one is over."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.data.batch import Batch
from jaxcp.engine.decoding import Copies, Decoding, Slots
from jaxcp.engine.drawing import Drawn
from jaxcp.errors import NonFiniteError
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.models.decoder import Decoder


class Prompt(NamedTuple):
    record: int  # its draws depend on this number
    start: int  # in its row
    length: int
    most_tokens: int  # that a sample may add


@dataclass
class Sample:
    prompt: Prompt
    number: int
    ids: list[int] = field(default_factory=list)  # with the end token
    mask: list[int] = field(default_factory=list)  # 1 for a token that was drawn, and 0 for a tool's
    logprobs: list[float] = field(default_factory=list)  # 0 for a tool's
    entropies: list[float] = field(default_factory=list)  # of those that were drawn
    last_turn: int = 0  # where what it has drawn since a tool's last token begins
    finish_reason: str | None = None  # "stop" or "length"
    messages: list[dict[str, Any]] = field(default_factory=list)  # with tools: its replies, and their results
    calls: list[bool] = field(default_factory=list)  # whether each of its calls of a tool has failed

    def add(self, ids: list[int], logprobs: list[float] | None) -> None:
        """Without `logprobs` they are a tool's, and the sample goes on after them."""
        self.ids += ids
        self.mask += [int(logprobs is not None)] * len(ids)
        self.logprobs += [0.0] * len(ids) if logprobs is None else logprobs
        if logprobs is None:
            self.finish_reason, self.last_turn = None, len(self.ids)


# Given a sample's ids and how many of them are known not to end it: how many it has up to its end, if it is over.
FindEnd = Callable[[list[int], int], int | None]
Answer = Callable[[list[Sample]], None]  # is given samples that have ended, and adds tokens to those that are to go on


@dataclass(frozen=True)
class Sampler:
    """For one set of weights. On several hosts, every process makes the same calls."""

    decoding: Decoding
    model: Decoder
    copies: Copies

    def sample(
        self, batch: Batch, rows: Sequence[Sequence[Prompt]], count: int, seeds: tuple[int, int], find_end: FindEnd,
        answer: Answer,
    ) -> Iterator[list[Sample]]:  # fmt: skip
        """`count` samples of each prompt in the batch's `rows`. Each run of the loop yields those that it finished."""
        decoding, shape = self.decoding, (len(rows), self.decoding.slots)
        starts, ends = np.zeros((2, len(rows), decoding.prompts), np.int32)
        for row, prompts in enumerate(rows):
            for place, prompt in enumerate(prompts):
                starts[row, place], ends[row, place] = prompt.start, prompt.start + prompt.length - 1
        read = decoding.read(self.model, batch, Ranges(starts, ends))  # type: ignore[arg-type]
        held = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), decoding.slot_shapes(read))
        waiting = [deque((at, Sample(each, n)) for at, each in enumerate(row) for n in range(count)) for row in rows]
        slots, running = Slots.idle(len(rows), decoding), dict[tuple[int, ...], Sample]()
        while running or any(waiting):
            for slot in np.ndindex(shape):
                if slot not in running and waiting[slot[0]]:
                    slots.prompt[slot], sample = waiting[slot[0]].popleft()
                    slots.seeds[slot] = *seeds, sample.prompt.record, sample.number
                    slots.drawn[slot], running[slot] = 0, sample
            for slot, sample in running.items():
                unread = sample.ids[slots.drawn[slot] : slots.drawn[slot] + decoding.turns]
                slots.given[slot] = unread + [-1] * (decoding.turns - len(unread))
            held, drawn = decoding.run(self.model, self.copies, read, held, slots)
            drawn = jax.device_get(drawn)
            for slot, sample in running.items():
                given = len(sample.ids) - slots.drawn[slot]
                _extend(sample, Drawn(*(x[given:, slot[0], slot[1]] for x in drawn)), find_end)
                slots.drawn[slot] = min(slots.drawn[slot] + decoding.turns, len(sample.ids))
                slots.token[slot] = sample.ids[slots.drawn[slot] - 1]
            if ended := [sample for sample in running.values() if sample.finish_reason]:
                answer(ended)
            over = [slot for slot, sample in running.items() if sample.finish_reason]
            for slot in over:
                slots.prompt[slot] = -1
            yield [running.pop(slot) for slot in over]


def _extend(sample: Sample, drawn: Drawn, find_end: FindEnd) -> None:
    known, most, first = len(sample.ids), sample.prompt.most_tokens, sample.last_turn
    turn = (sample.ids + drawn.tokens.tolist())[first:most]
    new = turn[known - first : (end := find_end(turn, known - first))]
    logprobs, entropies = (x[: len(new)] for x in drawn[1:])
    if not np.isfinite(logprobs).all():
        raise NonFiniteError("While sampling, the model's logits were not finite.")
    sample.add(new, logprobs.tolist())
    sample.entropies += entropies.tolist()
    sample.finish_reason = "stop" if end else "length" if len(sample.ids) == most else None
