import base64
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from jaxcp import UserError
from jaxcp.config.load import load_config
from jaxcp.config.schema import ModelConfig
from jaxcp.data.files.in_memory import write_rows
from jaxcp.data.images import rows as image_rows
from jaxcp.data.images.rows import ImageRows
from jaxcp.data.splits import SplitReader
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer.tokenizer import find_tokenizer
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.inspect import inspect
from jaxcp.loop.reporting.console import Console
from tests.images import IMAGE_TOKEN, VIDEO_TOKEN, chat, picture, reference_inputs, save_description
from tests.support import TINY, reference_libraries, save_reference_model, tiny_config, write_jsonl

REPLY = {"role": "assistant", "content": "Fine."}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("qwen3_vl", "qwen3_5", "idefics3")}
    for family, folder in folders.items():
        save_description(folder, family)
    return folders


@pytest.fixture
def read(models, tmp_path):
    def read(records, *overrides, family="qwen3_vl"):
        data = records if isinstance(records, Path) else write_jsonl(tmp_path / "train.jsonl", records)
        raw = {"output_dir": "unused", "model": {"path": models[family]}, "data": {"train": data, "seq_len": 200}}
        config = load_config(raw, ["data.shuffle=false", *overrides], trains=False)
        source = open_source(config.model)
        processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
        tokenizer = find_tokenizer(config.model, source.folder)
        return ImageRows(
            SplitReader(config, tokenizer, source.spec.vocab, Console(), processor=processor).read(["train"])["train"],
            processor,
        )

    return read


def first_row(images):
    """Its tokens, and its pixels as the vision encoder gets them."""
    batch, vision = images.rows.batch(np.array([0])), images.processor.vision
    pixels = images.pixels(np.array([0]), range(images.tokens_by_row[0]), vision.token_bytes)
    scale, shift = np.array(images.processor.normalization())[:, :, None]
    return batch.input_ids[batch.segment_ids > 0], pixels.reshape(-1, 3, vision.patch_size**2) * scale + shift


def assert_as_transformers(images, folder, record):
    inputs, labels = reference_inputs(folder, record)
    ids, pixels = first_row(images)
    np.testing.assert_array_equal(ids, inputs["input_ids"][0])
    np.testing.assert_array_equal(images.rows.batch(np.array([0])).targets[0, : len(ids) - 1], labels[1:])
    np.testing.assert_allclose(pixels, inputs["pixel_values"].reshape(-1, 3, 2, 4)[:, :, 0], atol=1e-6)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("palette.png", "P", {"transparency": bytes(range(256))}),
        ("grey.png", "L", {}),
        ("print.jpg", "CMYK", {}),
        ("clear.png", "RGBA", {}),
        ("photo.JPG", "RGB", {"exif": turned()}),
    ],
)
def test_ordinary_pictures_give_what_transformers_gives_by_name_and_from_datasets(
    name, mode, options, read, models, tmp_path, capsys
):
    datasets = pytest.importorskip("datasets")
    record = chat(tmp_path, (4, 4)) | {"images": [path := picture(tmp_path / name, 21, 12, mode, **options)]}

    assert_as_transformers(read([record | {"images": [name]}]), models["qwen3_vl"], record)
    assert ("transparent" in "".join(capsys.readouterr())) == (mode in ("P", "RGBA"))

    column = datasets.Dataset.from_dict({"images": [[{"bytes": Path(path).read_bytes(), "path": None}]]})
    column = column.cast_column("images", datasets.List(datasets.Image()))
    question = [{"role": "user", "content": "So?<image>"}, REPLY]
    column.add_column("messages", [question]).to_parquet(tmp_path / "train.parquet")
    assert_as_transformers(read(tmp_path / "train.parquet"), models["qwen3_vl"], record | column[0])
    by_path = datasets.Dataset.from_list([{"messages": question, "image": path}]).cast_column("image", datasets.Image())
    assert_as_transformers(read(write_rows("train", by_path)), models["qwen3_vl"], record | column[0])
    in_memory = write_rows("train", [{"messages": question, "images": column[0]["images"]}])
    assert_as_transformers(read(in_memory), models["qwen3_vl"], record | column[0])


