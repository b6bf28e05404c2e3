"""Low-rank adapters: a projection becomes `W x + scale · B A x`, and everything but A and B is frozen."""

from collections.abc import Iterable
from dataclasses import replace

from flax import nnx

from jaxcp.models.layers import Hidden, Linear
from jaxcp.models.weights import Shapes, Slot, named_weights


class Adapter(nnx.Module):
    """Each half is split along the side that it shares with the projection. B starts at 0."""

    def __init__(self, of: Slot, rank: int, scale: float) -> None:
        shapes, (target, source) = Shapes(of.placement, of.layers), zip(of.axes, of.shape, strict=True)
        self.a = Linear(shapes, source, (None, rank), bias=False, init="uniform")
        self.b = Linear(shapes, (None, rank), target, bias=False, init="zeros")
        self.scale = scale

    def __call__(self, x: Hidden) -> Hidden:
        return self.b(self.a(x) * self.scale)


def projections(model: nnx.Module) -> dict[str, Linear]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, Linear)}


def add_adapters(model: nnx.Module, targets: Iterable[Linear], rank: int, scale: float, frozen_dtype: str) -> None:
    """For a model that has only shapes yet. Vectors are too small to be worth rounding."""
    for weight in named_weights(model).values():
        slot = replace(weight.slot, frozen=True, dtype=frozen_dtype if len(weight.slot.shape) > 1 else "float32")
        weight.set_metadata(slot=slot)
        weight.set_raw_value(slot.placeholder())
    for linear in targets:
        linear.adapter = nnx.data(Adapter(linear.weight.slot, rank, scale))


def is_adapter(path: str) -> bool:
    return ".adapter." in path
