"""Prints docs/config.md from the schema. `make docs` runs it, and a test holds the page to it."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxcp.config.parse import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from jaxcp.config.schema import SECTIONS, Config, LoraConfig, Source
from jaxcp.config.trainer_keys import FOREIGN, RENAMED, WITH_USE_PEFT, WITHOUT_EFFECT

INTRODUCTION = f"""# Config

<!-- Made by `make docs` from jaxcp/config/. Edit the schema, not this page. -->

`CONFIG` is a YAML file or the name of a preset (`demo`). Each `key=value` after it sets one key, and the value is YAML:
`mesh.cp=4 train.learning_rate=1e-4 'data.train=[a.jsonl, b.jsonl]'`. Relative paths start from the working directory.

All mistakes are reported together. An unknown key is refused, and so is a file of more than {MAX_CHARACTERS:,}
characters, {MAX_VALUES:,} values or {MAX_DEPTH} levels. Under `train`, names and defaults are those of
`TrainingArguments`, except that there is no default batch size and `logging_steps` is 1.
"""
PASTED = """
## Pasted keys

Keys of `TrainingArguments` and of TRL's `sft`, `dpo` and `grpo` scripts may stand under `train`, or at the top of the
file. `bf16` sets `model.dtype`, and `eval_strategy: no` is accepted where `data.eval` is not set. `dataset_config`,
`dataset_train_split` and `dataset_test_split` choose within `dataset_name`. These have another name here:

| Key | Is |
|---|---|"""
REFUSED = """
These are accepted where they say what jaxcp does anyway:

| Key | Accepted | Otherwise |
|---|---|---|"""


def code(value: Any) -> str:
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def row(key: str, field: FieldInfo) -> str:
    meaning = " ".join(field.description.split())
    if allowed := choices(field.annotation):
        allowed += [True, False] * (bool in get_args(field.annotation))
        meaning += f" One of: {', '.join(map(code, allowed))}."
    return f"| `{key}` | {'required' if field.is_required() else code(field.default)} | {meaning} |"


def lines() -> Iterator[str]:
    head = "| Key | Default | Meaning |\n|---|---|---|"
    yield from (INTRODUCTION, head, row("output_dir", Config.model_fields["output_dir"]))
    for name, section in SECTIONS.items():
        yield f"\n## {name}\n\n{head}"
        yield from (row(f"{name}.{key}", field) for key, field in section.model_fields.items() if key != "lora")
        if name == "model":
            yield from (row(f"model.lora.{key}", field) for key, field in LoraConfig.model_fields.items())
        if name == "data":
            yield f"\n{Source.__doc__}\n\n{head}"
            yield from (row(key, field) for key, field in Source.model_fields.items())
    yield PASTED
    yield from (f"| `{key}` | `{ours}` |" for key, ours in RENAMED.items() if key != ours)
    for key, (ours, default) in WITH_USE_PEFT.items():
        yield f"| `{key}` | `model.lora.{ours}`. Under `use_peft` its default is TRL's, {code(default)} |"
    yield f"\nThese change no result, and are passed over with a note: {', '.join(map(code, WITHOUT_EFFECT))}."
    yield REFUSED
    for key, (exact, advice) in FOREIGN.items():
        yield f"| `{key}` | {', '.join(map(code, exact))} | {advice or 'Not supported.'} |"


if __name__ == "__main__":
    print(*lines(), sep="\n")
