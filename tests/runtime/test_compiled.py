import os
import subprocess
import sys
import zlib
from functools import partial

import jax
import pyarrow
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxcp.runtime import compiled
from jaxcp.runtime.compiled import keep_compiled_programs


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The tests' own setting is put aside."""
    monkeypatch.setenv("JAXCP_CACHE", str(tmp_path / "cache"))
    before = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "cache"
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def start(cache, *constants):
    """Compile a program for each constant, as a new process would. Returns the cache's entries."""
    jax.config.update("jax_compilation_cache_dir", None)
    keep_compiled_programs(pytest.fail, writes=True)
    for constant in constants:
        jax.jit(lambda x, constant=constant: x * constant).lower(1.0).compile()
    return set(cache.glob("compiled-*/*/*-cache"))


def test_a_second_process_compiles_nothing_and_xla_knows_every_flag(tmp_path):
    program = """
import jax
from jaxcp import make_mesh
from jaxcp.runtime.compiled import keep_compiled_programs
from jaxcp.runtime.flags import unread_gpu_flags
make_mesh(), keep_compiled_programs(print, writes=True)
jax.monitoring.register_event_listener(lambda event, **_: event.endswith(("hits", "misses")) and print(event[23:]))
print(jax.jit(lambda x: x + 1)(1), unread_gpu_flags())
"""
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name and name != "XLA_FLAGS"}
    env["JAXCP_CACHE"] = str(tmp_path)

    runs = [subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True) for _ in range(2)]

    assert [run.stdout for run in runs] == [f"cache_{end}\n2 []\n" for end in ("misses", "hits")], runs[0].stderr


@pytest.mark.filterwarnings("error")
def test_half_an_entry_is_replaced(cache):
    (entry,) = start(cache, 3)
    size = entry.stat().st_size
    os.truncate(entry, size // 2)

    assert start(cache, 3) == {entry} and entry.stat().st_size > 0.9 * size


def test_the_least_used_programs_go_when_the_cache_is_too_large(cache, monkeypatch):
    old, *new = start(cache, 3, 4, 5)
    os.utime(old, (0, 0))
    monkeypatch.setattr(compiled, "MOST_BYTES", sum(entry.stat().st_size for entry in new))

    assert start(cache) == set(new)


@pytest.mark.parametrize("compress", [zlib.compress, partial(pyarrow.compress, codec="zstd", asbytes=True)])
def test_only_whole_entries_stay_under_either_of_jaxs_compressors(compress, cache):
    (folder := cache / f"compiled-{os.getuid()}").mkdir(0o700, parents=True)
    (folder / "any").mkdir()
    entry = compress(os.urandom(1000))
    for size in (0, 3, 500, len(entry) - 1, len(entry)):
        (folder / f"any/{size}-cache").write_bytes(entry[:size])

    assert start(cache) == {folder / f"any/{len(entry)}-cache"}


def test_the_users_own_cache_wins_and_a_dump_needs_a_compilation(cache, monkeypatch):
    jax.config.update("jax_compilation_cache_dir", "mine")
    keep_compiled_programs(pytest.fail, writes=True)
    assert jax.config.jax_compilation_cache_dir == "mine"

    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=somewhere")
    assert not start(cache) and jax.config.jax_compilation_cache_dir is None and not cache.exists()


@pytest.mark.parametrize("fault", ["it can't be written", "others can write to it"])
def test_a_folder_that_is_unfit_is_a_warning_and_is_not_used(fault, cache):
    if fault == "it can't be written":
        cache.write_text("a file")
    else:
        (root := cache / f"compiled-{os.getuid()}").mkdir(parents=True)
        root.chmod(0o777)

    keep_compiled_programs((warnings := []).append, writes=True)

    assert "JAXCP_CACHE" in warnings[0] and jax.config.jax_compilation_cache_dir is None
