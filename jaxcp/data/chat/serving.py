"""Each reply of a conversation in the context in which a server would sample it.

That is the rendering of the messages before it with the generation prompt, and then the reply as it is rendered when it
is last. Most templates give just that in the whole conversation. Others rewrite earlier turns, as Qwen3's drops their
reasoning. Such a reply gets a sequence of its own, and is only context in the later ones:

    question 1 │ answer 1 │ question 2 │ ⟦reasoning 2, answer 2⟧
    question 1 │ ⟦reasoning 1, answer 1⟧

To render all that precedes each reply would take quadratic time. So most replies are rendered with only the reply
before them, or the last of a turn with its turn. All that precedes is rendered at distances that double. If that
differs where the short rendering doesn't, the template rewrites from afar, and every reply gets the full check.
"""

from contextlib import suppress
from dataclasses import replace

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE
from jaxcp.data.chat.syntax import USER
from jaxcp.data.chat.template import OF_REPLIES, Marked, Rendering, Reply, Span, Template, kept_and_dropped
from jaxcp.data.findings import Finding, Kind
from jaxcp.errors import UserError

_ANCHOR = 16  # characters of the message before a reply, by which its place is found in another rendering
_ENDS_KEPT = 128  # characters at each end of a text in a stand-in


def as_served(template: Template, chat: Chat) -> list[Marked]:
    """The sequences that have each trained reply once between them, the earliest first."""
    whole = template.mark(chat)
    assert whole.rendering is not None
    found = _sequences(whole.rendering, thorough=False) or _sequences(whole.rendering, thorough=True)
    if len(found) < 2 and all(each.text == whole.text for each in found):
        return [whole]
    findings = {each for each in whole.findings if not _is_settled(each, whole, found)}.union(
        *(x.findings for x in found)
    )
    return [replace(each, findings=frozenset(findings)) for each in reversed(found)]


def elided(value: object) -> object:
    """For a stand-in, which only shows how a template treats what follows."""
    if isinstance(value, str) and len(value) > 2 * _ENDS_KEPT:
        return value[:_ENDS_KEPT] + value[-_ENDS_KEPT:]
    return value


def _sequences(whole: Rendering, thorough: bool) -> list[Marked]:
    """The last first. Nothing, if it must be done again `thorough`ly."""
    messages, weights = whole.chat.messages, whole.chat.weights
    numbers = [n for n, message in enumerate(messages) if message["role"] == "assistant" and weights[n]]
    sequences: list[Marked] = []
    base, own, after = whole, dict[int, tuple[Span, Reply]](), set[str]()
    later: Span | None = None
    for number in reversed(numbers):
        span, _ = base.reply(number)
        if span == later:  # the template has joined the two
            continue
        role, count = messages[number - 1]["role"], len(own)
        is_due = thorough or count & (count - 1) == 0 or role not in after or number == numbers[0]
        after.add(role)
        prompt = None
        if is_due or not _looks_served(base, number):
            last = base
            with suppress(UserError):  # no server would have sampled it, as with a greeting before any question
                last = base.until(number)
            is_same = last is base or _ends_with(base, last.text, _said(base, number, 0), at=0)
            prompt = _other_prompt(base if is_same else last, number)
            if not is_same or prompt is not None:
                if not thorough and count > 2 and _looks_served(base, number):
                    return []
                sequences += [_marked(base, own)] if own else []
                base, own = last, {}
        later = base.reply(number)[0]
        if prompt is None:
            own[number] = base.reply(number)
        else:
            alone = _marked(base, {number: base.reply(number)})
            ((start, stop), reply), *_ = alone.replies.items()
            replies = {(len(prompt), len(prompt) + stop - start): reply}
            sequences.append(replace(alone, text=prompt + alone.text[start:], replies=replies))
    return sequences + ([_marked(base, own)] if own else [])