def test_every_spelling_of_a_record_gives_the_same_rows(read, models, tmp_path):
    record = chat(tmp_path, (20, 13), (9, 30))
    (first, second), (inputs, labels) = record["images"], reference_inputs(models["qwen3_vl"], record)
    address = f"data:image/png;base64,{base64.b64encode(Path(second).read_bytes()).decode()}"

    def asking(before, after, **columns):
        return {
            "messages": [{"role": "user", "content": [before, {"type": "text", "text": "So?"}, after]}, REPLY]
        } | columns

    sharegpt = [{"from": "human", "value": "<image>So?<image>"}, {"from": "gpt", "value": "Fine."}]
    pyarrow.parquet.write_table(
        pyarrow.table({"conversations": [sharegpt], "image": [[Path(path).read_bytes() for path in record["images"]]]}),
        raw_bytes := tmp_path / "bytes.parquet",
    )
    spellings = [
        asking({"type": "image", "path": "20x13.png"}, {"type": "image_url", "image_url": {"url": address}}),
        asking({"type": "image", "image": f"file://{first}"}, {"type": "image", "text": None}, Images=[second]),
        asking({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=[second, first]),
        asking({"type": "image", "index": 1.0}, {"type": "image", "index": "0"}, images=[second, first]),
        {"instruction": "<image>So?<image>", "output": "Fine.", "images": record["images"]},
        {"input_ids": inputs["input_ids"][0].tolist(), "labels": labels.tolist(), "images": record["images"]},
    ]

    assert_as_transformers(plain := read([record]), models["qwen3_vl"], record)
    assert {read(data).rows.digest() for data in (*([each] for each in spellings), raw_bytes)} == {plain.rows.digest()}


def test_positions_are_those_of_m_rope_and_start_afresh_in_each_document(read, models, tmp_path):
    _, transformers = reference_libraries()
    records = [chat(tmp_path, (20, 13), (9, 30)), chat(tmp_path), chat(tmp_path, (16, 24))]
    images, model = (
        read(records),
        transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(models["qwen3_vl"])),
    )

    got = images.describe(images.rows.batch(np.array([0])), np.array([0]), 70).positions[0]

    inputs = [reference_inputs(models["qwen3_vl"], record)[0] for record in records]
    given = ((x["input_ids"], x["mm_token_type_ids"], x.get("image_grid_thw")) for x in inputs)
    want = np.concatenate([model.get_rope_index(*each)[0][:, 0].T for each in given])
    np.testing.assert_array_equal(got[: len(want)], want)


def bad_records(folder):
    good = chat(folder, (8, 8))
    (folder / "short.png").write_bytes(Path(picture(folder / "whole.png", 40, 40)).read_bytes()[:-300])
    (folder / "page.png").write_text("<html>")
    Image.new("1", (10_000, 9_000)).save(folder / "vast.png")
    tokens = [1, *[IMAGE_TOKEN] * 4, 2]
    return {
        "absent.png can't be read": good | {"images": ["absent.png"]},
        "short.png is damaged": good | {"images": ["short.png"]},
        "page.png is damaged, or is none of": good | {"images": ["page.png"]},
        "over 80,000,000 pixels": good | {"images": ["vast.png"]},
        "aspect ratio": good | {"images": [picture(folder / "line.png", 402, 2)]},
        "a web address": good | {"images": ["https://example.com/a.png"]},
        "2 images in its column.*1 place": good | {"images": good["images"] * 2},
        "0 images in its column.*1 place": {"messages": [{"role": "user", "content": "<image>"}, REPLY]},
        "token 257 5 times.*would take 4": {"input_ids": [*tokens, IMAGE_TOKEN], "images": good["images"]},
        "token 257 4 times.*0 images": {"input_ids": tokens},
        "unbroken runs": {"input_ids": [IMAGE_TOKEN, *tokens[:-2]], "images": good["images"]},
        "with text and more": {"messages": [{"role": "user", "content": [{"text": "So?", "image": "8x8.png"}]}, REPLY]},
        "beside plain text": {"text": "A caption.", "image": "8x8.png"},
        r"\.\.\.A+' can't be read": good | {"images": ["A" * 9000]},
        r"\[x can't be read": good | {"images": ["file://[x"]},
        "the part .*video": {"messages": [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}, REPLY]},
    }


def test_a_bad_image_is_refused_with_its_line_or_skipped(read, tmp_path, capsys):
    good, bad = chat(tmp_path, (8, 8)), bad_records(tmp_path)

    for words, record in bad.items():
        with pytest.raises(UserError, match=f"train.jsonl, line 2: .*{words}"):
            read([good, record])
    for record in (good | {"videos": ["a.mp4"]}, {"input_ids": [1, VIDEO_TOKEN]}):
        with pytest.raises(UserError, match=r"line 1: .*video"):
            read([record], "data.bad_rows=skip")
    assert len(read([*bad.values(), good], "data.bad_rows=skip").rows.spans.length) == 1
    assert f"Skipped {len(bad)} bad records" in "".join(capsys.readouterr())
    picture(tmp_path / "absent.png", 8, 8)
    assert len(read([*bad.values(), good], "data.bad_rows=skip").rows.spans.length) == 2


