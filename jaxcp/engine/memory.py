"""Running out of memory, as a message that says where to turn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
from jax.sharding import Mesh

from jaxcp.engine.engine import Engine
from jaxcp.errors import UserError, one_line
from jaxcp.models.weights import trainable
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.host import host_capacity
from jaxcp.runtime.memory import HostNeed, Need, default_pool_limit, device_capacity, pool_limit
from jaxcp.runtime.mesh import any_device

_ADVICE = "Run `jaxcp plan` with the same arguments: it shows what takes the memory, and finds settings that fit."


def host_need(need: Need, engine: Engine, devices_on_host: int, host_memory: int) -> HostNeed:
    """What training takes of a host of this size. `plan` and `train` both go by it."""
    weights = tuple(
        (x.dtype.itemsize * x.size, x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)))
        for x in jax.tree.leaves(trainable(engine.abstract_model))
    )
    this_machine = host_memory == host_capacity() and any_device(engine.mesh) in jax.devices()
    limit = pool_limit(devices_on_host) if this_machine else default_pool_limit(host_memory, devices_on_host)
    return HostNeed(host_memory, devices_on_host, limit, need.host, weights)


def require_fit(program: jax.stages.Compiled, mesh: Mesh, what: str, beside: int = 0) -> None:
    """Refuse before any weights are loaded. On a CPU, the system would end the process without a word."""
    need = Need.of(program)
    if why := replace(need, device=need.device + beside).shortfall(device_capacity(mesh)):
        raise UserError(f"{what} {why}. {_ADVICE}")


def require_host_fit(engine: Engine, cluster: Cluster) -> bool:
    """Refuse a run that this host can't hold. Returns whether it also has room to copy all of a checkpoint at once."""
    need, devices = Need.of(engine.step_program), engine.mesh.devices.flatten()
    on_host = sum(device.process_index in cluster.neighbours for device in devices)
    host = replace(host_need(need, engine, on_host, host_capacity()), processes=len(cluster.neighbours))
    if why := host.shortfall():
        raise UserError(f"A training step {why}. {_ADVICE}")
    if devices[0].platform == "cpu":  # the devices' memory is the host's, and nothing is pinned on the way
        return on_host * need.device + host.whole_copy // 2 <= host.spare
    return host.whole_copy <= host.spare


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if isinstance(error, UserError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"Out of memory. {_ADVICE} XLA said: {one_line(error)}") from None
