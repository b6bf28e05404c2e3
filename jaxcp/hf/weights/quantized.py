"""Matrices that are published in FP8, MXFP4 or NVFP4. Each reads as the plain one that it stands for, or packed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxcp.errors import UserError
from jaxcp.hf.hub import read_json
from jaxcp.hf.weights.mxfp4 import BLOCK_BYTES, BLOCKS, SCALES, dequantize, unpack
from jaxcp.hf.weights.tensor_files import DTYPES, Files, Stored, Tensor, stored_tensors
from jaxcp.models.packing import Packing

MXFP4 = Packing("fp4", 2 * BLOCK_BYTES, "e8m0")
_FP4 = ("I8", "U8")  # two numbers in each byte
# Scales with which a server rounds its activations and its cache. Training rounds neither.
_OF_ACTIVATIONS = (".input_scale", ".input_global_scale", "activation_scale", "_proj.k_scale", "_proj.v_scale")


@dataclass(frozen=True)
class Mxfp4Experts:
    """As gpt-oss has them."""

    blocks: Stored
    scales: Stored
    dtype = "BF16"
    packing = MXFP4

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * 2 * BLOCK_BYTES, outputs

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        return dequantize(self.blocks.read(rows), self.scales.read(rows))

    def packed(self, rows: slice) -> np.ndarray:
        blocks = self.blocks.read(rows)
        return MXFP4.pack(blocks.reshape(*blocks.shape[:2], -1), self.scales.read(rows)).swapaxes(1, 2)


@dataclass(frozen=True)
class BlockScaled:
    """FP8 or FP4, with a scale for each block of the last two axes. It is read in float32, and saved in `dtype`."""

    values: Stored
    scales: Stored
    block: tuple[int, int]
    overall: Stored | None = None  # NVFP4's scale for the whole matrix
    dtype: str = "BF16"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.values.shape[-1] * (1 + (self.values.dtype in _FP4))

    @property
    def packing(self) -> Packing:
        if self.overall:
            return Packing.nvfp4(self.shape[-1])
        # A unit as long as a row could not be shared between `tp` ranks.
        block = 128 if self.block[1] == self.shape[-1] > 128 else self.block[1]
        return Packing(
            "fp4" if self.values.dtype in _FP4 else "fp8", block, "float32" if self.scales.dtype in DTYPES else "e8m0"
        )

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        values, scales = self.values.read(rows), self._scales(rows, self.block[1])
        values = (unpack(values) if self.values.dtype in _FP4 else values).astype(np.float32)
        scales = scales.view(ml_dtypes.float8_e8m0fnu) if self.scales.dtype == "U8" else scales
        return values * (scales.astype(np.float32) * self._factor()).repeat(self.block[1], -1)[..., : self.shape[-1]]

    def packed(self, rows: slice) -> np.ndarray:
        scales = self._scales(rows, (packing := self.packing).block)
        scales = scales.astype(np.float32) if packing.scale == "float32" else scales
        return packing.pack(self.values.read(rows), scales, float(self._factor()))

    def _scales(self, rows: slice, block: int) -> np.ndarray:
        """For each row, one for each `block` of its numbers."""
        *lead, height, width = self.shape
        stored = self.scales.read().reshape(*lead, -(-height // self.block[0]), -1) if self.block[0] > 1 else None
        if stored is None:
            scales = self.scales.read(rows).reshape(-1, *self.shape[1:-1], -(-width // self.block[1]))
        elif lead:
            scales = stored[rows][..., np.arange(height) // self.block[0], :]
        else:
            scales = stored[np.arange(height)[rows] // self.block[0]]
        return scales if block == self.block[1] else scales.repeat(-(-width // block), -1)

    def _factor(self) -> np.float32:
        """Model Optimizer stores it, and compressed-tensors its inverse."""
        factor = np.float32(self.overall.read().item() if self.overall else 1)
        return 1 / factor if self.overall and self.overall.name.endswith("global_scale") else factor


Quantized = Mxfp4Experts | BlockScaled


def unrounded(tensor: Tensor) -> Tensor:
    """To be saved with exactly the values that are read. Under scales that are powers of 2, bfloat16 holds them."""
    return (
        replace(tensor, dtype="F32") if isinstance(tensor, BlockScaled) and tensor.packing.scale != "e8m0" else tensor
    )


def index(folder: Path, stem: str = "model") -> Files:
    """Each tensor of a folder's safetensors, by its name."""
    found = stored_tensors(folder, stem)
    files = _with_mxfp4_experts(found)
    if not (scaled := list(_scaled(found))):
        return files
    fp8_block = _block_size(folder / "config.json")
    for name, scales in scaled:
        values = found.get(name) or found.get(f"{name}_packed")
        overall = found.get(f"{name}_scale_2") or found.get(f"{name}_global_scale")
        if values is None or values.dtype not in ("F8_E4M3", *_FP4) or len(values.shape) < 2:
            raise UserError(f"{scales.file} has {scales.name}, but {name} is no matrix of the type F8_E4M3, or of FP4.")
        for part in filter(None, (values, scales, overall)):
            del files[part.name]
        files[name] = _checked(BlockScaled(values, scales, fp8_block, overall))
    return {name: tensor for name, tensor in files.items() if not name.endswith(_OF_ACTIVATIONS)}


