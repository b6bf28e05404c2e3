"""A group of rollouts as text. The prompt is rendered and tokenized once, and each completion follows it as sampled."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import REASONING_KEYS, Message
from jaxcp.data.chat.serving import as_served, elided
from jaxcp.data.chat.template import Marked, Reply, Template
from jaxcp.data.formats import Completion
from jaxcp.data.values import number_of
from jaxcp.errors import UserError, brief

Turns = tuple[list[Message], list[float]]  # with each one's weight
_Sequences = list[tuple[str, Marked]]  # of a completion: what stands before each one's first label, and the rest
Ending = Enum("Ending", "STOP CALLS CUT")

_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "completed"), Ending.STOP),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), Ending.CALLS),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length", "abort"), Ending.CUT),
    **dict.fromkeys(("content_filter", "incomplete"), Ending.CUT),
}


def ending_of(column: str, given: Any) -> Ending:
    if column.endswith("truncated"):
        return Ending.CUT if number_of(column, given or 0) else Ending.STOP
    reason = given.get("type") if isinstance(given, dict) else given  # SGLang's is an object
    ending = _FINISH_REASONS.get(str(reason or "stop").strip().lower())
    if ending is None and column != "stop_reason":  # vLLM's is the string or the token at which it stopped
        raise UserError(f"a {column} is {brief(given)}. It must be stop, length or tool_calls.")
    return ending or Ending.STOP


class Rollouts(NamedTuple):
    prompt: str | Chat
    completions: dict[str, str | Turns]  # each by a name for messages
    endings: list[Ending]

    def rendered(self, template: Template, flat: bool) -> list[Sequence[Completion | Marked]]:
        """The prompt, and then each completion's sequences. With `flat` it has one, whatever the template rewrites."""
        if isinstance(self.prompt, str):
            texts, eos = zip(map(str, self.completions.values()), self.endings, strict=True), template.syntax.eos
            stops: tuple[str, ...] = (eos,)
            with suppress(UserError):  # there need be no template
                stops = template.syntax.stops
            prompt = Completion(self.prompt, len(self.prompt), ends=False)
            return [[prompt], *([_as_sampled(text, ending, eos, stops)] for text, ending in texts)]
        served = template.prompt(self.prompt)
        completions = list(self._after_their_prompts(_Replies(self.prompt, template, flat), served.text))
        distinct = list({prompt for sequences in completions for prompt, _ in sequences})
        common = os.path.commonprefix(distinct)
        if len(distinct) > 1:  # they part after a token, so that the tokens are the same as if they didn't
            common = common[: max((end.end() for end in template.syntax.tokens.finditer(common)), default=len(common))]
        led = [[_behind(prompt[len(common) :], each) for prompt, each in sequences] for sequences in completions]
        return [[Marked(common, {}, served.findings)], *led]

    def _after_their_prompts(self, replies: "_Replies", served: str) -> Iterator[_Sequences]:
        syntax = replies.template.syntax
        stops = syntax.stops
        for (name, said), ending in zip(self.completions.items(), self.endings, strict=True):
            if not isinstance(said, str) and ending is Ending.CUT and _is_only_text(said[0]):
                said = said[0][0]["content"]
            if isinstance(said, str):
                stop = syntax.stop(calls=ending is Ending.CALLS or syntax.has_call(said))
                closing = "" if ending is Ending.CUT or said.rstrip().endswith(stops) else syntax.closing_text
                yield [(served, _as_sampled(said.removesuffix(closing) + closing, ending, stop, stops))]
            else:
                *earlier, (prompt, last) = replies.rendered(name, said)
                yield [*earlier, (prompt, _unfinished(last, said[0][-1]) if ending is Ending.CUT else last)]


class _Replies:
    """Renders completions that are messages. Each whole conversation would take the prompt's time again, so they
    follow a short stand-in for it. The first of each kind shows that the template then writes them no differently."""

    def __init__(self, chat: Chat, template: Template, flat: bool) -> None:
        self.template, self._chat, self._short, self._flat = template, chat, _stand_in(chat), flat
        self._prompts: dict[tuple[object, ...], str | None] = {}  # the true one, where the stand-in serves

    def rendered(self, name: str, turns: Turns) -> _Sequences:
        messages, key, short = turns[0], None, None
        with suppress(UserError):  # it shows below, if the whole conversation has it too
            (before, short), *later = self._after(self._short, name, turns)
            if not later:
                key = before, any(each["role"] == "user" for each in messages), "tool_calls" in messages[-1]
            if key and (prompt := self._prompts.get(key)):
                return [(prompt, short)]
        sequences = self._after(self._chat, name, turns)
        if key and short:
            is_alike = [(each.text, each.replies) for _, each in sequences] == [(short.text, short.replies)]
            self._prompts.setdefault(key, sequences[0][0] if is_alike else None)
        return sequences

    def _after(self, chat: Chat, name: str, turns: Turns) -> _Sequences:
        chat, found = replace(chat, messages=chat.messages + turns[0], weights=chat.weights + turns[1]), []
        for marked in [self.template.mark(chat)] if self._flat else as_served(self.template, chat):
            if not (own := {span: reply for span, reply in marked.replies.items() if reply.weight}):
                raise UserError(f"{name} has no token to train. It needs a reply of the assistant's.")
            start, stop = min(own)[0], max(own)[1]
            moved = {(first - start, last - start): reply for (first, last), reply in own.items()}
            found.append((marked.text[:start], Marked(marked.text[start:stop], moved, marked.findings, follows=True)))
        return found


def _stand_in(chat: Chat) -> Chat:
    """Its system message, its last question, and its last call with the results."""
    roles = [message["role"] for message in chat.messages]
    asked, called = (
        max((n for n, each in enumerate(roles) if each == role), default=0) for role in ("user", "assistant")
    )
    kept = {asked, *range(max(asked, called), len(roles)), *([0] if roles[0] in ("system", "developer") else [])}
    messages = [{key: elided(value) for key, value in chat.messages[n].items()} for n in sorted(kept)]
    return replace(chat, messages=messages, weights=[0.0] * len(messages), tools=chat.tools and chat.tools[:1])


def _as_sampled(text: str, ending: Ending, stop: str, stops: tuple[str, ...]) -> Marked:
    if text.rstrip().endswith(stops):  # it was decoded with its end token
        text, ending = text.rstrip(), Ending.CUT
    return Marked(text, {(0, len(text)): Reply(1.0, None if ending is Ending.CUT else stop)}, follows=True)


def _is_only_text(messages: list[Message]) -> bool:
    return len(messages) == 1 and messages[0].keys().isdisjoint(("tool_calls", *REASONING_KEYS))


def _unfinished(marked: Marked, last: Message) -> Marked:
    """Without what the template has written after the model's last words."""
    if last["role"] != "assistant":
        return marked
    *earlier, ((start, stop), reply) = marked.replies.items()
    texts = (last.get(key) for key in ("content", *sorted(REASONING_KEYS)))
    words = next((text.strip() for text in texts if isinstance(text, str) and text.strip()), "")
    if "tool_calls" not in last and words and (at := marked.text.rfind(words, start)) >= 0:
        stop = at + len(words)
    elif reply.stop:
        stop = len(marked.text.removesuffix(reply.stop))
    return replace(marked, text=marked.text[:stop], replies=dict(earlier) | {(start, stop): Reply(reply.weight, None)})


def _behind(context: str, marked: Marked) -> Marked:
    moved = {(start + len(context), stop + len(context)): reply for (start, stop), reply in marked.replies.items()}
    return replace(marked, text=context + marked.text, replies=moved)
