"""The processes of a run, and how they agree with each other.

Values and error messages go through the key-value store of `jax.distributed`, where a process can wait hours for
another. `highest`, which is called after every step, goes through the devices, which is quicker. Every process must
make the same calls here, in the same order.
"""

import atexit
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed  # JAX has no public way to its store
from jax.experimental import multihost_utils

from jaxcp.errors import ClusterError, DamagedError, NonFiniteError, Stopped, UserError, brief, one_line

_PATIENCE_MS = 7 * 86_400_000  # a dead peer ends the wait through its missing heartbeat
_SHARED = {kind.__name__: kind for kind in (UserError, DamagedError, Stopped)}
_BY_ALL = "raised_by_all_processes"
T = TypeVar("T")


class Cluster:
    """With one process, every method is trivial."""

    def __init__(self, name: str = "", timeout: float = 300) -> None:
        """`name` must be new among the clusters of these processes. `timeout` is for `agree_to_end`, in seconds."""
        state = distributed.global_state
        self._name, self._store, self._round = name, state.client, 0
        self._timeout, self._ending, self._lost = timeout, False, False
        self.index, self.count = state.process_id, state.num_processes
        self.neighbours = [self.index]  # the processes on this host, once `join` has found them
        self.warnings: list[str] = []  # about how the processes were started

    @property
    def is_main_process(self) -> bool:
        return self.index == 0

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, in their order. Values are what JSON can hold."""
        if self.count == 1:
            return [value]
        messages = self._exchange({"value": value})
        for index, message in enumerate(messages):
            if "failure" in message:
                self._ending = True
                raise ClusterError(f"Process {index} of {self.count} failed: {message['failure']}")
        return [message["value"] for message in messages]

    def agree_to_end(self, error: BaseException) -> bool:
        """Whether all the processes now know that the run has failed, and can still work together, as to save it.

        This joins the next `gather` of those that know nothing yet, which raises `ClusterError` there. They may be
        waiting for this process somewhere else, so it waits for them only so long.
        """
        if self.count > 1 and not self._ending and not self._lost:
            with suppress(jax.errors.JaxRuntimeError):
                self._exchange({"failure": f"{type(error).__name__}: {one_line(error)}".rstrip(": ")}, self._timeout)
                self._ending = True
                setattr(error, _BY_ALL, True)
        return not self._lost

    def _exchange(self, message: dict[str, Any], timeout: float | None = None) -> list[dict[str, Any]]:
        assert self._store is not None
        self._round += 1
        folder, began = f"jaxcp/{self._name}/{self._round}/", time.monotonic()
        text = json.dumps(message)
        with self._talking():
            self._store.key_value_set(f"{folder}{self.index:08}", text)
            if timeout is not None:  # a barrier's own limit is that of whichever process comes first
                for index in range(self.count):
                    left = began + timeout - time.monotonic()
                    self._store.blocking_key_value_get(f"{folder}{index:08}", max(int(1000 * left), 1000))
            self._store.wait_at_barrier(folder, _PATIENCE_MS)
            # All have now read the round before, and samples would fill the coordinator's memory.
            self._store.key_value_delete(f"jaxcp/{self._name}/{self._round - 1}/{self.index:08}")
            return [json.loads(text) for _, text in sorted(self._store.key_value_dir_get(folder))]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """After a meeting that is cut short, the processes no longer know where the others are."""
        lost, self._lost = self._lost, True
        yield
        self._lost = lost

    def share(self, value: Any) -> Any:
        """Process 0's value."""
        return self.gather(value if self.is_main_process else None)[0]

    def highest(self, *numbers: int) -> list[int]:
        """For each of these numbers, the highest on any process."""
        if self.count == 1:
            return list(numbers)
        with self._talking():
            return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()

    def raise_any(self, failure: BaseException | None) -> None:
        """Nothing, unless some process has a `failure`. It raises that, and the others hear of it at a `gather`."""
        if self.highest(failure is not None)[0]:
            with self.together():
                if failure is not None:
                    raise failure

    def in_step(self, items: Iterator[T]) -> Iterator[T]:
        """If one process fails to make its next item, no other goes on to a collective that would wait for it."""
        while True:
            item = failure = None
            try:
                item = next(items, None)
            except Exception as error:
                failure = error
            self.raise_any(failure)
            if item is None:
                return
            yield item

    def require_same(self, facts: Mapping[str, Any], advice: str) -> None:
        everyone = self.gather(dict(facts))
        with self.together():
            for index, theirs in enumerate(everyone):
                if keys := [key for key in everyone[0] | theirs if everyone[0].get(key) != theirs.get(key)]:
                    found = "; ".join(
                        f"{key} is {brief(everyone[0].get(key))} on process 0 and {brief(theirs.get(key))} on process "
                        f"{index}"
                        for key in keys[:4]
                    )
                    raise UserError(f"The processes differ: {found}. {advice}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """A mistake or a stop in the block, on any process, is raised on all. The block must wait for no peer."""
        failure: BaseException | None = None
        try:
            yield
        except (UserError, Stopped) as error:
            failure = error
        shared = (kind.__name__ for kind in type(failure).__mro__ if kind.__name__ in _SHARED)
        reports = self.gather(failure and [next(shared), failure.args[0]])
        if first := next(filter(None, reports), None):
            kind = _SHARED[first[0]]
            said = first[1] if kind is Stopped else self._describe(reports)
            raised = failure if failure and self.count == 1 else kind(said)
            setattr(raised, _BY_ALL, True)
            try:
                raise raised
            finally:  # or a cycle through the traceback would keep the block's arrays alive
                del raised, failure

    def _describe(self, reports: list[Any]) -> str:
        """Each distinct mistake, since one process may have failed only because another did."""
        processes: dict[str, list[int]] = {}
        for index, report in enumerate(reports):
            if report and report[0] != Stopped.__name__:
                processes.setdefault(report[1], []).append(index)
        (said, where), *others = processes.items()
        if not others and (self.index in where or len(where) > 1):
            return said
        return " ".join(f"On process {where[0]}: {said}" for said, where in list(processes.items())[:3])

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever else ends the block becomes a `ClusterError`: the peers know nothing of it, or are gone."""
        try:
            yield
        except BaseException as error:
            by_all = hasattr(error, _BY_ALL) or isinstance(error, NonFiniteError | ClusterError)
            if by_all and self._ending and not self._lost:
                with suppress(jax.errors.JaxRuntimeError):  # so that none starts again while process 0 holds the folder
                    self._exchange({"value": None}, self._timeout)
            if self.count == 1 or (by_all and not self._lost):
                raise
            what = one_line(error) or type(error).__name__
            if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and not isinstance(error, UserError):
                what = f"if another process has ended, its output has the cause. JAX said: {what}"
            atexit.register(_leave, 2 if isinstance(error, UserError) else 1)
            raise ClusterError(f"Process {self.index} of {self.count} can't go on: {what}") from error


def _leave(status: int) -> None:
    """Before JAX's own farewell, which would wait minutes for the peers, and keep them waiting."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