def test_a_model_for_text_refuses_an_image_part(tmp_path):
    record = {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}, REPLY]}
    config = tiny_config(tmp_path, [record], model=save_reference_model(tmp_path / "model", TINY))
    save_description(tmp_path / "words", "qwen3_vl")

    with pytest.raises(UserError, match="line 1: a message has a part of the type image"):
        inspect(config, f"model.tokenizer={tmp_path}/words")


def test_to_qwen3_5_an_image_token_is_text_unless_the_data_has_images(read, tmp_path):
    text = {"input_ids": [1, IMAGE_TOKEN, 2]}

    assert read([text], family="qwen3_5").rows.labels == 2
    with pytest.raises(UserError, match=r"no image in 1 record .* line 1"):
        read([text, chat(tmp_path, (8, 8))], family="qwen3_5")
    assert len(read([text, chat(tmp_path, (8, 8))], "data.bad_rows=skip", family="qwen3_5").rows.spans.length) == 1


@pytest.mark.parametrize("edge", [10, 18, 24, 31])
def test_tiles_are_those_that_the_processor_cuts(edge, models):
    source = open_source(ModelConfig(path=str(models["idefics3"])))
    ours = ImageProcessor.of(source.fields, source.folder, size := {"size": {"longest_edge": edge}})
    theirs = reference_libraries()[1].Idefics3ImageProcessorPil.from_pretrained(source.folder, **size)

    for width, height in np.random.default_rng(edge).integers(4, 120, (40, 2)).tolist():
        cut = theirs([Image.new("RGB", (width, height))], return_row_col_info=True)
        text = ours.text(width, height, "<image>")
        assert len(ours.views(width, height)) == len(cut["pixel_values"][0])
        assert (text.count("_col_1>"), text.count("<row_1_")) == (cut["rows"][0][0], cut["cols"][0][0])


def test_only_a_lone_completion_may_have_an_image_and_is_cut_before_it(read, tmp_path):
    images, reply = [picture(tmp_path / "a.png", 12, 12)], [5, 6, *[IMAGE_TOKEN] * 9, 7]
    pair = {"prompt_ids": [1, 2], "chosen_ids": reply, "rejected_ids": [3], "images": images}
    rollout = {"prompt_ids": [1, 2], "completion_ids": [reply], "advantages": [1], "images": images}

    with pytest.raises(UserError, match="line 1: one of several completions has image tokens"):
        read([pair], "objective.type=dpo")
    for seq_len, length in ((14, 14), (13, 13), (12, 4)):
        assert read(
            [rollout], "objective.type=grpo", "data.overlong=cut", f"data.seq_len={seq_len}"
        ).rows.spans.length.tolist() == [length]


def test_images_with_no_place_go_before_the_question_and_a_part_may_say_where_in_any_way(read, tmp_path):
    path = picture(tmp_path / "a.png", 8, 8)
    encoded = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(Path(path).read_bytes()).decode()}

    def digest(content, **columns):
        return read([{"messages": [{"role": "user", "content": content}, REPLY]} | columns]).rows.digest()

    want = digest("<image>What?", images=[path])
    assert digest("What?", images=[path]) == want
    for part in ({"type": "image_url", "value": path}, {"type": "image", "source": encoded}):
        assert digest([part, {"type": "text", "value": "What?"}]) == want


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_an_image_marker_that_a_model_wrote_is_text(read, models, family, tmp_path):
    asked, images = [{"role": "user", "content": "<image>Draw it."}], [picture(tmp_path / "a.png", 8, 8)]
    group = {"prompt": asked, "completions": ["<image>", [REPLY | {"content": "<image>"}]], "rewards": [0, 1]}

    rows = read([group | {"images": images}], "objective.type=grpo", family=family).rows

    targets = rows.batch(np.array(0)).targets
    said = find_tokenizer(ModelConfig(path=str(models[family])), models[family]).decode(targets[targets >= 0].tolist())
    assert said == "<image><eot> <image><eot>" and IMAGE_TOKEN not in targets
    sampled = {"prompt_ids": [1, 2], "completion_ids": [[IMAGE_TOKEN], [VIDEO_TOKEN]], "rewards": [0, 1]}
    assert read([sampled], "objective.type=grpo").rows.labels == 2


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_an_image_of_16_bits_is_the_picture_that_8_give(read, suffix, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)

    def pixels(values):
        Image.fromarray(values).save(path := tmp_path / f"{values.dtype}.{suffix}")
        return first_row(read([{"input_ids": [*[IMAGE_TOKEN] * 4, 5], "images": [str(path)]}]))[1]

    np.testing.assert_array_equal(pixels(grey.astype(np.uint16) * 257), pixels(grey))


