import numpy as np
import pytest
import tokenizers
import transformers

from jaxcp import UserError
from jaxcp.config.schema import ModelConfig
from jaxcp.data.files.manual import manual_topics
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer.long_text import PIECE, encode_in_pieces
from jaxcp.hf.tokenizer.tokenizer import find_tokenizer
from tests.chats import save_tokenizer
from tests.support import TINY


def find(name):
    config = ModelConfig(config=TINY, tokenizer=name and str(name))
    return find_tokenizer(config, open_source(config).folder)


def encode(tokenizer, *texts):
    return [ids.tolist() for ids in tokenizer.encode(list(texts))]


def save_word_tokenizer(folder, words):
    """One that writes BOS itself, and whose pad token is its EOS."""
    vocabulary = {word: n for n, word in enumerate(["<s>", "</s>", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(2)  # a limit left in the file must not cut documents
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def test_text_gets_the_tokenizers_own_special_tokens_and_one_eos(tmp_path):
    tokenizer = find(save_word_tokenizer(tmp_path, ["a", "b"]))
    assert encode(tokenizer, "a b a", "a b</s>", "") == [[0, 2, 3, 2, 1], [0, 2, 3, 1], [0, 1]]


def test_text_that_has_its_bos_or_its_eos_and_a_line_break_gets_no_second(tmp_path):
    tokenizer = find(save_tokenizer(tmp_path))
    for text, want in (("<s>a", "<s>a</s>"), ("a</s>\n", "<s>a</s>\n"), ("a</s>b", "<s>a</s>b</s>")):
        assert tokenizer.decode(encode(tokenizer, text)[0]) == want


def test_a_long_text_gets_the_same_special_tokens(tmp_path):
    tokenizer = find(save_word_tokenizer(tmp_path, ["a", "b"]))
    assert encode(tokenizer, "a b " * PIECE, "b") == [[0, *[2, 3] * PIECE, 1], [0, 3, 1]]


@pytest.mark.parametrize("style", ["words", "no words, and a space put in front"])
@pytest.mark.parametrize("spaces", [True, False])
def test_a_text_has_the_same_tokens_in_pieces_as_whole(style, spaces):
    text = "".join(manual_topics("python-manual:eval"))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    parts = tokenizers.pre_tokenizers
    backend.pre_tokenizer = (
        parts.ByteLevel() if style == "words" else parts.Metaspace(prepend_scheme="first", split=False)
    )
    backend.train_from_iterator(text.split("\n\n"), tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False))
    sizes, text = [], text if spaces else "".join(text.split()) + "ab" * 4000

    def plain(texts):
        sizes.extend(map(len, texts))
        return [np.column_stack([found.ids, found.offsets]) for found in backend.encode_batch(texts)]

    in_pieces = encode_in_pieces(text, plain, plain, piece=700)

    assert max(sizes) < len(text) / 5
    assert in_pieces.tolist() == plain([text])[0].tolist()


def test_another_vocabulary_has_another_fingerprint(tmp_path):
    before = find(save_word_tokenizer(tmp_path, ["a", "b"])).fingerprint()
    assert find(save_word_tokenizer(tmp_path, ["b", "a"])).fingerprint() != before


def test_bytes_are_utf8_and_transformers_loads_them_back(tmp_path):
    text = "é <eos>\n<0x41>"
    find("bytes").save_vocabulary(tmp_path)

    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)

    assert encode(find("bytes"), text) == encode(find(tmp_path), text) == [[*text.encode(), 256]]
    assert loaded.decode(loaded(text)["input_ids"]) == text


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    assert find(None) is None
    with pytest.raises(UserError, match=r"model\.tokenizer.*tokenizer\.json"):
        find(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="Can't load the tokenizer"):
        find(tmp_path).encode(["a"])
