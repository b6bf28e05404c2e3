"""JAX's persistent compilation cache, so that a second start loads its programs and doesn't compile them."""

import math
import os
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxcp.runtime.cache import cache_folder

MOST_BYTES = 2 * 10**9  # at the start of a run, which then adds its own programs

_ZSTD = b"\x28\xb5\x2f\xfd"  # how its output starts


def keep_compiled_programs(warn: Callable[[str], None], writes: bool) -> None:
    """Turn the cache on, unless the user has set up JAX's own. JAX lets only process 0 write to it."""
    config = jax.config.values
    dumps = "--xla_dump_to" in os.environ.get("XLA_FLAGS", "")  # XLA dumps only what it compiles
    if config["jax_compilation_cache_dir"] is not None or not config["jax_enable_compilation_cache"] or dumps:
        return
    root = cache_folder().absolute() / f"compiled-{os.getuid()}"
    # JAX's key has the processor's features, but not cuDNN's version. Its own size limit, if the user has set that,
    # needs a second file for each entry, and so a folder of its own.
    cudnn = [found.version for major in (12, 13) for found in distributions(name=f"nvidia-cudnn-cu{major}")]
    jax_evicts = config["jax_compilation_cache_max_size"] != -1
    folder = root / "-".join(["limited" if jax_evicts else "programs", *cudnn])
    try:
        _create(folder)
        if writes:
            _tidy(root, math.inf if jax_evicts else MOST_BYTES)
    except OSError as error:
        return warn(
            f"Can't keep compiled programs in {root}: {error.strerror}. Every start will compile them again. "
            "Set JAXCP_CACHE to another folder."
        )
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # A start compiles dozens of small programs, which JAX would not keep.
    _replace_default("jax_persistent_cache_min_compile_time_secs", 1.0, 0.0)
    # XLA's own cache of tuned kernels would make a full disk fail the compilation.
    _replace_default("jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir", "none")
    reset_cache()  # JAX may have noted already that there is none


def _replace_default(name: str, default: object, ours: object) -> None:
    if name.upper() not in os.environ and getattr(jax.config, name) == default:
        jax.config.update(name, ours)


def _create(folder: Path) -> None:
    """A program in the cache is run, so nobody else may write there."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.parent.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(0, "Another user can write there")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(bytes(4096))


def _tidy(root: Path, limit: float) -> None:
    """Delete the least recently used entries beyond `limit` bytes, and those that are not whole.

    JAX's own limit takes a file lock for every read, stops all writing once one of its files is lost, and visits every
    entry for each that it writes: 0.13 s among 2,000.
    """
    marker, entries, total = root / "checked", [], 0
    checked = marker.stat().st_mtime if marker.exists() else 0
    marker.touch()
    for entry in root.glob("*/*-cache"):
        with suppress(FileNotFoundError):  # another run is tidying too
            status = entry.stat()
            if status.st_mtime < checked or _is_whole(entry.read_bytes()):
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry))
            else:
                entry.unlink()
    for _, size, entry in sorted(entries, reverse=True):
        if (total := total + size) > limit:
            entry.unlink(missing_ok=True)


def _is_whole(entry: bytes) -> bool:
    """A kill or a full disk leaves half an entry, which JAX would warn of at every start and never replace."""
    with suppress(OSError, zlib.error):
        if not entry.startswith(_ZSTD):  # JAX uses that only where it is installed
            return bool(zlib.decompress(entry))
        import pyarrow  # slow to import

        return bool(pyarrow.CompressedInputStream(pyarrow.BufferReader(entry), "zstd").read())
    return False
