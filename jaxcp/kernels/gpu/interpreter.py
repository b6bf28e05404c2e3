"""Triton's interpreter as a JAX operation, so that the programs that a GPU runs can be checked on a CPU.

It is thousands of times slower than a GPU. It multiplies bfloat16 wrongly, so 16 bits are checked in float16.
"""

import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array
from triton.runtime import interpreter

from jaxcp.kernels.gpu.launcher import Launch, Tiles, is_array

_ONE_AT_A_TIME = threading.Lock()  # the interpreter keeps its state in globals, and emulated devices are threads


def interpret(launch: Launch, tiles: Tiles) -> dict[str, Array]:
    """By `buffer_callback`: with few cores, `pure_callback` can deadlock while it copies its arguments."""
    leaves, structure = jax.tree.flatten(dict(launch.arguments))
    places = [place for place, leaf in enumerate(leaves) if is_array(leaf)]
    arrays, updated = [leaves[place] for place in places], dict(launch.updated)
    assert all(x.dtype != jnp.bfloat16 for x in arrays), "Triton's interpreter multiplies bfloat16 wrongly"
    constants = [None if place in places else leaf for place, leaf in enumerate(leaves)]
    program, grid = launch.program, launch.grid(tiles)

    def run(_: object, results: dict[str, Any], arrays: list[Any], before: dict[str, Any]) -> None:
        for name, result in results.items():
            view = np.asarray(result)
            view[...] = np.asarray(before[name]) if name in before else _garbage(view.dtype)
        pointers = dict(zip(places, map(_Pointer, arrays), strict=True))
        arguments = jax.tree.unflatten(structure, [pointers.get(place, leaf) for place, leaf in enumerate(constants)])
        arguments |= {name: _Pointer(result) for name, result in results.items()}
        with _ONE_AT_A_TIME, np.errstate(all="ignore"), _patching_once():
            _InPlace(program.rewrite(), program.arg_names, grid)(**arguments, **tiles.sizes)

    return buffer_callback(run, {**updated, **launch.results})(arrays, updated)


def _patching_once() -> AbstractContextManager[object]:
    """Triton swaps in its interpreted operations anew at each call of a helper, which takes 40% of the time."""
    patch, done = interpreter._patch_lang, set[str]()

    def once(function: Any) -> Any:
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)
        return None

    return mock.patch.object(interpreter, "_patch_lang", once)


def _garbage(dtype: np.dtype) -> float:
    """A value that shows if anything relies on memory which no program wrote."""
    return np.nan if dtype.kind == "f" else np.iinfo(dtype).max // 2


class _Pointer:
    """All that the interpreter asks of a tensor."""

    def __init__(self, buffer: Any) -> None:
        self._array = np.asarray(buffer)
        self.dtype = self._array.dtype

    def data_ptr(self) -> int:
        return self._array.ctypes.data


class _InPlace(interpreter.GridExecutor):
    """The arrays are on the host already. Triton would copy them there and back, with torch."""

    def _init_args_hst(self, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        return arguments, keywords

    def _restore_args_dev(self, *_: Any) -> None:
        pass
