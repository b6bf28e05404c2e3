"""Finding a model's files: in a folder, in a bucket, or on the Hugging Face hub."""

import json
import os
import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jaxcp.errors import UserError, brief, one_line
from jaxcp.runtime.buckets.addresses import as_address
from jaxcp.runtime.buckets.objects import download

NAMED_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES}/*.jinja",
)
PASSED_ON = (
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
DESCRIPTION_FILES = ("config.json", *PASSED_ON, *TOKENIZER_FILES)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
IS_WEIGHT_FILE = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
IN_NF4 = "base_in_nf4.json"  # beside an adapter: the tensors of its base that were rounded
ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def locate(key: str, name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
    """The folder that config key `key` calls `name`. From the hub or a bucket, `files` are downloaded to a cache."""
    address = as_address(key, name)
    folder = download(key, address, files) if address else Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if not os.access(folder, os.R_OK | os.X_OK):
            raise UserError(f"{key} is {brief(name)}, a folder that you have no permission to read.")
        if revision not in (None, "main"):
            raise UserError(
                f"{key} is the folder {brief(name)}, which has no revision {brief(revision)}. Leave that out."
            )
        return folder
    if os.path.exists(folder) or not _HUB_NAME.fullmatch(name):
        raise UserError(f"{key} is {brief(name)}, which is not a folder. Give a model's folder, or its hub name.")

    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's have no common base
        raise UserError(
            f"{key} is {brief(name)}, which is not a folder here, and the Hugging Face hub did not give it. "
            f"Check the name; a gated model needs `hf auth login`. The hub said: {one_line(error)}"
        ) from None


def present(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The folder's files of these names, relative to it."""
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return [file.relative_to(folder) for file in found if file.is_file()]


def copy_files(source: Path, target: Path, patterns: tuple[str, ...]) -> None:
    for name in present(source, patterns):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. A model's folder needs this file.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {one_line(error)}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds {brief(content)}. It must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Inner keys keep their order, since of an adapter's patterns the first that matches counts."""
    path.write_text(json.dumps(dict(sorted(content.items())), indent=2) + "\n", encoding="utf-8")
