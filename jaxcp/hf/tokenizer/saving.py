"""The saved model's tokenizer: the source's files, with what the run has changed written wherever a reader looks."""

from pathlib import Path
from typing import Any

from jaxcp.hf.hub import NAMED_TEMPLATES, read_json, write_json
from jaxcp.hf.tokenizer.tokenizer import Templates, Tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path, end_of_turn: int | None, least_length: int | None) -> None:
    """`end_of_turn` becomes its EOS, and `model_max_length` is raised to `least_length`."""
    tokenizer.save_vocabulary(folder)
    path = folder / "tokenizer_config.json"
    before = read_json(path) if path.exists() else {}
    settings = dict(before)
    if tokenizer.new_tokens:
        _list_added_tokens(folder, settings)
    if tokenizer.template is not None:
        _replace_templates(folder, tokenizer.template, settings)
    if end_of_turn is not None and end_of_turn != tokenizer.special_ids()["eos_token_id"]:
        settings["eos_token"] = tokenizer.token(end_of_turn)
        _update_if_there(folder / "special_tokens_map.json", {"eos_token": settings["eos_token"]})
    if least_length and isinstance(length := settings.get("model_max_length"), int) and length < least_length:
        settings["model_max_length"] = least_length
    if settings != before:
        write_json(path, settings)


def _list_added_tokens(folder: Path, settings: dict[str, Any]) -> None:
    """Some readers take them from these older places, and not from tokenizer.json."""
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    _update_if_there(folder / "added_tokens.json", {token["content"]: token["id"] for token in added})
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}


def _replace_templates(folder: Path, templates: Templates, settings: dict[str, Any]) -> None:
    """The other named templates stay. One for tools would be chosen over the template that was trained on."""
    own = settings.pop("chat_template", None)
    named = {entry["name"]: entry["template"] for entry in own} if isinstance(own, list) else {}
    named.pop("tool_use", None)
    for stale in ("chat_template.json", f"{NAMED_TEMPLATES}/tool_use.jinja"):
        (folder / stale).unlink(missing_ok=True)
    for name, text in (named | ({"default": templates} if isinstance(templates, str) else templates)).items():
        path = folder / ("chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _update_if_there(path: Path, changes: dict[str, Any]) -> None:
    if path.exists():
        write_json(path, read_json(path) | changes)
