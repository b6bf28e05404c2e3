"""Finding the assistant's replies in a conversation, as its chat template finally renders it.

Rendering turn by turn takes quadratic time, and fails where a template rewrites earlier turns. So the conversation is
rendered a second time, with a marker (▶ and ◀ below) around the content of every message that is not the assistant's.
If removing the markers gives the first text back, they show where those messages are. Replies lie in the gaps:

    …you?◀<|im_end|>⏎<|im_start|>assistant⏎Fine.<|im_end|>⏎<|im_start|>user⏎▶Good…
          └ what the generation prompt adds ┘└─ trained ──┘ up to the gap's last end-of-turn token

What a template writes around a reply is learnt by rendering tiny conversations, and reading what follows `_PROBE`.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE, REASONING_FIELDS, REASONING_KEYS, REASONING_PARTS, Message
from jaxcp.data.chat.variants import as_openai_writes, as_parts, variants, with_reasoning_in
from jaxcp.data.findings import Finding, Kind
from jaxcp.errors import SettingError, UserError, brief

Span = tuple[int, int]
_Positions = dict[tuple[int, str], int]

_MARK = "q7zxj"  # letters and digits, which no escaping changes
_MARKS = re.compile(rf"{_MARK}(\d+)([se]){_MARK}")
# White space, tags and switches, which templates trim or look for, stay outside the marks.
_HEAD, _TAIL = re.compile(r"\s*(?:<\w+>|/(?:no_)?think\b\s*)?"), re.compile(r"(</\w+>|\s*/(?:no_)?think)$")
_PROBE = f"{_MARK}0e{_MARK}"
_USER: Message = {"role": "user", "content": "?"}
_REPLY: Message = {"role": "assistant", "content": _PROBE}
_KEPT_PROMPTS = 64
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_SYSTEM_ROLES = ("system", "developer")
_HIDDEN = (
    "the chat template changes what the user says in a way that hides where the replies are. "
    "Give another as data.chat_template, or tokenize the records yourself."
)


class Renderer(Protocol):
    def render(self, messages: list[Message], tools: Any, prompt: bool, options: dict[str, Any]) -> str: ...

    def added_tokens(self) -> list[str]: ...


@dataclass(frozen=True)
class Marked:
    text: str
    trained: dict[Span, float]  # ranges of characters, with their weights
    findings: frozenset[Finding]


class Template:
    def __init__(self, renderer: Renderer, in_parts: bool = False) -> None:
        """`in_parts` is for a template that may take no plain string as a content."""
        self._renderer, self._in_parts = renderer, in_parts
        self._prompts: dict[str, str] = {}

    def mark(self, chat: Chat) -> Marked:
        """Of the first variant of `chat` that the template renders with its tool calls, or else at all."""
        chat, notes = self._with_reasoning_placed(self._without_own_ends(chat))
        found: list[Marked] = []
        errors = []
        for variant in variants(chat):
            if found and not variant.calls_as_text:  # only that change can make calls appear
                continue
            try:
                found.append(self._mark(variant, notes))
            except SettingError:
                raise
            except UserError as error:
                errors.append(error)
                continue
            if (Kind.DROPPED, "tool calls") not in found[-1].findings:
                return found[-1]
            if variant.calls_as_text:
                break
        if not found:
            raise errors[0]
        return found[0]

    def _without_own_ends(self, chat: Chat) -> Chat:
        """A reply that was saved with its end-of-turn token gets no second one."""

        def bare(message: Message) -> Message:
            content = message["content"].rstrip()
            if message["role"] == "assistant" and content.endswith((">", "]")):  # spares most replies the probe
                with suppress(UserError):  # it shows when the conversation is rendered
                    if self._tokens.fullmatch(end := self.end_of_turn) and content.endswith(end):
                        return message | {"content": content.removesuffix(end)}
            return message

        return replace(chat, messages=list(map(bare, chat.messages)))

    def _with_reasoning_placed(self, chat: Chat) -> tuple[Chat, set[Finding]]:
        if all(map(REASONING_KEYS.isdisjoint, chat.messages)):
            return chat, set()
        field, notes = self._reasoning_field, set()
        if field is None and any(REASONING_PARTS in message for message in chat.messages):
            notes.add((Kind.NOTE, "reasoning parts are put in <think> tags, since the template has no field for them"))
        return replace(chat, messages=[with_reasoning_in(field, message) for message in chat.messages]), notes

    def _mark(self, chat: Chat, notes: set[Finding]) -> Marked:
        text = self._render(chat)
        positions = self._positions(chat, text)
        in_order = all(one[0] <= other[0] for one, other in pairwise(positions))
        moved = () if in_order else _moved_system_messages(chat.messages, positions)
        trained: dict[Span, float] = {}
        findings = notes | {(Kind.DROPPED, "tools")} if self._drops_tools(chat, text) else set(notes)
        before, replies = None, []  # the last rendered message that is not a reply, and the replies since
        for number, message in enumerate([*chat.messages, None]):
            if message and message["role"] == "assistant":
                replies.append(number)
            elif message and (number, "e") not in positions:
                findings |= {(Kind.DROPPED, f"{message['role']} messages")} if _says_something(message) else set()
            elif number not in moved:
                if replies:
                    stop = positions.get((number, "s"), positions.get((number, "e"), len(text)))
                    start = self._reply_start(chat, before, text, positions, stop)
                    for reply, span in zip(replies, self._spans(text, start, stop, len(replies)), strict=True):
                        if trained.setdefault(span, chat.weights[reply]) != chat.weights[reply]:
                            raise UserError(
                                "the chat template joins replies whose weights differ, or hides where the first of "
                                "them ends. Make them one."
                            )
                        if chat.weights[reply]:
                            findings.update(_kept_and_dropped(chat.messages[reply], text[slice(*span)]))
                before, replies = number, []
        if not in_order and any(start < at < stop for start, stop in trained for at in positions.values()):
            raise UserError(_HIDDEN)
        return Marked(text, trained, frozenset(findings))

    def _drops_tools(self, chat: Chat, text: str) -> bool:
        if chat.tools:
            with suppress(UserError):  # it needs them
                return self._render(replace(chat, tools=self._fewest_tools)) == text
        return False

    @cached_property
    def end_of_turn(self) -> str:
        """What ends the last reply, as far as its first special token. It may be plain text, or empty."""
        token = self._tokens.search(self._closing)
        return token[0] if token else self._closing.strip()

    @cached_property
    def has_end_token(self) -> bool:
        return bool(self._tokens.search(self._closing + self._between))

    def _positions(self, chat: Chat, text: str) -> _Positions:
        """Where in `text` each message that is not the assistant's starts (s) and ends (e), in the text's order."""
        for groups in _ways_to_mark(chat.messages):
            marks = {number: group[0] for group in groups for number in group}
            messages = [_with_marks(m, marks[n]) if n in marks else m for n, m in enumerate(chat.messages)]
            pieces = _MARKS.split(self._render(replace(chat, messages=messages)))
            texts, numbers, sides = pieces[::3], pieces[1::3], pieces[2::3]
            if "".join(texts) != text:
                continue
            positions, at = {}, 0
            waiting = {(str(group[0]), side): iter(group) for group in groups for side in "se"}
            for piece, mark, side in zip(texts, numbers, sides, strict=False):
                at += len(piece)
                if (number := next(waiting.get((mark, side), iter(())), None)) is not None:
                    positions[number, side] = at
            return positions
        raise UserError(_HIDDEN)

    def _reply_start(self, chat: Chat, before: int | None, text: str, positions: _Positions, stop: int) -> int:
        """The end of the generation prompt that follows message `before`."""
        system = chat.messages[:1] if chat.messages[0]["role"] in _SYSTEM_ROLES and before else []
        at = 0 if before is None else positions[before, "e"]
        if before is None or (chat.messages[before]["role"] == "system" and self._generation_prompt):  # nobody asked
            header = text.find(self._generation_prompt.strip().partition("\n")[0], at, stop)
            return at if header < 0 else header + _prompt_length(self._generation_prompt.lstrip(), text, header)
        message = chat.messages[before]
        first, last = _inner(content := message["content"])
        message = message | {"content": f"{content[:first]}.{_PROBE}{content[last:]}"}
        if message["role"] in ("tool", "ipython"):  # the template may look back at the call
            earlier = (chat.messages[number] for number in range(before, -1, -1))
            tools = chat.tools and chat.tools[:1]
            call = next((other for other in earlier if other["role"] == "assistant"), _REPLY)
            prompt = self._after(replace(chat, messages=[*system, _USER, call, message], tools=tools), True)
        elif (prompt := self._prompts.get(key := repr((system, message, chat.options)), "")) == "":
            prompt = self._after(replace(chat, messages=[*system, message], tools=self._fewest_tools), True)
            if len(self._prompts) >= _KEPT_PROMPTS:
                self._prompts.clear()
            self._prompts[key] = prompt
        return at + _prompt_length(prompt, text, at)

    def _spans(self, text: str, start: int, stop: int, count: int) -> list[Span]:
        """Of `count` replies in a row. Where nothing shows where each ends, each gets the whole."""
        ends = [match.end() for match in self._turn_endings.finditer(text, start, stop)]
        if not ends:  # only the next message's opening says that the turn is over
            opening = self._between[len(self._closing) :]
            ends = [stop - len(opening) if stop < len(text) and text.endswith(opening, start, stop) else stop]
        if count == 1:
            return [(start, ends[-1])]
        again = self._between_replies
        if len(ends) > count:  # a reply quotes the token, or has several channels
            ends = [*(end for end in ends[:-1] if text.startswith(again, end)), ends[-1]]
        if len(ends) != count:
            return [(start, ends[-1])] * count
        later_starts = [end + _prompt_length(again, text, end) for end in ends[:-1]]
        return list(zip([start, *later_starts], ends, strict=True))

    @cached_property
    def _tokens(self) -> re.Pattern[str]:
        return _any_of(token for token in self._renderer.added_tokens() if token.strip())

    @cached_property
    def _turn_endings(self) -> re.Pattern[str]:
        """A template may end the last reply, an earlier one and a tool call each in its own way."""
        call = {"type": "function", "id": "a" * 9, "function": {"name": _PROBE, "arguments": {}}}
        chat, calling = Chat([_USER, {**_REPLY, "content": "", "tool_calls": [call]}], [], [_TOOL]), ""
        for variant in (chat, replace(chat, calls_as_text=True)):
            with suppress(UserError):  # it may take no calls
                calling = calling or self._after(variant, False)
        after_reply, after_call = self._tokens.findall(self._between), self._tokens.findall(calling)
        return _any_of([self.end_of_turn, *after_reply[:1], *after_call[-1:]])

    @cached_property
    def _fewest_tools(self) -> list[dict[str, Any]] | None:
        """With which the template renders a conversation."""
        candidates: list[Any] = [None, [], [_TOOL]]
        for tools in candidates:
            with suppress(UserError):
                self._render(Chat([_USER, _REPLY], [], tools))
                return tools
        return None

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The key of a message from which the template takes its reasoning."""
        for field in REASONING_FIELDS:
            with suppress(UserError):
                if _PROBE in self._render(self._probe(_USER, {"role": "assistant", "content": ".", field: _PROBE})):
                    return field
        return None

    def _probe(self, *messages: Message) -> Chat:
        return Chat(list(messages), [], self._fewest_tools)

    @cached_property
    def _closing(self) -> str:
        return self._after(self._probe(_USER, _REPLY), False)

    @cached_property
    def _between(self) -> str:
        """From the end of a reply to the start of what the user says next."""
        return self._after(self._probe(_USER, _REPLY, {"role": "user", "content": "\0"}), False).partition("\0")[0]

    @cached_property
    def _between_replies(self) -> str:
        """From one reply's end-of-turn token to the start of a reply that follows it at once."""
        rest = self._closing.partition(self.end_of_turn or "\0")[2]
        if not self._between.startswith(self._closing):  # only the whole conversation ends so, as with Phi's EOS
            rest = rest[: len(rest) - len(rest.lstrip())]
        return rest + self._generation_prompt

    @cached_property
    def _generation_prompt(self) -> str:
        chat = self._probe(_USER)
        plain, prompted = self._render(chat), self._render(chat, prompt=True)
        return prompted[_prompt_length(plain, prompted, 0) :]

    def _after(self, chat: Chat, prompt: bool) -> str:
        """What is rendered after `_PROBE`."""
        _, spot, after = self._render(chat, prompt).rpartition(_PROBE)
        return after if spot else ""

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        messages = list(map(as_openai_writes, chat.messages)) if chat.calls_as_text else chat.messages
        messages = list(map(as_parts, messages)) if chat.in_parts or self._in_parts else messages
        return self._renderer.render(messages, chat.tools, prompt, chat.options)


