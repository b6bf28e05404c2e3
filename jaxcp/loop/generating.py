"""Continuing a run's prompts: they are packed into rows, and each `dp` group takes one row at a time."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.images.store import read_source
from jaxcp.data.images.tokens import expects_images
from jaxcp.data.loader import DataLoader
from jaxcp.data.packing import pack_in_order
from jaxcp.data.rows import Rows
from jaxcp.engine.sampler import Prompt, Sample
from jaxcp.errors import UserError, brief
from jaxcp.loop.end_of_turn import trained_stops
from jaxcp.loop.run import Run, Split, agreed_splits
from jaxcp.models.mixers.rope import LongRope
from jaxcp.runtime.sharding import shard_count


@dataclass(frozen=True)
class Group:
    """One prompt's samples."""

    number: int  # of the prompt, in its split
    samples: list[Sample]


def generate(
    run: Run, split: Split, numbers: Sequence[int], step: int, count: int | None = None,
    progress: Callable[[], object] = lambda: None,
) -> Iterator[Group]:  # fmt: skip
    """These prompts of a split, in order, with the engine's present weights. All processes get all the samples."""
    engine, config, cluster = run.engine, run.config, run.dist.cluster
    dp, count = shard_count(engine.mesh, "batch"), count or config.num_generations
    each = (sampler := engine.sampler(len(numbers), count)).decoding.prompts
    with cluster.together():
        config.require_own_sampling()
        rows, prompts = (None, []) if split.rows is None else _packed(run, split.rows, np.array(numbers), each)
    prompts = [[Prompt(*x) for x in row] for row in (cluster.share(prompts) if config.data.dispatch else prompts)]
    loader: DataLoader = run.loader(replace(split, rows=rows, count=len(prompts)), engine.prompt_batch)
    find_end = _Ends(run, split.rows).find
    with loader.stream(range(loader.batches_per_epoch)) as batches:
        for number, batch in enumerate(batches):
            own, samples = [*prompts[number * dp : (number + 1) * dp], *[[]] * dp][:dp], dict[tuple[int, int], Sample]()
            for finished in sampler.sample(batch, own, count, (config.train.seed, step), find_end):
                samples |= {(id(each.prompt), each.number): each for each in finished}
                progress()
            for prompt in (prompt for row in own for prompt in row):
                yield Group(prompt.record, [samples[id(prompt), n] for n in range(count)])


def generate_records(run: Run, records: Iterable[Any], step: int, count: int | None = None) -> list[dict[str, Any]]:
    """For records from a program. A string is a prompt. Under `data.dispatch`, process 0's are taken."""
    if count is not None and (type(count) is not int or count < 1):
        raise UserError(f"num_generations is {brief(count)}. Give 1 or more.")
    if isinstance(records, list | tuple):
        records = [{"prompt": each} if isinstance(each, str) else each for each in records]
    split = agreed_splits(run.dist, run.reader, lambda: {"": run.reader.prompts_of(records)}, "records")[""]
    run.require_room_for_images(split)
    groups = list(generate(run, split, range(split.count), step, count))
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
        "prompt_ids": rows.corpus.tokens()[start : start + length, 0].tolist(),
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
    return record
