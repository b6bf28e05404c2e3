"""Finding the assistant's replies in a conversation, as its chat template finally renders it.

Rendering turn by turn takes quadratic time, and fails where a template rewrites earlier turns. So the conversation is
rendered a second time, with a marker (▶ and ◀ below) around the content of every message that is not the assistant's.
If removing the markers gives the first text back, they show where those messages are. Replies lie in the gaps:

    …you?◀<|im_end|>⏎<|im_start|>assistant⏎Fine.<|im_end|>⏎<|im_start|>user⏎▶Good…
          └ what the generation prompt adds ┘└─ trained ──┘ up to the gap's last end-of-turn token
"""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE, REASONING_KEYS, REASONING_PARTS, Message
from jaxcp.data.chat.providers import REASONING_FIELDS
from jaxcp.data.chat.syntax import PROBE, REPLY, USER, Renderer, Syntax, any_of, prompt_length
from jaxcp.data.chat.variants import variants, with_reasoning_in
from jaxcp.data.findings import Finding, Kind
from jaxcp.errors import SettingError, UserError, brief

Span = tuple[int, int]
_Positions = dict[tuple[int, str], int]

_MARK = "q7zxj"  # letters and digits, which no escaping changes
_MARKS = re.compile(rf"{_MARK}(\d+)([se]){_MARK}")
# White space, tags and switches, which templates trim or look for, stay outside the marks.
_HEAD, _TAIL = re.compile(r"\s*(?:<\w+>|/(?:no_)?think\b\s*)?"), re.compile(r"(</\w+>|\s*/(?:no_)?think)$")
OF_REPLIES = ("reasoning", "text of replies", "tool calls")  # what `kept_and_dropped` finds
_KEPT_PROMPTS = 64
_SYSTEM_ROLES = ("system", "developer")
_HIDDEN = (
    "the chat template changes what the user says in a way that hides where the replies are. "
    "Give another as data.chat_template, or tokenize the records yourself."
)


class Reply(NamedTuple):
    weight: float  # in the loss
    stop: str | None  # the token that must be its last label; None if the sampler was cut off
    closed: bool = False  # whether its text ends in a token that ends turns, whose place that label takes


@dataclass(frozen=True)
class Marked:
    text: str
    replies: dict[Span, Reply]  # by their ranges of characters
    findings: frozenset[Finding] = frozenset()
    follows: bool = False  # whether a model wrote it after a prompt, which is tokenized apart
    images: int | None = None  # how many of its conversation's it has, if it may end before the last
    rendering: "Rendering | None" = field(default=None, compare=False)


class Rendering:
    """A conversation's text. Its replies are found as they are asked for, since each may take a probe."""

    def __init__(self, template: "Template", chat: Chat) -> None:
        self.template, self.chat, self.text = template, chat, template.syntax.render(chat)
        self._replies: dict[int, tuple[Span, Reply]] = {}

    @cached_property
    def positions(self) -> _Positions:
        return self.template.positions(self.chat, self.text)

    @cached_property
    def in_order(self) -> bool:
        return all(one[0] <= other[0] for one, other in pairwise(self.positions))

    def until(self, number: int) -> "Rendering":
        """Of the conversation whose last message that is."""
        chat, count = self.chat, number + 1
        if count == len(chat.messages):
            return self
        return Rendering(self.template, replace(chat, messages=chat.messages[:count], weights=chat.weights[:count]))

    def reply(self, number: int) -> tuple[Span, Reply]:
        """Where that message of the assistant's lies. The replies between the same two messages are found together."""
        if number not in self._replies:
            template, chat, text, borders = self.template, self.chat, self.text, self._borders
            place = bisect.bisect(borders, number)
            before, after = borders[place - 1] if place else None, borders[place]
            numbers = range(0 if before is None else before, after)
            replies = [n for n in numbers if chat.messages[n]["role"] == "assistant"]
            stop = self.positions.get((after, "s"), self.positions.get((after, "e"), len(text)))
            start = template.reply_start(chat, before, text, self.positions, stop)
            for n, span in zip(replies, template.spans(text, start, stop, len(replies)), strict=True):
                ending = template.syntax.stop("tool_calls" in chat.messages[n])
                self._replies[n] = span, Reply(chat.weights[n], ending, template.syntax.ends_turn(text[slice(*span)]))
        return self._replies[number]

    @cached_property
    def _borders(self) -> list[int]:
        """The other messages that are rendered in their places, and then the end."""
        moved = set() if self.in_order else _moved_system_messages(self.chat.messages, self.positions)
        return [*sorted({n for n, side in self.positions if side == "e"} - moved), len(self.chat.messages)]


