"""What reading a corpus does about each record's images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import MARKER
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.images.markers import has_image_parts, has_markers, place_images
from jaxcp.data.images.sources import Change, ImageSource, Stamp, source_of, stamp_of
from jaxcp.data.images.tokens import Measured, Processor, RecordImages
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
    of_completions: bool = False  # whether the record's documents are a prompt and its completions
    sampled: bool = False  # whether a model wrote those, so that what looks like an image's place in them is none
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

    def measure(self) -> None:
        """Decodes every image, so that a broken one shows before the first step."""
        if self.processor is None or not self.sources:
            return
        self.stamps = [stamp_of(str(each.content)) for each in self.sources if isinstance(each.content, Path)]
        self.measured = RecordImages([Measured.of(each, self.processor) for each in self.sources], self.processor)
        if any(image.change is Change.LOST_TRANSPARENCY for image in self.measured.images):
            self.findings.append((Kind.NOTE, _TRANSPARENT))

    def only_in_prompt(self, documents: list[Document]) -> bool:
        """Whether the prompt has all the images, and any image token after it is one that the model wrote."""
        if not self.sampled or self.processor is None or not documents:
            return False
        token, expected = self.processor.token_id, sum(self.measured.counts) if self.measured else 0
        unwritten = (((each.ids == token) & (each.labels == IGNORE)).any() for each in documents[1:])
        return np.count_nonzero(documents[0].ids == token) == expected and not any(unwritten)

    def starts(self, documents: list[Document]) -> np.ndarray | None:
        """Where each view begins among the record's tokens; None if it has no image."""
        if self.processor is None or not documents:
            return None
        documents = documents[:1] if self.only_in_prompt(documents) else documents
        strict, video = self.measured or self.expected, self.processor.video_token_id
        if any((each.ids == video).any() for each in documents):
            if strict:
                raise SettingError(f"the record has the video token {video}. jaxcp doesn't train on video.")
            self.findings.append((Kind.WITHOUT_IMAGE, "the video token"))
        if self.measured:
            several = documents[1:] if self.of_completions and len(documents) > 2 else []
            if any((each.ids == self.processor.token_id).any() for each in several):
                raise UserError("one of several completions has image tokens. Images go in the prompt, before its end.")
            return self.measured.starts(documents)
        if any((each.ids == self.processor.token_id).any() for each in documents):
            if strict:
                RecordImages([], self.processor).starts(documents)
            self.findings.append((Kind.WITHOUT_IMAGE, "the image token"))
        return None