def _ways_to_mark(messages: list[Message]) -> Iterator[list[list[int]]]:
    """Groups of messages that share a mark. A template may treat empty messages differently, or compare messages."""
    others = [number for number, message in enumerate(messages) if message["role"] != "assistant"]
    yield [[number] for number in others]
    yield [[number] for number in others if _says_something(messages[number])]
    equal: dict[str, list[int]] = {}
    for number in others:
        equal.setdefault(repr(messages[number]), []).append(number)
    yield list(equal.values())


def _moved_system_messages(messages: list[Message], positions: _Positions) -> set[int]:
    """Those that the template takes from their place, to the top or into a later question. They bound no reply."""
    ends = {number: at for (number, side), at in positions.items() if side == "e"}
    system = {number for number in ends if messages[number]["role"] in _SYSTEM_ROLES}
    others = ends.keys() - system
    return {number for number in system if any((other < number) != (ends[other] < ends[number]) for other in others)}


def _says_something(message: Message) -> bool:
    first, last = _inner(message["content"])
    return first < last


def _with_marks(message: Message, number: int) -> Message:
    content = message["content"]
    if _MARK in content:
        raise UserError(f"a message holds {brief(_MARK)}, which jaxcp uses to find the replies. Change that word.")
    first, last = _inner(content)
    start, end = (f"{_MARK}{number}{side}{_MARK}" for side in "se")
    return message | {"content": f"{content[:first]}{start}{content[first:last]}{end}{content[last:]}"}


