import glob
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxcp import UserError
from jaxcp.config.schema import Source
from jaxcp.data.files import text as text_files
from jaxcp.data.files.in_memory import write_rows
from jaxcp.data.files.manual import manual_topics
from jaxcp.data.files.records import Reader
from jaxcp.data.files.sources import find_files
from jaxcp.data.files.text import Unreadable
from tests.data.permissions import bound_by_permissions
from tests.support import write_jsonl

RECORDS = [{"text": "é\u2028" * n + '"]\\', "n": [1.5e10, None, True] * n} for n in (0, 1, 40, 3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in RECORDS)
SPELLINGS = {
    "clean.jsonl": LINES.encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank.ndjson": ("\n \n" + LINES.replace("\n", "\n\n").rstrip()).encode(),
    "joined.jsonl": b"".join(json.dumps(row).encode("utf-8-sig") + b"\n" for row in RECORDS),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "one-line.json.GZ": gzip.compress(json.dumps(RECORDS).encode()),
    "frames.jsonl.zst": b"".join(
        pyarrow.compress(line, "zstd", asbytes=True) for line in LINES.encode().splitlines(True)
    ),
}


def find(name, warn=print, key="data.train", **options):
    return find_files(key, Source(path=str(name), **options), warn)


def read(path):
    found = list(Reader(path).records())
    for line, record in found:
        if isinstance(record, Unreadable):
            raise UserError(f"{path}, line {line}: {record.cause}")
    return found


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_of_saving_gives_the_same_records_wherever_a_read_ends(name, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    for size in range(1, 60):
        monkeypatch.setattr(text_files, "_READ", size)
        assert [record for _, record in read(tmp_path / name)] == RECORDS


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
        ("a.jsonl.zst", pyarrow.compress(LINES.encode(), "zstd", asbytes=True)[:-9], "Can't read"),
        ("a.parquet", LINES.encode(), "Can't read"),
        ("a.arrow", LINES.encode(), "Can't read"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,one, two\n', "a.csv, line 4: the record has 3 cells"),
        ("a.csv", b'\ntext\n"never closed\n', "line 3.*quote"),
        ("a.tsv", b"text\ttext\na\tb\n", "twice"),
    ],
    ids=range(14),
)
def test_a_broken_file_is_refused_with_its_line(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_record_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD", 1000)
    (tmp_path / name).write_text(json.dumps({"text": "a" * 1000}))
    with pytest.raises(UserError, match="over 1,000 characters"):
        read(tmp_path / name)


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 1000}] * 10_000))
    tracemalloc.start()
    count = sum(1 for _ in Reader(tmp_path / "a.json").records())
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

    files = find(f"{tmp_path}/*/*.txt") + find(folder, warnings.append)

    assert [file.name for file in files] == ["b.txt", "a.JSONL", "b.txt", "c.json.gz"]
    assert len(warnings) == 1 and "README.md" in warnings[0]
    for name, words in (("*.csv", "no file"), ("set [1]/README.md", "no known format"), ("*/*.md", "no data")):
        with pytest.raises(UserError, match=words):
            find(f"{tmp_path}/{name}")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in ("a.txt", ".b.txt", "sub/c.txt", "sub/deep/d.txt", "sub/.git/e.txt", "sub-2/f.txt", "sub.txt/g.txt"):
        (tmp_path / "data" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "data" / name).touch()
    monkeypatch.chdir(tmp_path)
    return Path("data")


@pytest.mark.parametrize(
    "pattern",
    ["*", "**", "**/*.txt", "*/", "**/", ".*", "*/.git/*", "s?b/*", "[as]*", "*/deep", "**/deep/**", "sub/..//./*.txt"],
)
def test_a_glob_finds_what_pythons_own_does(pattern, tree):
    for name in (f"{tree}/{pattern}", f"{tree.absolute()}/{pattern}"):
        matches = glob.glob(name, recursive=True)
        below = [file for match in matches for file in glob.glob(f"{match}/**", recursive=True)]
        assert find(name) == sorted({Path(file) for file in matches + below if os.path.isfile(file)})


@pytest.mark.parametrize("mode", [0o000, 0o444])
@pytest.mark.parametrize("name", ["data", "data/*", "data/**/*.txt", "data/*/*.txt", "data/*/c.txt", "data/sub/c.txt"])
def test_an_unreadable_folder_is_refused(name, mode, tree):
    with bound_by_permissions({tree / "sub": mode}), pytest.raises(UserError, match=r"data/sub\b.*Permission denied"):
        find(name)


