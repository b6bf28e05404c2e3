"""This process's part in a run: its peers, its console, and the signals that it receives."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jax
from jax.sharding import Mesh

from jaxcp import __version__
from jaxcp.config.schema import Config, MeshConfig
from jaxcp.engine.memory import explaining_exhaustion
from jaxcp.engine.traffic import order_of_collectives
from jaxcp.errors import Stopped, explaining_os_errors
from jaxcp.hf.weights.tensor_files import Tensors
from jaxcp.loop.reporting.console import Console
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import gathered_tensors, trainable
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.compiled import keep_compiled_programs
from jaxcp.runtime.flags import shares_autotuning, unread_gpu_flags
from jaxcp.runtime.joining import is_main_process, join
from jaxcp.runtime.mesh import any_device, connect, make_mesh
from jaxcp.runtime.signals import Signals

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """Outside the loop, processes meet at the end of each `preparing` block and each `on_main_process` call."""

    cluster: Cluster
    console: Console  # silent except on process 0
    signals: Signals

    @contextmanager
    def preparing(self, verb: str = "", what: str = "") -> Iterator[None]:
        """Work that each process does alone. A mistake or a signal on any of them ends it for all."""
        announced = self.console.working(verb, what) if verb else nullcontext()
        with (
            announced,
            self.cluster.together(),
            explaining_exhaustion(),
            explaining_os_errors(),
            self.signals.at_once(),
        ):
            yield

    def meet(self) -> None:
        """In long work that all do together: a signal on any process ends it here."""
        with self.preparing():
            pass

    def on_main_process(self, work: Callable[[], T], interruptible: bool = False) -> T:
        """Process 0 does the work. All get its result, which must be what JSON can hold, or its error."""
        with (
            self.cluster.together(),
            explaining_os_errors(),
            self.signals.at_once() if interruptible else nullcontext(),
        ):
            result = work() if self.cluster.is_main_process else None
        return self.cluster.share(result)

    def with_tensors(self, model: Decoder, folder: Path | str, write: Callable[[Tensors], T]) -> T:
        """Every process helps to gather the trained tensors, and process 0 writes them. All get its result."""
        tensors, result = gathered_tensors(trainable(model)), None
        with self.console.working("saving", str(folder)), self.cluster.together():
            try:
                result = write(tensors) if self.cluster.is_main_process else None
            finally:
                for _ in tensors if self.cluster.count > 1 else ():  # the others gather to the end, even if that failed
                    pass
        return self.cluster.share(result)

    def require_same_collectives(self, program: jax.stages.Compiled, what: str) -> None:
        """Before the program first runs. Each process has compiled it alone, or has found it in its own cache."""
        if self.cluster.count > 1:
            self.cluster.require_same(
                {f"the order of the collectives in {what}": order_of_collectives(program.as_text() or "")},
                "They would wait for each other for ever. Give every host the same GPUs, libraries and XLA_FLAGS, and "
                "don't have XLA tune on each host alone.",
            )

    def mesh(self, config: MeshConfig) -> Mesh:
        with self.console.working("starting", "the devices"):
            with self.cluster.together():
                mesh = make_mesh(dp=config.dp, cp=config.cp, tp=config.tp)
            connect(mesh)
        several_gpus = any_device(mesh).platform == "gpu" and mesh.size > 1
        if several_gpus and (unread := unread_gpu_flags()):
            self.console.warn(
                "JAX was started before jaxcp, so XLA may abort or hang when one GPU is late. Call jaxcp first, or put "
                f"these in XLA_FLAGS: {' '.join(unread)}"
            )
        # A process that found a program in the cache would leave the others waiting for its share of the tuning.
        if not (several_gpus and self.cluster.count > 1 and shares_autotuning()):
            keep_compiled_programs(self.console.warn, writes=self.cluster.is_main_process)
        return mesh


@contextmanager
def joined(config: Config) -> Iterator[DistributedContext]:
    """Meet the other processes, and make sure that they were asked for the same."""
    with Console(quiet=not is_main_process(config.launch)).working("waiting", "for the other processes"):
        cluster, signals = join(config.launch), Signals()
    # A launcher may pass a log file off as a terminal.
    console = Console(quiet=not cluster.is_main_process, bars=cluster.count == 1)
    ignored = ("data.train", "data.eval") if config.data.dispatch else ()
    settings = {key: value for key, value in config.flat().items() if key not in ignored}
    try:
        with signals.listening(console.say), cluster.running(), explaining_exhaustion():
            versions = {"the version of jaxcp": __version__, "the version of jax": jax.__version__}
            cluster.require_same(versions | settings, "Start the same command everywhere, apart from launch.*.")
            for note in config.notes():
                console.say(note)
            for warning in cluster.warnings:
                console.warn(warning)
            yield DistributedContext(cluster, console, signals)
    except Stopped as stop:
        if stop.code == 128 + signal.SIGINT:  # what a notebook or a script expects of Ctrl-C
            raise KeyboardInterrupt from None
        raise
