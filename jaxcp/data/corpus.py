"""From records to a corpus: each is read, checked, rendered by the chat template and tokenized."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.cache import FORMAT, Corpus, TokenizedRecord, corpus_in_memory, open_corpus
from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.template import Marked, Template
from jaxcp.data.completions.rollouts import Rollouts
from jaxcp.data.files.in_memory import as_json
from jaxcp.data.files.records import Reader
from jaxcp.data.files.sources import place, suffix
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.formats import Columns, Completion, Finish, check_text
from jaxcp.data.images.records import Pending
from jaxcp.data.images.sources import Stamp
from jaxcp.data.images.tokens import Processor, expects_images
from jaxcp.data.labelling import Encoder, Text, documents_of
from jaxcp.data.tokenized import Document, Weight, check_vocabulary, check_weight_count
from jaxcp.errors import SettingError, UserError
from jaxcp.runtime.cache import RECORDS_FILE, is_cache_entry, token_folder

_BATCH = 2**20  # characters handed to the tokenizer at once, which spreads them over the cores
_IMAGE = 2**12  # an image counts as so many characters

OnProgress = Callable[[float, int], None]  # is given the fraction of the files read, and the number of records


class _Parsed(NamedTuple):
    file: int
    line: int
    images: Pending
    texts: Sequence[Text] = ()
    documents: Sequence[Document] = ()  # of a record that came as tokens
    findings: tuple[Finding, ...] = ()
    weight: Weight = 1.0
    finish: Finish | None = None
    bad: str | None = None  # why it is skipped


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Encoder | None
    vocab: int
    processor: Processor | None = None

    @cached_property
    def template(self) -> Template | None:
        return Template(self.tokenizer, expects_images(self.processor)) if self.tokenizer else None

    def of_files(
        self,
        files: list[Path],
        columns: Sequence[Columns] = (),
        skip_bad: bool = False,
        progress: OnProgress | None = None,
    ) -> Corpus:
        """`columns` says how to read each file. `progress` is not called if the corpus is already in the cache."""
        columns = columns or [Columns()] * len(files)
        folders = [Path.cwd() if RECORDS_FILE.fullmatch(path.name) else path.absolute().parent for path in files]
        about = f"{FORMAT} {self.vocab} {columns} {skip_bad} {self.tokenizer and self.tokenizer.fingerprint()}"
        digest = hashlib.sha256(about.encode())
        if self.processor is not None:
            digest.update(repr((self.processor.fingerprint(), folders)).encode())
        for path in files:
            digest.update(suffix(path).encode() + _file_digest(path))
        builder = _Builder(self.tokenizer, self.vocab, self.processor, self.template, files, columns, folders, skip_bad)
        folder = token_folder() / f"jaxcp-{digest.hexdigest()[:32]}"
        return open_corpus(folder, files, lambda: builder.in_batches(progress or (lambda *_: None)))

    def of_records(self, records: Iterable[Any], columns: Columns, skip_bad: bool) -> Corpus:
        """Those of one step, which skip the cache."""
        name = [Path("records")]
        builder = _Builder(
            self.tokenizer, self.vocab, self.processor, self.template, name, [columns], [Path.cwd()], skip_bad
        )
        parsed = [builder.parsed(0, line, json.loads(text)) for line, text in enumerate(as_json("records", records), 1)]
        return corpus_in_memory(name, builder.tokenized(parsed))


def _file_digest(path: Path) -> bytes:
    """A file that `write_rows` made has its digest in its name, so damage to it shows here at no extra cost."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    written = RECORDS_FILE.fullmatch(path.name)
    if written and is_cache_entry(path) and not digest.hex().startswith(written["digest"]):
        raise UserError(f"{path}, the cache's copy of {written['name']}, is damaged. Give that dataset to jaxcp again.")
    return digest