class Template:
    def __init__(self, renderer: Renderer, in_parts: bool = False) -> None:
        """`in_parts` is for a template that may take no plain string as a content."""
        self.syntax = Syntax(renderer, in_parts)
        self._prompts: dict[str, str] = {}

    def mark(self, chat: Chat) -> Marked:
        """Of the first variant of `chat` that the template renders with its tool calls, or else at all."""
        chat, notes = self._with_reasoning_placed(self._without_own_ends(chat))
        first: Marked | None = None
        errors = []
        for variant in variants(chat):
            if first and not variant.arguments_as_text and variant.no_content is not None:
                continue  # only those changes can make calls appear
            try:
                marked = self._mark(variant, notes)
            except SettingError:
                raise
            except UserError as error:
                errors.append(error)
                continue
            if (Kind.DROPPED, "developer messages") in marked.findings:  # OpenAI's newer name for the system's
                as_system = [x | {"role": "system"} if x["role"] == "developer" else x for x in chat.messages]
                return self.mark(replace(chat, messages=as_system))
            if (Kind.DROPPED, "tool calls") not in marked.findings:
                return marked
            first = first or marked
        if first is None:
            raise errors[0]
        return first

    def prompt(self, chat: Chat) -> Marked:
        """What a server would hand the model. Its earlier replies are context, which may lose its reasoning."""
        marked = self.mark(replace(chat, weights=[1.0] * len(chat.messages), prompted=True))
        return Marked(marked.text, {}, frozenset(each for each in marked.findings if each[1] != "reasoning"))

    def _without_own_ends(self, chat: Chat) -> Chat:
        """A reply that was saved with its end-of-turn token gets no second one."""

        def bare(message: Message) -> Message:
            content = message["content"].rstrip()
            if message["role"] == "assistant" and content.endswith((">", "]")):  # spares most replies the probe
                with suppress(UserError):  # it shows when the conversation is rendered
                    if content.endswith(end := self.syntax.stop(calls=False)):
                        return message | {"content": content.removesuffix(end)}
            return message

        return replace(chat, messages=list(map(bare, chat.messages)))

    def _with_reasoning_placed(self, chat: Chat) -> tuple[Chat, set[Finding]]:
        if all(map(REASONING_KEYS.isdisjoint, chat.messages)):
            return chat, set()
        key, notes = self.syntax.reasoning_field, set()
        if key is None and any(REASONING_PARTS in message for message in chat.messages):
            notes.add((Kind.NOTE, "reasoning parts are put in <think> tags, since the template has no field for them"))
        return replace(chat, messages=[with_reasoning_in(key, message) for message in chat.messages]), notes

    def _mark(self, chat: Chat, notes: set[Finding]) -> Marked:
        rendering, trained = Rendering(self, chat), dict[Span, Reply]()
        text, positions = rendering.text, rendering.positions
        findings = notes | {(Kind.DROPPED, "tools")} if self._drops_tools(chat, text) else set(notes)
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                span, reply = rendering.reply(number)
                if trained.get(span, reply).weight != reply.weight:
                    raise UserError(
                        "the chat template joins replies whose weights differ, or hides where the first of them ends. "
                        "Make them one."
                    )
                trained[span] = reply
                findings.update(kept_and_dropped(message, text[slice(*span)]) if reply.weight else ())
            elif (number, "e") not in positions and _says_something(message):
                findings.add((Kind.DROPPED, f"{message['role']} messages"))
        if not rendering.in_order and any(start < at < stop for start, stop in trained for at in positions.values()):
            raise UserError(_HIDDEN)
        return Marked(text, trained, frozenset(findings), rendering=rendering)

    def _drops_tools(self, chat: Chat, text: str) -> bool:
        if chat.tools:
            with suppress(UserError):  # it needs them
                return self.syntax.render(replace(chat, tools=self.syntax.fewest_tools)) == text
        return False

    def positions(self, chat: Chat, text: str) -> _Positions:
        """Where in `text` each message that is not the assistant's starts (s) and ends (e), in the text's order."""
        for groups in _ways_to_mark(chat.messages):
            marks = {number: group[0] for group in groups for number in group}
            messages = [_with_marks(m, marks[n]) if n in marks else m for n, m in enumerate(chat.messages)]
            pieces = _MARKS.split(self.syntax.render(replace(chat, messages=messages)))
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

    def reply_start(self, chat: Chat, before: int | None, text: str, positions: _Positions, stop: int) -> int:
        """The end of the generation prompt that follows message `before`."""
        system = chat.messages[:1] if chat.messages[0]["role"] in _SYSTEM_ROLES and before else []
        at = 0 if before is None else positions[before, "e"]
        if before is None or (
            chat.messages[before]["role"] == "system" and self.syntax.generation_prompt
        ):  # nobody asked
            header = text.find(self.syntax.generation_prompt.strip().partition("\n")[0], at, stop)
            return at if header < 0 else header + prompt_length(self.syntax.generation_prompt.lstrip(), text, header)
        message = chat.messages[before]
        first, last = _inner(content := message["content"])
        message = message | {"content": f"{content[:first]}.{PROBE}{content[last:]}"}
        if message["role"] in ("tool", "ipython"):  # the template may look back at the call
            earlier = (chat.messages[number] for number in range(before, -1, -1))
            tools = chat.tools and chat.tools[:1]
            call = next((other for other in earlier if other["role"] == "assistant"), REPLY)
            prompt = self.syntax.after(replace(chat, messages=[*system, USER, call, message], tools=tools), True)
        elif (prompt := self._prompts.get(key := repr((system, message, chat.options)), "")) == "":
            prompt = self.syntax.after(replace(chat, messages=[*system, message], tools=self.syntax.fewest_tools), True)
            if len(self._prompts) >= _KEPT_PROMPTS:
                self._prompts.clear()
            self._prompts[key] = prompt
        return at + prompt_length(prompt, text, at)

    def spans(self, text: str, start: int, stop: int, count: int) -> list[Span]:
        """Of `count` replies in a row. Where nothing shows where each ends, each gets the whole."""
        syntax, again = self.syntax, self.syntax.between_replies
        if syntax.closes_replies and (ends := [end.end() for end in syntax.endings.finditer(text, start, stop)]):
            if len(ends) > count:  # a reply quotes the token, or has several channels
                ends = [*(end for end in ends[:-1] if text.startswith(again, end)), ends[-1]]
        else:  # only the next message's opening says that the turn is over
            ends = [each.start() for each in any_of([again.partition("\n")[0]]).finditer(text, start, stop)]
            openings = [each.start() for each in syntax.openings.finditer(text, start, stop)]
            ends.append(openings[-1] if openings and stop < len(text) else stop)
        if count == 1 or len(ends) != count:
            return [(start, ends[-1])] * count
        later_starts = [end + prompt_length(again, text, end) for end in ends[:-1]]
        return list(zip([start, *later_starts], ends, strict=True))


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


def kept_and_dropped(reply: Message, said: str) -> Iterator[Finding]:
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
