"""Prints docs/config.md from the schema. `make docs` runs it, and a test holds the page to it."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxcp.config.generation import OF_OTHER_SAMPLERS
from jaxcp.config.parse import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from jaxcp.config.schema import SECTIONS, Config, LoraConfig, Source
from jaxcp.config.trainer_keys import FOREIGN, RENAMED, WITH_USE_PEFT, WITHOUT_EFFECT

INTRODUCTION = f"""# Config

<!-- Made by `make docs` from jaxcp/config/. -->

`CONFIG` is a YAML file or a preset (`demo`). Each `key=value` after it sets one key to a YAML value, as in
`mesh.cp=4 'data.train=[a.jsonl, b.jsonl]'`. Relative paths start from the working directory.

Unknown keys are refused, and so is a file of more than {MAX_CHARACTERS:,} characters, {MAX_VALUES:,} values or
{MAX_DEPTH} levels. Under `train`, names and defaults are those of `TrainingArguments`, except for the batch size and
`logging_steps`. As there, a warm-up or a period below 1 is a fraction of the run.
"""
PASTED = """
## Pasted keys

Keys of `TrainingArguments` and of TRL's scripts may stand under `train`, or at the top of the file. `bf16` sets
`model.dtype`, `load_in_4bit` sets `model.lora.frozen_dtype=nf4`, and
`eval_strategy: no` is accepted without `data.eval`. `dataset_config`, `dataset_train_split` and
`dataset_test_split` choose within `dataset_name`. TRL's keys for `objective` keep their names, and these are renamed:

| Key | Is |
|---|---|"""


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
        meaning += f" Choices: {', '.join(map(code, allowed))}."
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
    for ours in dict.fromkeys(ours for key, ours in RENAMED.items() if ours not in (key, f"objective.{key}")):
        yield f"| {', '.join(code(key) for key in RENAMED if RENAMED[key] == ours)} | `{ours}` |"
    lora = (f"`{key}` ({code(default)})" for key, (_, default) in WITH_USE_PEFT.items())
    yield f"\nUnder `use_peft`, these set `model.lora`, with TRL's defaults: {', '.join(lora)}."
    yield f"\nThese change no result, and are passed over with a note: {', '.join(map(code, WITHOUT_EFFECT))}."
    yield f"\nSo are these, unless the run samples, which refuses them: {', '.join(map(code, OF_OTHER_SAMPLERS))}."
    fixed = (f"`{key}` ({', '.join(map(code, exact))})" for key, (exact, _) in FOREIGN.items() if any(exact))
    yield f"\nThese are accepted only with the values shown, which jaxcp follows anyway: {', '.join(fixed)}."
    off = (key for key, (exact, _) in FOREIGN.items() if not any(exact))
    yield f"\nThese must be off or unset, and the error names any substitute: {', '.join(map(code, off))}."


if __name__ == "__main__":
    print(*lines(), sep="\n")
