"""Conversations in each of their formats, as the messages that a chat template takes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from jaxcp.data.chat.messages import Message, function_of, list_of, read_messages
from jaxcp.data.values import text_of, unpacked
from jaxcp.errors import UserError, brief


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # each has a role and a string as its content
    weights: list[float]  # of each message in the loss; 0 if it is not trained
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the template
    calls_as_text: bool = False  # hand the template its tool calls as OpenAI writes them
    in_parts: bool = False  # hand it each content as a list of parts, which is how it takes images


def from_messages(columns: dict[str, Any], name: str, ignored: Collection[str]) -> Chat:
    return chat_of(columns, *read_messages(name, columns[name], ignored))


def from_completion(columns: dict[str, Any], ignored: Collection[str]) -> Chat:
    """Replies within the prompt are not trained. Either side may be a plain string."""

    def side(name: str, role: str) -> tuple[list[Message], list[float]]:
        given = columns[name]
        return read_messages(name, [{"role": role, "content": given}] if isinstance(given, str) else given, ignored)

    (prompt, _), (completion, weights) = side("prompt", "user"), side("completion", "assistant")
    return chat_of(columns, prompt + completion, [0.0] * len(prompt) + weights)


def from_alpaca(columns: dict[str, Any], reply: Any) -> Chat:
    history = columns.get("history", [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"history is {brief(history)}. It must be a list of [instruction, reply] pairs.")
    asked = "\n".join(filter(None, (text_of(name, columns.get(name, "")) for name in ("instruction", "input"))))
    texts = [text_of("history", text) for pair in history for text in pair]
    texts += [asked, text_of("output", reply)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return chat_of(columns, messages, [0.0, 1.0] * (len(history) + 1))


def chat_of(columns: dict[str, Any], messages: list[Message], weights: list[float]) -> Chat:
    system = text_of("system", columns.get("system", ""))
    if system and messages[0]["role"] != "system":
        messages, weights = [{"role": "system", "content": system}, *messages], [0.0, *weights]
    elif system.strip() not in messages[0]["content"]:
        raise UserError(
            "the system column differs from the conversation's own system message. Keep one, or set "
            "data.ignore_columns=[system]."
        )
    options = columns.get("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise UserError(f"chat_template_kwargs is {brief(options)}. It must be an object.")
    tools: list[dict[str, Any]] = []
    for name in ("tools", "functions"):
        listed = [function_of(name, tool) for tool in list_of(name, columns.get(name, []))]
        known = {tool["function"]["name"] for tool in tools}
        tools += [tool for tool in listed if tool["function"]["name"] not in known]
    if not tools and (own := unpacked(messages[0].get("tools"))) and isinstance(own, list):
        tools = [function_of("the tools of the first message", tool) for tool in own]
    return Chat(messages, weights, tools or None, options)
