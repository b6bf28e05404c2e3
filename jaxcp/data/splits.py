"""A run's data, from the sources that its config names, or from records in memory, to rows."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxcp.config.schema import Config, Source
from jaxcp.data.batch import batch_columns
from jaxcp.data.cache import Corpus
from jaxcp.data.completions.formats import CompletionColumns
from jaxcp.data.corpus import OnProgress, Tokenizing
from jaxcp.data.files.sources import find_files
from jaxcp.data.findings import Kind
from jaxcp.data.fitting import DROP_WHOLE, Fitting, Rules, Spans
from jaxcp.data.formats import VERDICTS, Columns, normalized
from jaxcp.data.images.tokens import Processor, expects_images
from jaxcp.data.labelling import Encoder
from jaxcp.data.mixing import held_out, mix
from jaxcp.data.prompts import PromptColumns
from jaxcp.data.refusals import WEIGHTS
from jaxcp.data.report import describe_ignored_columns, describe_overlong, report_findings, require_trainable
from jaxcp.data.rows import Rows, pack
from jaxcp.data.tokenized import PER_TOKEN
from jaxcp.data.trees.stored import Sharing
from jaxcp.errors import UserError
from jaxcp.formatting import amount

_MOST_DROPPED = 0.1  # of the records, for being too long


def eval_split(name: str) -> str:
    """The name of an eval set's split. A lone set has an empty name."""
    return f"eval.{name}" if name else "eval"


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def reading(self, doing: str) -> AbstractContextManager[OnProgress]: ...


