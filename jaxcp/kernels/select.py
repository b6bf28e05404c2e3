"""Which kernel runs. A GPU kernel has to prove itself on the device first."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxcp.errors import UserError, brief, one_line, printable
from jaxcp.kernels.base import MAX_FUSED_HEAD_DIM, Kernel
from jaxcp.kernels.reference import TOLERANCE, kernel_errors
from jaxcp.kernels.xla import XlaKernel


def select_kernel(name: str, device: jax.Device, head_dim: int, dtype: DTypeLike) -> Kernel:
    """A kernel that is asked for by name runs or is an error. `auto` says so when a GPU gets the slow one."""
    if name not in ("auto", "xla", "pallas"):
        raise UserError(f"The attention kernel is {brief(name)}. It must be 'auto', 'xla' or 'pallas'.")
    # A CPU wants a tile's scores to stay in its cache. A GPU wants few, large launches.
    xla = XlaKernel(tile=256 if device.platform == "cpu" else 1024)
    if name == "xla" or (name == "auto" and device.platform == "cpu"):
        return xla
    obstacle = _unsupported(device, head_dim, dtype) or _failed_check(device, head_dim, dtype)
    if obstacle is None:
        return fused_kernel(device)
    if name == "pallas":
        raise UserError(f"model.attention is 'pallas', but that kernel {obstacle}. Set it to 'auto' or 'xla'.")
    warning = f"WARNING: the fused attention kernel {obstacle}. Using the xla kernel, which is exact but much slower."
    print(printable(warning), file=sys.stderr, flush=True)
    return xla


def fused_kernel(device: jax.Device) -> Kernel:
    from jaxcp.kernels.pallas import PallasKernel  # slow to import, and of no use on a CPU

    return PallasKernel(lean=str(device.compute_capability) not in ("8.0", "9.0", "10.0", "10.3"))


def _unsupported(device: jax.Device, head_dim: int, dtype: DTypeLike) -> str | None:
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's are names, such as gfx942
    if device.platform != "gpu" or not capability.isdigit() or int(capability) < 8:
        return f"needs an NVIDIA GPU of compute capability 8.0 or more, and the device is {device.device_kind}"
    if head_dim > MAX_FUSED_HEAD_DIM:
        return f"takes heads of up to {MAX_FUSED_HEAD_DIM} features, and these have {head_dim}"
    if jnp.dtype(dtype).name not in TOLERANCE:
        return f"does not take {jnp.dtype(dtype).name}"
    return None


def _failed_check(device: jax.Device, head_dim: int, dtype: DTypeLike) -> str | None:
    if device not in jax.devices():  # a GPU that is only described, for `plan`, runs nothing
        return None
    try:
        with ThreadPoolExecutor(1) as apart:  # the caller may be inside jit, and another thread is not
            errors = apart.submit(kernel_errors, fused_kernel(device), head_dim, dtype).result()
    except Exception as error:  # importing, lowering, compiling and launching each fail in ways of their own
        return f"could not run ({type(error).__name__}: {one_line(error)})"
    allowed = TOLERANCE[jnp.dtype(dtype).name]
    wrong = [f"{name} by {error:.2g}" for name, error in errors.items() if not error <= allowed]
    return f"differs from dense attention in {', '.join(wrong)}, where {allowed} is allowed" if wrong else None
