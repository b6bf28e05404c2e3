"""How other programs lay out a record, as tables. Each form is rewritten to the columns that jaxcp reads."""

from collections.abc import Callable
from typing import Any

from jaxcp.data.chat.messages import list_of
from jaxcp.data.values import text_of, unpacked
from jaxcp.errors import UserError, brief

Record = dict[str, Any]  # by column, in lower case
# The columns that a form has; and a function from the record to what takes their place, or to None if it is another.
Form = tuple[tuple[str, ...], Callable[[Record], Record | None]]


def _is_items(value: Any) -> bool:
    items = unpacked(value)
    return isinstance(items, list) and bool(items) and all(_is_item(each) for each in items)


def _is_item(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("role", "type", "from"))


def _is_alone(record: Record) -> bool:
    """Whether the record has none of the usual formats, beside which the columns of a form mean something else."""
    return record.keys().isdisjoint(("instruction", "prompt", "messages", "conversations", "input_ids"))


def _response(answer: str) -> Form:
    """A request to OpenAI's Responses API, with its answer."""

    def convert(record: Record) -> Record | None:
        fits = _is_alone(record) and (_is_items(record["input"]) or _is_items(record[answer]))
        return {"prompt": record["input"], "completion": record[answer]} if fits else None

    return ("input", answer), convert


def _request(record: Record) -> Record | None:
    """The same alone, whose items are an agent's whole run."""
    fits = _is_alone(record) and _is_items(record["input"]) and "role" in str(record["input"])
    return {"messages": unpacked(record["input"])} if fits else None


def _instructions(record: Record) -> Record | None:
    is_typed = _is_items(record.get("messages")) and any("type" in item for item in record["messages"])
    is_of_responses = is_typed or any(_is_items(record.get(name)) for name in ("input", "output"))
    return {"system": record["instructions"]} if is_of_responses else None


def _conversation(record: Record) -> Record | None:
    return {"messages": unpacked(record["conversation"])} if _is_items(record["conversation"]) else None


def _unanswered(reply: str) -> Form:
    def convert(record: Record) -> Record | None:
        last, said = record["messages"][-1] if _is_items(record["messages"]) else {}, record[reply]
        is_open = str(last.get("role", last.get("from"))).lower() in ("user", "human", "tool")
        return (
            {"prompt": record["messages"], "completion": [said] if isinstance(said, dict) else said}
            if is_open and said
            else None
        )

    return ("messages", reply), convert


def _query(record: Record) -> Record | None:
    """ms-swift's, which is Alpaca's under other names."""
    return {"instruction": record["query"], "output": record["response"]} if _is_alone(record) else None


def _openai_pair(record: Record) -> Record:
    if not isinstance(asked := unpacked(record["input"]), dict) or "messages" not in asked:
        raise UserError(f'input is {brief(asked)}. Beside preferred_output it must be {{"messages": […]}}.')
    tools = {"tools": asked["tools"]} if asked.get("tools") else {}
    replies = {"chosen": record["preferred_output"], "rejected": record["non_preferred_output"]}
    return {"prompt": asked["messages"]} | replies | tools


def _rejected_response(record: Record) -> Record:
    """ms-swift's. It takes the place of all that follows the user's last message."""
    messages = list_of("messages", record["messages"])
    asked = [n for n, each in enumerate(messages) if _is_item(each) and each.get("role") == "user"]
    if not asked or asked[-1] == len(messages) - 1:
        raise UserError("the record has a rejected_response, so its messages must end with the chosen reply.")
    rejected = record["rejected_response"]
    if isinstance(rejected, list) and len(rejected) == 1 and not _is_items(rejected):
        rejected = text_of("rejected_response[0]", rejected[0])
    return {"prompt": messages[: asked[-1] + 1], "chosen": messages[asked[-1] + 1 :], "rejected": rejected}


def _two_outputs(record: Record) -> Record | None:
    """LLaMA-Factory's."""
    is_pair = isinstance(both := unpacked(record["output"]), list) and len(both) == 2 and not _is_items(both)
    return dict(zip(("chosen", "rejected"), both, strict=True)) if is_pair else None


def _pair(chosen: str, rejected: str) -> Form:
    return (chosen, rejected), lambda record: {"chosen": record[chosen], "rejected": record[rejected]}


SYSTEM: tuple[Form, ...] = ((("system_prompt",), lambda record: {"system": record["system_prompt"]}),)
CONVERSATIONS: tuple[Form, ...] = (
    *SYSTEM,
    (("instructions",), _instructions),
    *map(_response, ("output", "output_text")),
    (("input",), _request),
    (("conversation",), _conversation),
    (("query", "response"), _query),
    (
        ("prompt", "response"),
        lambda x: None if "messages" in x else {"prompt": x["prompt"], "completion": x["response"]},
    ),
    *map(_unanswered, ("completion", "output", "response")),
)
PAIRS: tuple[Form, ...] = (
    *SYSTEM,
    (("input", "preferred_output", "non_preferred_output"), _openai_pair),
    (("messages", "rejected_response"), _rejected_response),
    _pair("chosen_messages", "rejected_messages"),
    _pair("messages", "rejected_messages"),
    _pair("chosen_response", "rejected_response"),
    _pair("response_chosen", "response_rejected"),
    (
        ("query", "rejected_response"),
        lambda x: {"instruction": x["query"], "rejected_response": x["rejected_response"]},
    ),
    _pair("output", "rejected_response"),
    _pair("response", "rejected_response"),
    (("output",), _two_outputs),
)
NAMES = frozenset(name for names, _ in (*CONVERSATIONS, *PAIRS) for name in names)


def rewritten(record: Record, forms: tuple[Form, ...]) -> tuple[Record, set[str]]:
    """With the names of the columns that this has read. No form takes the place of a column that the record has."""
    read: set[str] = set()
    for names, convert in forms:
        others = record.keys() - set(names)
        if all(name in record for name in names) and (new := convert(record)) and others.isdisjoint(new):
            record = {name: value for name, value in record.items() if name in others} | new
            read.update(names)
    return record, read
