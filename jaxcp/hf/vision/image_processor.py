"""A model's image processor from `transformers`, on Pillow. It resizes and cuts; the devices normalize the pixels."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.errors import SettingError, UserError, brief, did_you_mean, one_line
from jaxcp.hf.config.description import describe_vision, family_of
from jaxcp.hf.hub import read_json, write_json
from jaxcp.hf.imports import from_transformers
from jaxcp.hf.vision.encoders import Idefics3Vision, VisionFamily
from jaxcp.models.spec import VisionSpec

SETTINGS, NESTED_SETTINGS = "preprocessor_config.json", "processor_config.json"
_AROUND, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"
_AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}


@dataclass(frozen=True)
class ImageProcessor:
    """Nothing is read or checked until an image needs it, so a run on text takes any vision encoder."""

    fields: dict[str, Any]  # the model's config.json
    folder: Path | None
    overrides: dict[str, Any]

    @staticmethod
    def of(fields: dict[str, Any], folder: Path | None, overrides: dict[str, Any]) -> "ImageProcessor | None":
        wrapper = family_of(fields).wrapper
        if wrapper and wrapper.vision and wrapper.model_type == fields["model_type"]:
            return ImageProcessor(fields, folder, overrides)
        if overrides:
            raise UserError(f"data.image_processor is set, but jaxcp trains {fields['model_type']} on text alone.")
        return None

    @property
    def token_id(self) -> int:
        return self._outer("image_token_id")

    @property
    def video_token_id(self) -> int | None:
        return self._outer("video_token_id")

    @property
    def is_optional(self) -> bool:
        """Whether the language model is also a model of its own, to which the image token is like any other."""
        wrapper = family_of(self.fields).wrapper
        return not (wrapper and wrapper.inseparable)

    @property
    def vision(self) -> VisionSpec:
        return self._described[1]

    def fingerprint(self) -> str:
        files = [self.folder / name for name in (SETTINGS, NESTED_SETTINGS) if self.folder]
        outer = {key: value for key, value in self.fields.items() if key != "text_config"}
        return repr((version("pillow"), outer, self.overrides, [file.read_bytes() for file in files if file.is_file()]))

    def pixel_settings(self) -> str:
        """What decides an image's pixels. Checkpoints record its digest, so it must stay the same in every release."""
        own = self._loaded
        return repr((own.size.longest_edge, own.size.shortest_edge, int(own.resample), self.normalization()))

    def normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """For each channel, the scale and the shift that take a byte to the vision encoder's input."""
        return _normalization(self._loaded)

    def views(self, width: int, height: int) -> list[tuple[int, int]]:
        """The rows and columns of tokens in each view of an image of this size."""
        own, side = self._loaded, self.vision.patch_size * self.vision.merge_size
        if self._cuts_tiles:
            rows, columns = self._tiles(width, height)
            return [(self.vision.table_side // self.vision.merge_size,) * 2] * (rows * columns + 1)
        smart_resize = from_transformers("smart_resize", "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
        try:
            height, width = smart_resize(height, width, side, own.size.shortest_edge, own.size.longest_edge)
        except ValueError as error:
            raise UserError(f"the model's image processor refuses it ({one_line(error)})") from None
        return [(height // side, width // side)]

    def text(self, width: int, height: int, token: str) -> str:
        """What stands for the image in a rendered conversation, with the image `token` once for each view."""
        if not self._cuts_tiles:
            return token
        rows, columns = self._tiles(width, height)
        lines = ("".join(f"{_AROUND}<row_{r + 1}_col_{c + 1}>{token}" for c in range(columns)) for r in range(rows))
        return "".join(f"{line}\n" for line in lines) + "\n" * (rows > 0) + f"{_AROUND}{_WHOLE_IMAGE}{token}{_AROUND}"

    def pixels(self, image: Any) -> list[np.ndarray]:
        """For each view of a Pillow image, bytes as [token, patch × channel × row × column]."""
        size, merge, found = self.vision.patch_size, self.vision.merge_size, self._loaded([image], **self._options)
        if not self._cuts_tiles:
            frames = found["pixel_values"].reshape(-1, merge**2, 3, self.vision.frames, size**2)
            return [frames[:, :, :, 0].astype(np.uint8).reshape(len(frames), -1)]
        tiles, tokens = found["pixel_values"][0].astype(np.uint8), self.vision.table_side // merge
        cut = tiles[..., : tokens * merge * size, : tokens * merge * size].reshape(-1, 3, *(tokens, merge, size) * 2)
        return list(cut.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(len(tiles), tokens**2, -1))

    def save(self, folder: Path) -> None:
        """Into a folder that has the source's files, if there are any."""
        if self.overrides or self.folder is None:
            kind = self._described[0].processor.removesuffix("Pil")
            settings = {"image_processor_type": kind} | self._settings
            settings |= {"size": dict(self._loaded.size)} if "size" in settings else {}
            write_json(folder / SETTINGS, settings)
            nested = read_json(folder / NESTED_SETTINGS) if (folder / NESTED_SETTINGS).exists() else {}
            if "image_processor" in nested:
                write_json(folder / NESTED_SETTINGS, nested | {"image_processor": settings})
        if self.folder is None and self._cuts_tiles:
            write_json(folder / NESTED_SETTINGS, {"image_seq_len": self.vision.table_side**2 // self.vision.merged})

    def _outer(self, key: str) -> Any:
        wrapper = family_of(self.fields).wrapper
        field = wrapper.vision.model_fields.get(key) if wrapper and wrapper.vision else None
        return self.fields.get(key, field.default) if field else None

    @cached_property
    def _described(self) -> tuple[VisionFamily, VisionSpec]:
        return describe_vision(self.fields)

    @property
    def _cuts_tiles(self) -> bool:
        return isinstance(self._described[0], Idefics3Vision)

    @property
    def _options(self) -> dict[str, Any]:
        return _AS_BYTES | ({"do_pad": True} if self._cuts_tiles else {})

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tiles; none if the whole image is one. The long side is stretched to whole tiles,
        and the short side follows it. The processor's own forecast leaves that out, and can be a row short."""
        own, tile = self._loaded, self._loaded.max_image_size["longest_edge"]
        module = "transformers.models.idefics3.image_processing_pil_idefics3"
        resized = from_transformers("get_resize_output_image_size", module)
        height, width = resized(np.broadcast_to(0, (height, width)), own.size.longest_edge)
        along, ratio = math.ceil(max(width, height) / tile), width / height
        if along == 1 or not own.do_image_splitting:
            return 0, 0
        across = math.ceil(int(along * tile / ratio if width >= height else along * tile * ratio) / tile)
        return (across, along) if width >= height else (along, across)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = self._described[0].processor_defaults()
        if self.folder is not None:
            nested = read_json(self.folder / NESTED_SETTINGS) if (self.folder / NESTED_SETTINGS).exists() else {}
            settings = nested.get("image_processor") or read_json(self.folder / SETTINGS)
        merged: dict[str, Any] = {}
        for key, value in (*_in_size(settings).items(), *_in_size(self.overrides).items()):
            merged[key] = (
                merged[key] | value if isinstance(merged.get(key), dict) and isinstance(value, dict) else value
            )
        return merged

    @cached_property
    def _loaded(self) -> Any:
        family = self._described[0]
        kind = from_transformers(family.processor)
        known = {*kind.valid_kwargs.__annotations__, "min_pixels", "max_pixels"}
        for key in sorted(self.overrides.keys() - known):
            raise SettingError(
                f"data.image_processor has {key}, which {kind.__name__} lacks.{did_you_mean(key, known)}"
            )
        try:
            settings = json.loads(json.dumps(self._settings))
            size = settings.get("size")
            loaded = kind(**settings | ({"size": kind.size | size} if isinstance(size, dict) else {}))
        except Exception as error:  # its checks raise errors of many kinds
            raise SettingError(f"The image processor refuses its settings: {one_line(error)}.") from None
        for key, wanted in (family.processor_defaults() | {"do_resize": True, "do_convert_rgb": True}).items():
            if getattr(loaded, key) != wanted:
                raise SettingError(
                    f"The image processor has {key}={brief(getattr(loaded, key))}, and the model needs {wanted}. "
                    f"Set data.image_processor.{key}."
                )
        edges = loaded.size.longest_edge, *([] if self._cuts_tiles else [loaded.size.shortest_edge])
        if not all(type(edge) is int and edge > 0 for edge in edges):
            raise SettingError(
                f"The image processor's size is {brief(self._settings.get('size'))}. Give whole numbers."
            )
        _try_out(loaded, self._options)
        return loaded


def _normalization(own: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    given = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
    mean, std = (np.broadcast_to(each, 3) for each in given)
    return tuple(((own.rescale_factor if own.do_rescale else 1) / std).tolist()), tuple((-mean / std).tolist())


def _try_out(own: Any, options: dict[str, Any]) -> None:
    """A processor takes most settings unseen, and would fail at a step's first image."""
    from PIL import Image

    trials: dict[str, Callable[[], object]] = {
        "its resample": lambda: Image.Resampling(own.resample),
        "its rescale_factor, image_mean or image_std": lambda: _normalization(own),
        "its settings": lambda: own([Image.new("RGB", (64, 64))], **options),
    }
    for what, trial in trials.items():
        try:
            with np.errstate(divide="raise", invalid="raise"):
                trial()
        except Exception as error:  # its checks raise errors of many kinds
            raise SettingError(f"The image processor can't work with {what}: {one_line(error)}.") from None


def _in_size(settings: dict[str, Any]) -> dict[str, Any]:
    """Qwen's limits have two spellings, of which the older wins."""
    older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    edges = {edge: settings[key] for key, edge in older.items() if settings.get(key) is not None}
    settings = {key: value for key, value in settings.items() if key not in older}
    if isinstance(size := settings.get("size", {}), dict) and (size or edges):
        settings["size"] = {older.get(key, key): value for key, value in size.items()} | edges
    return settings
