"""Continuing a run's prompts: they are packed into rows, and each `dp` group takes one row at a time."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.images.store import read_source
from jaxcp.data.images.tokens import expects_images
from jaxcp.data.loader import DataLoader
from jaxcp.data.packing import pack_in_order
from jaxcp.data.prompts import as_prompts
from jaxcp.data.rows import Rows
from jaxcp.engine.sampler import Prompt, Sample
from jaxcp.errors import UserError, brief
from jaxcp.hf.weights.tensor_files import Tensors
from jaxcp.loop.end_of_turn import trained_stops
from jaxcp.loop.run import Run, Split, agreed_splits
from jaxcp.loop.tools import Answered
from jaxcp.models.mixers.rope import LongRope
from jaxcp.runtime.sharding import shard_count

_PROMPTS_AT_A_TIME = 256  # for a server


class Seeds(NamedTuple):
    """What draws depend on, besides the record, the sample and the position."""

    seed: int
    step: int

    def of_call(self, number: int) -> "Seeds":
        """An agent's loop may ask for the same context again and again."""
        other = np.random.SeedSequence([self.seed, number]).generate_state(1)[0]
        return self._replace(seed=int(other)) if number else self


@dataclass(frozen=True)
class Group:
    """One prompt's samples."""

    number: int  # of the prompt, in its split
    samples: list[Sample]


def generate(
    run: Run, split: Split, numbers: Sequence[int], seeds: Seeds, count: int | None = None,
    progress: Callable[[], object] = lambda: None,
) -> Iterator[Group]:  # fmt: skip
    """These prompts of a split, in order, with the engine's present weights. All processes get all the samples."""
    config, cluster, count = run.config, run.dist.cluster, count or run.config.num_generations
    each = run.engine.decoding(len(numbers), count).prompts
    with cluster.together():
        config.require_own_sampling()
        rows, prompts = (None, []) if split.rows is None else _packed(run, split.rows, np.array(numbers), each)
    prompts = [[Prompt(*x) for x in row] for row in (cluster.share(prompts) if config.data.dispatch else prompts)]
    split = replace(split, rows=rows, count=len(prompts))
    sample = _from_the_server if config.generation.server else _from_the_mesh
    return sample(run, split, prompts, count, seeds, progress)


def _from_the_mesh(
    run: Run, split: Split, prompts: list[list[Prompt]], count: int, seeds: Seeds, progress: Callable[[], object]
) -> Iterator[Group]:
    def answer(samples: list[Sample]) -> None:
        if run.tools:
            found = run.dist.on_main_process(partial(_answered, run, split, ends, samples))
            for sample, each in zip(samples, found, strict=True):
                Answered(*each).add_to(sample)

    engine, ends, dp = run.engine, _Ends(run, split.rows), shard_count(run.engine.mesh, "batch")
    sampler = engine.sampler(sum(map(len, prompts)), count, tuple(sorted(ends.tokens)) if run.tools else ())
    loader: DataLoader = run.loader(split, engine.prompt_batch)
    with loader.stream(range(loader.batches_per_epoch)) as batches:
        for number, batch in enumerate(batches):
            own, samples = [*prompts[number * dp : (number + 1) * dp], *[[]] * dp][:dp], dict[tuple[int, int], Sample]()
            for finished in sampler.sample(batch, own, count, seeds, ends.find, answer):
                samples |= {(id(each.prompt), each.number): each for each in finished}
                progress()
            for prompt in chain(*own):
                yield Group(prompt.record, [samples[id(prompt), n] for n in range(count)])


def _from_the_server(
    run: Run, split: Split, prompts: list[list[Prompt]], count: int, seeds: Seeds, progress: Callable[[], object]
) -> Iterator[Group]:
    def answer(samples: list[Sample]) -> None:
        for sample, each in zip(samples, _answered(run, split, ends, samples) if run.tools else (), strict=False):
            each.add_to(sample)

    def sample(some: list[Prompt]) -> list[dict[str, Any]]:
        assert run.server and split.rows
        samples = [Sample(prompt, n) for prompt in some for n in range(count)]
        ids = {prompt.record: _prompt_ids(split.rows, prompt.record).tolist() for prompt in some}
        run.server.sample(samples, ids, seeds, sorted(ends.tokens), answer)
        return list(map(vars, samples))

    def hand_over(tensors: Tensors) -> None:
        assert run.server
        run.server.hand_over(run.saved_model, tensors, seeds.step)

    ends, every = _Ends(run, split.rows), list(chain(*prompts))
    with run.dist.cluster.together():
        if split.image_tokens:
            raise UserError("The prompts have images, and generation.server is sent only tokens. Leave it out.")
    if run.dist.on_main_process(lambda: run.server and run.server.step) != seeds.step:
        run.dist.with_tensors(run.engine.state.model, "the weights for the server", hand_over)
    for first in range(0, len(every), _PROMPTS_AT_A_TIME):
        some = every[first : first + _PROMPTS_AT_A_TIME]
        found = iter(run.dist.on_main_process(partial(sample, some)))
        progress()
        for prompt in some:
            yield Group(prompt.record, [replace(Sample(**next(found)), prompt=prompt) for _ in range(count)])


def _answered(run: Run, split: Split, ends: "_Ends", samples: list[Sample]) -> list[Answered]:
    assert run.tools and split.rows
    return run.tools.answer(samples, [_prompt_ids(split.rows, each.prompt.record) for each in samples], ends.tokens)


