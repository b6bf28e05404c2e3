"""Rollouts that are given as text are trained as they were sampled."""

import numpy as np
import pytest
import tokenizers
import transformers

from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.chats import CHATML, QWEN, said, save_tokenizer
from tests.completions import rows_of

THINKING = "{% set thinks = true %}" + QWEN
ASKED = "<|start|>user\n?<|eot|>\n<|start|>assistant\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def texts(folder, tmp_path):
    def of(template, prompt, *completions, tokenizer=None, **columns):
        """The prompt, and then each completion."""
        tokenizer = tokenizer or Tokenizer("test", folder, template)
        group = {"prompt": prompt, "completions": completions, "advantages": 1} | columns
        rows = rows_of(tmp_path, [group], "objective.type=grpo data.seq_len=100000", tokenizer)
        prompt, *others = (x.tolist() for x in np.split(rows.corpus.tokens()[:, 0], rows.fitting.trees.starts[1:-1]))
        return [tokenizer.decode(ids) for ids in (prompt + others[0][:1], *(ids[1:] for ids in others))]

    return of


@pytest.mark.parametrize(
    ("sampled", "reason", "trained"),
    [
        (" So.</think> Four. \n", "stop", " So.</think> Four. \n<|eot|>"),
        ("Still thinking", None, "Still thinking<|eot|>"),
        ("Still thinking", "length", "Still thinking"),
        ("Still thinking", {"type": "length"}, "Still thinking"),
        ("Four.<|eot|>\n", "stop", "Four.<|eot|>"),
        ("Four.</s>", "stop", "Four.</s>"),
        ("", "stop", "<|eot|>"),
        ([{"role": "assistant", "content": "Still thinking"}], "length", "Still thinking"),
    ],
)
def test_a_string_follows_the_generation_prompt_unchanged(texts, sampled, reason, trained):
    found = texts(THINKING, said("?"), sampled, "x", finish_reason=[reason, "stop"])
    assert found == [ASKED + "<think>\n", trained, "x<|eot|>"]


def test_a_message_that_was_cut_off_ends_with_the_models_last_words(texts):
    template = CHATML.replace("{% generation %}", "{% generation %}({{ m.thinking }})")
    thinking = {"role": "assistant", "content": "", "thinking": "So"}
    assert texts(template, said("?"), [thinking], [thinking | {"content": "4"}], finish_reasons="length")[1:] == [
        "(So",
        "(So)4",
    ]


def test_a_plain_prompt_keeps_its_own_tokens(texts):
    assert texts(None, "Ok? ", "yes", "no", finish_reason=["stop", "length"]) == ["<s>Ok? ", "yes</s>", "no"]


def test_a_tokenizer_puts_no_space_before_a_completion(texts, tmp_path):
    words = ["<0x00>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    model = tokenizers.models.BPE(
        {word: n for n, word in enumerate(words)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "t")
    assert texts(None, "a", "b", " b", tokenizer=Tokenizer("test", tmp_path / "t")) == ["▁a", "b</s>", "▁b</s>"]


@pytest.mark.parametrize("as_messages", [False, True])
def test_the_prompt_is_rendered_a_few_times_however_many_completions_follow(texts, as_messages, monkeypatch):
    prompt, rendered, render = said(*["word " * 200] * 21), [], Tokenizer.render
    monkeypatch.setattr(Tokenizer, "render", lambda *given: rendered.append(len(text := render(*given))) or text)
    completions = [said("", str(n))[1:] if as_messages else str(n) for n in range(50)]

    asked, *found = texts(CHATML, prompt, *completions)

    assert found == [f"{n}<|eot|>" for n in range(50)] and asked.count("word") == 200 * 21
    assert np.count_nonzero(np.array(rendered) > 1000) <= 5
