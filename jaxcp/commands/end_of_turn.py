"""Whether a run teaches the model to end its replies, and with which token."""

from collections.abc import Callable

from jaxcp.commands.splits import Split
from jaxcp.data.chat.template import Template
from jaxcp.data.findings import Kind
from jaxcp.errors import UserError, brief
from jaxcp.hf.tokenizer import Tokenizer


def trained_end_of_turn(
    tokenizer: Tokenizer | None, train: Split | None, in_parts: bool, warn: Callable[[str], None]
) -> int | None:
    """The chat template's end-of-turn token, if the data has conversations, even rendered or tokenized ones."""
    if tokenizer is None or train is None or train.rows is None or not tokenizer.may_have_template():
        return None
    corpus = train.rows.corpus
    has_chats = bool(corpus.findings().of(Kind.CONVERSATION))
    try:
        ending = Template(tokenizer, in_parts).end_of_turn
    except UserError:  # it may have served the data's conversations, if any, only with their own options
        return None
    if (end := tokenizer.token_id(ending)) is None:
        if has_chats and ending:
            warn(f"Replies end in {brief(ending)}, which is not one token. model.add_tokens would make it one.")
        return None
    # A few mentions in a corpus of text don't make it one of chats.
    return end if has_chats or tokenizer.template or 2 * corpus.count_labels(end) >= len(train.rows.index) else None
