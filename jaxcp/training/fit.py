"""Running out of memory, as a message that says where to turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
from jax.sharding import Mesh

from jaxcp.errors import UserError, one_line
from jaxcp.runtime.flags import visible_gpus
from jaxcp.runtime.memory import Need, device_capacity, host_capacity

_ADVICE = "Run `jaxcp plan` with the same arguments: it shows what takes the memory, and finds settings that fit."


def require_fit(program: jax.stages.Compiled, mesh: Mesh, what: str, beside: int = 0) -> None:
    """Refuse before any weights are loaded. On a CPU, the system would end the process without a word."""
    need = Need.of(program)
    need = replace(need, device=need.device + beside)
    on_host = max(len(mesh.local_devices), min(len(visible_gpus()), mesh.size))  # other processes' GPUs offload too
    if why := need.shortfall(device_capacity(mesh), host_capacity(), on_host):
        raise UserError(f"{what} {why}. {_ADVICE}")


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if isinstance(error, UserError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"Out of memory. {_ADVICE} XLA said: {one_line(error)}") from None
