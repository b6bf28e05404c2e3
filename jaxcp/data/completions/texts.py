"""The text forms of pairs and groups: which part of a record is the prompt, and what follows it."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from jaxcp.data.chat.conversations import Chat, chat_of, from_alpaca, prompt_of, turns_of
from jaxcp.data.chat.messages import IMAGE_PARTS, MARKER, Message, read_messages
from jaxcp.data.completions.rollouts import Ending, Rollouts, Turns
from jaxcp.data.formats import Completion, check_text, messages_or_text, needs_a_template
from jaxcp.data.values import unpacked
from jaxcp.errors import UserError, brief

PROMPTS = ("prompt", "messages", "conversations", "instruction")
# Beside strings with no prompt, one of these most likely is the prompt.
LIKELY_PROMPTS = ("question", "input", "query", "context", "problem", "history")


def with_their_prompt(
    columns: dict[str, Any], completions: Mapping[str, Any], ignored: Collection[str], endings: list[Ending] | None
) -> Rollouts | tuple[Completion | Chat, ...]:
    """`completions` has each one's name for messages, and its string, message or messages. Rollouts have `endings`.

    Each side of a pair becomes what SFT would train: the prompt, and then that. A sampler may write JSON that looks
    like messages, so a rollout's string is text, unless every one is a reply.
    """
    literal = endings and not all(map(_ends_with_a_reply, completions.values()))
    sides = {
        name: value if literal and isinstance(value, str) else _text_or_messages(name, value)
        for name, value in completions.items()
    }
    given = [name for name in PROMPTS if name in columns]
    prompt = messages_or_text("prompt", columns["prompt"]) if "prompt" in given else None
    are_strings = all(isinstance(side, str) for side in (*sides.values(), prompt or ""))
    are_plain = are_strings and not needs_a_template(columns, prompt or ("" if given else next(iter(sides.values()))))
    if are_plain and not given:
        return _after_common_text(columns, list(sides.values()))
    if are_plain and given == ["prompt"] and isinstance(prompt, str):
        if endings:
            return Rollouts(check_text(prompt), sides, endings)
        return tuple(Completion(check_text(prompt + side), len(prompt)) for side in sides.values())
    replies = {name: turns_of(name, side, "assistant", ignored) for name, side in sides.items()}
    whole = [name for name, (turns, _) in replies.items() if turns[0]["role"] in ("system", "developer", "user")]
    if not whole:
        before, after = _history(columns, given, prompt, ignored), list(replies.values())
    elif len(whole) == len(replies):
        before, after = _after_common_turns(prompt, list(replies.values()), ignored, bool(endings))
    else:
        raise UserError(f"{whole[0]} is a whole conversation, and another completion is only a reply. Make them alike.")
    if any(weight not in (0, 1) for _, weights in after for weight in weights):
        raise UserError("a message of a completion has a weight other than 0 or 1. Weight the whole record instead.")
    if endings and before and not any(_shows_images(turns) for turns, _ in after):
        said = {
            name: side if isinstance(side, str) else own for (name, side), own in zip(sides.items(), after, strict=True)
        }
        return Rollouts(chat_of(columns, before, [0.0] * len(before)), said, endings)
    return tuple(chat_of(columns, before + turns, [0.0] * len(before) + weights) for turns, weights in after)


def _shows_images(turns: list[Message]) -> bool:
    return any(IMAGE_PARTS in each or (each["role"] != "assistant" and MARKER in each["content"]) for each in turns)


def _ends_with_a_reply(value: Any) -> bool:
    inner = unpacked(value)
    last = inner[-1] if isinstance(inner, list) and inner else inner
    fields = {key.lower(): str(x).lower() for key, x in last.items()} if isinstance(last, dict) else {}
    return fields.get("role", fields.get("from")) in ("assistant", "gpt", "model")


def _text_or_messages(name: str, value: Any) -> Any:
    inner = unpacked(value)
    keys = {key.lower() for key in inner} if isinstance(inner, dict) else set()
    if isinstance(value, dict) and value.keys() - {"finish_reason"} == {"messages"}:
        return value["messages"]
    is_message = isinstance(value, dict) or keys >= {"role", "content"} or keys >= {"from", "value"}
    return [inner] if is_message else messages_or_text(name, value)


def _history(columns: dict[str, Any], given: list[str], prompt: Any, ignored: Collection[str]) -> list[Message]:
    """The messages that the replies answer."""
    if not given:
        raise UserError(f"the record has replies, but no prompt. It needs one of {', '.join(PROMPTS)}.")
    if len(given) > 1:
        raise UserError(
            f"the record has both {given[0]} and {given[1]}, and either could be the prompt. "
            "Name the other in data.ignore_columns."
        )
    if given == ["instruction"]:
        return from_alpaca(columns, reply="").messages[:-1]
    if prompt is None:
        turns = read_messages(given[0], columns[given[0]], ignored)[0]
    else:
        turns = prompt_of(columns, prompt, ignored)
    if turns[-1]["role"] == "assistant":
        raise UserError(f"{given[0]} ends with a reply of the assistant's. It must end where the completions begin.")
    return turns


def _after_common_turns(
    prompt: Any, sides: list[Turns], ignored: Collection[str], sampled: bool
) -> tuple[list[Message], list[Turns]]:
    """For whole conversations: the prompt, and what each has after it. Equal ones keep their last message.

    Rollouts that were `sampled` may well begin with the same reply, so their prompt ends before a reply to it.
    """
    conversations = [turns for turns, _ in sides]
    if isinstance(prompt, list):
        before = read_messages("prompt", prompt, ignored)[0]
        repeats = all(turns[: len(before)] == before for turns in conversations)
        if not repeats and before[-1]["role"] == "user":
            raise UserError("the completions are whole conversations, but they don't begin with the prompt.")
        common = len(before) if repeats else 0
    else:
        common, most = 0, min(map(len, conversations)) - 1
        while common < most and all(turns[common] == conversations[0][common] for turns in conversations):
            common += 1
        before = conversations[0][:common]
        if not any(message["role"] == "user" for message in before):
            raise UserError("the completions are whole conversations, but they don't begin with the same question.")
        if prompt and not any(prompt.strip() in message["content"] for message in before):
            raise UserError(
                f"the prompt {brief(prompt)} is not in the conversations beside it. "
                "To train on those alone, set data.ignore_columns=[prompt]."
            )
        if prompt and sampled:
            asked = next(n for n, message in enumerate(before) if prompt.strip() in message["content"])
            common = next((n for n in range(asked + 1, common) if before[n]["role"] == "assistant"), common)
            before = before[:common]
    return before, [(turns[common:], weights[common:]) for turns, weights in sides]


def _after_common_text(columns: dict[str, Any], texts: list[str]) -> tuple[Completion, ...]:
    """As in TRL, a space at the end of the common beginning goes with the completions."""
    if likely := [name for name in LIKELY_PROMPTS if name in columns]:
        raise UserError(
            f"the record has no prompt, but it has {likely[0]}. Rename that to prompt. If the completions begin with "
            f"their prompt, set data.ignore_columns=[{likely[0]}]."
        )
    if not (prompt := os.path.commonprefix(texts).removesuffix(" ")):
        raise UserError("the record has no prompt, and its completions have no common beginning. Add a prompt.")
    return tuple(Completion(check_text(text), len(prompt)) for text in texts)
