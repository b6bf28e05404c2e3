"""Starting JAX on the machine's GPUs. Left alone, it falls back to the CPU when they fail."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions

import jax
from jax._src import xla_bridge  # the public ways to ask these would start the back end

from jaxcp.errors import UserError, one_line
from jaxcp.runtime.host import gpu_files, visible_gpus

_TO_EMULATE = "To emulate the mesh on the CPU instead, set JAX_PLATFORMS=cpu."


def start_devices() -> list[jax.Device]:
    """All processes' devices. They are CPU devices only if there is no GPU, or if the user asked for that."""
    chosen = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    gpus = [] if chosen else visible_gpus()
    if not chosen and not gpus and gpu_files() and not xla_bridge.backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")  # the GPUs are hidden, and the CUDA plugin would report a failure
    with _holding_log() as logged:
        try:
            devices = jax.devices()
        except (RuntimeError, AssertionError) as error:  # the second, if it passes over every platform it is given
            logged.clear()
            cause = one_line(error) or f"it found no device for JAX_PLATFORMS={chosen}"
            raise UserError(f"JAX could not start: {cause.rstrip('.')}. {_TO_EMULATE}") from None
        if gpus and devices[0].platform == "cpu":
            cause = _why_no_cuda(logged)
            logged.clear()
            raise UserError(f"This machine has NVIDIA GPUs, but JAX could not start them: {cause}. {_TO_EMULATE}")
    return devices


def _why_no_cuda(logged: list[logging.LogRecord]) -> str:
    raised = (record.exc_info[1] for record in logged if record.exc_info and record.exc_info[1])
    if cause := next(map(one_line, raised), None) or xla_bridge._backend_errors.get("cuda"):
        return cause.rstrip(".?")
    if not any(True for major in (12, 13) for _ in distributions(name=f"jax-cuda{major}-plugin")):
        return "its CUDA plugin is not installed. Install jaxcp with its extra `cuda13` or `cuda12`"
    return "its CUDA plugin did not load. `python -c 'import jax; jax.devices()'` shows why"


@contextmanager
def _holding_log() -> Iterator[list[logging.LogRecord]]:
    """JAX only logs a plugin's exception. Records that are still in the list at the end are logged then."""
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    xla_bridge.logger.addFilter(hold)
    try:
        yield held
    finally:
        xla_bridge.logger.removeFilter(hold)
        for record in held:
            xla_bridge.logger.handle(record)
