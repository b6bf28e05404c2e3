"""Conversations in each of their formats, as the messages that a chat template takes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from jaxcp.data.chat.messages import Message, function_of, list_of, read_messages
from jaxcp.data.chat.providers import as_tools
from jaxcp.data.values import text_of, unpacked
from jaxcp.errors import UserError, brief

OF_CHATS = ("system", "tools", "functions", "chat_template_kwargs")  # columns that only a chat template can honour


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # each has a role and a string as its content
    weights: list[float]  # of each message in the loss; 0 if it is not trained
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the template
    in_parts: bool = False  # hand the template each content as a list of parts, which is how it takes images
    arguments_as_text: bool = False  # hand it the arguments of calls as JSON
    no_content: Any = ""  # what it gets as the content of a call that has no text
    prompted: bool = False  # whether the generation prompt follows


def from_messages(columns: dict[str, Any], name: str, ignored: Collection[str]) -> Chat:
    return chat_of(columns, *read_messages(name, columns[name], ignored))


def from_completion(columns: dict[str, Any], ignored: Collection[str]) -> Chat:
    """Replies within the prompt are not trained. Either side may be a plain string."""
    prompt = prompt_of(columns, columns["prompt"], ignored)
    completion, weights = turns_of("completion", columns["completion"], "assistant", ignored)
    return chat_of(columns, prompt + completion, [0.0] * len(prompt) + weights)


def from_alpaca(columns: dict[str, Any], reply: Any) -> Chat:
    asked = "\n".join(filter(None, (text_of(name, columns.get(name, "")) for name in ("instruction", "input"))))
    messages = [*prompt_of(columns, asked, ()), {"role": "assistant", "content": text_of("output", reply)}]
    return chat_of(columns, messages, [0.0, 1.0] * (len(messages) // 2))


def prompt_of(columns: dict[str, Any], prompt: Any, ignored: Collection[str]) -> list[Message]:
    """A string is the user's, and follows the record's `history`."""
    history = columns.get("history", []) if isinstance(prompt, str) else []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"history is {brief(history)}. It must be a list of [instruction, reply] pairs.")
    texts = enumerate(text_of("history", text) for pair in history for text in pair)
    earlier = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in texts]
    return earlier + turns_of("prompt", prompt, "user", ignored)[0]


def turns_of(name: str, value: Any, role: str, ignored: Collection[str]) -> tuple[list[Message], list[float]]:
    """A string is one message of this `role`."""
    return read_messages(name, [{"role": role, "content": value}] if isinstance(value, str) else value, ignored)


def chat_of(columns: dict[str, Any], messages: list[Message], weights: list[float]) -> Chat:
    if (system := columns.get("system", "")) and isinstance(system, list):  # Anthropic's, of text parts
        system = read_messages("system", [{"role": "system", "content": system}], ())[0][0]["content"]
    system = text_of("system", system or "")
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
        listed = _tools(name, list_of(name, columns.get(name, [])))
        known = {tool["function"]["name"] for tool in tools}
        tools += [tool for tool in listed if tool["function"]["name"] not in known]
    if not tools and (own := unpacked(messages[0].get("tools"))) and isinstance(own, list):
        tools = _tools("the tools of the first message", own)
    return Chat(messages, weights, tools or None, options)


def _tools(name: str, given: list[Any]) -> list[dict[str, Any]]:
    return [function_of(name, tool) for entry in given for tool in as_tools(unpacked(entry))]
