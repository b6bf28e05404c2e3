"""The token cache: damage is noticed, and the size limit spares what is in use or not jaxcp's."""

import hashlib
import os
import struct
import subprocess
import sys
from functools import partial

import pytest

from jaxcp import UserError
from jaxcp.config.schema import Source
from jaxcp.data.completions.formats import CompletionColumns
from jaxcp.data.corpus import Tokenizing
from jaxcp.data.files.in_memory import write_rows
from jaxcp.data.files.sources import find_files
from jaxcp.data.formats import Columns
from jaxcp.runtime.cache import CORPUS_FILES, trim
from tests.data.permissions import bound_by_permissions
from tests.support import write_jsonl

DAMAGE = {
    "flipped": lambda data: data[:-1] + bytes(last ^ 1 for last in data[-1:]),
    "zeroed": lambda data: bytes(len(data)),
    "truncated": lambda data: data[:-1],
    "extended": lambda data: data + b" ",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXCP_CACHE_GB", raising=False)
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [3]}])


def load(path, **columns):
    return Tokenizing(None, 99).of_files([path], [Columns(**columns)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def left_behind(path, last_used=0):
    """A file of 1,000 bytes from a process that has ended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    for each in (path, path.parent):
        os.utime(each, (last_used, last_used))
    return path


def test_the_digest_is_that_of_the_ids_and_labels(data):
    assert load(data).digest() == hashlib.sha256(struct.pack("<6i", 1, 1, 2, 2, 3, 3)).hexdigest()


@pytest.mark.parametrize("name", CORPUS_FILES)
def test_a_damaged_or_missing_file_is_rebuilt(name, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "w": [0.3, 0.3], "v": 0.7}])
    build = partial(Tokenizing(None, 99).of_files, [data], [CompletionColumns(names=("v",), weight="w")])
    whole = contents(folder := build().folder)
    for damage in DAMAGE.values():
        (folder / name).write_bytes(damage(whole[name]))
        assert contents(build().folder) == whole
    (folder / name).unlink()
    assert contents(build().folder) == whole


def test_damaged_records_from_python_are_refused_until_they_are_given_again():
    path = write_rows("train_dataset", [{"input_ids": [1, 2]}])
    path.write_text(path.read_text().replace("2", "3"))

    with pytest.raises(UserError, match="copy of train_dataset, is damaged"):
        load(path)
    assert load(write_rows("train_dataset", [{"input_ids": [1, 2]}])).tokens()[:, 0].tolist() == [1, 2]


def test_leftovers_go_first_and_then_the_least_recently_used(cache):
    in_order = [
        left_behind(cache / f"jaxcp-{'a' * 32}.lock", 7),
        left_behind(cache / f"jaxcp-{'a' * 32}.partial/tokens.bin", 8),
        left_behind(cache / f"jaxcp-{'b' * 32}.partial", 9),
        left_behind(cache / f"jaxcp-{'d' * 32}/tokens.bin", 1),
        left_behind(cache / f"eval_dataset-{'e' * 16}.rows.jsonl", 2),
        left_behind(cache / f"jaxcp-{'c' * 32}/tokens.bin", 3),
    ]
    for gone in range(7):
        trim(cache, 6000 - 1000 * gone)
        assert [path for path in in_order if path.exists()] == in_order[gone:]
    assert os.listdir(cache) == [".jaxcp-in-use"]


def test_opening_a_corpus_counts_as_using_it(data):
    folder = load(data).folder
    os.utime(folder, (0, 0))
    assert load(data).folder.stat().st_mtime > 0


def test_the_limit_spares_what_this_process_uses_and_what_jaxcp_did_not_make(cache, data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCP_CACHE_GB", "0")
    names = ["a" * 32 + "/digest", "a" * 32 + ".lock", "film.partial", "my.rows.jsonl", "kernels/a", "compiled-0/a"]
    kept = [left_behind(cache / name) for name in (*names, f"jaxcp-{'b' * 32}/mine.txt", "../other/tokens.bin")]
    (cache / f"jaxcp-{'c' * 32}").symlink_to(tmp_path / "other")
    named = left_behind(cache / f"eval_dataset-{'e' * 16}.rows.jsonl")
    unused = left_behind(cache / f"jaxcp-{'b' * 32}/tokens.bin")

    kept += find_files("data.eval", Source(path=str(named)), print)
    kept += [write_rows("train_dataset", ["a"]), load(data).folder / "tokens.bin"]
    load(write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [4]}]))

    assert all(path.exists() for path in kept) and not unused.exists()


def test_what_another_process_holds_stays_until_it_is_killed(cache):
    entry = cache / f"jaxcp-{'a' * 32}"
    files = [left_behind(entry / "tokens.bin"), left_behind(entry.with_suffix(".partial") / "tokens.bin")]
    code = f"from jaxcp.runtime.cache import Path, hold; hold(Path({str(entry)!r})); print(flush=True); input()"

    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        trim(cache, 0)
        assert all(file.exists() for file in files)
        other.kill()

    trim(cache, 0)
    assert not any(file.exists() for file in files)


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan"])
def test_a_bad_limit_is_refused_before_any_work(limit, cache, data, monkeypatch):
    monkeypatch.setenv("JAXCP_CACHE_GB", limit)
    with pytest.raises(UserError, match=f"JAXCP_CACHE_GB is '{limit}'"):
        load(data)
    assert not os.listdir(cache)


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_a_read_only_cache_serves_what_it_has(has_lock_file, cache, data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCP_CACHE_GB", "0")
    load(data)
    (cache / ".jaxcp-in-use").unlink()
    if has_lock_file:
        (cache / ".jaxcp-in-use").touch()
    unused = left_behind(cache / f"jaxcp-{'b' * 32}/tokens.bin")
    other = write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [4]}])

    with bound_by_permissions(dict.fromkeys([cache, *cache.rglob("*")], 0o555)):
        assert load(data).tokens()[:, 0].tolist() == [1, 2, 3] and unused.exists()
        with pytest.raises(UserError, match="Can't write the token cache"):
            load(other)
