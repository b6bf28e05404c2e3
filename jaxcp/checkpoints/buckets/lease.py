"""What keeps two runs apart in a bucket, which has no locks.

The object `run.lock` names its holder, who rewrites it every few seconds, and before each change to the run. Each write
succeeds only if the object is still the one that was read. Another run takes it over once it has stood still for a
while, so no clocks are compared, and the earlier holder's next write then fails.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorstore

from jaxcp.errors import BucketError, UserError
from jaxcp.runtime.buckets.clients import clients, reaching, store_spec

LOCK = "run.lock"
RENEWED_SECONDS, EXPIRES_SECONDS = 5.0, 30.0


class Lease:
    def __init__(self, address: str, process: str, has_ended: Callable[[str], bool]) -> None:
        """`has_ended` says whether another `process` is known to be gone, which saves the wait."""
        self._address, self._process, self._has_ended = address, process, has_ended
        self._name, self._expired = uuid.uuid4().hex, None
        self._mutex, self._released = threading.Lock(), threading.Event()
        self.is_lost, self.answers = False, True  # the second is of the server, when it was last asked
        with reaching(address):
            self._store = tensorstore.KvStore.open(store_spec(address), context=clients(address).context).result()

    def is_free(self) -> bool:
        """That may take until it would expire."""
        first, began = self._read(), time.monotonic()
        while _field(first, "holder") and first.stamp.generation != self._expired:
            if self._has_ended(_field(first, "process")) or time.monotonic() - began > EXPIRES_SECONDS:
                break
            time.sleep(RENEWED_SECONDS / 5)
            if (now := self._read()).stamp.generation != first.stamp.generation:
                if _field(now, "holder"):
                    return False
                first = now
        self._expired = first.stamp.generation
        return True

    def take(self) -> bool:
        if not self.is_free() or not (self._write(self._expired) or self._is_own(self._read())):
            return False
        threading.Thread(target=self._keep, daemon=True).start()
        return True

    def renew(self) -> None:
        with self._mutex:
            answers = False
            try:
                while not self.is_lost:  # a write that was tried twice may have succeeded, and say that it failed
                    self.is_lost = not self._is_own(found := self._read())
                    if not self.is_lost and self._write(found.stamp.generation):
                        break
                answers = True
            finally:
                self.answers = answers
        self.require_held()

    def require_held(self) -> None:
        if self.is_lost:
            raise UserError(f"Another run has taken over output_dir {self._address}, so this one changes it no more.")

    def release(self) -> None:
        self._released.set()
        with suppress(BucketError), reaching(self._address):  # it expires anyway
            if self.answers and not self.is_lost:
                with self._mutex:
                    self.is_lost = True
                    if self._is_own(self._read()):
                        self._store.write(LOCK, None).result()

    def _keep(self) -> None:
        while not self._released.wait(RENEWED_SECONDS):
            with suppress(UserError):  # the run hears of it at its next change
                self.renew()

    def _is_own(self, found: Any) -> bool:
        return _field(found, "holder") == self._name

    def _read(self) -> Any:
        with reaching(self._address):
            return self._store.read(LOCK).result()

    def _write(self, over: bytes | None) -> bool:
        """S3 tells versions apart by their content, so each has its own."""
        content = json.dumps({"holder": self._name, "process": self._process, "version": uuid.uuid4().hex})
        with reaching(self._address):
            return bool(self._store.write(LOCK, content, if_equal=over).result().generation)


def _field(found: Any, name: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(found.value)[name])
    return ""
