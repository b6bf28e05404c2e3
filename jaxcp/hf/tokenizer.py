"""Tokenizers: a Hugging Face one, or the built-in `bytes`. `transformers` is imported only when there is text."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxcp.config.schema import ModelConfig
from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import DESCRIPTION_FILES, TOKENIZER_FILES, locate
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
            digest.update(file.name.encode() + file.read_bytes())
        return digest.hexdigest()

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The tokenizer's own special tokens, then one EOS unless the text ends in one."""
        eos = self._loaded.eos_token_id
        if eos is None:
            raise UserError(f"The tokenizer of {self.name} has no eos_token. Set model.tokenizer to one that has.")
        encoded = self._loaded(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return [ids if ids[-1:] == [eos] else [*ids, eos] for ids in encoded]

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
