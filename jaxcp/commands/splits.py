"""A run's data, read and checked before the first step."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.commands.findings import report_findings
from jaxcp.commands.process import Process
from jaxcp.config.schema import Config, Source
from jaxcp.data.cache import Corpus
from jaxcp.data.completions.formats import CompletionColumns
from jaxcp.data.completions.rows import Arrangement, CompletionRows
from jaxcp.data.corpus import load_corpus
from jaxcp.data.files.in_memory import write_rows_into
from jaxcp.data.files.sources import find_files
from jaxcp.data.findings import Kind
from jaxcp.data.formats import VERDICTS, Columns, normalized
from jaxcp.data.images.rows import ImageRows
from jaxcp.data.images.tokens import expects_images
from jaxcp.data.mixing import held_out, mix
from jaxcp.data.overlong import Spans, fit_documents, with_labels
from jaxcp.data.refusals import WEIGHTS
from jaxcp.data.rows import Rows, build_rows, pack
from jaxcp.data.tokenized import PER_TOKEN
from jaxcp.errors import UserError
from jaxcp.hf.image_processor import ImageProcessor
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.models.row import sharing_unsupported_reason
from jaxcp.models.spec import ModelSpec
from jaxcp.objectives.make import batch_columns
from jaxcp.reporting.console import Console
from jaxcp.reporting.summary import describe_ignored_columns, describe_overlong

_MOST_DROPPED = 0.1  # of the records, for being too long


def eval_split(name: str) -> str:
    """The name of an eval set's split. A lone set has an empty name."""
    return f"eval.{name}" if name else "eval"


@dataclass(frozen=True)
class Split:
    rows: Rows | None  # None on a process that is handed its batches
    count: int
    labels: int
    digest: str
    image_tokens: int = 0  # in its fullest row


