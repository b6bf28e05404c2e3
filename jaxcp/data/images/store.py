"""A corpus's images in the token cache. Three of its files hold them, and none holds pixels:

views.bin     one `VIEW` for each view of each image, in the order of the tokens
images.bin    each image's path; or its encoded bytes, if it lay inside a data file
stamps.json   a line for each image file, with its size and time, by which a change shows
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from jaxcp.data.images.sources import ImageSource, stamp_of
from jaxcp.data.images.tokens import Processor, digest_of
from jaxcp.data.tokenized import Document
from jaxcp.errors import UserError

VIEW = np.dtype(
    [
        *(("start", "<i8"), ("rows", "<i4"), ("columns", "<i4")),  # of its tokens
        *(("number", "<i4"), ("width", "<i4"), ("height", "<i4"), ("digest", "V8")),  # in its image, and of that
        *(("offset", "<i8"), ("length", "<i8"), ("is_path", "?"), ("named", "?")),  # in images.bin
    ]
)


def write_images(files: Mapping[str, IO[bytes]], documents: list[Document], first: int) -> bytes:
    """Of documents that are stored from token `first` on. Returns what the corpus's digest takes of them."""
    about = b""
    for document in documents:
        for (source, digest, size, views, change), starts in document.images:
            content = os.fsencode(source.content)
            stored = files["images.bin"].tell(), len(content), isinstance(source.content, Path), source.named
            files["images.bin"].write(content)
            entries = [(first + starts[n], *view, n, *size, digest, *stored) for n, view in enumerate(views)]
            files["views.bin"].write(np.array(entries, VIEW).tobytes())
            about += digest + bytes([change])
        first += len(document.ids)
    return about


def changes(folder: Path) -> str | None:
    """A digest of the present state of the corpus's image files; None if they are as they were when it was built."""
    digest, changed = hashlib.sha256(folder.name.encode()), False
    with (folder / "stamps.json").open("rb") as lines:
        for line in lines:
            then = json.loads(line)
            digest.update(repr(now := stamp_of(then[0])).encode())
            changed |= list(now) != then
    return digest.hexdigest() if changed else None


def read_source(images: bytes, view: np.void) -> ImageSource:
    """`images` is what images.bin holds."""
    content = bytes(images[view["offset"] : view["offset"] + view["length"]])
    return ImageSource(Path(os.fsdecode(content)) if view["is_path"] else content, bool(view["named"]))


def read_pixels(images: bytes, view: np.void, processor: Processor) -> list[np.ndarray]:
    """Of all the views of this one's image."""
    source = read_source(images, view)
    try:
        if digest_of(encoded := source.read()) != view["digest"].tobytes():
            raise UserError(f"the image {source} has changed.")
    except UserError as error:
        raise UserError(f"Since the run began, {error} Put it back, or start anew.") from None
    pixels = processor.pixels(image := source.decode(encoded)[0])
    foretold = [rows * columns for rows, columns in processor.views(*image.size)]
    assert list(map(len, pixels)) == foretold, "the processor cuts an image into the views that its tokens stand for"
    return pixels


class ImageSpans:
    """Among a corpus's tokens, each image from its first view's first token to the end of its last view."""

    def __init__(self, views: np.ndarray) -> None:
        firsts = np.flatnonzero(views["number"] == 0)
        lasts = views[np.r_[firsts[1:], len(views)][: len(firsts)] - 1]
        self._starts, self._stops = views["start"][firsts], lasts["start"] + tokens_of(lasts)

    def whole_up_to(self, end: int) -> int:
        """`end`, or the start of the image that it would cut."""
        last = np.searchsorted(self._starts, end) - 1
        return int(self._starts[last]) if last >= 0 and self._stops[last] > end else end


def tokens_of(views: np.ndarray) -> np.ndarray:
    return views["rows"].astype(np.int64) * views["columns"]
