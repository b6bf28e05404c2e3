"""The host's part of sampling: it gives each sample a slot, and the slot to the next sample when that one is over."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: str | None = None  # "stop" or "length"


# Given a sample's ids and how many of them are known not to end it: how many it has up to its end, if it is over.
FindEnd = Callable[[list[int], int], int | None]


@dataclass(frozen=True)
class Sampler:
    """For one set of weights. On several hosts, every process makes the same calls."""

    decoding: Decoding
    model: Decoder
    copies: Copies

    def sample(
        self, batch: Batch, rows: Sequence[Sequence[Prompt]], count: int, seeds: tuple[int, int], find_end: FindEnd
    ) -> Iterator[list[Sample]]:
        """`count` samples of each prompt in the batch's `rows`. Each run of the loop yields those that it finished."""
        decoding, shape = self.decoding, (len(rows), self.decoding.slots)
        starts, ends = np.zeros((2, len(rows), decoding.prompts), np.int32)
        for row, prompts in enumerate(rows):
            for place, prompt in enumerate(prompts):
                starts[row, place], ends[row, place] = prompt.start, prompt.start + prompt.length - 1
        read = decoding.read(self.model, batch, Ranges(starts, ends))  # type: ignore[arg-type]
        held = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), decoding.slot_shapes(read))
        waiting = [deque((at, Sample(each, n)) for at, each in enumerate(row) for n in range(count)) for row in rows]
        slots, running = Slots.idle(*shape), dict[tuple[int, ...], Sample]()
        while running or any(waiting):
            for slot in np.ndindex(shape):
                if slot not in running and waiting[slot[0]]:
                    slots.prompt[slot], sample = waiting[slot[0]].popleft()
                    slots.seeds[slot] = *seeds, sample.prompt.record, sample.number
                    slots.drawn[slot], running[slot] = 0, sample
            held, drawn = decoding.run(self.model, self.copies, read, held, slots)
            drawn, finished = jax.device_get(drawn), []
            for slot, sample in list(running.items()):
                _extend(sample, Drawn(*(x[:, slot[0], slot[1]] for x in drawn)), find_end)
                slots.drawn[slot], slots.token[slot] = len(sample.ids), sample.ids[-1]
                if sample.finish_reason:
                    slots.prompt[slot] = -1
                    finished.append(running.pop(slot))
            yield finished


def _extend(sample: Sample, drawn: Drawn, find_end: FindEnd) -> None:
    known, most = len(sample.ids), sample.prompt.most_tokens
    ids = (sample.ids + drawn.tokens.tolist())[:most]
    end = find_end(ids, known)
    sample.ids, sample.finish_reason = ids[:end], "stop" if end else "length" if len(ids) == most else None
    logprobs, entropies = (x[: len(sample.ids) - known] for x in drawn[1:])
    if not np.isfinite(logprobs).all():
        raise NonFiniteError("While sampling, the model's logits were not finite.")
    sample.logprobs += logprobs.tolist()
    sample.entropies += entropies.tolist()
