"""Which process of how many this one is: from `launch.*`, and from the variables that a launcher sets.

`jax.distributed` can read SLURM's and Open MPI's variables too, but it doesn't say which address it found, so the
coordinator would have to listen on every interface. It also counts the job's tasks and not the step's, gives each
process one GPU, and doesn't know Open MPI 5.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from jaxcp.config.schema import LaunchConfig
from jaxcp.errors import UserError, brief

Variables = Mapping[str, str]

_PORTS = range(20000, 30000)  # below those that the system hands out by itself


@dataclass(frozen=True)
class Launch:
    host: str
    port: int
    count: int
    index: int
    one_host: bool  # whether the launcher says that all the processes are on this host

    @property
    def coordinator(self) -> str:
        return f"{self.host}:{self.port}"


def find_launch(config: LaunchConfig, env: Variables) -> Launch | None:
    """None for a single process. A key of `config` wins over the launcher's variable."""
    coordinator = config.coordinator or env.get("JAX_COORDINATOR_ADDRESS")
    # The innermost launcher counts: torchrun and mpirun are often started by SLURM.
    found = _torchrun(env) or _open_mpi(env) or _slurm(env, coordinator)
    count, index, its_coordinator, on_host = found or (None, None, None, None)
    count = config.num_processes or count
    index = index if config.process_id is None else config.process_id
    given = {"coordinator": coordinator or its_coordinator, "num_processes": count, "process_id": index}
    if (count == 1 and not index) or (count, index, config.coordinator) == (None, None, None):
        return None
    if count is None or index is None or given["coordinator"] is None:
        missing = " and ".join(f"launch.{key}" for key, value in given.items() if value is None)
        raise UserError(
            f"This is one of several processes, but neither the config nor a launcher gives {missing}. Write, for "
            "example, launch.coordinator=HOST_OF_PROCESS_0:29400 launch.num_processes=2 launch.process_id=0."
        )
    if index >= count:
        raise UserError(f"launch.process_id is {index}. With launch.num_processes={count} it must be 0 to {count - 1}.")
    address = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", str(given["coordinator"]))
    if not address or not 0 < int(address[2]) < 2**16:
        raise UserError(f"launch.coordinator is {brief(given['coordinator'])}. Write HOST:PORT, such as node1:29400.")
    return Launch(address[1], int(address[2]), count, index, one_host=on_host == str(count))


_Found = tuple[int, int, str | None, str | None] | None  # (processes, this one, the coordinator, those on this host)


def _torchrun(env: Variables) -> _Found:
    if not {"RANK", "WORLD_SIZE"} <= env.keys():
        return None
    coordinator = None
    if {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():  # torchrun's own store listens on that port
        coordinator = f"{env['MASTER_ADDR']}:{_number(env, 'MASTER_PORT') + 1}"
    return _number(env, "WORLD_SIZE"), _number(env, "RANK"), coordinator, env.get("LOCAL_WORLD_SIZE")


def _open_mpi(env: Variables) -> _Found:
    if not {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"} <= env.keys():
        return None
    count, mpirun = _number(env, "OMPI_COMM_WORLD_SIZE"), env.get("OMPI_MCA_orte_hnp_uri", "")
    host, on_host = None, env.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if on_host == str(count):
        host = "127.0.0.1"
    elif address := re.search(r"tcp://([\d.]+)", mpirun):  # Open MPI 5 no longer says where mpirun is
        host = address[1]
    coordinator = host and f"{host}:{_port(env.get('PMIX_NAMESPACE', mpirun))}"
    return count, _number(env, "OMPI_COMM_WORLD_RANK"), coordinator, on_host


def _slurm(env: Variables, coordinator: str | None) -> _Found:
    """A batch script has the job's variables too, but it is one process until it calls `srun`."""
    tasks = next((name for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if name in env), None)
    nodes = env.get("SLURM_STEP_NODELIST")
    if tasks is None or "SLURM_PROCID" not in env or not (nodes or coordinator):
        return None
    port = _port(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    on_host = env[tasks] if nodes and nodes == _first_node(nodes) else None
    return _number(env, tasks), _number(env, "SLURM_PROCID"), nodes and f"{_first_node(nodes)}:{port}", on_host


def _first_node(nodes: str) -> str:
    """`rack[2-3]gpu[07,09-12],other` starts with `rack2gpu07`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _port(job: str) -> int:
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _number(env: Variables, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", env[name]):
        raise UserError(f"The variable {name} is {brief(env[name])}. It must be a whole number.")
    return int(env[name])
