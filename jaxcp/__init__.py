"""Fine-tune Hugging Face language models on sequences too long for one GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcp.errors import NonFiniteError, UserError

if TYPE_CHECKING:
    from jaxcp.cp.api import ring_attention
    from jaxcp.cp.context import CPContext
    from jaxcp.cp.make import make_context
    from jaxcp.loop.callbacks import Callback
    from jaxcp.objectives.labels import Labels, Mean
    from jaxcp.runtime.mesh import make_mesh
    from jaxcp.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "CPContext",
    "Callback",
    "Labels",
    "Mean",
    "NonFiniteError",
    "Trainer",
    "UserError",
    "make_context",
    "make_mesh",
    "ring_attention",
]

# Imported on first use, so that --help and a mistake in the config don't wait for JAX.
_HOMES = {
    "CPContext": "cp.context",
    "Callback": "loop.callbacks",
    "Labels": "objectives.labels",
    "Mean": "objectives.labels",
    "Trainer": "trainer",
    "make_context": "cp.make",
    "make_mesh": "runtime.mesh",
    "ring_attention": "cp.api",
}
_COMMANDS = ("export", "generate", "inspect", "plan", "predict", "train", "verify")


def __getattr__(name: str) -> Any:
    if name in _COMMANDS:
        return importlib.import_module(f"jaxcp.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxcp.{_HOMES[name]}"), name)
