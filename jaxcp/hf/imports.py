"""Importing from `transformers`, which takes seconds and so waits until some text or an image needs it."""

import importlib
import os
import threading
from typing import Any

_IMPORTING = threading.Lock()


def from_transformers(name: str, module: str = "transformers") -> Any:
    """`transformers` replaces its own module as its import ends. A thread that imports it meanwhile would be left with
    the old module, which lacks the classes, so threads take turns."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it advises installing PyTorch
    with _IMPORTING:
        return getattr(importlib.import_module(module), name)
