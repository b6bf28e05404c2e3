"""The blocks that families share."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxcp.kernels.base import PROJECTION, contract, contract_batches, pad_axis
from jaxcp.models.spec import FeedForwardSpec, NormSpec
from jaxcp.models.weights import Init, ParameterFactory, ParameterSpec, Weight, gradient_of
from jaxcp.runtime.sharding import constrain, partition_spec, per_device, shard_count

Hidden = Float[Array, "batch seq features"]
Axis = tuple[str | None, int]  # its logical name and its size


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(spec: ParameterSpec, x: Hidden, stored: Array) -> Hidden:
    """`x @ weight.T`, whose weight gradient is float32 before it is summed across devices.

    Left to autodiff, each shard's part would be rounded to bfloat16 first, and the error would grow with the mesh.
    """
    return constrain(_product("bsi,oi->bso", spec, x, stored, 1), spec.mesh, "batch", "seq", spec.axes[0])


def _product(pattern: str, spec: ParameterSpec, x: Hidden, stored: Array, summed: int) -> Hidden:
    """In the type of `x`. A float32 result would be written and read again, so only partial sums over `tp` get one."""
    weight = spec.fetch(stored, x.dtype)
    if x.dtype == jnp.float32 or shard_count(spec.mesh, spec.axes[summed]) > 1:
        return contract(pattern, x, weight).astype(x.dtype)
    return jnp.einsum(pattern, x, weight)


def _project_backward(spec: ParameterSpec, saved: tuple[Hidden, Array], dy: Hidden) -> tuple[Hidden, Array | None]:
    x, stored = saved
    mesh = spec.mesh
    dy = constrain(dy, mesh, "batch", "seq", spec.axes[0])
    dx = constrain(_product("bso,oi->bsi", spec, dy, stored, 0), mesh, "batch", "seq", spec.axes[1])
    return (dx, None) if spec.frozen else (dx, gradient_of(stored, _weight_gradient(spec, dy, x)))


def _weight_gradient(spec: ParameterSpec, dy: Hidden, x: Hidden) -> Array:
    def local(dy: Hidden, x: Hidden) -> Array:
        # With rows and tokens as one axis, XLA multiplies by the transpose without making a copy of it.
        part = contract("to,ti->oi", dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1]))
        return spec.placement.sum_gradient(part, spec.axes)

    specs = tuple(partition_spec("batch", "seq", axis) for axis in spec.axes)
    on_mesh = per_device(spec.mesh, local, specs, spec.sharding.spec)
    return on_mesh(pad_axis(dy, 2, spec.stored_shape[0]), pad_axis(x, 2, spec.stored_shape[1]))


_project.defvjp(lambda spec, *given: (_project(spec, *given), given), _project_backward)


def project(x: Hidden, weight: Weight) -> Hidden:
    return _project(weight.spec.one_layer(), x, weight.get_value())


class Linear(nnx.Module):
    """The weight is [out, in], as checkpoints have it."""

    def __init__(self, params: ParameterFactory, source: Axis, target: Axis, bias: bool, init: Init = "normal") -> None:
        (in_axis, in_size), (out_axis, out_size) = source, target
        self.weight = params.weight((out_axis, in_axis), (out_size, in_size), init)
        self.bias = params.weight((out_axis,), (out_size,), "zeros") if bias else None
        self.adapter: Callable[[Hidden], Hidden] | None = nnx.data(None)

    def __call__(self, x: Hidden) -> Hidden:
        y = project(x, self.weight)
        if self.adapter is not None:
            y += self.adapter(x)
        if self.bias is not None:
            y = (y.astype(jnp.float32) + self.bias.fetch()[None, None]).astype(x.dtype)
        return checkpoint_name(y, PROJECTION)


@jax.custom_vjp
def project_groups(
    x: Float[Array, "batch seq groups in"], weight: Float[Array, "groups out in"]
) -> Float[Array, "batch seq groups out"]:
    """Each group by its own matrix. As in `project`, the gradient is summed across devices in float32."""
    return contract_batches("bsgi,goi->bsgo", x, weight.astype(x.dtype)).astype(x.dtype)


def _groups_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    return project_groups(dy, weight.mT), contract_batches("bsgo,bsgi->goi", dy, x).astype(weight.dtype)


project_groups.defvjp(lambda *given: (project_groups(*given), given), _groups_backward)


class GroupedLinear(nnx.Module):
    """A block-diagonal projection. The weight is the blocks, one below the other."""

    def __init__(self, params: ParameterFactory, groups: int, source: int, target: int) -> None:
        self.weight, self.groups = params.weight(("heads", "embed"), (groups * target, source)), groups

    def __call__(self, x: Hidden) -> Hidden:
        weight = self.weight.fetch(self.weight.spec.dtype)
        y = project_groups(x.reshape(*x.shape[:2], self.groups, -1), weight.reshape(self.groups, -1, weight.shape[1]))
        return checkpoint_name(y.reshape(*x.shape[:2], -1), PROJECTION)


def unit_rms(x: Float[Array, "*lead features"], eps: float) -> Float[Array, "*lead features"]:
    """In float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)


class LayerNorm(nnx.Module):
    def __init__(self, params: ParameterFactory, size: int, eps: float) -> None:
        self.weight, self.bias = (params.weight((None,), (size,), init) for init in ("ones", "zeros"))
        self.eps = eps

    def __call__(self, x: Hidden) -> Hidden:
        wide = x.astype(jnp.float32)
        unit = unit_rms(wide - wide.mean(-1, keepdims=True), self.eps)
        return (unit * self.weight.fetch()[None, None] + self.bias.fetch()[None, None]).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, params: ParameterFactory, size: int, spec: NormSpec) -> None:
        self.weight = params.weight((None,), (size,), "zeros" if spec.plus_one else "ones")
        self.spec = spec

    def __call__(self, x: Float[Array, "*lead features"]) -> Float[Array, "*lead features"]:
        """A weight that is longer than the features spans several groups of them, along the axis before."""
        unit, gain = unit_rms(x, self.spec.eps), self.weight.fetch().reshape(-1, x.shape[-1])
        return (unit * jnp.broadcast_to(gain + 1 if self.spec.plus_one else gain, x.shape)).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: FeedForwardSpec) -> None:
        outer, inner = ("embed", width), ("mlp", spec.width)
        inputs, apart = spec.activation.inputs, not spec.fused
        self.gate = Linear(params, outer, inner, spec.bias) if apart and inputs == 2 else None
        self.up = Linear(params, outer, inner, spec.bias) if apart else None
        self.gate_up = None if apart else Linear(params, outer, ("mlp", inputs * spec.width), spec.bias)
        if self.gate_up is not None:
            self.gate_up.weight.redescribe(fused_rows=(spec.width,) * inputs)
        self.down = Linear(params, inner, outer, spec.bias)
        self.activation = spec.activation

    def __call__(self, x: Hidden) -> Hidden:
        if self.gate_up is None:
            wide = [widen(x) for widen in (self.gate, self.up) if widen is not None]
        else:
            wide = jnp.split(self.gate_up(x), self.activation.inputs, axis=-1)
        return self.down(self.activation(*(part.astype(jnp.float32) for part in wide)).astype(x.dtype))