def _checked(tensor: BlockScaled) -> BlockScaled:
    """With its real blocks. Those of FP8 may also be whole rows, or the whole matrix."""
    scales, (*lead, rows, columns) = tensor.scales, tensor.shape
    if tensor.values.dtype in _FP4:
        blocks = [(1, 16 if tensor.overall else MXFP4.block)]
    else:
        blocks = [tensor.block, (1, columns), (rows, columns)]
    is_scalar, types = (
        len(scales.shape) <= len(lead) + 1,
        ("F8_E4M3",) if tensor.overall else (*DTYPES, "F8_E8M0", "U8"),
    )
    shapes = {block: (*lead, -(-rows // block[0]), -(-columns // block[1])) for block in blocks}
    for block, shape in shapes.items() if scales.dtype in types else ():
        fits = scales.shape == shape or (is_scalar and np.prod(scales.shape) == np.prod(shape))
        if fits and (tensor.overall is None or np.prod(tensor.overall.shape) == 1):
            return replace(tensor, block=block)
    raise UserError(
        f"{scales.name} in {scales.file} is {scales.dtype} of the shape {scales.shape}. "
        f"Blocks of {blocks[0][0]} × {blocks[0][1]} need floats of the shape {shapes[blocks[0]]}."
    )


def _with_mxfp4_experts(found: dict[str, Stored]) -> Files:
    files: Files = dict(found)
    for name in [name.removesuffix(BLOCKS) for name in found if name.endswith(BLOCKS)]:
        blocks, scales = found[name + BLOCKS], found.get(name + SCALES)
        fits = scales and len(scales.shape) == 3 and blocks.shape == (*scales.shape, BLOCK_BYTES)
        if scales is None or not fits or {blocks.dtype, scales.dtype} != {"U8"}:
            raise UserError(
                f"{blocks.name} in {blocks.file} is not MXFP4. That is U8 of the shape [experts, outputs, blocks, "
                f"{BLOCK_BYTES}], with {name + SCALES}, which is U8 of the shape [experts, outputs, blocks]."
            )
        del files[blocks.name], files[scales.name]
        files[name] = Mxfp4Experts(blocks, scales)
    return files


def _scaled(found: dict[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Each matrix's name with its scales: `x.weight_scale_inv`, `x.weight_scale`, or in DeepSeek-V4 `x.scale`."""
    for name, scales in found.items():
        if name.endswith(("_scale_inv", ".weight_scale")):
            yield name.removesuffix("_inv").removesuffix("_scale"), scales
        elif name.endswith(".scale") and (matrix := f"{name.removesuffix('scale')}weight") in found:
            yield matrix, scales


def _block_size(config: Path) -> tuple[int, int]:
    fields = read_json(config)
    settings = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
    match (settings or {}).get("weight_block_size") or [128, 128]:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise UserError(f"The weights beside {config} are FP8, and its weight_block_size is not two sizes.")
