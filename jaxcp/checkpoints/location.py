"""Where a run's folder can be: in a bucket, or at a path that the system takes and that all its processes see."""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxcp.checkpoints.buckets.mirror import mirrored
from jaxcp.checkpoints.names import PARTIAL
from jaxcp.errors import UserError, brief, explaining_os_errors
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.cluster import Cluster

_LONGEST_SUFFIX = 200  # bytes that the paths within a run's folder add to its own
_NFS_LAG_SECONDS = 65  # a client may remember for a minute that a file isn't there


def folder_for(key: str, name: str | os.PathLike[str]) -> Path:
    """For a bucket, its mirror."""
    return mirrored(key, name) or local_path(key, name, "Give a folder, or an address in s3:// or gs://.")


def local_path(key: str, name: str | os.PathLike[str], remedy: str) -> Path:
    """A folder to write to. It need not exist yet."""
    text = os.fspath(name)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):  # `Path` makes one slash of the two
        raise UserError(f"{key} is an address in {text.partition(':')[0]}://. {remedy}")
    path = Path(os.path.expanduser(text))
    if "\0" in text:
        raise UserError(f"{key} is {brief(text)}. A path can't hold a null character.")
    longest_name = max((len(os.fsencode(part)) for part in path.parts), default=0)
    length = len(os.fsencode(os.path.abspath(path))) + _LONGEST_SUFFIX
    if longest_name > os.pathconf("/", "PC_NAME_MAX") or length > os.pathconf("/", "PC_PATH_MAX"):
        raise UserError(f"{key} is {brief(text)}, which is too long for the system. Give a shorter path.")
    return path


def require_shared(folder: Path, cluster: Cluster, needed: bool) -> bool:
    """Whether all processes see one `output_dir`. If not, each would write a part of a checkpoint to its own disk."""
    if cluster.count == 1 or address_of(folder):
        return True
    probe = folder / cluster.share(f"checkpoint-{uuid.uuid4().hex}{PARTIAL}")
    with cluster.together(), explaining_os_errors():
        if cluster.is_main_process:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
    deadline = time.monotonic() + (_NFS_LAG_SECONDS if needed else 0)
    while not os.path.exists(probe) and time.monotonic() < deadline:
        time.sleep(0.5)
    seen = cluster.gather(os.path.exists(probe))
    with cluster.together():
        if cluster.is_main_process:
            probe.unlink()
        if needed and not all(seen):
            raise UserError(
                f"Process {seen.index(False)} does not see process 0's output_dir {folder}. Checkpoints need a "
                "file system that all hosts share. To train without them, set train.save_strategy=no."
            )
    return all(seen)


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """A name for `folder` that Orbax and TensorStore take literally: its real path, or else a temporary link to it.

    Orbax reads `[`, `*` and `?` as a pattern, and drops `..` without following links. TensorStore reads a backslash as
    a slash, and refuses `..`, names that end in `.__lock`, and bytes that aren't UTF-8.
    """
    path = Path(os.path.realpath(folder))
    with ExitStack() as stack:
        if not _is_plain(str(path)):
            try:
                parent = tempfile.gettempdir() if _is_plain(tempfile.gettempdir()) else "/tmp"
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxcp-", dir=parent))) / "link"
                link.symlink_to(path)
            except OSError as error:
                raise UserError(
                    f"Orbax needs a temporary link to {folder}, which can't be made: {error.strerror}. "
                    "Set TMPDIR to a folder that can be written to."
                ) from None
            path = link
        yield path


def _is_plain(path: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_/.,+=@ -]+", path) is not None and ".__lock" not in path
