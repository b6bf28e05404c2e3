"""Starting `jax.distributed` with given values, so that JAX never looks for a cloud's metadata service."""

import ipaddress
import itertools
import os
import socket
import time

import jax

from jaxcp.config.schema import LaunchConfig
from jaxcp.errors import UserError
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.flags import visible_gpus
from jaxcp.runtime.launch import Launch, find_launch

HEARTBEAT_SECONDS = 60  # of silence, after which JAX ends every process

_joins = itertools.count()


def join(config: LaunchConfig) -> Cluster:
    """Meet the other processes, if there are any. A program that has called `jax.distributed.initialize` keeps that."""
    launch = None if jax.distributed.is_initialized() else find_launch(config, os.environ)
    if launch is not None:
        _initialize(launch, config.timeout_seconds)
    cluster = Cluster(str(next(_joins)) if jax.distributed.is_initialized() else "")
    if launch is not None:
        _take_own_gpus(cluster)
    return cluster


def _initialize(launch: Launch, timeout: int) -> None:
    if launch.index > 0:
        _await_coordinator(launch, timeout)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    try:
        jax.distributed.initialize(
            launch.coordinator,
            launch.count,
            launch.index,
            cluster_detection_method="deactivate",
            initialization_timeout=timeout,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=_bind_address(launch) if launch.index == 0 else None,
        )
    except RuntimeError as error:
        raise UserError(f"Can't join {launch.count} processes at {launch.coordinator}: {error}") from None


def _await_coordinator(launch: Launch, timeout: int) -> None:
    """JAX would wait as well, but then abort with a page of its own."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((launch.host.strip("[]"), launch.port), min(timeout, 10)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Process 0 did not answer at launch.coordinator={launch.coordinator} within "
                    f"launch.timeout_seconds={timeout} ({error.strerror or error}). See its output, and the address."
                ) from None
            time.sleep(0.2)


def _bind_address(launch: Launch) -> str:
    """The coordinator has no password, so it listens on its own address and not on every interface."""
    if asked := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return asked
    name = launch.host.strip("[]")
    try:
        family, *_, address = min(socket.getaddrinfo(name, launch.port, type=socket.SOCK_STREAM))
        # JAX would share a port that is taken, and the processes of two runs would mingle.
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise UserError(
            f"Process 0 can't listen at launch.coordinator={launch.coordinator}: {error.strerror}. "
            "Give an address of its host, and a free port."
        ) from None
    # Many hosts call their loopback address by their own name. Other hosts then know that name by another address.
    if name not in ("localhost", address[0]) and ipaddress.ip_address(address[0]).is_loopback:
        return f"[::]:{launch.port}"
    return f"[{address[0]}]:{launch.port}" if family == socket.AF_INET6 else f"{address[0]}:{launch.port}"


def _take_own_gpus(cluster: Cluster) -> None:
    gpus = visible_gpus()
    share = gpu_share(cluster.gather([socket.gethostname(), gpus]), cluster.index)
    # SLURM may show each task its own GPUs under the same numbers. Those of a launcher inside a task are shared.
    confined = "SLURM_GPUS_PER_TASK" in os.environ and not {"RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    if share and not confined and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, share)))


def gpu_share(views: list[list], index: int) -> range:
    """Processes that see the same GPUs divide them. `views` has each one's host and GPUs. Empty: take them all."""
    sharers = [other for other, view in enumerate(views) if view == views[index]]
    each = len(views[index][1]) // len(sharers) if len(sharers) > 1 else 0
    return range(sharers.index(index) * each, (sharers.index(index) + 1) * each)