def test_an_image_that_would_be_blank_is_refused(read, tmp_path):
    ink = np.zeros((8, 8, 4), np.uint8)
    ink[2:4, :, 3] = 255
    for name, values, words in (("a.png", ink, "only in its transparency"), ("a.tiff", ink[..., 3] / 255, "32 bits")):
        Image.fromarray(values).save(tmp_path / name)
        with pytest.raises(UserError, match=words):
            read([{"input_ids": [*[IMAGE_TOKEN] * 4, 5], "images": [name]}])


def test_the_cache_holds_no_pixels_and_notices_a_changed_image(read, tmp_path):
    record = chat(tmp_path, (300, 200))
    before = read([record])
    assert read([record]).rows.corpus.folder == before.rows.corpus.folder
    assert sum(file.stat().st_size for file in before.rows.corpus.folder.iterdir()) < 2000

    picture(record["images"][0], 200, 300)

    after = read([record])
    assert after.rows.digest() != before.rows.digest() and after.views["rows"] == before.views["columns"]
    with pytest.raises(UserError, match=r"300x200\.png has changed"):
        first_row(before)


@pytest.mark.parametrize(("policy", "lengths"), [("auto", [6]), ("split", [6, 10]), ("drop", [])])
def test_an_image_is_never_cut_in_two(policy, lengths, read, tmp_path):
    small, large = picture(tmp_path / "small.png", 8, 8), picture(tmp_path / "large.png", 12, 12)
    long = {"input_ids": [1, *[IMAGE_TOKEN] * 4, 2, *[IMAGE_TOKEN] * 9, 3, 4], "images": [small, large]}
    too_large = {"input_ids": [*[IMAGE_TOKEN] * 16, 5], "images": [picture(tmp_path / "huge.png", 16, 16)]}

    images = read([long, too_large, {"input_ids": [1, 2]}], "data.seq_len=10", f"data.overlong={policy}")

    assert images.rows.spans.length.tolist() == [*lengths, 2] and images.rows.overlong.dropped == 1 + (policy == "drop")


def test_only_the_images_that_reach_into_a_hosts_slots_are_decoded(read, tmp_path, monkeypatch):
    images, decoded, original = read([chat(tmp_path, (8, 8), (12, 12), (16, 16))]), [], image_rows.read_pixels
    whole = images.pixels(np.array([0]), range(32), 48)
    monkeypatch.setattr(image_rows, "read_pixels", lambda *given: decoded.append(given[1]["width"]) or original(*given))

    np.testing.assert_array_equal(images.pixels(np.array([0]), range(6, 13), 48), whole[:, 6:13])

    assert decoded == [12]


def test_settings_of_the_processor_are_checked(read, tmp_path):
    records = [chat(tmp_path, (40, 40))]

    assert read(records, "data.image_processor.max_pixels=64").tokens_by_row.tolist() == [4]
    for override, words in (
        ("sizes=3", "Did you mean size"),
        ("patch_size=3", "needs 2"),
        ("size.longest_edge=0", "whole"),
        ("resample=bicubic", "resample"),
        ("image_std=0", "image_std"),
        ("image_mean=[0.5,0.5]", "image_mean"),
        ("do_center_crop=true", "its settings"),
    ):
        with pytest.raises(UserError, match=words):
            read(records, f"data.image_processor.{override}", "data.bad_rows=skip")


def test_inspect_shows_each_images_size_and_tokens(models, tmp_path, capsys):
    data = {"train": write_jsonl(tmp_path / "train.jsonl", [chat(tmp_path, (40, 24))]), "seq_len": 99}

    inspect({"output_dir": "unused", "model": {"path": models["idefics3"]}, "data": data})

    assert "40x24.png: 40 × 24 pixels, 20 tokens (5 views of 2 rows × 2 columns)" in " ".join(
        capsys.readouterr().out.split()
    )