@dataclass(frozen=True)
class SplitReader:
    config: Config
    tokenizer: Tokenizer | None
    vocab: int
    console: Console
    shares_prompts: bool = True
    processor: ImageProcessor | None = None
    _said: set[str] = field(default_factory=set)  # ignored columns are named once, and lost labels every time

    @staticmethod
    def for_model(
        config: Config,
        tokenizer: Tokenizer | None,
        model: ModelSpec,
        console: Console,
        processor: ImageProcessor | None = None,
    ) -> "SplitReader":
        return SplitReader(
            config, tokenizer, model.vocab, console, sharing_unsupported_reason(model) is None, processor
        )

    def on_every_process(self, process: Process, names: Collection[str]) -> dict[str, Split]:
        return self._agreed(process, lambda: self.read(names), "files and tokenizer") if names else {}

    def of_records(self, process: Process, records: Iterable[Any], scratch: Path, scoring: bool) -> dict[str, Split]:
        """As the split `train`. For `scoring` they need none of the loss's columns, and each must be there whole."""
        whole = {"overlong": "auto" if self.config.objective.type == "grpo" else "error", "bad_rows": "error"}
        reader = replace(self, config=self.config.changed(data=whole if scoring else {}))
        return self._agreed(process, lambda: {"train": reader._read_records(records, scratch, scoring)}, "records")

    def _agreed(self, process: Process, read: Callable[[], dict[str, Rows]], what: str) -> dict[str, Split]:
        cluster, dispatch = process.cluster, self.config.data.dispatch
        with process.preparing():
            rows = read() if cluster.leads or not dispatch else {}
            facts = {
                name: (len(split), split.labels, split.digest(), self._most_image_tokens(split))
                for name, split in rows.items()
            }
        if dispatch:
            facts = cluster.share(facts)
        cluster.require_same(
            {f"the digest of data.{name}": digest for name, (_, _, digest, _) in facts.items()},
            f"Give every host the same {what}, or set data.dispatch=true.",
        )
        return {name: Split(rows.get(name), *known) for name, known in facts.items()}

    def _most_image_tokens(self, rows: Rows) -> int:
        return int(ImageRows(rows, self.processor).tokens_by_row.max()) if self.processor else 0

    def _read_records(self, records: Iterable[Any], scratch: Path, scoring: bool) -> Rows:
        data, columns = self.config.data, self._columns(Source.model_validate("records"), trains=True)
        if scoring:
            columns = replace(columns, weight=None, ignored=(*columns.ignored, *VERDICTS, *WEIGHTS))
        if scoring and isinstance(columns, CompletionColumns):
            unread = (name for name in map(normalized, columns.names) if name not in ("input_ids", *PER_TOKEN))
            columns = replace(columns, names=(), ignored=(*columns.ignored, *unread))
        files, skip_bad = [write_rows_into(scratch, "records", records)], data.bad_rows == "skip"
        corpus = load_corpus(
            files, self.tokenizer, self.vocab, lambda *_: None, [columns], skip_bad, scratch / "tokens", self.processor
        )
        report_findings("these", corpus, None if scoring else data.allow_dropped, self.console.warn)
        rows = self._rows(corpus, True, lambda spans: spans, keep_order=False, trains=not scoring)
        if scoring and isinstance(rows, CompletionRows):
            rows = replace(rows, stored=())
        self._check("The list of records", rows, may_lose=0 if scoring else _MOST_DROPPED)
        if not scoring:
            unsaid = set(describe_ignored_columns(rows)) - self._said
            self._said.update(unsaid)
            for line in (*unsaid, *describe_overlong(rows, data.overlong)):
                self.console.warn(f"Of the records, {line}.")
        return rows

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
            sources = np.array([number for _, number in files["train"]]) if split == "train" else None
            # The order of evaluation changes no number, so it is packed as tightly as can be.
            keep_order = not data.shuffle if split == "train" else alone
            corpus = corpora[split]
            mixed = partial(self._mixed, corpus, sources)
            rows[split] = self._rows(
                corpus, chosen.get(split, True), mixed, keep_order, split == "train", data.first_rules
            )
            more = f" and {len(corpus.files) - 1} more" if len(corpus.files) > 1 else ""
            self._check(
                f"data.{split} ({corpus.files[0]}{more})", rows[split], 1 if data.first_rules else _MOST_DROPPED
            )
        return rows

    def _rows(
        self,
        corpus: Corpus,
        chosen: np.ndarray | bool,
        mixed: Callable[[Spans], Spans],
        keep_order: bool,
        trains: bool,
        first_rules: bool = False,
    ) -> Rows:
        data, objective, seed = self.config.data, self.config.objective, self.config.train.seed
        if objective.type == "sft":
            spans, overlong = fit_documents(corpus, data.seq_len, data.overlong, chosen)
            if trains and not first_rules:
                spans, overlong = with_labels(spans, overlong, corpus.documents())
            return build_rows(corpus, mixed(spans), overlong, data, keep_order, seed)
        policy = "cut" if first_rules and data.overlong == "auto" else data.overlong
        is_plain = objective.type == "custom" and not objective.columns
        arrangement = Arrangement(corpus, data.seq_len, policy, self.shares_prompts, objective.type == "grpo", is_plain)
        spans, overlong = arrangement.fit(chosen)
        members, bounds = pack(spans := mixed(spans), data, keep_order, seed)
        columns = objective.data_columns, batch_columns(objective)
        return CompletionRows(corpus, data.seq_len, spans, overlong, members, bounds, arrangement, *columns)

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
            corpus = load_corpus(
                paths, self.tokenizer, self.vocab, progress, columns, skip_bad, processor=self.processor
            )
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
        )
        if objective.type == "sft":
            return columns
        scaled = objective.scale_rewards == "group"
        return CompletionColumns(**vars(columns), objective=objective.type, names=objective.data_columns, scaled=scaled)

    def _mixed(self, corpus: Corpus, source_of_file: np.ndarray | None, spans: Spans) -> Spans:
        sources = self._sources("train")
        if source_of_file is None or sources[0].weight is None:
            return spans
        source = source_of_file[corpus.documents()["file"]]
        mixed = mix(spans, source[spans.owner], [each.weight or 0 for each in sources], self.config.train.seed)
        had, has = (np.bincount(source[some.owner], some.length) for some in (spans, mixed))
        for each, before, after in zip(sources, had, has, strict=True):
            self.console.say(f"mix        {after / has.sum():.0%} of the tokens are {after / before:.3g} × {each.path}")
        return mixed

    def _check(self, where: str, rows: Rows, may_lose: float) -> None:
        data, overlong = self.config.data, rows.overlong
        if data.overlong == "auto" and overlong.share_dropped > may_lose + 1e-9:
            raise UserError(
                f"{where} has records that don't fit a row of {data.seq_len:,}, and {overlong.share_dropped:.0%} of it "
                "would be left out, since a cut completion doesn't deserve the whole one's reward or preference. "
                f"data.seq_len={overlong.longest_dropped} holds them all. To train without, set data.overlong=drop."
            )
        if rows.labels == 0 and overlong.labels_lost:
            raise UserError(
                f"{where} has no label left: data.overlong={data.overlong} at data.seq_len={data.seq_len} removed all "
                f"{overlong.labels_lost}. Raise data.seq_len."
            )
        if len(rows) == 0 and not overlong.unlabelled:
            raise UserError(f"{where} is empty, or all of it is left out. It needs at least one record.")
        if rows.labels == 0:
            raise UserError(
                f"{where} has no label. A conversation needs a reply of the assistant's, and tokens need a label other "
                "than -100 after a document's first."
            )
