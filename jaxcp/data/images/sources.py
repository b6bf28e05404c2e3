"""Where an image is, in any of the ways that records say it, and decoding it as `transformers` does."""

import base64
import io
import os
import stat
import warnings
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from jaxcp.errors import UserError, brief, one_line
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.buckets.objects import download

MAX_PIXELS, MAX_BYTES = 80_000_000, 2**28
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs other programs for some others
_BASE64 = ("bytes", "base64", "data")
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value")

Stamp = tuple[str, int, int]  # a file's path, size and time of change; -1 if it can't be found


class Change(IntEnum):
    """What decoding did to an image. The numbers enter the data's digest."""

    NONE = 0
    LOST_TRANSPARENCY = 1
    SCALED_TO_8_BITS = 2


class ImageSource(NamedTuple):
    """`transformers` drops the transparency of an image that it is given by name. One that `datasets` has decoded for
    it is laid over white. `named` says which this is."""

    content: Path | bytes
    named: bool

    def __str__(self) -> str:
        if isinstance(self.content, bytes):
            return f"of {len(self.content):,} bytes"
        return path if len(path := str(self.content)) <= 1000 else brief(path)  # bare base64 is taken for a path

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        try:
            if not stat.S_ISREG((found := self.content.stat()).st_mode) or found.st_size > MAX_BYTES:
                raise UserError(f"the image {self} is not a file of up to {MAX_BYTES:,} bytes.")
            return self.content.read_bytes()
        except (OSError, ValueError) as error:
            raise UserError(f"the image {self} can't be read: {getattr(error, 'strerror', error)}.") from None

    def decode(self, encoded: bytes) -> tuple[Any, Change]:
        """The Pillow image, turned as its EXIF data says."""
        from PIL import Image, ImageOps, UnidentifiedImageError

        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the limit here is lower
        try:
            image: Any = Image.open(io.BytesIO(encoded), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            kind, image = image.format, ImageOps.exif_transpose(image)
        except Image.DecompressionBombError:
            raise UserError(f"the image {self} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except UnidentifiedImageError:
            raise UserError(f"the image {self} is damaged, or is none of {', '.join(_FORMATS)}.") from None
        except Exception as error:  # each decoder fails in ways of its own
            raise UserError(f"the image {self} is damaged ({one_line(error)}).") from None
        if image.mode.startswith("I;16") or (image.mode, kind) == ("I", "PPM"):  # Pillow would clip them at 255
            grey = np.rint(np.asarray(image) / 257).astype(np.uint8)
            return Image.fromarray(grey).convert("RGB"), Change.SCALED_TO_8_BITS
        if image.mode == "F" or (
            image.mode == "I" and not 0 <= min(image.getextrema()) <= max(image.getextrema()) < 256
        ):
            raise UserError(f"the image {self} has 32 bits for each pixel, which have no white. Save it with 8 or 16.")
        return self._without_transparency(image) if self.named else (image, Change.NONE)

    def _without_transparency(self, image: Any) -> tuple[Any, Change]:
        opacity = image.convert("RGBA").getextrema()[3] if image.has_transparency_data else (255, 255)
        image = image.convert("RGB")
        if opacity[0] < opacity[1] and all(low == high for low, high in image.getextrema()):
            raise UserError(
                f"the image {self} is drawn only in its transparency, which transformers drops from an image that is "
                "given by name, so it would be blank. Flatten it, or give it as bytes."
            )
        return image, Change.LOST_TRANSPARENCY if opacity[0] < 255 else Change.NONE


def source_of(value: Any, folder: Path, named: bool = True) -> ImageSource:
    """`folder` is where a relative path starts."""
    if isinstance(value, dict) and (key := next((key for key in _KEYS if value.get(key)), None)):
        inner = f"data:;base64,{value[key]}" if key in _BASE64 and _is_bare(value[key]) else value[key]
        return source_of(inner, folder, named and "bytes" not in value)
    if isinstance(value, bytes):
        return ImageSource(value, named=False)
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"an image is {brief(value)}. It must be a path, a data: address, or bytes.")
    if (lower := value.lstrip()[:16].lower()).startswith("data:"):
        try:
            return ImageSource(base64.b64decode(value.partition(",")[2]), named)
        except ValueError as error:
            raise UserError(f"the image {brief(value)} is not valid base64 ({one_line(error)}).") from None
    if lower.startswith("file://"):
        value = unquote(value.strip()[len("file://") :].removeprefix("localhost"))
    elif "://" in lower:
        raise UserError(
            f"the image {brief(value)} is a web address, and jaxcp fetches none. Download it, and give its path."
        )
    path = folder / os.path.expanduser(value)
    if address := address_of(Path(os.path.normpath(path))):  # beside a file that lies in a bucket
        path = download("An image", address, ())
    return ImageSource(path, named)


def stamp_of(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return path, -1, -1
    return path, found.st_size, found.st_ctime_ns  # unlike the time of modification, no program can set this back


def _is_bare(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith("data:")
