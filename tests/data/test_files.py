import gzip
import json
import tracemalloc

import pytest

from jaxcp import UserError
from jaxcp.data import records
from jaxcp.data.manual import manual_topics
from jaxcp.data.records import read_records
from jaxcp.data.sources import find_files, suffix

ROWS = [{"text": "é\u2028" * n + '"]\\', "n": [1.5e10, None, True] * n} for n in (0, 1, 40, 3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SPELLINGS = {
    "clean.jsonl": LINES.encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank.ndjson": ("\n \n" + LINES.replace("\n", "\n\n").rstrip()).encode(),
    "joined.jsonl": b"".join(json.dumps(row).encode("utf-8-sig") + b"\n" for row in ROWS),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one-line.json.GZ": gzip.compress(json.dumps(ROWS).encode()),
}


def read(path):
    return list(read_records(path, is_text=suffix(path) == ".txt"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_of_saving_gives_the_same_records_wherever_a_read_ends(name, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    for size in range(1, 60):
        monkeypatch.setattr(records, "_READ", size)
        assert [record for _, record in read(tmp_path / name)] == ROWS


def test_a_text_file_is_one_document(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo")
    assert read(tmp_path / "a.txt") == [(1, {"text": "one\n\ntwo"})]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": [1, 2\n{"a": 1}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b"{'a': 1}", "line 1.*double quotes"),
        ("a.json", b'[\n{"a": 1},\n{"a": 1}', "line 3.*closing bracket"),
        ("a.json", b'[{"a": 1},', "not valid JSON"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"a": ' + b"[" * 10**5, "recursion"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Can't read"),
        ("a.jsonl.gz", LINES.encode(), "gzip"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_refused_with_its_line(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_record_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    (tmp_path / name).write_text(json.dumps({"text": "a" * 1000}))
    with pytest.raises(UserError, match="over 1,000 characters"):
        read(tmp_path / name)


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 1000}] * 10_000))
    tracemalloc.start()
    count = sum(1 for _ in read_records(tmp_path / "a.json", is_text=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < 10**6


def test_folders_and_globs_are_sorted_and_say_what_they_leave_out(tmp_path):
    folder, warnings = tmp_path / "set [1]", []
    for name in ("b.txt", "a.JSONL", "sub/c.json.gz", ".ipynb_checkpoints/a.jsonl", "README.md"):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).touch()
    (folder / "twin").symlink_to("sub")

    files = find_files("data.train", [f"{tmp_path}/*/*.txt", str(folder)], warnings.append)

    assert [file.name for file in files] == ["b.txt", "a.JSONL", "b.txt", "c.json.gz"]
    assert len(warnings) == 1 and "README.md" in warnings[0]
    for name, words in (("*.csv", "no file"), ("set [1]/README.md", "no known format"), ("*/*.md", "no data")):
        with pytest.raises(UserError, match=words):
            find_files("data.train", [f"{tmp_path}/{name}"], warnings.append)


def test_the_manuals_held_out_topics_are_not_in_its_training_part():
    train, held_out = ("\n\n".join(manual_topics(f"python-manual:{part}")) for part in ("train", "eval"))
    paragraphs = [paragraph for paragraph in held_out.split("\n\n") if len(paragraph) > 200]
    assert paragraphs and not [paragraph for paragraph in paragraphs if paragraph in train]
