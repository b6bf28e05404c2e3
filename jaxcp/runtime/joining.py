"""Starting `jax.distributed` with given values, so that JAX never looks for a cloud's metadata service."""

import ipaddress
import itertools
import os
import socket
import time
from typing import NamedTuple

import jax
from jax._src import distributed  # the public way to ask for the process's index would start the back end

from jaxcp.config.schema import LaunchConfig
from jaxcp.errors import UserError
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.flags import limit_pinned_memory
from jaxcp.runtime.host import allowed_gpu_files, visible_gpus
from jaxcp.runtime.launch import Launch, find_launch

HEARTBEAT_SECONDS = 60  # of silence, after which JAX ends every process

_WALLED_OFF = (
    "Processes on one host can't see each other's GPUs, as under SLURM's --gpus-per-task or --gpu-bind. NCCL may then "
    "fail, or send everything through host memory and not over NVLink. Ask for --gpus-per-node, or add --gpu-bind=none."
)

_joins = itertools.count()


class View(NamedTuple):
    """A process's GPUs. Processes with equal views see the same ones."""

    host: str
    gpus: list[str]
    files: list[str]  # the device files that its cgroup allows
    task: str | None  # set if SLURM gave this task its own GPUs, which it may number like every other task's


def join(config: LaunchConfig) -> Cluster:
    """Meet the other processes, if there are any. A program that has called `jax.distributed.initialize` keeps that."""
    launch = None if jax.distributed.is_initialized() else find_launch(config, os.environ)
    if launch is not None:
        _initialize(launch, config.timeout_seconds)
    cluster = Cluster(str(next(_joins)) if jax.distributed.is_initialized() else "", config.timeout_seconds)
    if cluster.count > 1:
        share_hosts(cluster, divide=launch is not None)
    return cluster


def is_main_process(config: LaunchConfig) -> bool:
    """Whether this will be process 0, asked before the processes have met."""
    if jax.distributed.is_initialized():
        return distributed.global_state.process_id == 0
    return (launch := find_launch(config, os.environ)) is None or launch.index == 0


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
    try:
        host = _dialled_address(launch)
        family, *_, address = socket.getaddrinfo(host, launch.port, type=socket.SOCK_STREAM)[0]
        # JAX would share a port that is taken, and the processes of two runs would mingle.
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise UserError(
            f"Process 0 can't listen at launch.coordinator={launch.coordinator}: {error.strerror}. "
            "Give an address of its host, and a free port."
        ) from None
    return f"[{host}]:{launch.port}" if family == socket.AF_INET6 else f"{host}:{launch.port}"


def _dialled_address(launch: Launch) -> str:
    """The one at which the other processes will call.

    Many hosts call their loopback address by their own name. Other hosts then know that name by another address.
    """
    name = launch.host.strip("[]")
    found = sorted(socket.getaddrinfo(name, launch.port, type=socket.SOCK_STREAM))
    addresses = [ipaddress.ip_address(address[0]) for *_, address in found]
    if (first := addresses[0]).is_unspecified:
        if launch.one_host:  # a call to the unspecified address reaches loopback
            return "::1" if first.version == 6 else "127.0.0.1"
    elif launch.one_host or name == "localhost" or _is_address(name):
        return name if "%" in name else str(first)
    for address in addresses:
        if not (address.is_loopback or address.is_unspecified or (address.version == 6 and address.is_link_local)):
            return str(address)
    raise UserError(
        f"The coordinator is {launch.coordinator}, and on process 0 {name} means {first}, by which no other host can "
        f"reach it. On every process, set launch.coordinator=ADDRESS:{launch.port} with the IP address of process 0's "
        "host, or with 127.0.0.1 if all the processes are on that host."
    )


def _is_address(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def share_hosts(cluster: Cluster, divide: bool) -> None:
    """Find the processes on this host, and give each its part of the GPUs and of the memory that may be pinned."""
    views = [View(*view) for view in cluster.gather(_own_view())]
    own = views[cluster.index]
    cluster.neighbours = [index for index, view in enumerate(views) if view.host == own.host]
    distinct = [view for index, view in enumerate(views) if view.gpus and view not in views[:index]]
    if on_host := sum(len(view.gpus) for view in distinct if view.host == own.host):
        limit_pinned_memory(on_host)
    if any(a.host == b.host and (a.files, a.task) != (b.files, b.task) for a, b in itertools.combinations(distinct, 2)):
        cluster.warnings.append(_WALLED_OFF)
    if divide and (share := gpu_share(views, cluster.index)) and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, share)))


def _own_view() -> View:
    gpus, asked = visible_gpus(), os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # as in h100:2
    # With --gpu-bind=none, a task sees more than it asked for. A launcher inside a task shares the task's GPUs.
    confined = asked.isdecimal() and len(gpus) <= int(asked)
    return View(socket.gethostname(), gpus, allowed_gpu_files(), os.environ.get("SLURM_PROCID") if confined else None)


def gpu_share(views: list[View], index: int) -> range:
    """Processes that see the same GPUs divide them. Empty: take them all."""
    sharers = [other for other, view in enumerate(views) if view == views[index]]
    each = len(views[index].gpus) // len(sharers) if len(sharers) > 1 else 0
    return range(sharers.index(index) * each, (sharers.index(index) + 1) * each)
