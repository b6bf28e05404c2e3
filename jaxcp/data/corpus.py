"""From records to a corpus: each is read, checked, rendered by the chat template and tokenized."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.cache import FORMAT, Corpus, TokenizedRecord, corpus_in_memory, open_corpus
from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.serving import as_served
from jaxcp.data.chat.template import Marked, Template
from jaxcp.data.completions.rollouts import Rollouts
from jaxcp.data.files.in_memory import as_json
from jaxcp.data.files.records import Reader
from jaxcp.data.files.sources import place, suffix
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.formats import Columns, Completion, Finish, Parsed, check_text
from jaxcp.data.images.records import Pending
from jaxcp.data.images.sources import ImageSource, Stamp
from jaxcp.data.images.tokens import Measured, Processor, expects_images
from jaxcp.data.labelling import Encoder, Text, documents_of
from jaxcp.data.tokenized import Document, Weight, check_vocabulary, check_weight_count
from jaxcp.data.trees.building import tree_of
from jaxcp.data.trees.items import naming
from jaxcp.errors import SettingError, UserError
from jaxcp.runtime.cache import RECORDS_FILE, is_cache_entry, token_folder

_BATCH = 2**20  # characters handed to the tokenizer at once, which spreads them over the cores
_IMAGE = 2**12  # an image counts as so many characters

OnProgress = Callable[[float, int], None]  # is given the fraction of the files read, and the number of records


class _Item(NamedTuple):
    """A record, or one of its items if it is a list."""

    name: str  # for messages
    images: Pending
    texts: Sequence[Sequence[Text]] = ()  # each with its sequences
    documents: Sequence[Document] = ()  # if it came as tokens
    weight: Weight = 1.0
    finish: Finish | None = None


class _Parsed(NamedTuple):
    file: int
    line: int
    items: Sequence[_Item] = ()
    findings: tuple[Finding, ...] = ()
    finish: Finish | None = None  # joins the items
    bad: str | None = None  # why it is skipped
    stamps: Sequence[Stamp] = ()  # of the images of a record that is skipped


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
            parsed = self.columns[file].parse(record, self.vocab)
            findings, items = list(parsed.findings), []
            for name, each in parsed.items or [("", parsed)]:
                with naming(name):
                    items.append(self._rendered(name, each, file, findings))
        except UserError as error:
            return self._skipped(_Parsed(file, line), error)
        return _Parsed(file, line, items, tuple(dict.fromkeys(findings)), parsed.finish if parsed.items else None)

    def _rendered(self, name: str, parsed: Parsed, file: int, findings: list[Finding]) -> _Item:
        columns, folder, template, content = self.columns[file], self.folders[file], self.template, parsed.content
        images = Pending(self.processor, columns.expects_images, parsed.sampled)
        findings += parsed.findings
        if content is None or isinstance(content, list):
            images.find((), content and parsed.images, folder)
            return _Item(name, images, (), content or ())
        if template is None:
            raise SettingError("text needs a tokenizer. Set model.tokenizer to a folder, a hub name or bytes.")
        texts: list[Any]
        if isinstance(content, Rollouts):
            (prompt,) = images.find([content.prompt], parsed.images, folder)
            texts = content._replace(prompt=prompt).rendered(template, columns.flat)
        else:
            each = [content] if isinstance(content, str | Completion | Chat) else content
            prompt, *_ = given = images.find(each, parsed.images, folder)
            texts = [_sequences(template, text, columns.flat) if isinstance(text, Chat) else [text] for text in given]
        findings += [(Kind.CONVERSATION, "")] * isinstance(prompt, Chat)
        for text in (text for group in texts for text in group if isinstance(text, Marked)):
            check_text(text.text)
            findings += text.findings
        return _Item(name, images, texts, (), parsed.weight, parsed.finish)

    def tokenized(self, batch: list[_Parsed]) -> list[TokenizedRecord]:
        if any(item.images.sources for record in batch for item in record.items):
            with ThreadPoolExecutor() as decoders:
                batch = list(decoders.map(self._with_images, batch))
        texts, records = [text for record in batch for item in record.items for text in item.texts], []
        reserved = [self.processor.token_id, self.processor.video_token_id] if self.processor else []
        documents: Iterator[list[Document]] = iter(())
        if texts and self.tokenizer and self.template:
            documents = documents_of(texts, self.tokenizer, list(filter(None, reserved)), self.template.syntax)
        for record in batch:
            own = [[next(documents) for _ in item.texts] for item in record.items]
            for document in (each for item in own for text in item for each in text):
                if document.ids.max(initial=0) >= self.vocab:
                    where = place(self.files[record.file], record.line)
                    check_vocabulary(f"{where}: the tokenized text", document.ids, self.vocab)
            try:
                records.append(_finished(record, own))
            except UserError as error:
                records.append(_finished(self._skipped(record, error), []))
        return records

    def _with_images(self, record: _Parsed) -> _Parsed:
        known: dict[ImageSource, Measured] = {}
        items = []
        try:
            for item in record.items:
                with naming(item.name):
                    item.images.measure(known)
                    items.append(item._replace(texts=[self._with_views(item, group) for group in item.texts]))
        except UserError as error:
            return self._skipped(record, error)
        return record._replace(items=items)

    def _with_views(self, item: _Item, texts: Sequence[Any]) -> Sequence[Text]:
        if (measured := item.images.measured) is None or self.tokenizer is None:
            return texts
        if (token := self.tokenizer.token(measured.processor.token_id)) is None:
            raise SettingError(
                f"the tokenizer lacks the image token {measured.processor.token_id}. Use the model's own."
            )
        return [text if text.follows else measured.first(text.images).in_text(text, token) for text in texts]

    def _skipped(self, record: _Parsed, error: UserError) -> _Parsed:
        """Raises the error, with its place, unless the record may be skipped."""
        if not self.skip_bad or isinstance(error, SettingError):
            raise UserError(f"{place(self.files[record.file], record.line)}: {error}") from None
        stamps = [stamp for item in record.items for stamp in item.images.stamps]
        return _Parsed(record.file, record.line, bad=str(error), stamps=stamps)


def _sequences(template: Template, chat: Chat, flat: bool) -> list[Marked]:
    if chat.prompted:
        return [template.prompt(chat)]
    return [template.mark(chat)] if flat else as_served(template, chat)


def _finished(record: _Parsed, tokenized: list[list[list[Document]]]) -> TokenizedRecord:
    """`tokenized` has the sequences of each text of each item."""
    items, findings, stamps, settings, prompted = [], list(record.findings), list(record.stamps), "", False
    for item, texts in zip(record.items, tokenized, strict=True):
        with naming(item.name):
            items.append(_documents(item, texts))
            if item.name and not all(len(each.ids) for each in items[-1]):
                raise UserError("the sequence has no tokens.")
        images = item.images
        findings += images.findings
        stamps += images.stamps
        settings = images.measured.processor.pixel_settings() if images.measured and items[-1] else settings
        prompted |= bool(settings or (item.texts and not isinstance(item.texts[0][0], str)))
    documents = record.finish(items) if record.finish else items[0] if items else []
    if documents and documents[0].completion >= 0:
        documents = tree_of(documents)
    once = dict.fromkeys(findings), list(dict.fromkeys(stamps))
    return TokenizedRecord(record.file, record.line, documents, prompted, once[0], record.bad, settings, once[1])


def _documents(item: _Item, tokenized: list[list[Document]]) -> list[Document]:
    images, documents = item.images, list(item.documents)
    if item.texts:
        if measured := images.measured:
            for texts, own in islice(zip(item.texts, tokenized, strict=True), 1 if images.sampled else None):
                own[:] = (measured.first(text.images).repeated(each) for text, each in zip(texts, own, strict=True))  # type: ignore[union-attr]
        if isinstance(item.weight, np.ndarray) and len(tokenized[0]) > 1:
            raise UserError(
                "the weight column is a list, but the template rewrites earlier turns. Weight the messages."
            )
        check_weight_count(item.weight, len(tokenized[0][0].ids))
        weighted = [[each.weighted(item.weight) for each in own] for own in tokenized]
        weighted = [[replace(each, completion=0) for each in own] if len(own) > 1 else own for own in weighted]
        documents = item.finish(weighted) if item.finish else weighted[0]
    return images.placed(documents)


def _size(record: _Parsed) -> int:
    size = 0
    for item in record.items:
        size += sum(len(text if isinstance(text, str) else text.text) for group in item.texts for text in group)
        size += sum(len(each.content) // 64 for each in item.images.sources if isinstance(each.content, bytes))
        size += _IMAGE * len(item.images.sources) + sum(len(each.ids) for each in item.documents)
        size += item.documents[0].position if item.documents else 0
    return size
