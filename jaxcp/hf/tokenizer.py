"""Tokenizers: a Hugging Face one, or the built-in `bytes`. `transformers` is imported only when there is text."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.config.schema import ModelConfig
from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import DESCRIPTION_FILES, TOKENIZER_FILES, locate
from jaxcp.hf.long_text import PIECE, encode_in_pieces
from jaxcp.hf.source import ModelSource

_BYTES_EOS = "<eos>"


@dataclass(frozen=True)
class Tokenizer:
    name: str
    folder: Path | None  # None for `bytes`

    def fingerprint(self) -> str:
        """A digest of everything that decides the tokens."""
        digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
        for file in self._files((*TOKENIZER_FILES, "config.json")):  # config.json may choose the tokenizer's class
            try:
                digest.update(file.name.encode() + file.read_bytes())
            except OSError as error:
                raise UserError(f"Can't read {file}: {error.strerror}.") from None
        return digest.hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The tokenizer's own special tokens, then one EOS unless the text ends in one."""
        eos = self._loaded.eos_token_id
        if eos is None:
            raise UserError(f"The tokenizer of {self.name} has no eos_token. Set model.tokenizer to one that has.")
        short = iter(self._call([text for text in texts if len(text) <= PIECE], special=True))
        encoded = [np.array(next(short), np.int32) if len(text) <= PIECE else self._encode_long(text) for text in texts]
        return [ids if len(ids) and ids[-1] == eos else np.append(ids, np.int32(eos)) for ids in encoded]

    def special_ids(self) -> dict[str, int | None]:
        return {"bos_token_id": self._loaded.bos_token_id, "eos_token_id": self._loaded.eos_token_id}

    def reads_like(self, other: "Tokenizer") -> bool:
        probe = ["In 2048, naïve  code:\n\tprint('it's 3.14159')"]
        return self._call(probe, special=True) == other._call(probe, special=True)

    def _encode_long(self, text: str) -> np.ndarray:
        frame = self._loaded("a", return_special_tokens_mask=True)  # shows which tokens go before and after any text
        ids, added = np.array(frame["input_ids"], np.int32), np.array(frame["special_tokens_mask"], bool)
        first = int(added.argmin())
        body = encode_in_pieces(text, lambda pieces: self._call(pieces, special=False))
        return np.concatenate([ids[:first], body, ids[first:][added[first:]]])

    def _call(self, texts: list[str], special: bool) -> list[list[int]]:
        if not texts:
            return []
        return self._loaded(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)["input_ids"]

    def save(self, folder: Path) -> None:
        if self.folder is None:
            self._loaded.save_pretrained(folder)
        for file in self._files(TOKENIZER_FILES):
            shutil.copyfile(file, folder / file.name)

    def _files(self, names: tuple[str, ...]) -> list[Path]:
        return [] if self.folder is None else [self.folder / name for name in names if (self.folder / name).is_file()]

    @cached_property
    def _loaded(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it advises installing PyTorch
        if self.folder is None:
            return _bytes_tokenizer()
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises a bare Exception for a damaged file
            raise UserError(f"Can't load the tokenizer of {self.name}: {one_line(error)}") from None


def find_tokenizer(config: ModelConfig, source: ModelSource) -> Tokenizer | None:
    """None where none is named and the model has none: tokenized data needs none."""
    if config.tokenizer == "bytes":
        return Tokenizer("bytes", None)
    name, folder = source.name, source.folder
    if config.tokenizer is not None:
        name, folder = config.tokenizer, locate("model.tokenizer", config.tokenizer, DESCRIPTION_FILES)
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    if name is not None and folder is not None and any((folder / file).is_file() for file in vocabularies):
        return Tokenizer(name, folder)
    if config.tokenizer is not None:
        raise UserError(f"model.tokenizer is {brief(name)}, which has none of {', '.join(vocabularies)}.")
    return None


def _bytes_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is EOS."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_BYTES_EOS, split_special_tokens=True)