def _inner(content: str) -> Span:
    first, last = _HEAD.match(content).end(), len(content.rstrip())  # type: ignore[union-attr]
    if tag := _TAIL.search(content[max(last - 40, first) : last]):
        last -= len(tag[0])
    return first, max(first, last)


def _prompt_length(prompt: str, text: str, at: int) -> int:
    """How much of `prompt` stands at `at`. One that opens the reasoning shows only in part before an earlier reply."""
    if text.startswith(prompt, at):
        return len(prompt)
    shared = os.path.commonprefix([prompt, text[at : at + len(prompt)]])
    return len(re.sub(r"<[^<>]*$", "", shared))  # the reply's own tag is no part of it, though both start with <


def _kept_and_dropped(reply: Message, said: str) -> Iterator[Finding]:
    """`said` is the reply as rendered."""
    thought, _, answer = reply["content"].rpartition("</think>")
    for text in (thought.rpartition("<think>")[2], *map(reply.get, REASONING_FIELDS)):
        if isinstance(text, str) and text.strip():
            # A short thought, such as the answer itself, may stand in the answer too.
            kept = said.count(text.strip()) > answer.count(text.strip())
            yield (Kind.KEPT if kept else Kind.DROPPED), "reasoning"
    if any(piece.strip() not in said for piece in answer.split(IMAGE)):
        yield Kind.DROPPED, "text of replies"
    if isinstance(calls := reply.get("function_calls"), str) and calls.strip():  # OLMo's calls, which are text
        yield (Kind.KEPT if calls.strip() in said else Kind.DROPPED), "tool calls"
    for name, count in Counter(call["function"]["name"] for call in reply.get("tool_calls", [])).items():
        rendered = said.replace(answer.strip(), "", 1).count(name)
        if rendered:
            yield Kind.KEPT, "tool calls"
        if rendered < count:
            yield Kind.DROPPED, "tool calls"


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True))) or "(?!)")
