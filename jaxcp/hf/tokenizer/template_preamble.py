"""Jinja that goes before a chat template, for what `transformers` lets no caller hand to one."""

from datetime import datetime
from functools import cache
from typing import Any

NOW = "strftime_now"  # the function with which a template prints the date
_DIRECTIVES = "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"

# `transformers` leaves out a null content. DeepSeek's templates write a call only if they find one.
_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for each in messages %}"
    "{% set restored.messages = restored.messages + [dict(each, content=each.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)


def with_preamble(template: str, messages: list[dict[str, Any]], now: datetime) -> str:
    """The template prints `now` as the date."""
    has_null = any(message["content"] is None for message in messages)
    return (_fixed_date(now) if NOW in template else "") + _NULL_CONTENT * has_null + template


@cache
def _fixed_date(now: datetime) -> str:
    directives = (f"%{flag}{letter}" for flag in ("-", "") for letter in _DIRECTIVES)
    replaced = "".join(f".replace({each!r}, {now.strftime(each)!r})" for each in directives)
    return f"{{% macro {NOW}(format) %}}{{{{ format{replaced} }}}}{{% endmacro %}}\n"
