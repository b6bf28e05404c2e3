"""Tokenizers: a Hugging Face one, or the built-in `bytes`. `transformers` is imported only when there is text."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxcp.config.schema import DataConfig, ModelConfig
from jaxcp.errors import SettingError, UserError, brief, one_line
from jaxcp.hf.hub import DESCRIPTION_FILES, TOKENIZER_FILES, copy_files, locate, present, read_json
from jaxcp.hf.imports import from_transformers
from jaxcp.hf.tokenizer.long_text import PIECE, encode_in_pieces
from jaxcp.hf.tokenizer.template_preamble import NOW, with_preamble
from jaxcp.runtime.buckets.addresses import as_address
from jaxcp.runtime.buckets.objects import download

_BYTES_EOS = "<eos>"
_LEAD = "\0"  # a character that joins no other in a token
_TAIL = 16  # tokens of white space that may follow a text's own EOS
PROMPT_END = 64  # tokens, which hold all of a generation prompt

Templates = str | dict[str, str]  # one chat template, or several by name


@dataclass(frozen=True)
class Tokenizer:
    name: str
    folder: Path | None  # None for `bytes`
    template: Templates | None = None  # in place of its own
    new_tokens: tuple[str, ...] = ()  # `model.add_tokens`
    date: str | None = None  # that a template prints, such as 2026-03-01; None is today
    options: tuple[tuple[str, Any], ...] = ()  # for the template

    def fingerprint(self) -> str:
        """A digest of everything that decides the tokens."""
        settings = version("transformers"), version("tokenizers"), self.template, self.new_tokens, *self.options
        digest = hashlib.sha256(repr(settings).encode())
        is_dated = NOW in repr(self.template)
        for file in self._files((*TOKENIZER_FILES, "config.json")):  # config.json may choose the tokenizer's class
            try:
                digest.update(file.name.encode() + (content := file.read_bytes()))
            except OSError as error:
                raise UserError(f"Can't read {file}: {error.strerror}.") from None
            is_dated |= NOW.encode() in content
        return digest.hexdigest() + f"{self._now:%F}" * is_dated

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """With the tokenizer's own special tokens and one EOS, except where the text has them already."""
        call = partial(self._call, offsets=False)
        short = iter(call([text for text in texts if len(text) <= PIECE]))
        tokens = (
            next(short) if len(text) <= PIECE else encode_in_pieces(text, call, self._with_offsets) for text in texts
        )
        return [self.frame(found[:, 0])[1] for found in tokens]

    def locate(self, texts: list[str], follow: bool = False) -> list[tuple[np.ndarray, Callable[[int], Any]]]:
        """For each text its ids, with nothing added, and a function that gives a token's range of characters.

        Texts that `follow` others don't get the space that some tokenizers put before a text.
        """
        if follow and (skipped := self._tokens_of_a_lead):
            led = self.locate([_LEAD + text for text in texts])
            return [(ids[skipped:], lambda n, chars=chars: np.array(chars(n + skipped)) - 1) for ids, chars in led]  # type: ignore[misc]
        if not self._loaded.is_fast:
            raise UserError(f"The tokenizer of {self.name} can't tell where replies are: it needs a tokenizer.json.")

        def of_long(text: str) -> tuple[np.ndarray, Callable[[int], Any]]:
            tokens = encode_in_pieces(text, partial(self._call, offsets=True), self._with_offsets)
            return tokens[:, 0], tokens[:, 1:].__getitem__

        found = self._backend.encode_batch([text for text in texts if len(text) <= PIECE], add_special_tokens=False)
        short = ((np.array(row.ids, np.int32), row.token_to_chars) for row in found)
        return [next(short) if len(text) <= PIECE else of_long(text) for text in texts]

    def frame(self, ids: np.ndarray) -> tuple[int, np.ndarray]:
        """`ids` as `encode` would give them, and how many tokens that puts before them."""
        before, after, eos = self._frame
        if np.array_equal(ids[: len(before)], before):
            before = before[:0]
        if self._ends_with(eos, ids):
            return len(before), np.concatenate([before, ids])
        framed = np.concatenate([before, ids, after])
        return len(before), framed if len(framed) and framed[-1] == eos else np.append(framed, eos)

    def _ends_with(self, eos: np.int32, ids: np.ndarray) -> bool:
        """White space may follow it."""
        tail = ids[-_TAIL:].tolist()[::-1]
        return int(eos) in tail and not self.decode(tail[: tail.index(eos)]).strip()

    def decode(self, ids: list[int], special: bool = True) -> str:
        return self._loaded.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool, options: dict[str, Any]) -> str:
        """Jinja's sandbox runs the template, as in transformers."""
        if self.template is None and self._loaded.chat_template is None:
            raise SettingError(
                f"a conversation needs a chat template, and {self.name} has none. Set data.chat_template to a Jinja "
                "file, or to a model that has one."
            )
        if "chat_template" in (options := dict(self.options) | options):
            raise UserError("chat_template_kwargs names a chat_template. Set data.chat_template instead.")
        template = self.template
        if isinstance(template, dict):  # as transformers chooses among a tokenizer's own
            template = template["tool_use" if tools is not None and "tool_use" in template else "default"]
        try:
            template = with_preamble(self._loaded.get_chat_template(template, tools), messages, self._now)
            return self._loaded.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=prompt, tokenize=False, **options
            )
        except Exception as error:  # a template raises whatever its expressions do
            raise UserError(
                f"the chat template can't render this conversation ({one_line(error)}). Change the record, or set "
                "data.chat_template to a template that takes it."
            ) from None

    def response_template(self, model_type: str | None = None) -> dict[str, Any] | None:
        """Its own, or else the one that `transformers` has for this family."""
        if model_type is None:
            return getattr(self._loaded, "response_template", None)
        find = from_transformers("get_response_template", "transformers.cli.serving.utils")
        return find(self._loaded, SimpleNamespace(model_type=model_type))

    def read_reply(
        self, ids: list[int], prompt: list[int], template: dict[str, Any] | None, tools: list[Any] | None = None
    ) -> dict[str, Any]:
        """As a message. As in TRL, one that doesn't follow the response `template` is plain text."""
        with suppress(ValueError, TypeError, KeyError):
            message = template and self._loaded.parse_response(ids, template, prefix=prompt[-PROMPT_END:], tools=tools)
            if message:
                for call in (each["function"] for each in message.get("tool_calls", ())):
                    call["name"], call["arguments"] = call["name"] + "", call.get("arguments") or {}
                return message | {"content": (message.get("content") or "").removesuffix(self.eos_token())}
        return {"role": "assistant", "content": self.decode(ids, special=False)}

    def added_tokens(self) -> list[str]:
        """Those that text can spell."""
        return [] if self._loaded.split_special_tokens else list(self._loaded.get_added_vocab())

    def token_id(self, token: str) -> int | None:
        return self._added.get(token)

    def eos_token(self) -> str:
        return self.token(int(self._frame[2]))

    def token(self, number: int) -> str:
        return self._loaded.convert_ids_to_tokens(number)

    def ids_of_added(self) -> list[int]:
        return sorted(set(self._loaded.convert_tokens_to_ids(list(self.new_tokens))))

    def may_have_template(self) -> bool:
        """Told without loading the tokenizer, which takes seconds."""
        settings = self._files(("tokenizer_config.json",))
        in_settings = any(b'"chat_template"' in file.read_bytes() for file in settings)
        return bool(self.template or in_settings or self._files(("chat_template.*",)))

    def special_ids(self) -> dict[str, int | None]:
        return {"bos_token_id": self._loaded.bos_token_id, "eos_token_id": self._loaded.eos_token_id}

    def reads_like(self, other: "Tokenizer") -> bool:
        probe = "In 2048, naïve  code:\n\tprint('it's 3.14159')"
        return self._loaded(probe)["input_ids"] == other._loaded(probe)["input_ids"]

    @cached_property
    def _added(self) -> dict[str, int]:
        eos = self._loaded.eos_token_id
        return self._loaded.get_added_vocab() | ({} if eos is None else {self.token(eos): eos})

    @cached_property
    def _now(self) -> datetime:
        return datetime.fromisoformat(self.date or f"{datetime.now():%F}")

    @cached_property
    def _tokens_of_a_lead(self) -> int:
        """0 if a text's first word has the tokens that it has anywhere."""
        lead, word, both = (ids.tolist() for ids, _ in self.locate([_LEAD, "a", f"{_LEAD}a"]))
        return 0 if both == lead + word else len(lead)

    @cached_property
    def _frame(self) -> tuple[np.ndarray, np.ndarray, np.int32]:
        """The tokens that go before and after any text, and EOS."""
        if self._loaded.eos_token_id is None:
            raise UserError(f"The tokenizer of {self.name} has no eos_token. Set model.tokenizer to one that has.")
        sample = self._loaded("a", return_special_tokens_mask=True)
        ids, added = np.array(sample["input_ids"], np.int32), np.array(sample["special_tokens_mask"], bool)
        first = int(added.argmin())
        return ids[:first], ids[first:][added[first:]], np.int32(self._loaded.eos_token_id)

    def _call(self, texts: list[str], offsets: bool) -> list[np.ndarray]:
        """For each text [token, 1]: the ids; or with `offsets` [token, 3]."""
        if not self._loaded.is_fast:
            return [np.array(self._loaded.encode(text, add_special_tokens=False), np.int32)[:, None] for text in texts]
        if not offsets:
            found = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(row.ids, np.int32)[:, None] for row in found]
        found = self._backend.encode_batch(texts, add_special_tokens=False)
        bounds = (np.fromiter(chain.from_iterable(row.offsets), np.int32).reshape(-1, 2) for row in found)
        return [np.column_stack([np.array(row.ids, np.int32), both]) for row, both in zip(found, bounds, strict=True)]

    @property
    def _with_offsets(self) -> Callable[[list[str]], list[np.ndarray]] | None:
        return partial(self._call, offsets=True) if self._loaded.is_fast else None

    @cached_property
    def _backend(self) -> Any:
        """Called directly, it skips offsets that aren't needed. A call through transformers first sets it up."""
        self._loaded("a")
        return self._loaded.backend_tokenizer

    def save_vocabulary(self, folder: Path) -> None:
        """Its own files, with `new_tokens`. `jaxcp.hf.tokenizer.saving` adds the rest of what a run has changed."""
        if self.folder is None:
            self._loaded.save_pretrained(folder)
            return
        copy_files(self.folder, folder, TOKENIZER_FILES)
        if self.new_tokens:
            self._backend.save(str(folder / "tokenizer.json"))

    def _files(self, names: tuple[str, ...]) -> list[Path]:
        return [] if self.folder is None else [self.folder / name for name in present(self.folder, names)]

    @cached_property
    def _loaded(self) -> Any:
        auto, added_token = from_transformers("AutoTokenizer"), from_transformers("AddedToken")
        try:
            loaded = auto.from_pretrained(self.folder, trust_remote_code=False) if self.folder else _bytes_tokenizer()
        except Exception as error:  # tokenizers raises a bare Exception for a damaged file
            raise SettingError(f"Can't load the tokenizer of {self.name}: {one_line(error)}") from None
        if loaded.chat_template is None and self._files(("chat_template.json",)) and self.folder:  # a processor's
            loaded.chat_template = read_json(self.folder / "chat_template.json").get("chat_template")
        if self.new_tokens and not loaded.is_fast:
            raise SettingError(f"model.add_tokens needs a tokenizer.json, and {self.name} has none.")
        # They are not special, so that a server which skips special tokens still shows them.
        known = loaded.get_added_vocab()
        loaded.add_tokens([added_token(token, normalized=False) for token in self.new_tokens if token not in known])
        return loaded


