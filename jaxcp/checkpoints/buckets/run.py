"""A run's hold on its folder in a bucket, and the copying of its logs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxcp.checkpoints.buckets.commits import swap_model
from jaxcp.checkpoints.buckets.lease import Lease
from jaxcp.checkpoints.buckets.mirror import LEASES, has_ended, outline, own_folder
from jaxcp.errors import UserError
from jaxcp.runtime.buckets.addresses import address_of, copies_folder
from jaxcp.runtime.buckets.objects import children, for_each

_LOGS = ("metrics.jsonl", "samples.jsonl", "plot.png", "tensorboard/**/*", "profile/**/*", "wandb/id")
_LOGS_SECONDS = 30


class BucketRun:
    def __init__(self, folder: Path) -> None:
        self._folder, self._mutex, self._closed = folder, threading.Lock(), threading.Event()
        self._sent: dict[Path, tuple[int, int]] | None = None  # until the run has started
        children(address := str(address_of(folder)))  # it says best what is wrong with the bucket or the credentials
        self.lease = Lease(address, own_folder(copies_folder()).name, has_ended)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Once the lease is taken."""
        try:
            swap_model(str(address_of(self._folder)))
            outline(self._folder)
            LEASES[self._folder] = self.lease
            yield
        finally:
            self._closed.set()
            if self._sent is not None and self.lease.answers:
                with suppress(UserError):  # a run that ends well has sent them
                    self.send_logs()
            LEASES.pop(self._folder, None)
            self.lease.release()

    def start(self) -> None:
        """From now on, logs are sent as they change."""
        self._sent = {path: stamp for path, stamp in self._logs().items() if path.name == "plot.png"}
        self.send_logs()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def send_logs(self) -> None:
        with self._mutex:
            sent = self._sent or {}
            changed = {path: stamp for path, stamp in self._logs().items() if sent.get(path) != stamp}
            if changed:
                self.lease.renew()
                address = str(address_of(self._folder))  # they are read whole, since they may be growing
                for_each(address, lambda files, path: files._pipe_file(address_of(path), path.read_bytes()), changed)
            self._sent = sent | changed

    def _logs(self) -> dict[Path, tuple[int, int]]:
        found = {path: path.stat() for pattern in _LOGS for path in self._folder.glob(pattern) if path.is_file()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}

    def _keep_sending(self) -> None:
        while not self._closed.wait(_LOGS_SECONDS):
            with suppress(UserError, OSError):  # a checkpoint has the metrics too
                self.send_logs()
