"""Users' reward functions and tools: finding them by name, and calling them whether or not they are async."""

import asyncio
import importlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxcp.errors import Stopped, UserError, brief, one_line

Function = Callable[..., Any]


def load_function(key: str, name: str | Function) -> Function:
    function: object = name
    if isinstance(name, str):
        where, _, attribute = name.rpartition(":" if ":" in name else ".")
        try:
            function = getattr(_module(where), attribute)
        except Exception as error:
            raise UserError(
                f"{key} has {brief(name)}, which can't be loaded ({type(error).__name__}: {one_line(error)}). "
                "Write FILE.py:NAME or MODULE:NAME."
            ) from error
    if not callable(function):
        raise UserError(f"{key} has {brief(name)}, which is no function.")
    return function


def start_call(function: Function, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Returns what waits for the result, or raises the function's error. Async functions run side by side."""
    done: Future[Any] = Future()
    try:
        with _staying():
            result = function(**arguments)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result
        done.set_result(result)
    except Exception as error:
        done.set_exception(error)
    return done.result


@contextmanager
def _staying() -> Iterator[None]:
    """Code that the model has written may call `sys.exit`."""
    try:
        yield
    except Stopped:
        raise
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


async def _awaited(result: Awaitable[Any]) -> Any:
    with _staying():
        return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a function may keep a connection. It has a thread, since Jupyter's own is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _module(where: str) -> ModuleType:
    path = Path(where).expanduser().resolve() if where.lower().endswith(".py") else None
    folder = str(path.parent) if path else os.getcwd()  # for the files beside it
    sys.path += [] if folder in sys.path else [folder]
    return _run_file(path, path.read_bytes()) if path else importlib.import_module(where)


@cache
def _run_file(path: Path, content: bytes) -> ModuleType:
    """Once, so that its functions share its variables; and again if it is edited."""
    spec = importlib.util.spec_from_file_location(f"jaxcp_functions_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
