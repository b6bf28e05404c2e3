"""Writing checkpoints while training goes on.

all        wait for the save before │ copy their shards to the host │ write them, in a thread
process 0           checkpoint-N.partial/, with the small files │        │ rename it

Older checkpoints are deleted only when the new one is complete, and its weights are known to give a finite step.

Orbax's `CheckpointManager` can't do this job: it renames without flushing, and deletes any folder named like a
checkpoint, even another program's.
"""

import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jax

from jaxcp.checkpoints.arrays import PeerFailedError, checksums, write_arrays
from jaxcp.checkpoints.atomic import publish, remove, set_aside
from jaxcp.checkpoints.buckets import commits
from jaxcp.checkpoints.failures import cause
from jaxcp.checkpoints.manifest import Manifest, checkpoint_path, is_temporary, list_checkpoints, write_manifest
from jaxcp.checkpoints.names import PARTIAL, STATE
from jaxcp.errors import BucketError, UserError
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.cluster import Cluster
from jaxcp.runtime.memory import PIECE_BYTES


class Writer:
    """Every process makes the same calls."""

    def __init__(
        self, run: Path, limit: int | None, cluster: Cluster, warn: Callable[[str], None], *, in_pieces: bool = False
    ) -> None:
        """`in_pieces` is for a host with no room for a whole copy: `save` then returns only when that is written."""
        self._run, self._limit, self._cluster, self._warn = run, limit, cluster, warn
        self._folder, self._step, self._temporary, self._busy, self._abandoned = run, 0, False, False, False
        self._trusted, self._retire_after = 0, 0  # steps; the second is 0 when no deletion is put off
        self.whole_step = 0  # of the newest checkpoint that it has written, as far as `wait` has seen
        self._error: BaseException | None = None
        self._in_pieces = in_pieces
        self._best: Path | None = None
        self._address: str | None = None  # of the arrays, in a bucket
        self.longest_seconds = 0.0  # of a save so far

    @property
    def failed(self) -> bool:
        """On this process. If it is so on any, all must call `wait`."""
        return self._error is not None

    @property
    def has_put_off_deleting(self) -> bool:
        """Whether trust in the newest checkpoint would delete another. Only process 0 knows."""
        return self._retire_after > 0 and bool(self._superseded(self._retire_after))

    def trust(self, step: int) -> None:
        """Checkpoints up to this step are good enough to take the place of older ones."""
        self._trusted = step
        if 0 < self._retire_after <= step and not self._busy:
            self._retire()

    def save(
        self,
        arrays: dict[str, jax.Array],
        manifest: Manifest,
        add_files: Callable[[Path], None],
        best_step: int | None = None,
    ) -> bool:
        """Whether it was begun. Returns when the devices may change the arrays. `add_files` is called on process 0."""
        self.wait()
        began, (in_pieces,) = time.monotonic(), self._cluster.highest(self._in_pieces)
        self._best = None if best_step is None else checkpoint_path(self._run, best_step)
        self._folder, self._temporary = checkpoint_path(self._run, manifest.progress.step), manifest.temporary
        bucket = address_of(self._folder / STATE)
        plain = bucket and self._cluster.share(uuid.uuid4().hex[:12])  # a run that was taken over may still be writing
        self._address = bucket and f"{bucket}/{plain}"
        manifest = manifest.model_copy(update={"checksums": checksums(arrays), "arrays": plain})
        if self._cluster.is_main_process:
            try:
                remove(self._partial)  # of an attempt that was interrupted
                if bucket:  # there it is written under its own name
                    set_aside(self._folder, "other") if self._folder.exists() else commits.delete(self._folder)
                self._partial.mkdir()
                add_files(self._partial)
                write_manifest(self._partial, manifest)
            except (OSError, UserError) as error:
                self._error = error
        if not self.wait():
            return False
        copied, self._busy, self._step = threading.Event(), True, manifest.progress.step
        # A daemon, so that a second Ctrl-C or a dead peer doesn't have to wait for it.
        threading.Thread(target=self._write, args=(arrays, copied, in_pieces, began), daemon=True).start()
        copied.wait()
        return True

    def wait(self) -> bool:
        """Until the last save ends. If it has failed on any process, all raise; or False, if the run can go on."""
        while self._cluster.highest(self._busy)[0]:
            time.sleep(0.01)
        if self._cluster.highest(self.failed)[0]:
            self._give_up()
            return False
        self.whole_step = self._step
        self.trust(self._trusted)
        return True

    def close(self, patient: bool) -> None:
        """For a run that fails. A save in flight ends before the folder's lock is given up, or never appears."""
        while patient and self._busy and self._cluster.count == 1:
            time.sleep(0.01)
        self._abandoned = True

    @property
    def _partial(self) -> Path:
        return self._folder.with_suffix(PARTIAL)

    def _write(self, arrays: dict[str, jax.Array], copied: threading.Event, in_pieces: int, began: float) -> None:
        try:
            piece = PIECE_BYTES * max(len(x.addressable_shards) for x in arrays.values())
            write_arrays(self._partial, arrays, copied.set, piece if in_pieces else None, self._address)
            if self._cluster.is_main_process and not self._abandoned:
                self._commit()
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        except PeerFailedError:
            pass  # `wait` hears of it from that process
        except BaseException as error:  # raised by `wait`, in the thread that trains
            self._error = error
        finally:
            self._busy = False
            copied.set()

    def _commit(self) -> None:
        if self._folder.exists():  # another program's
            set_aside(self._folder, "other")
        commits.send(self._folder, self._partial)
        publish(self._partial, self._folder)
        self._retire_after = self._step
        self._retire()

    def _retire(self) -> None:
        trusted = self._trusted  # the thread that trains may change it meanwhile
        for old in self._superseded(trusted):
            with suppress(OSError, BucketError):  # NFS keeps a file that is being read. The next start clears the rest
                remove(old)
        if trusted >= self._retire_after:
            self._retire_after = 0

    def _superseded(self, trusted: int) -> list[Path]:
        """Checkpoints after the step `trusted` neither count nor go."""
        found = [path for step, path in list_checkpoints(self._run).items() if step <= trusted]
        needed = [path for path in found if path in (found[0], self._best)]
        others = [path for path in found if path not in needed and not is_temporary(path)]
        kept = (needed + others)[: max(self._limit, len(needed)) if self._limit else None]
        return [path for path in found if path not in kept]

    def _give_up(self) -> None:
        error, self._error, self._step = self._error, None, self.whole_step
        if self._cluster.is_main_process:
            shutil.rmtree(self._partial, ignore_errors=True)
        reasons = self._cluster.gather(error and cause(error))
        index = next(index for index, reason in enumerate(reasons) if reason is not None)
        where = f" on process {index}" if self._cluster.count > 1 else ""
        newest = next(iter(list_checkpoints(self._run).values()), None)
        what = f"Can't write {self._folder}{where}: {reasons[index]}. " + (f"{newest} is complete. " if newest else "")
        with self._cluster.together():
            if not self._temporary:
                room = "A checkpoint takes 12 bytes a parameter; train.save_total_limit keeps fewer."
                raise UserError(what.strip() if self._address else what + room)
        self._warn(f"{what}The run goes on, and tries again after train.save_minutes.")
