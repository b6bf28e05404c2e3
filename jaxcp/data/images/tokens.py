"""An image's tokens: how many its views have, and where among a record's tokens those lie."""

import hashlib
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxcp.data.chat.template import Marked
from jaxcp.data.images.sources import Change, ImageSource
from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.errors import UserError
from jaxcp.formatting import amount


class Processor(Protocol):
    """See `jaxcp.hf.vision.image_processor`."""

    @property
    def token_id(self) -> int: ...

    @property
    def video_token_id(self) -> int | None: ...

    @property
    def is_optional(self) -> bool: ...

    def fingerprint(self) -> str: ...

    def pixel_settings(self) -> str: ...

    def views(self, width: int, height: int) -> list[tuple[int, int]]: ...

    def text(self, width: int, height: int, token: str) -> str: ...

    def pixels(self, image: Any) -> list[np.ndarray]: ...


def expects_images(processor: Processor | None) -> bool:
    """Whether the model exists only with its vision encoder. Its template reads each message as a list of parts."""
    return processor is not None and not processor.is_optional


class Measured(NamedTuple):
    """An image that has been decoded once, and is sound."""

    source: ImageSource
    digest: bytes
    size: tuple[int, int]  # its width and height in pixels
    views: list[tuple[int, int]]  # the rows and columns of tokens in each
    change: Change

    @classmethod
    def of(cls, source: ImageSource, processor: Processor) -> "Measured":
        image, change = source.decode(encoded := source.read())
        try:
            return cls(source, digest_of(encoded), image.size, processor.views(*image.size), change)
        except UserError as error:
            raise type(error)(f"the image {source} can't be used: {str(error).rstrip('.')}.") from None


class PlacedImage(NamedTuple):
    image: Measured
    starts: np.ndarray  # of its views, among a document's tokens


def digest_of(encoded: bytes) -> bytes:
    return hashlib.sha256(encoded).digest()[:8]


@dataclass(frozen=True)
class RecordImages:
    images: list[Measured]
    processor: Processor

    @property
    def counts(self) -> list[int]:
        """The tokens of each view."""
        return [rows * columns for image in self.images for rows, columns in image.views]

    def first(self, count: int | None) -> "RecordImages":
        return replace(self, images=self.images[:count])

    def in_text(self, marked: Marked, token: str) -> Marked:
        """The template has written the image token once for each image. The result has it once for each view."""
        first, *rest = marked.text.split(token)
        if len(rest) != len(self.images):
            raise UserError(
                f"the record has {amount(len(self.images), 'image')}, and the chat template writes {token} "
                f"{amount(len(rest), 'time')}. It must write that once for each, and the text must not spell it."
            )
        texts = [self.processor.text(*image.size, token) for image in self.images]
        ends = list(accumulate(len(before) + len(token) for before in (first, *rest[:-1])))
        growth = np.cumsum([0, *(len(text) - len(token) for text in texts)])

        def moved(at: int) -> int:
            return at + int(growth[np.searchsorted(ends, at, "right")])

        replies = {(moved(start), moved(end)): reply for (start, end), reply in marked.replies.items()}
        return replace(marked, text=first + "".join(map(str.__add__, texts, rest)), replies=replies)

    def repeated(self, document: Document) -> Document:
        """From one token for each view to all of them."""
        times = np.ones(len(document.ids), int)
        if len(places := np.flatnonzero(document.ids == self.processor.token_id)) != len(self.counts):
            raise UserError("the tokenizer doesn't make the image token one token. Use the model's own.")
        times[places] = self.counts
        weights = None if document.weights is None else document.weights.repeat(times)
        return self.unlabelled(
            replace(document, ids=document.ids.repeat(times), labels=document.labels.repeat(times), weights=weights)
        )

    def unlabelled(self, document: Document) -> Document:
        return replace(document, labels=np.where(document.ids == self.processor.token_id, IGNORE, document.labels))

    def placed(self, pieces: list[np.ndarray]) -> list[tuple[PlacedImage, ...]]:
        """The images of each of these runs of tokens, which have them all between them."""
        places = np.flatnonzero(np.concatenate(pieces) == self.processor.token_id)
        if len(places) != sum(counts := self.counts):
            each = ", ".join(f"{sum(r * c for r, c in image.views):,}" for image in self.images[:8])
            raise UserError(
                f"the record has the image token {self.processor.token_id} {amount(len(places), 'time')}, and its "
                f"{amount(len(self.images), 'image')} would take {sum(counts):,} ({each or 'none'}). Tokenize it with "
                "the model's processor and data.image_processor. In a record with completions, images go in the prompt."
            )
        first = np.cumsum([0, *counts])
        starts, lasts = places[first[:-1]], places[first[1:] - 1]
        borders = np.cumsum([len(each) for each in pieces])
        whole = np.searchsorted(borders, starts, "right") == np.searchsorted(borders, lasts, "right")
        if not (whole & (lasts - starts == np.diff(first) - 1)).all():
            raise UserError(f"the image tokens don't stand in unbroken runs of {counts[:8]}, as the images have them.")
        found: list[tuple[PlacedImage, ...]] = [()] * len(pieces)
        for image, end in zip(self.images, accumulate(len(image.views) for image in self.images), strict=True):
            own = starts[end - len(image.views) : end]
            piece = int(np.searchsorted(borders, own[0], "right"))
            found[piece] += (PlacedImage(image, own - borders[piece] + len(pieces[piece])),)
        return found