@dataclass(frozen=True)
class _Builder:
    tokenizer: Encoder | None
    vocab: int
    processor: Processor | None
    template: Template | None
    files: list[Path]
    columns: Sequence[Columns]
    folders: list[Path]  # from which each file's relative paths start
    skip_bad: bool

    def in_batches(self, progress: OnProgress) -> Iterator[TokenizedRecord]:
        """While a thread tokenizes one batch, this one stores the last and reads the next."""
        with ThreadPoolExecutor(1) as worker:
            pending = worker.submit(list[TokenizedRecord])
            for batch in self._batches(progress):
                last, pending = pending, worker.submit(self.tokenized, batch)
                yield from last.result()
            yield from pending.result()

    def _batches(self, progress: OnProgress) -> Iterator[list[_Parsed]]:
        sizes = np.array([path.stat().st_size for path in self.files])
        batch: list[_Parsed] = []
        held = count = 0
        for file, path in enumerate(self.files):
            reader = Reader(path, self.columns[file].wants)
            for line, record in reader.records():
                batch.append(self.parsed(file, line, record))
                held, count = held + 64 + _size(batch[-1]), count + 1
                if held >= _BATCH:
                    progress((sizes[:file].sum() + reader.done() * sizes[file]) / sizes.sum(), count)
                    yield batch
                    batch, held = [], 0
        progress(1, count)
        yield batch

    def parsed(self, file: int, line: int, record: object) -> _Parsed:
        try:
            return self._parse(file, line, record, self.template)
        except UserError as error:
            return self._skipped(file, line, error)

    def _parse(self, file: int, line: int, record: object, template: Template | None) -> _Parsed:
        columns, folder = self.columns[file], self.folders[file]
        content, findings, weight, finish, column, sampled = columns.parse(record, self.vocab)
        images = Pending(self.processor, columns.expects_images, columns.has_completions, sampled)
        if content is None or isinstance(content, list):
            images.find((), content and column, folder)
            return _Parsed(file, line, images, (), content or (), findings)
        if template is None:
            raise SettingError("text needs a tokenizer. Set model.tokenizer to a folder, a hub name or bytes.")
        texts: list[Text]
        if isinstance(content, Rollouts):
            (prompt,) = images.find([content.prompt], column, folder)
            texts = list(content._replace(prompt=prompt).rendered(template))
        else:
            given = images.find([content] if isinstance(content, str | Completion | Chat) else content, column, folder)
            prompt, texts = given[0], [template.mark(text) if isinstance(text, Chat) else text for text in given]
        marked = [text for text in texts if isinstance(text, Marked)]
        for text in marked:
            check_text(text.text)
        found = [(Kind.CONVERSATION, "")] * isinstance(prompt, Chat) + [x for text in marked for x in text.findings]
        findings = tuple(dict.fromkeys((*findings, *found)))
        return _Parsed(file, line, images, texts, (), findings, weight, finish)

    def tokenized(self, batch: list[_Parsed]) -> list[TokenizedRecord]:
        if any(item.images.sources for item in batch):
            with ThreadPoolExecutor() as decoders:
                batch = list(decoders.map(self._with_images, batch))
        texts, records = [text for item in batch for text in item.texts], []
        reserved = [self.processor.token_id, self.processor.video_token_id] if self.processor else []
        documents = documents_of(texts, self.tokenizer, list(filter(None, reserved))) if self.tokenizer else iter(())
        for item in batch:
            own = [next(documents) for _ in item.texts]
            for document in own:
                if document.ids.max(initial=0) >= self.vocab:
                    where = place(self.files[item.file], item.line)
                    check_vocabulary(f"{where}: the tokenized text", document.ids, self.vocab)
            try:
                records.append(_finished(item, own))
            except UserError as error:
                records.append(_finished(self._skipped(item.file, item.line, error, item.images.stamps), []))
        return records

    def _with_images(self, item: _Parsed) -> _Parsed:
        try:
            item.images.measure()
            if (measured := item.images.measured) is None or not item.texts or self.tokenizer is None:
                return item
            if (token := self.tokenizer.token(measured.processor.token_id)) is None:
                raise SettingError(
                    f"the tokenizer lacks the image token {measured.processor.token_id}. Use the model's own."
                )
            marked = (text for text in item.texts if isinstance(text, Marked))
            return item._replace(texts=[text if text.follows else measured.in_text(text, token) for text in marked])
        except UserError as error:
            return self._skipped(item.file, item.line, error, item.images.stamps)

    def _skipped(self, file: int, line: int, error: UserError, stamps: Sequence[Stamp] = ()) -> _Parsed:
        """Raises the error, with its place, unless the record may be skipped."""
        if not self.skip_bad or isinstance(error, SettingError):
            raise UserError(f"{place(self.files[file], line)}: {error}") from None
        return _Parsed(file, line, Pending(None, stamps=list(stamps)), bad=str(error))


def _finished(item: _Parsed, tokenized: list[Document]) -> TokenizedRecord:
    """`tokenized` has a document for each of the record's texts."""
    images, documents = item.images, list(item.documents)
    if item.texts:
        if images.measured:
            own = 1 if images.sampled else len(tokenized)
            tokenized = [*map(images.measured.repeated, tokenized[:own]), *tokenized[own:]]
        check_weight_count(item.weight, len(tokenized[0].ids))
        documents = [document.weighted(item.weight) for document in tokenized]
        documents = item.finish(documents) if item.finish else documents
    elif images.measured and not images.only_in_prompt(documents):
        documents = list(map(images.measured.unlabelled, documents))
    starts = images.starts(documents)
    placed = (images.measured, starts) if images.measured and starts is not None else None
    prompted = bool(placed or (item.texts and not isinstance(item.texts[0], str)))
    findings = (*item.findings, *images.findings)
    return TokenizedRecord(item.file, item.line, documents, prompted, findings, item.bad, placed, images.stamps)


def _size(item: _Parsed) -> int:
    characters = sum(len(text if isinstance(text, str) else text.text) for text in item.texts)
    embedded = sum(len(each.content) // 64 for each in item.images.sources if isinstance(each.content, bytes))
    return (
        characters
        + embedded
        + _IMAGE * len(item.images.sources)
        + sum(len(document.ids) for document in item.documents)
    )
