"""Which kernel runs."""

import jax

from jaxcp.errors import UserError, brief
from jaxcp.kernels.base import Kernel
from jaxcp.kernels.xla import XlaKernel


def select_kernel(name: str, device: jax.Device) -> Kernel:
    if name not in ("auto", "xla"):
        raise UserError(f"The attention kernel is {brief(name)}. It must be 'auto' or 'xla'.")
    # A CPU wants a tile's scores to stay in its cache. A GPU wants few, large launches.
    return XlaKernel(tile=256 if device.platform == "cpu" else 1024)
