"""What reading a corpus does about each record's images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import MARKER
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.images.markers import has_image_parts, has_markers, place_images
from jaxcp.data.images.sources import Change, ImageSource, Stamp, source_of, stamp_of
from jaxcp.data.images.tokens import Measured, PlacedImage, Processor, RecordImages
from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.errors import SettingError, UserError

_TRANSPARENT = (
    "an image has transparent parts. Since it is given by name, they show the colour stored under them, as they will "
    "when transformers serves it. To have white there, flatten the image"
)


@dataclass
class Pending:
    """One record's images, from parsing it to storing it."""

    processor: Processor | None
    expected: bool = False  # whether every sign of an image must have one
    sampled: bool = (
        False  # whether a model wrote its completions, so that what looks like an image's place in them is none
    )
    sources: list[ImageSource] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)  # kept even if the record is skipped, so that a mended file shows
    measured: RecordImages | None = None

    def find(self, texts: Sequence[Any], column: list[Any] | None, folder: Path) -> Sequence[Any]:
        """Returns the texts, with their images marked. A record of tokens has no texts."""
        chats = [text for text in texts if isinstance(text, Chat)]
        if self.processor is None:
            if any(map(has_image_parts, chats)):
                raise UserError("a message has a part of the type image, and this model is trained on text alone.")
            return texts
        if texts and not chats and column:
            raise UserError(
                "the record has images beside plain text. They need a conversation, or input_ids. To train on the "
                "text alone, put their column in data.ignore_columns."
            )
        marked = any(map(has_markers, chats))
        if chats and (column is not None or any(map(has_image_parts, chats)) or (marked and self.expected)):
            texts, placed = zip(*(place_images(chat, column or []) for chat in chats), strict=True)
            if any(each != placed[0] for each in placed):
                raise UserError("the completions have different images. Images go in the prompt.")
            column = placed[0]
        elif marked:
            self.findings.append((Kind.WITHOUT_IMAGE, MARKER))
        self.sources = [source_of(value, folder) for value in column or []]
        return texts

    def measure(self, known: dict[ImageSource, Measured]) -> None:
        """Decodes every image that isn't `known`, so that a broken one shows before the first step."""
        if self.processor is None or not self.sources:
            return
        self.stamps = [stamp_of(str(each.content)) for each in self.sources if isinstance(each.content, Path)]
        known |= {each: Measured.of(each, self.processor) for each in self.sources if each not in known}
        self.measured = RecordImages([known[each] for each in self.sources], self.processor)
        if any(image.change is Change.LOST_TRANSPARENCY for image in self.measured.images):
            self.findings.append((Kind.NOTE, _TRANSPARENT))

    def placed(self, documents: list[Document]) -> list[Document]:
        """The record's documents, each with its images."""
        if self.processor is None or not documents:
            return documents
        first, token = documents[0], self.processor.token_id
        prompt = first.context if all(each.context is first.context for each in documents) else None
        if prompt is None and first.completion >= 0:
            return [replace(each, images=self._in_sequence(each.all_ids())) for each in documents]
        if prompt is None:
            found = self._in([each.ids for each in documents])
            return [self._with(each, images) for each, images in zip(documents, found, strict=True)]
        expected = sum(self.measured.counts) if self.measured else 0
        unwritten = (((each.ids == token) & (each.labels == IGNORE)).any() for each in documents)
        if self.sampled and np.count_nonzero(prompt == token) == expected and not any(unwritten):
            (shown,) = self._in([prompt])  # any image token after it is one that the model wrote
            return [replace(each, images=shown) for each in documents]
        if self.measured and len(documents) > 1 and any((each.ids == token).any() for each in documents):
            raise UserError("one of several completions has image tokens. Images go in the prompt, before its end.")
        shown, own, *_ = self._in([prompt, *(each.ids for each in documents)])
        shown += tuple(image._replace(starts=image.starts + len(prompt)) for image in own)
        return [self._with(each, shown) for each in documents]

    def _with(self, document: Document, images: tuple[PlacedImage, ...]) -> Document:
        return replace(self.measured.unlabelled(document), images=images) if self.measured else document

    def _in_sequence(self, ids: np.ndarray) -> tuple[PlacedImage, ...]:
        """One of a conversation, which may end before its later images."""
        if self.measured is None:
            return self._in([ids])[0]
        totals = np.cumsum([0, *(sum(rows * columns for rows, columns in each.views) for each in self.measured.images)])
        count = int(np.searchsorted(totals, np.count_nonzero(ids == self.measured.processor.token_id)))
        return replace(self, measured=self.measured.first(count))._in([ids])[0]

    def _in(self, pieces: list[np.ndarray]) -> list[tuple[PlacedImage, ...]]:
        assert self.processor is not None
        strict, video = self.measured or self.expected, self.processor.video_token_id
        if any((ids == video).any() for ids in pieces):
            if strict:
                raise SettingError(f"the record has the video token {video}. jaxcp doesn't train on video.")
            self.findings.append((Kind.WITHOUT_IMAGE, "the video token"))
        if strict:
            return (self.measured or RecordImages([], self.processor)).placed(pieces)
        if any((ids == self.processor.token_id).any() for ids in pieces):
            self.findings.append((Kind.WITHOUT_IMAGE, "the image token"))
        return [()] * len(pieces)