def find_tokenizer(config: ModelConfig, model_folder: Path | None, data: DataConfig | None = None) -> Tokenizer | None:
    """None where none is named and the model has none: tokenized data needs none."""
    template = _find_template(data.chat_template) if data and data.chat_template else None
    options = tuple(data.chat_template_kwargs.items()) if data else ()
    settings = template, tuple(config.add_tokens), data.date if data else None, options
    if config.tokenizer == "bytes":
        return Tokenizer("bytes", None, *settings)
    name, folder = config.path, model_folder
    if config.tokenizer not in (None, config.path):
        name, folder = config.tokenizer, locate("model.tokenizer", str(config.tokenizer), DESCRIPTION_FILES)
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    if name is not None and folder is not None and present(folder, vocabularies):
        return Tokenizer(name, folder, *settings)
    if config.tokenizer is not None:
        raise UserError(f"model.tokenizer is {brief(name)}, which has none of {', '.join(vocabularies)}.")
    return None


def _find_template(given: str) -> Templates:
    """Jinja as it stands, a file of it, or the template of a model."""
    if "{%" in given or "{{" in given:
        return given
    address = as_address("data.chat_template", given)
    path = download("data.chat_template", address, DESCRIPTION_FILES) if address else os.path.expanduser(given)
    if os.path.isfile(path) or given.lower().endswith((".jinja", ".j2")):
        try:
            template: Any = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Can't read data.chat_template: {one_line(error)}.") from None
    else:
        template = Tokenizer(given, locate("data.chat_template", given, DESCRIPTION_FILES))._loaded.chat_template
    default = template.get("default") if isinstance(template, dict) else template
    if not isinstance(default, str) or "messages" not in default or given.lower().endswith(".json"):
        raise UserError(f"data.chat_template is {brief(given)}, which is not a Jinja template over `messages`.")
    return template


def _bytes_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is EOS."""
    import tokenizers

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    fast = from_transformers("PreTrainedTokenizerFast")
    return fast(tokenizer_object=backend, eos_token=_BYTES_EOS, split_special_tokens=True)