def test_an_unreadable_folder_that_is_hidden_or_not_searched_does_no_harm(tree):
    with bound_by_permissions({tree / "sub/.git": 0, tree / "sub-2": 0}):
        assert [file.name for file in find("data/sub") + find("data/a*")] == ["c.txt", "d.txt", "a.txt"]


@pytest.mark.parametrize("name", ["data", "data/**/*.txt", "data/sub/link"])
@pytest.mark.parametrize(("target", "words"), [("gone", "No such file"), ("link", "symbolic links"), ("..", "loop")])
def test_a_broken_link_or_a_loop_is_refused(name, target, words, tree):
    (tree / "sub/link").symlink_to(target)
    with pytest.raises(UserError, match=f"data/sub/link.*{words}"):
        find(name)


@pytest.mark.parametrize("name", ["a" * 300 + ".txt", "data/*/" + "a" * 300, "data/" + "../data/" * 600], ids=range(3))
def test_an_overlong_path_is_refused(name, tree):
    with pytest.raises(UserError, match="too long"):
        find(name)


def test_an_empty_name_is_not_the_current_folder(tree):
    with pytest.raises(UserError, match="no file or folder matches"):
        find_files("data.train", Source.model_construct(path=""), print)


def test_the_manuals_held_out_topics_are_not_in_its_training_part():
    train, held_out = ("\n\n".join(manual_topics(f"python-manual:{part}")) for part in ("train", "eval"))
    paragraphs = [paragraph for paragraph in held_out.split("\n\n") if len(paragraph) > 200]
    assert paragraphs and not [paragraph for paragraph in paragraphs if paragraph in train]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"a, ""b""\nc"\n2,é\n'),
        ("a.CSV", '\ufeff\r\nid;text\r\n;\r\n1;"a, ""b""\r\nc"\r\n\r\n2;é'),
        ("a.tsv", 'id\ttext\n1\t"a, ""b""\nc"\t\n2\té\n'),
    ],
)
def test_tables_of_text_are_read_as_spreadsheets_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert [row for _, row in read(tmp_path / name)] == [{"id": "1", "text": 'a, "b"\nc'}, {"id": "2", "text": "é"}]


def test_arrow_in_each_of_its_forms_gives_the_records_without_the_keys_that_it_added(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}]}, {"messages": [{"role": "tool", "name": "f"}]}]
    table = pyarrow.Table.from_pylist(rows)
    dataset = datasets.Dataset(table)
    dataset.to_parquet(tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "splits")

    for files in (
        *(find(tmp_path / name) for name in ("a.parquet", "a.arrow", "saved")),
        find(tmp_path / "splits", key="data.eval"),
    ):
        assert [row for file in files for _, row in read(file)] == rows
    with pytest.raises(UserError, match="no split dev, but train, test"):
        find(tmp_path / "splits", split="dev")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop, she said.', "It was late.", 'He was 6 feet 2"'],
        ['"Stop," she said.', "It was late."],
        ['"Never closed', "It was late."],
        ['She said "stop".', '"Stop."'],
    ],
    ids=range(4),
)
@pytest.mark.parametrize("header", ["id\ttext", "text\tid"])
def test_a_quote_in_an_unquoted_tsv_file_is_text(header, texts, tmp_path):
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    lines = ["\t".join(row[name] for name in header.split()) for row in rows]
    (tmp_path / "a.tsv").write_text("\n".join([header, *lines]))
    assert read(tmp_path / "a.tsv") == list(enumerate(rows, 2))


def test_lines_that_a_quote_would_join_in_a_tsv_file_of_one_column_are_refused(tmp_path):
    (tmp_path / "a.tsv").write_text('text\none\n"two\nthree"\n')
    with pytest.raises(UserError, match=r"line 3.*one record or several"):
        read(tmp_path / "a.tsv")


