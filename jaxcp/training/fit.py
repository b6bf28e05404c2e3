"""Running out of memory, as a message that says where to turn."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.sharding import Mesh

from jaxcp.errors import UserError, one_line
from jaxcp.runtime.memory import OFFLOAD_FRACTION, Need, device_capacity, gigabytes, host_capacity

_ADVICE = "Run `jaxcp plan` with the same arguments: it shows what takes the memory, and finds settings that fit."


def require_fit(program: jax.stages.Compiled, mesh: Mesh, what: str, beside: int = 0) -> None:
    """Refuse before any weights are loaded. On a CPU, the system would end the process without a word."""
    need, capacity = Need.of(program), device_capacity(mesh)
    if capacity is not None and (size := need.device + beside) > capacity:
        raise UserError(f"{what} needs {gigabytes(size)} on each device, which has {gigabytes(capacity)}. {_ADVICE}")
    if (size := need.host * len(mesh.local_devices)) > (allowed := OFFLOAD_FRACTION * host_capacity()):
        raise UserError(
            f"{what} offloads {gigabytes(size)} to the host, which can spare {gigabytes(allowed)}. {_ADVICE}"
        )


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"Out of memory. {_ADVICE} XLA said: {one_line(error)}") from None
