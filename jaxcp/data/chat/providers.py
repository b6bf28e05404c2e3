"""How other programs write conversations, as tables. Everything after this module knows only OpenAI's chat form."""

from collections.abc import Callable, Iterator
from typing import Any

from jaxcp.data.chat.flags import FLAGS

Item = dict[str, Any]

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "tool_call"}
ROLES |= dict.fromkeys(("observation", "function", "tool_response", "function_response"), "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # those that templates read
NAMES_OF_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's

_OTHER_REASONING = (
    *("reasoning_details", "thinking_blocks", "reasoning_text", "reasoning_summary", "thinking_content"),
    *("thought", "thoughts", "think", "chain_of_thought", "reasoningcontent"),
)
_EXTRAS = ("additional_kwargs", "provider_specific_fields")  # where LangChain and LiteLLM keep a provider's keys
_SCHEMAS = ("input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")


def _call(given: Item) -> Item:
    arguments = given.get("arguments", given.get("input", {}))
    if given["type"] == "custom_tool_call":  # its input is free text
        arguments = {"input": arguments}
    call = {"type": "function", "function": {"name": given.get("name"), "arguments": arguments}}
    return call | ({"id": name} if (name := given.get("call_id", given.get("id"))) else {})


def _result(given: Item) -> Item:
    answered = given.get("call_id", given.get("tool_use_id"))
    content = given.get("output", given.get("content", ""))
    return {"role": "tool", "content": content} | ({"tool_call_id": answered} if answered else {})


def _reasoning_item(given: Item) -> Item | None:
    """Where it is encrypted, there is nothing to read."""
    said = given.get("content") or given.get("summary")
    return {"role": "assistant", "content": [{"type": "reasoning", "text": said}]} if said else None


# The items of OpenAI's Responses API that have no role, by their type.
_ITEMS: dict[str, Callable[[Item], Item | None]] = {
    **dict.fromkeys(("function_call", "custom_tool_call"), lambda x: {"role": "tool_call", "tool_calls": [_call(x)]}),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), _result),
    "reasoning": _reasoning_item,
}
# The parts of a content, by their type: Anthropic's, OpenAI's, OpenRouter's and Mistral's.
_PARTS: dict[str, Callable[[Item], Item | None]] = {
    **dict.fromkeys(
        ("tool_use", "server_tool_use", "mcp_tool_use"), lambda x: {"type": "tool_call", "tool_call": _call(x)}
    ),
    **dict.fromkeys(("input_text", "output_text"), lambda x: x | {"type": "text"}),
    **dict.fromkeys(("thinking", "summary_text", "reasoning_text"), lambda x: x | {"type": "reasoning"}),
    **dict.fromkeys(("image_url", "input_image"), lambda x: x | {"type": "image"}),
    **dict.fromkeys(("redacted_thinking", "reasoning.encrypted"), lambda _: None),
    "reasoning.text": lambda x: {"type": "reasoning", "text": x.get("text", "")},
    "reasoning.summary": lambda x: {"type": "reasoning", "text": x.get("summary", "")},
    "refusal": lambda x: {"type": "text", "text": x.get("refusal")},
}


def as_messages(given: Item) -> Iterator[Item]:
    """One item of a conversation, whose keys are in lower case. Anthropic's holds tools' results among its parts."""
    if "role" not in given and (convert := _ITEMS.get(str(given.get("type")))):
        yield from (message | _flags(given) for message in filter(None, [convert(given)]))
        return
    message, parts = _with_usual_keys(given), given.get("content")
    if not isinstance(parts, list) or not any(map(_is_result, parts)):
        yield message
        return
    run: list[Any] = []
    for part in [*parts, None]:
        if part is not None and not _is_result(part):
            run.append(part)
            continue
        if run:
            yield message | {"content": run}
            message, run = {"role": message.get("role")} | _flags(message), []
        if part is not None:
            yield _result(part)


def as_part(given: Item) -> Item | None:
    """With the type text, reasoning, image or tool_call, if it is of a known kind. None if it has nothing to read."""
    if given.get("thought") is True:  # Gemini's
        return given | {"type": "reasoning"}
    part = convert(given) if (convert := _PARTS.get(str(given.get("type")))) else given
    return part and part | _flags(given)


def as_tools(given: Any) -> list[Any]:
    """One entry of a list of tools, with each tool's schema under `parameters`. Gemini's entry holds several."""
    if not isinstance(given, dict):
        return [given]
    if isinstance(inner := given.get("function_declarations", given.get("functionDeclarations")), list):
        return [tool for each in inner for tool in as_tools(each)]
    if isinstance(given.get("function"), dict):
        return [given | {"function": tool} for tool in as_tools(given["function"])]
    kept = {key: x for key, x in given.items() if key != "cache_control" and (key, x) != ("type", "function")}
    return [{"parameters" if key in _SCHEMAS else key: x for key, x in kept.items()}]


def _with_usual_keys(message: Item) -> Item:
    for key in _EXTRAS:
        if isinstance(extra := message.get(key), dict):
            message = {name: extra[name] for name in (*REASONING_FIELDS, *_OTHER_REASONING) if name in extra} | message
    if not any(_has_text(message.get(field)) for field in REASONING_FIELDS):
        thought = next(filter(_has_text, map(message.get, _OTHER_REASONING)), None)
        message = message | ({"reasoning_content": thought} if thought else {})
    return (
        message | {"content": message["refusal"]} if message.get("refusal") and not message.get("content") else message
    )


def _has_text(value: Any) -> bool:
    return isinstance(value, str | list | dict) and bool(value)


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")).endswith("tool_result")


def _flags(given: Item) -> Item:
    return {key: given[key] for key in FLAGS.intersection(given)}
