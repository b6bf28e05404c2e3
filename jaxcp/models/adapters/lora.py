"""Low-rank adapters: a projection becomes `W x + scale · B A dropout(x)`, and the rest of the model is frozen."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
from flax import nnx

from jaxcp.models.adapters.dropout import Seeds, dropout
from jaxcp.models.initializers import Uniform
from jaxcp.models.layers import Hidden, Linear
from jaxcp.models.weights import ParameterFactory, ParameterSpec, Weight

M = TypeVar("M", bound=nnx.Module)
Namer = Callable[[str, str], str]  # from the name of a projection's weight, that of its half "A" or "B"


class Adapter(nnx.Module):
    """Each half is split along the side that it shares with the projection. B starts at 0."""

    def __init__(self, of: ParameterSpec, rank: int, scale: float, dropout: float, name: Namer) -> None:
        params = ParameterFactory(of.placement, of.layers, of.constant)
        target, source = zip(of.axes, of.shape, strict=True)
        self.a = Linear(params, source, (None, rank), bias=False, init=Uniform())
        self.b = Linear(params, (None, rank), target, bias=False, init="zeros")
        self.scale, self.dropout = scale, dropout
        self.seeds: Seeds | None = nnx.data(None)  # `with_dropout` sets them, for one call
        for half, linear in (("A", self.a), ("B", self.b)):
            linear.weight.redescribe(name=name(of.name, half))

    def __call__(self, x: Hidden) -> Hidden:
        return self.b(self.narrow(x))

    def narrow(self, x: Hidden) -> Hidden:
        """What B is applied to."""
        if self.seeds is not None and self.dropout:
            x = dropout(x, self.dropout, self.seeds, self.a.weight.spec.name)
        return self.a(x) * self.scale


class ExpertAdapter(nnx.Module):
    """An adapter for each expert, of [experts, …, out, in]. The experts' kernels apply it."""

    def __init__(self, of: ParameterSpec, rank: int, scale: float, names: tuple[str, str]) -> None:
        params, self.scale = ParameterFactory(of.placement, of.layers), scale
        self.a = params.weight((of.axes[0], None, of.axes[-1]), (of.shape[0], rank, of.shape[-1]), Uniform())
        self.b = params.weight((*of.axes[:-1], None), (*of.shape[:-1], rank), "zeros")
        for weight, name in zip((self.a, self.b), names, strict=True):
            weight.redescribe(name=name)


def projections(model: nnx.Module) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Linear)]


def freeze(weights: Iterable[Weight], dtype: str) -> None:
    """For a model that has only shapes yet. Vectors, routers and convolutions are too small to be worth rounding."""
    for weight in weights:
        weight.redescribe(frozen=True, dtype=dtype if weight.spec.is_large else "float32")


def with_dropout(module: M, seeds: Seeds | None) -> M:
    """A copy whose adapters apply dropout. `seeds` must be in the order in which its projections get the tokens."""
    if seeds is None:
        return module
    module = jax.tree.map(lambda x: x, module)
    for adapter in [node for _, node in nnx.iter_graph(module) if isinstance(node, Adapter)]:
        adapter.seeds = nnx.data(seeds)
    return module


IS_ADAPTER = nnx.PathContains("adapter")  # a filter