def _marked(base: Rendering, replies: dict[int, tuple[Span, Reply]]) -> Marked:
    messages, ordered = base.chat.messages, sorted(replies.items())
    findings = (x for n, (span, _) in ordered for x in kept_and_dropped(messages[n], base.text[slice(*span)]))
    images = sum(message["content"].count(IMAGE) for message in messages)
    return Marked(base.text, dict(each for _, each in ordered), frozenset(findings), images=images)


def _said(base: Rendering, number: int, start: int) -> str:
    """Up to the end of a reply. The token that closes it is left out: its label is the model's stop in any case."""
    (first, stop), reply = base.reply(number)
    if reply.closed:
        stop = max(
            (each.start() for each in base.template.syntax.tokens.finditer(base.text, first, stop)), default=stop
        )
    return base.text[start:stop]


def _ends_with(base: Rendering, text: str, said: str, at: int) -> bool:
    """Whether `said` stands there, and then only what closes a conversation."""
    return at >= 0 and text.startswith(said, at) and base.template.syntax.only_closes(text[at + len(said) :])


def _looks_served(base: Rendering, number: int) -> bool:
    """Whether it reads the same, from an earlier reply on, at the end of a stand-in for the conversation."""
    messages, earlier = base.chat.messages, None
    speakers = (messages[n]["role"] for n in range(number + 1, len(messages)))
    ends_turn = next((role for role in speakers if role in ("user", "assistant")), "user") == "user"
    in_turn = True
    for n in range(number - 1, -1, -1):
        in_turn &= messages[n]["role"] != "user"
        earlier = n if messages[n]["role"] == "assistant" and (in_turn or earlier is None) else earlier
        if earlier is not None and not (ends_turn and in_turn):
            break
    if earlier is None:
        return False
    first = earlier  # the stand-in has what that reply answers, so that its beginning is compared too
    while first and messages[first - 1]["role"] in ("tool", "ipython"):
        first -= 1
    first -= first > 0 and messages[first - 1]["role"] in ("user", "assistant")
    start = base.positions.get((earlier - 1, "e"), base.reply(earlier)[0][0])
    asking = [USER] * (messages[first]["role"] != "user")
    system = [{key: elided(x) for key, x in messages[0].items()}] * (messages[0]["role"] in ("system", "developer"))
    tools = base.chat.tools and base.chat.tools[:1]
    with suppress(UserError):
        short = replace(base.chat, messages=[*system, *asking, *messages[first : number + 1]], tools=tools)
        text, said = base.template.syntax.render(short), _said(base, number, start)
        prompt = base.template.syntax.render(replace(short, messages=short.messages[:-1]), prompt=True)
        at = text.rfind(said)
        return _ends_with(base, text, said, at) and prompt.startswith(text[: at + base.reply(number)[0][0] - start])
    return False


def _other_prompt(base: Rendering, number: int) -> str | None:
    """The server's prompt for a reply, if `base` has another before it.

    Mistral's template loses the system message there, and gpt-oss's the reasoning of the calls before an answer.
    What a prompt has after the reply's start, such as a tag that opens reasoning which the reply lacks, is left out.
    """
    (start, _), _ = base.reply(number)
    first, last = (base.positions.get((number - 1, side)) for side in "se")
    with suppress(UserError):
        prompt = base.template.syntax.render(replace(base.chat, messages=base.chat.messages[:number]), prompt=True)
        if first is not None and last is not None and not prompt.startswith(base.text[:start]):
            before, anchor, _ = prompt.rpartition(base.text[max(first, last - _ANCHOR) : start])
            return before + anchor if anchor else None
    return None


def _is_settled(finding: Finding, whole: Marked, sequences: list[Marked]) -> bool:
    """Whether the sequences say better what became of it. A message isn't dropped if one of them has it."""
    kind, what = finding
    if kind is not Kind.DROPPED or not what.endswith(" messages"):
        return kind in (Kind.DROPPED, Kind.KEPT) and what in OF_REPLIES
    assert whole.rendering is not None
    texts = (x["content"].strip() for x in whole.rendering.chat.messages if what == f"{x['role']} messages")
    lacking = [text for text in texts if text not in whole.text]
    return bool(lacking) and all(any(text in each.text for each in sequences) for text in lacking)
