"""What a chat template writes around a reply, learnt by rendering tiny conversations and reading what follows `PROBE`.

A template ends a reply in one of three ways, and each gives the token at which the model must learn to stop:

    Fine.<|im_end|>⏎<|im_start|>user      a token closes it                      <|im_end|>
    Fine.<|user|>⏎                        the next speaker's marker follows it   <|user|>, or a tool's after a call
    Fine.⏎⏎### user:                      only text follows it                   the tokenizer's EOS
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import Message
from jaxcp.data.chat.providers import REASONING_FIELDS
from jaxcp.data.chat.variants import for_template, variants
from jaxcp.errors import UserError

PROBE = "q7zxj0eq7zxj"  # letters and digits, which no escaping changes
USER: Message = {"role": "user", "content": "?"}
REPLY: Message = {"role": "assistant", "content": PROBE}
_NEXT = "q7zxjnext"  # what the following message says
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_CALL = {"type": "function", "id": "a" * 9, "function": {"name": PROBE, "arguments": {}}}


class Renderer(Protocol):
    def render(self, messages: list[Message], tools: Any, prompt: bool, options: dict[str, Any]) -> str: ...

    def added_tokens(self) -> list[str]: ...

    def eos_token(self) -> str: ...


class Syntax:
    def __init__(self, renderer: Renderer, in_parts: bool = False) -> None:
        self._renderer, self._in_parts = renderer, in_parts

    def render(self, chat: Chat, prompt: bool = False) -> str:
        messages = [for_template(message, chat, chat.in_parts or self._in_parts) for message in chat.messages]
        return self._renderer.render(messages, chat.tools, prompt or chat.prompted, chat.options)

    def after(self, chat: Chat, prompt: bool) -> str:
        """What is rendered after `PROBE`."""
        _, spot, after = self.render(chat, prompt).rpartition(PROBE)
        return after if spot else ""

    @property
    def eos(self) -> str:
        return self._renderer.eos_token()

    def stop(self, calls: bool) -> str:
        """The token at which a server ends a reply, or one that `calls` tools."""
        return self._stop_after_calls if calls else self._stop

    def ends_turn(self, text: str) -> bool:
        """Whether its last token is one with which the template ends a turn."""
        return text.endswith(self._ending_tokens)

    def only_closes(self, text: str) -> bool:
        """Whether it has nothing but white space, and tokens that end a turn or a text."""
        return not self._closers.sub("", text).strip()

    @cached_property
    def _closers(self) -> re.Pattern[str]:
        return any_of([*self._ending_tokens, self.eos, *self._closing.split(), *self.tokens.findall(self._closing)])

    @property
    def stops(self) -> tuple[str, ...]:
        return self._stop, self._stop_after_calls, self.eos

    def has_call(self, text: str) -> bool:
        """Whether a reply's text has what the template writes before a call's name: a token, or else a word."""
        before = self._one_call.rpartition(PROBE)[0]
        sign = [*self.tokens.findall(before[-20:]), *before.split()[-1:]]
        return any(before.endswith(each) and each in text for each in sign if len(each) > 4)

    def after_results(self, results: list[Message], prompt: str) -> str:
        """All that lies between a reply's calls and the next reply, which begins as the first did after `prompt`."""
        named = ({"name": each["name"], "arguments": {"x": PROBE}} for each in results)
        calls = [_CALL | {"id": f"{number:09}", "function": each} for number, each in enumerate(named)]
        answers = [each | {"tool_call_id": call["id"]} for each, call in zip(results, calls, strict=True)]
        for count in (len(calls), 1):  # Llama's template takes one call at a time
            calling = {"role": "assistant", "content": "", "tool_calls": calls[:count]}
            for variant in variants(Chat([USER, calling, *answers], [], [_TOOL])):
                with suppress(UserError):
                    if (
                        text := self.render(variant, prompt=True)
                        .partition(PROBE)[2]
                        .partition(self.stop(calls=True))[2]
                    ):
                        return self._prompted_as(text, prompt)
        raise UserError("The chat template has no place for tool calls and their results. Set data.chat_template.")

    def _prompted_as(self, text: str, prompt: str) -> str:
        """A prompt's options, such as one that turns reasoning off, show in its generation prompt."""
        opening = self.tokens.search(self.generation_prompt)
        if opening is None or not text.endswith(self.generation_prompt) or opening[0] not in prompt:
            return text
        return text[: opening.start() - len(self.generation_prompt)] + prompt[prompt.rindex(opening[0]) :]

    @cached_property
    def tokens(self) -> re.Pattern[str]:
        return any_of(token for token in self._renderer.added_tokens() if token.strip())

    @cached_property
    def closing_text(self) -> str:
        """What closes a reply, if that is plain text."""
        return "" if self.tokens.search(self._closing) else self._closing.strip()

    @cached_property
    def closes_replies(self) -> bool:
        return bool(self._closing.strip())

    @cached_property
    def endings(self) -> re.Pattern[str]:
        """What closes a reply, where something does."""
        return any_of([self.closing_text] if self.closing_text else self._ending_tokens)

    @cached_property
    def openings(self) -> re.Pattern[str]:
        """How a message after a reply begins: as far as its marker, if that is a token."""
        found = (self._opening_of("user"), self._opening_of("system"), self._opening_of_result)
        return any_of(token[0] if (token := self.tokens.match(text)) else text.rstrip() for text in found)

    @cached_property
    def between_replies(self) -> str:
        """From one reply's end to the start of a reply that follows it at once."""
        rest = self._closing.partition(self.closing_text or self._stop)[2]
        if not self._between("user").startswith(self._closing):  # only the whole conversation ends so, as with Phi's
            rest = rest[: len(rest) - len(rest.lstrip())]
        return rest + self.generation_prompt

    @cached_property
    def generation_prompt(self) -> str:
        chat = self._probe(USER)
        plain, prompted = self.render(chat), self.render(chat, prompt=True)
        return prompted[prompt_length(plain, prompted, 0) :]

    @cached_property
    def fewest_tools(self) -> list[dict[str, Any]] | None:
        """With which the template renders a conversation."""
        candidates: list[Any] = [None, [], [_TOOL]]
        for tools in candidates:
            with suppress(UserError):
                self.render(Chat([USER, REPLY], [], tools))
                return tools
        return None

    @cached_property
    def reasoning_field(self) -> str | None:
        """The key of a message from which the template takes its reasoning."""
        for field in REASONING_FIELDS:
            with suppress(UserError):
                if PROBE in self.render(self._probe(USER, {"role": "assistant", "content": ".", field: PROBE})):
                    return field
        return None

    @cached_property
    def _stop(self) -> str:
        token = self.tokens.search(self._closing) or self.tokens.search(self._between("user"))
        return token[0] if token else self.eos

    @cached_property
    def _stop_after_calls(self) -> str:
        if not self.tokens.search(self._closing):
            marker = self.tokens.search(self._opening_of_result)
            return marker[0] if marker and self.tokens.search(self._between("user")) else self._stop
        last = self.tokens.findall(self._after_calls)[-1:]
        is_own = last and self._after_calls.rstrip().endswith(last[0]) and self._stop not in self._after_calls
        return last[0] if is_own else self._stop

    @cached_property
    def _ending_tokens(self) -> tuple[str, ...]:
        """A template may end the last reply, an earlier one and a tool call each in its own way."""
        return self._stop, self._stop_after_calls, *self.tokens.findall(self._between("user"))[:1]

    @cached_property
    def _closing(self) -> str:
        return self.after(self._probe(USER, REPLY), False)

    @cached_property
    def _one_call(self) -> str:
        return self._with_calls(1)

    @cached_property
    def _after_calls(self) -> str:
        """Of two calls where the template takes them: some of DeepSeek's end only a turn that has several."""
        return (self._with_calls(2) or self._one_call).rpartition(PROBE)[2]

    @cached_property
    def _opening_of_result(self) -> str:
        alone = self._one_call.rpartition(PROBE)[2]
        answered = self._with_calls(1, {"role": "tool", "content": _NEXT, "tool_call_id": _CALL["id"]})
        before, found, _ = answered.rpartition(PROBE)[2].partition(_NEXT)
        return before[prompt_length(alone, before, 0) :].lstrip() if found else ""

    def _opening_of(self, role: str) -> str:
        between = self._between(role)
        return between[prompt_length(self._closing, between, 0) :].lstrip()

    def _between(self, role: str) -> str:
        """From the end of a reply to the start of what is said next; empty if the template has no place for that."""
        with suppress(UserError):
            chat = self._probe(USER, REPLY, {"role": role, "content": _NEXT})
            before, found, _ = self.after(chat, False).partition(_NEXT)
            return before if found else ""
        return ""

    def _with_calls(self, count: int, *later: Message) -> str:
        """A conversation with so many calls; empty if the template takes no such calls."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        for variant in variants(Chat([USER, calling, *later], [], [_TOOL])):
            with suppress(UserError):
                if PROBE in (text := self.render(variant)):
                    return text
        return ""

    def _probe(self, *messages: Message) -> Chat:
        return Chat(list(messages), [], self.fewest_tools)


def prompt_length(prompt: str, text: str, at: int) -> int:
    """How much of `prompt` stands at `at`. One that opens the reasoning shows only in part before an earlier reply."""
    if text.startswith(prompt, at):
        return len(prompt)
    shared = os.path.commonprefix([prompt, text[at : at + len(prompt)]])
    return len(re.sub(r"<[^<>]*$", "", shared))  # the reply's own tag is no part of it, though both start with <


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True))) or "(?!)")