@dataclass(frozen=True)
class SplitReader:
    config: Config
    tokenizer: Encoder | None
    vocab: int
    console: Reporter
    sharing: Sharing = Sharing.ALL
    processor: Processor | None = None
    prompts: bool = False  # whether the records are prompts to continue. Each then has a row of its own
    tools: tuple[str, ...] = ()  # that such prompts offer, as JSON
    _said: set[str] = field(default_factory=set)  # ignored columns are named once, and lost labels every time
    _spare: list[float] = field(default_factory=lambda: [0.0])  # records that an online run may still leave out

    def read(self, names: Collection[str]) -> dict[str, Rows]:
        """`train` must be there if it is named. So must `eval` alone, which then keeps the order of its files."""
        data, alone = self.config.data, "train" not in names
        if not (data.evaluates if alone else data.train):
            raise UserError(
                f"data.{'eval' if alone else 'train'} is not set. Give a file, glob, folder or hub dataset."
            )
        eval_splits = [eval_split(name) for name in data.eval_sets or [""]]
        names = [split for name in names for split in (eval_splits if name == "eval" else [name])]
        needed = ["train"] if data.eval_fraction else names
        files = {split: self._find(split) for split in needed if self._sources(split)}
        paths = {split: {path.resolve() for path, _ in found} for split, found in files.items()}
        if shared := paths.pop("train", set()) & set().union(*paths.values()):
            self.console.warn(f"{min(shared)} is in both data.train and data.eval, so the eval loss is not held out.")
        corpora: dict[str, Corpus] = {}
        for split, found in files.items():
            corpora[split] = self._corpus(split, found, any(len(each.views()) for each in corpora.values()))
        chosen: dict[str, np.ndarray | bool] = {}
        if data.eval_fraction:
            held = held_out(corpora["train"].documents(), data.eval_fraction)
            corpora["eval"], chosen = corpora["train"], {"train": ~held, "eval": held}
        rows = {}
        for split in filter(corpora.__contains__, names):
            corpus, trains = corpora[split], split == "train"
            if self.prompts:
                rows[split] = self._of_prompts(
                    f"data.{split}", corpus, chosen.get(split, True), files.get(split) if trains else None
                )
                continue
            fitting = Fitting(corpus, self._rules(trains, data.first_rules))
            spans, overlong = fitting.fit(chosen.get(split, True))
            spans = self._mixed(fitting, spans, [number for _, number in files[split]]) if trains else spans
            # The order of evaluation changes no number, so it is packed as tightly as can be.
            packed = self._pack(spans, keep_order=not data.shuffle if trains else alone)
            rows[split] = Rows(
                fitting, spans, overlong, *packed, self.config.objective.data_columns, self._batch_columns
            )
            more = f" and {len(corpus.files) - 1} more" if len(corpus.files) > 1 else ""
            require_trainable(f"data.{split} ({corpus.files[0]}{more})", rows[split], _MOST_DROPPED)
        return rows

    def of_records(self, records: Iterable[Any], scoring: bool) -> Rows:
        """For `scoring` they need none of the loss's columns, and each must be there whole."""
        data, objective = self.config.data, self.config.objective
        columns, rules = self._columns(Source.model_validate("records"), trains=True), self._rules(not scoring)
        if scoring:
            unread = (name for name in columns.read_by_the_loss if name not in ("input_ids", *PER_TOKEN))
            columns = replace(columns, names=(), weight=None, ignored=(*columns.ignored, *VERDICTS, *WEIGHTS, *unread))
            rules = replace(rules, policy="auto" if objective.type == "grpo" else "error")
        corpus = self._tokenizing.of_records(records, columns, skip_bad=data.bad_rows == "skip" and not scoring)
        report_findings("these", corpus, None if scoring else data.allow_dropped, self.console.warn)
        spans, overlong = (fitting := Fitting(corpus, rules)).fit()
        rows = Rows(fitting, spans, overlong, *self._pack(spans, keep_order=False), columns.names, self._batch_columns)
        # What earlier steps did not use of the allowance is left for this one.
        count = max(len(fitting.trees.borders) - 1, 1)
        allowed = _MOST_DROPPED + self._spare[0] / count
        require_trainable("The list of records", rows, 0 if scoring else allowed)
        if not scoring:
            self._spare[0] = (allowed - overlong.share_dropped) * count
            unsaid = set(describe_ignored_columns(rows)) - self._said
            self._said.update(unsaid)
            for line in (*unsaid, *describe_overlong(rows)):
                self.console.warn(f"Of the records, {line}.")
        return rows

    def of_rollouts(self, records: list[dict[str, Any]], idle: list[bool]) -> Rows:
        """The model's own. Those that are `idle` have no advantage, and get the last rows, which a step may skip."""
        columns = replace(self._columns(Source.model_validate("records"), trains=False), ignored=())
        corpus, data = self._tokenizing.of_records(records, columns, skip_bad=False), self.config.data
        spans, overlong = (fitting := Fitting(corpus, replace(self._rules(True), policy="auto"))).fit()
        if overlong.labels_lost:
            raise UserError(f"A rollout needs a row of {overlong.longest_dropped:,} tokens. Raise data.seq_len.")
        is_idle, members, bounds = np.array(idle)[fitting.index["line"][spans.owner] - 1], list[np.ndarray](), [0]
        for chosen in filter(len, (np.flatnonzero(~is_idle), np.flatnonzero(is_idle))):
            # The room for images is one prompt's.
            order, ends = pack(spans.take(chosen), data.seq_len, data.packing and not len(corpus.views()), seed=0)
            members, bounds = [*members, chosen[order]], [*bounds, *(bounds[-1] + ends[1:])]
        return Rows(
            fitting, spans, overlong, np.concatenate(members), np.array(bounds), columns.names, self._batch_columns
        )

    def prompts_of(self, records: Iterable[Any]) -> Rows:
        columns = replace(self, prompts=True)._columns(Source.model_validate("records"), trains=False)
        report_findings(
            "these", corpus := self._tokenizing.of_records(records, columns, False), None, self.console.warn
        )
        return self._of_prompts("The list of records", corpus, may_drop=False)  # the caller counts on each answer

    def _of_prompts(
        self,
        where: str,
        corpus: Corpus,
        chosen: np.ndarray | bool = True,
        files: list[tuple[Path, int]] | None = None,
        may_drop: bool = True,
    ) -> Rows:
        """None is ever cut: its end is what the model answers. With `files`, their sources are mixed."""
        data, index = self.config.data, corpus.documents()
        too_long = (index["length"] >= data.seq_len) & chosen
        if too_long.any() and not (may_drop and data.overlong == "drop"):
            first = index[too_long.argmax()]
            raise UserError(
                f"{corpus.place(first)}: the prompt has {first['length']:,} tokens, which leaves no room for a new one "
                f"in data.seq_len={data.seq_len}. Raise that{', or set data.overlong=drop' * may_drop}."
            )
        if too_long.any():
            self.console.warn(f"{where} has {amount(int(too_long.sum()), 'prompt')} left out for filling a row.")
        spans, overlong = (fitting := Fitting(corpus, Rules(data.seq_len))).fit(~too_long & chosen)
        if not len(spans.owner):
            raise UserError(f"{where} is empty, or all of it is left out. It needs at least one record.")
        spans = self._mixed(fitting, spans, [number for _, number in files]) if files else spans
        return Rows(fitting, spans, overlong, np.arange(len(spans.owner)), np.arange(len(spans.owner) + 1))

    @cached_property
    def _tokenizing(self) -> Tokenizing:
        return Tokenizing(self.tokenizer, self.vocab, self.processor)

    @property
    def _batch_columns(self) -> tuple[str, ...] | None:
        return batch_columns(self.config.objective)

    def _rules(self, trains: bool, first_rules: bool = False) -> Rules:
        data, objective = self.config.data, self.config.objective
        as_it_was = {"auto": "cut", "drop": DROP_WHOLE} if first_rules and objective.type != "sft" else {}
        return Rules(
            data.seq_len,
            as_it_was.get(data.overlong, data.overlong),
            self.sharing,
            by_label=objective.type == "sft",
            may_part=objective.type == "grpo",
            whole_completions=objective.needs_whole_completions,
            may_cut_lone=objective.type == "custom" and not objective.columns,
            needs_labels=trains and not first_rules,
        )

    def _pack(self, spans: Spans, keep_order: bool) -> tuple[np.ndarray, np.ndarray]:
        data = self.config.data
        return pack(spans, data.seq_len, data.packing, None if keep_order else self.config.train.seed)

    def _sources(self, split: str) -> list[Source]:
        key, _, name = split.partition(".")
        return [source for source in getattr(self.config.data, key) or [] if source.name == (name or None)]

    def _find(self, split: str) -> list[tuple[Path, int]]:
        """Each file, with the number of its source."""
        key = f"data.{split.partition('.')[0]}"
        found = (find_files(key, source, self.console.warn) for source in self._sources(split))
        files = [(path, number) for number, paths in enumerate(found) for path in paths]
        if not files:
            raise UserError(f"data.{split} is empty. It needs at least one record.")
        return files

    def _corpus(self, split: str, files: list[tuple[Path, int]], has_images: bool) -> Corpus:
        """`has_images` says whether the run is known to have any. Until then, Qwen3.5 takes their signs for text."""
        data, paths = self.config.data, [path for path, _ in files]
        of_source = [self._columns(source, trains=split == "train") for source in self._sources(split)]
        of_source = [replace(each, expects_images=each.expects_images or has_images) for each in of_source]
        columns, skip_bad = [of_source[number] for _, number in files], data.bad_rows == "skip"
        with self.console.reading(f"reading data.{split}") as progress:
            corpus = self._tokenizing.of_files(paths, columns, skip_bad, progress)
        if skip_bad and len(corpus.views()) and corpus.findings().of(Kind.WITHOUT_IMAGE):
            return self._corpus(split, files, has_images=True)
        is_checked = split == "train" and not data.first_rules
        report_findings(f"data.{split}", corpus, data.allow_dropped if is_checked else None, self.console.warn)
        return corpus

    def _columns(self, source: Source, trains: bool) -> Columns:
        data, objective = self.config.data, self.config.objective
        columns = Columns(
            format=source.format or data.format,
            text=source.text_column or (None if source.format else data.text_column),
            weight=data.weight_column,
            weight_optional=not trains,
            ignored=tuple(sorted(map(normalized, data.ignore_columns))),
            sees=self.processor is not None,
            expects_images=expects_images(self.processor),
            names=objective.data_columns,
            flat=data.first_rules,
        )
        if self.prompts:
            return PromptColumns(
                **vars(replace(columns, format="auto", text=None, weight=None, names=())), tools=self.tools
            )
        if objective.type == "sft":
            return columns
        return CompletionColumns(**vars(columns), objective=objective.type, scaled=objective.scale_rewards == "group")

    def _mixed(self, fitting: Fitting, spans: Spans, source_of_file: list[int]) -> Spans:
        sources = self._sources("train")
        if sources[0].weight is None:
            return spans
        source = np.array(source_of_file)[fitting.index["file"]]
        mixed = mix(spans, source[spans.owner], [each.weight or 0 for each in sources], self.config.train.seed)
        had, has = (np.bincount(source[some.owner], some.length) for some in (spans, mixed))
        for each, before, after in zip(sources, had, has, strict=True):
            self.console.say(f"mix        {after / has.sum():.0%} of the tokens are {after / before:.3g} × {each.path}")
        return mixed
