"""The tokens with which a run teaches the model to end its replies."""

from collections.abc import Callable

from jaxcp.data.chat.syntax import Syntax
from jaxcp.data.findings import Kind
from jaxcp.data.rows import Rows
from jaxcp.errors import UserError, brief
from jaxcp.hf.tokenizer.tokenizer import Tokenizer


def trained_stops(
    tokenizer: Tokenizer | None, rows: Rows | None, in_parts: bool, warn: Callable[[str], None]
) -> list[int]:
    """The end of a turn, and then that of a tool call if it is another. None unless the data has conversations, even
    rendered or tokenized ones. With no `rows`, as in an online run, they are expected wherever there is a template."""
    if tokenizer is None or not tokenizer.may_have_template():
        return []
    syntax = Syntax(tokenizer, in_parts)
    has_chats = rows is None or bool(rows.corpus.findings().of(Kind.CONVERSATION))
    try:
        stops = [tokenizer.token_id(syntax.stop(calls)) for calls in (False, True)]
    except UserError:  # it may have served the data's conversations, if any, only with their own options
        return []
    if has_chats and syntax.closing_text:
        warn(
            f"Replies end in {brief(syntax.closing_text)}, which is not one token, so the model learns to stop after "
            "writing it. model.add_tokens would make it one."
        )
    found = [stop for stop in dict.fromkeys(stops) if stop is not None]
    # A few mentions in a corpus of text don't make it one of chats.
    is_of_chats = rows is None or has_chats or 2 * rows.corpus.count_labels(found[0]) >= len(rows.index)
    return found if is_of_chats or tokenizer.template else []