def test_reading_goes_on_after_a_broken_line_unless_records_span_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": [1,\n{"a": 2}\nnonsense\n{"a": "cut\n{"a": 5}\n{"a"')
    found = dict(Reader(tmp_path / "a.jsonl").records())
    assert [line for line in found if isinstance(found[line], Unreadable)] == [1, 3, 4, 6]
    assert (found[2], found[5]) == ({"a": 2}, {"a": 5})
    (tmp_path / "a.jsonl").write_text('{\n "a": oops,\n "b":\n  {"text": "not a record"}\n}')
    with pytest.raises(UserError, match="line 1: not valid JSON"):
        list(Reader(tmp_path / "a.jsonl").records())


def test_fields_that_datasets_stores_as_json_come_back_as_they_were_saved(tmp_path):
    parts, texts = [{"type": "text", "text": "é/"}], ['Oban, "west".', "3.10", "true", "007", '{"a": 1}', "[1, 2]"]
    texts.append('{"type": "context"}')
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"x": 0.3, "y": None}, {"value": 3})]
    rows = [{"messages": [{"role": "assistant", "content": content}], "calls": [calls[0]]} for content in texts]
    rows.append(
        {"messages": [{"role": "user", "content": parts}, {"role": "tool", "content": {"é": 1}}], "calls": calls}
    )
    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_json(str(write_jsonl(tmp_path / "a.jsonl", rows)), cache_dir=str(tmp_path))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")

    assert isinstance(dataset.features["messages"].feature["content"], datasets.Json)
    for file in (tmp_path / "a.parquet", *find(tmp_path / "saved"), write_rows("train_dataset", dataset)):
        assert [row for _, row in read(file)] == rows


def test_a_tables_unwanted_columns_are_named_but_not_read(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"], "scan": [b"1", b"2"]}), tmp_path / "a.parquet")
    for wanted, first in (("text", "a"), ("absent", ...)):
        found = list(Reader(tmp_path / "a.parquet", wanted.__eq__).records())
        assert len(found) == 2 and found[0] == (1, {"text": first, "scan": ...})


@pytest.mark.parametrize(
    ("names", "data"),
    [
        ("LICENSE.txt README.TXT readme_en.txt a.csv", "a.csv"),
        ("LICENSE-MIT.txt a.txt", "a.txt"),
        ("notes.txt a.parquet", "a.parquet"),
        ("README.txt a.jsonl a.csv b.txt", "a.jsonl b.txt"),
    ],
)
def test_a_licence_or_readme_is_not_data_and_hides_no_table(names, data, tmp_path):
    for name in names.split():
        (tmp_path / name).touch()
    assert [file.name for file in find(tmp_path)] == data.split()
    assert find(tmp_path / names.split()[0]) == [tmp_path / names.split()[0]]


@pytest.mark.parametrize(
    "names", ["sample.json part-0.parquet", "a.txt b.csv", "1.txt 2.txt 3.txt 4.txt a.arrow", "a.json a.parquet"]
)
def test_no_kind_of_file_displaces_another(names, tmp_path):
    for size, name in enumerate(names.split()):
        (tmp_path / name).write_bytes(bytes(100 * size))
    with pytest.raises(UserError, match="files of two kinds"):
        find(tmp_path)


@pytest.mark.parametrize("name", ["test-00000.jsonl", "Validation/a.jsonl", "dev.jsonl"])
def test_a_folders_held_out_files_are_trained_on_only_if_they_are_named(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for file in (name, "web-dev.jsonl", "test.txt"):
        (tmp_path / file).touch()
    with pytest.raises(UserError, match="named for evaluation"):
        find(tmp_path)
    assert len(find(tmp_path, key="data.eval")) == 3 and find(tmp_path / name) == [tmp_path / name]
    (tmp_path / "train.jsonl").touch()
    assert [file.name for file in find(tmp_path)] == ["train.jsonl", "web-dev.jsonl"]


def test_of_a_hub_dataset_only_the_split_and_revision_asked_for_are_prepared(tmp_path, monkeypatch):
    """`datasets` reads a local folder as it does a repository."""
    (tmp_path / "repository").mkdir()
    write_jsonl(tmp_path / "repository/test.jsonl", [{"text": "held out"}])
    (tmp_path / "repository/train.jsonl").write_text("preparing this would fail")
    original, asked = datasets.load_dataset_builder, []

    def from_the_folder(path, subset, revision, cache_dir):
        asked.append((path, revision))
        return original(str(tmp_path / "repository"), subset, cache_dir=cache_dir)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_the_folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    (file,) = find("someone/theirs", key="data.eval", revision="v2")

    assert read(file) == [(1, {"text": "held out"})] and asked == [("someone/theirs", "v2")]
    with pytest.raises(UserError, match="no split dev, but train, test"):
        find("someone/theirs", split="dev")
    with pytest.raises(UserError, match="not a hub dataset"):
        find(tmp_path / "repository", revision="v2")