def _prompt_ids(rows: Rows, number: int) -> np.ndarray:
    start = int(rows.spans.start[number])
    return rows.corpus.tokens()[start : start + int(rows.spans.length[number]), 0]


def generate_records(run: Run, records: Iterable[Any], seeds: Seeds, count: int | None = None) -> list[dict[str, Any]]:
    """For records from a program. A string is a prompt. Under `data.dispatch`, process 0's are taken."""
    if count is not None and (type(count) is not int or count < 1):
        raise UserError(f"num_generations is {brief(count)}. Give 1 or more.")
    split = agreed_splits(run.dist, run.reader, lambda: {"": run.reader.prompts_of(as_prompts(records))}, "records")[""]
    run.require_room_for_images(split)
    groups = list(generate(run, split, range(split.count), seeds, count))
    found = [as_record(run, split.rows, group) for group in groups] if split.rows else []
    return run.dist.cluster.share(found) if run.config.data.dispatch else found


def _packed(run: Run, rows: Rows, numbers: np.ndarray, most: int) -> tuple[Rows, list[list[Prompt]]]:
    """In order, with at most so many in a row. Prompts with images have a row each: that is what there is room for."""
    seq_len, new = rows.seq_len, run.config.generation.max_new_tokens
    lengths = rows.spans.length[numbers]
    may_join = (np.arange(len(numbers)) % most > 0) & (len(rows.corpus.views()) == 0)
    row = pack_in_order(lengths, seq_len, may_join)
    bounds = np.r_[0, np.cumsum(np.bincount(row))]
    starts = np.cumsum(lengths) - lengths
    found: list[list[Prompt]] = [[] for _ in bounds[1:]]
    for at, number, start, length in np.stack([row, numbers, starts - starts[bounds[row]], lengths], 1).tolist():
        found[at].append(Prompt(number, start, length, min(new, seq_len - length)))
        _require_one_rope(run, rows, found[at][-1])
    return replace(rows, members=numbers, bounds=bounds), found


def _require_one_rope(run: Run, rows: Rows, prompt: Prompt) -> None:
    for rope in (each.rope for each in run.engine.spec.attentions if isinstance(each.rope, LongRope)):
        if prompt.length <= rope.original_positions < prompt.length + prompt.most_tokens:
            raise UserError(
                f"{rows.corpus.place(rows.index[rows.spans.owner[prompt.record]])}: a completion may take this prompt "
                f"past {rope.original_positions:,} tokens, where LongRoPE rotates all earlier tokens anew. Lower "
                "generation.max_new_tokens or data.seq_len."
            )


class _Ends:
    """Where a sample is over: at a token that ends the model's texts or turns, or once it has a `stop` string."""

    def __init__(self, run: Run, rows: Rows | None) -> None:
        self._tokenizer, self._strings = run.saved_model.tokenizer, run.config.generation.stop
        if self._strings and self._tokenizer is None:
            raise UserError("generation.stop needs a tokenizer. Set model.tokenizer.")
        self.tokens = set(end_tokens(run, rows))

    def find(self, ids: list[int], known: int) -> int | None:
        end = next((n + 1 for n in range(known, len(ids)) if ids[n] in self.tokens), None)
        if self._strings and self._has_string(ids[:end], known):
            return next(n for n in range(known + 1, len(ids) + 1) if self._has_string(ids[:n], known))
        return end

    def _has_string(self, ids: list[int], known: int) -> bool:
        """A token has at least a byte, so a new string can't begin further back than its bytes."""
        assert self._tokenizer is not None
        text = self._tokenizer.decode(ids[max(known - max(len(each.encode()) for each in self._strings) - 1, 0) :])
        return any(each in text for each in self._strings)


def end_tokens(run: Run, rows: Rows | None) -> list[int]:
    """Those at which the saved model stops, or would once it had been trained on such prompts' replies."""
    tokenizer, in_parts = run.saved_model.tokenizer, expects_images(run.reader.processor)
    own = [*run.engine.source.stops(), *run.saved_model.stops]
    of_turns = run.dist.on_main_process(lambda: trained_stops(tokenizer, rows, in_parts, lambda _: None))
    if not own and tokenizer is not None:
        own = [token for token in listed(tokenizer.special_ids()["eos_token_id"]) if token is not None]
    return [*own, *of_turns]


def as_record(run: Run, rows: Rows, group: Group) -> dict[str, Any]:
    """With `rewards` added, it is a record for GRPO."""
    start, length = int(rows.spans.start[group.number]), int(rows.spans.length[group.number])
    record: dict[str, Any] = {
        "prompt_ids": _prompt_ids(rows, group.number).tolist(),
        "completion_ids": [each.ids for each in group.samples],
        "logprobs": [each.logprobs for each in group.samples],
        "finish_reasons": [each.finish_reason for each in group.samples],
    }
    views = rows.corpus.views()
    if len(views := views[(views["number"] == 0) & (views["start"] >= start) & (views["start"] < start + length)]):
        contents = (read_source(rows.corpus.buffer("images.bin"), view).content for view in views)
        record["images"] = [{"bytes": b64encode(x).decode()} if isinstance(x, bytes) else str(x) for x in contents]
    if (tokenizer := run.saved_model.tokenizer) is not None:
        record["completions"] = [tokenizer.decode(each.ids, special=False) for each in group.samples]
    if run.tools:
        record["completion_mask"] = [each.mask for each in group.samples]
        record["completions"] = [each.messages for each in group.samples]
    return record
