"""YAML as people write it in a config."""

import re
from typing import Any

import yaml

from jaxcp.errors import UserError, brief, one_line

MAX_CHARACTERS = 2**18
MAX_VALUES = 10_000
MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:  # PyYAML would keep the last in silence
                raise yaml.MarkedYAMLError(problem=f"{brief(key.value)} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _integer(_: _Loader, node: yaml.ScalarNode) -> int | str:
    """Plain decimals only, such as 131072 or 131_072. PyYAML would turn a folder called 0123 into 83."""
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", node.value) else node.value


# PyYAML takes 1e-4 for a string, and a folder called 2026-01-31 for a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str, where: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{where} is longer than {MAX_CHARACTERS:,} characters. Is it a config?")
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{where}: not valid YAML: {one_line(error)}.") from None


def _check_size(text: str, where: str) -> None:
    """Count values as they would be with aliases expanded, before any is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise UserError(f"{where} has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. Is it a config?")
