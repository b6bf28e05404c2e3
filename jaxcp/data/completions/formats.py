"""What a record means under an objective other than SFT: a pair, a group of rollouts, or one document."""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.chat.conversations import OF_CHATS
from jaxcp.data.completions.documents import (
    UNKNOWN,
    advantages_of,
    record_of,
    record_of_document,
    record_of_sequences,
    trimmed,
    with_columns,
)
from jaxcp.data.completions.rollouts import Ending, Rollouts, ending_of
from jaxcp.data.completions.texts import LIKELY_PROMPTS, PROMPTS, with_their_prompt
from jaxcp.data.completions.turns import OF_A_TURN, completion_of, is_of_tokens, read_turn, tokens_of
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.formats import VERDICTS, Columns, Parsed, normalized
from jaxcp.data.forms import PAIRS, SYSTEM, Form
from jaxcp.data.refusals import refuse_unused_columns
from jaxcp.data.tokenized import IGNORE, PER_TOKEN, Document, Outcome, integers
from jaxcp.data.trees.items import are_records, items_of, naming, numbered
from jaxcp.data.values import number_of, unpacked
from jaxcp.errors import SettingError, UserError, brief

# The columns that hold the completions. A record that has those of several forms takes the first.
_FORMS = {
    "dpo": (("chosen_ids", "rejected_ids"), ("chosen", "rejected")),
    "grpo": (("completion_ids",), ("completions",), ("rollouts",)),
}
_NEEDS = {
    "dpo": "chosen and rejected, or prompt_ids, chosen_ids and rejected_ids",
    "grpo": "prompt and completions, prompt_ids and completion_ids, or rollouts. "
    "To have the model sample them, set objective.reward_funcs",
}
# Columns that would change the loss in the programs that write them, and what to call them here.
_OTHER_NAMES = {
    **dict.fromkeys(("tool_mask", "env_mask", "loss_mask", "response_mask", "action_mask"), "completion_mask"),
    **dict.fromkeys(("completion_masks", "assistant_masks", "chosen_labels", "rejected_labels"), "completion_mask"),
    **dict.fromkeys(("chosen_loss_mask", "rejected_loss_mask"), "completion_mask"),
    **dict.fromkeys(("old_logprobs", "old_log_probs", "old_per_token_logps", "sampling_per_token_logps"), "logprobs"),
    **dict.fromkeys(("log_probs", "completion_logprobs", "rollout_log_probs", "sampling_logprobs"), "logprobs"),
    "advantage": "advantages",
}
_PADDING_MASKS = ("prompt_mask", "prompt_attention_mask", "chosen_attention_mask", "rejected_attention_mask")
_FINISH_REASONS = ("finish_reason", "finish_reasons", "truncated", "is_truncated", "stop_reason")
_REASON = Kind.IGNORED_COLUMN, "finish_reason"  # of a rollout, which is read with the group's
_LOWEST_LOGPROB = -80  # a little lower, and the probability ratio overflows float32
_LEFT_OUT = Parsed(None, ((Kind.NOTE, "the weight is 0, which leaves a record out"),))
_KNOWN = {
    *(name for forms in _FORMS.values() for form in forms for name in form),
    *(*PROMPTS, *LIKELY_PROMPTS, *_OTHER_NAMES, *_PADDING_MASKS, *_FINISH_REASONS, "prompt_ids"),
}


class _Record(dict[str, Any]):
    """Notes the columns that are read, so that the others can be reported."""

    def __init__(self, columns: dict[str, Any]) -> None:
        super().__init__(columns)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return super().get(name, default)


@dataclass(frozen=True)
class CompletionColumns(Columns):
    objective: str = "custom"
    scaled: bool = True  # whether advantages are divided by the rewards' standard deviation

    @property
    def verdicts(self) -> tuple[str, ...]:
        """A loss that reads `label` learns from the bad examples too."""
        return tuple(name for name in VERDICTS if name not in self.read_by_the_loss)

    @property
    def forms(self) -> tuple[Form, ...]:
        """A column that the loss reads stays as it is."""
        forms = {"dpo": PAIRS, "grpo": SYSTEM}.get(self.objective, super().forms)
        return tuple(form for form in forms if set(form[0]).isdisjoint(self.read_by_the_loss))

    def knows(self, name: str) -> bool:
        return super().knows(name) or name in _KNOWN or name in self.read_by_the_loss

    def read_whole_text(self, text: str) -> Parsed:
        return replace(self, text="text").read(("text",), {"text": text}, vocab=0)

    def read(self, keys: tuple[str, ...], columns: dict[str, Any], vocab: int) -> Parsed:
        has_sequences = are_records(columns.get("sequences"))
        forms = _FORMS.get(self.objective) or (*_FORMS["dpo"], *_FORMS["grpo"], *[("sequences",)] * has_sequences)
        form = next((form for form in forms if all(name in columns for name in form)), None)
        if self.objective == "custom" and not has_sequences and (form is None or self.text or self.format != "auto"):
            return self._read_document(keys, columns, vocab)
        if form is None:
            raise UserError(
                f"the record has the columns {self.listed(keys, columns)}. "
                f"objective.type={self.objective} needs {_NEEDS[self.objective]}."
            )
        if not isinstance(weight := self.weight_of(record := _Record(columns)), float):
            raise UserError(f"{self.weight} is a list. Give a record with completions one weight.")
        if weight == 0:
            return _LEFT_OUT
        completions = _completions(record, form)
        values = self._values(record, len(completions))
        endings = _endings(record, list(completions.values())) if len(form) == 1 else None
        finish = partial(
            self._finish, values=values, weight=weight, outcomes=_outcomes(record, list(completions.values()), endings)
        )
        cut_off = [ending is Ending.CUT for ending in endings or [Ending.STOP] * len(completions)]
        trim = partial(trimmed, list(completions), cut_off=cut_off)
        if form[0].endswith("_ids"):
            parsed = Parsed(finish(_tokenized(record, completions, vocab), tokenized=True), sampled=len(form) == 1)
        elif "completion_mask" in record:
            raise SettingError("completion_mask needs completion_ids. In text, a tool's output is a tool message.")
        elif form == ("rollouts",) and any(map(is_of_tokens, completions.values())):
            parsed = self._read_turns(record, completions, vocab, values, finish)
        elif form == ("sequences",) or (form == ("rollouts",) and record.keys().isdisjoint(PROMPTS)):
            record.used.update(OF_CHATS)
            items = self._of_items.read_items(completions, columns, vocab)
            if left_out := [name for name, item in items if item.content is None]:
                raise UserError(f"{left_out[0]} is marked as bad, but it has a place among the others. Take it out.")
            items = tuple((name, x._replace(findings=tuple(set(x.findings) - {_REASON}))) for name, x in items)
            parsed = Parsed(None, finish=lambda each: finish(numbered(trim(each))), items=items)
        elif isinstance(texts := with_their_prompt(record, completions, self.ignored, endings), Rollouts):
            parsed = Parsed(texts, finish=lambda each: finish(record_of(each[0][0].ids, each[1:])), sampled=True)
        else:
            parsed = Parsed(texts, finish=lambda each: finish(record_of_sequences(trim(each))))
        return parsed._replace(findings=(*parsed.findings, *self._findings(keys, record, form)))

    @property
    def _of_items(self) -> Columns:
        """How the conversations of `rollouts` are read, and `sequences`."""
        own = {each.name: getattr(self, each.name) for each in fields(Columns)}
        return replace(Columns(**own), names=(), weight=None)

    def _read_turns(
        self, record: _Record, rollouts: dict[str, Any], vocab: int, values: dict[str, Any], finish: Any
    ) -> Parsed:
        items, logprobs, ignored = [], [], set[str]()
        for name, rollout in rollouts.items():
            turns = []
            for number, (place, turn) in enumerate(items_of(name, rollout, "turn").items()):
                with naming(place):
                    if not isinstance(turn := unpacked(turn), dict):
                        raise UserError(f"the turn is {brief(turn)}. It needs prompt_ids and completion_ids.")
                    given = {normalized(key): x for key, x in turn.items() if x is not None}
                    unused = {key: x for key, x in given.items() if key not in OF_A_TURN[: None if self.sees else -1]}
                    _refuse_unused({key: x for key, x in unused.items() if key not in self.ignored}, tokenized=True)
                    used = {key: x for key, x in given.items() if key not in unused and key not in self.ignored}
                    turns.append(read_turn(used, number, vocab, self.images_of(record)))
                ignored.update(unused)
                items.append((place, turns[-1].parsed))
            logprobs.append(np.concatenate([turn.logprobs for turn in turns]))
        if "logprobs" in values and values["logprobs"] is None:
            values["logprobs"] = logprobs
        elif "logprobs" in values and not np.isnan(np.concatenate(logprobs)).all():
            raise UserError("the record has logprobs, and so have its turns. Keep one.")

        def by_rollout(turns: list[list[Document]]) -> list[Document]:
            numbers = np.cumsum([each.turn == 0 for (each,) in turns]) - 1
            return finish([replace(each, completion=int(n)) for (each,), n in zip(turns, numbers, strict=True)])

        findings = tuple((Kind.IGNORED_COLUMN, key[:80]) for key in sorted(ignored))
        return Parsed(None, findings, finish=by_rollout, items=tuple(items))

    def _read_document(self, keys: tuple[str, ...], columns: dict[str, Any], vocab: int) -> Parsed:
        own = set(self.read_by_the_loss)
        if missing := sorted(own - columns.keys()):
            raise UserError(f"the record has no {brief(missing[0])}, which is in objective.columns.")
        if not np.any(self.weight_of(columns)):
            return _LEFT_OUT
        values = [unpacked(columns[normalized(name)]) for name in self.names]
        if "input_ids" in columns:  # a mask that the loss reads is still a mask
            own -= {"input_ids", *PER_TOKEN}
            values = [_without_padding(value, columns.get("attention_mask")) for value in values]
        others = {name: value for name, value in columns.items() if name not in own}
        parsed = super().read(tuple(key for key in keys if normalized(key) not in own), others, vocab)
        finish = partial(self._finish_document, values)
        if isinstance(parsed.content, list):
            return parsed._replace(content=finish([parsed.content]))
        return parsed._replace(finish=finish)

    def _finish_document(self, values: list[Any], texts: list[list[Document]]) -> list[Document]:
        (documents,) = texts
        if len(documents) > 1 and documents[0].completion < 0:
            raise UserError("the record packs several documents. For a loss of your own, give each a record.")
        tokens = len(documents[0].ids) if len(documents) == 1 else None
        return with_columns(record_of_document(documents), dict(zip(self.names, values, strict=True)), tokens)

    def _values(self, record: _Record, count: int) -> dict[str, list[Any] | None]:
        """Each column that the loss reads, with an item for each completion. None is a sampler's that was not kept."""
        values: dict[str, list[Any] | None] = {}
        for name in self.names:
            if (value := unpacked(record.get(normalized(name)))) is not None:
                if isinstance(value, list) and len(value) != count:
                    raise UserError(f"{name} has {len(value)} items, and the record has {count} completions.")
                values[name] = value if isinstance(value, list) else [value] * count
            elif name == "advantages" and "rewards" in record:
                values[name] = advantages_of(unpacked(record["rewards"]), count, self.scaled)
            elif self.objective != "grpo" and not (name == "logprobs" and _has_logprobs(record)):
                raise UserError(f"the record has no {brief(name)}, which is in objective.columns.")
            elif name == "advantages":
                raise UserError("the record has neither rewards nor advantages. Give one for each completion.")
            else:
                values[name] = None
        if self.objective == "grpo" and not all(isinstance(item, list) for item in values.get("logprobs") or []):
            raise UserError(f"logprobs is {brief(values['logprobs'])}. It needs a list for each completion.")
        return values

    def _finish(
        self,
        documents: list[Document],
        values: dict[str, list[Any] | None],
        weight: float,
        outcomes: list[Outcome],
        tokenized: bool = False,
    ) -> list[Document]:
        finished = []
        for number, group in groupby(documents, lambda each: each.completion):
            sequences = list(group)
            if self.objective == "dpo" and all((each.labels == IGNORE).all() for each in sequences):
                name = ("chosen", "rejected")[number]
                raise UserError(f"the {name} completion has no token to train. It needs at least its end token.")
            own = {f"{name}[{number}]": UNKNOWN if items is None else items[number] for name, items in values.items()}
            for each in with_columns(sequences, own, len(sequences[0].ids) - 1 if tokenized else None):
                if self.objective == "grpo" and each.columns is not None:
                    _check_logprobs(f"logprobs[{number}]", each.columns[:, self.names.index("logprobs")])
                finished.append(replace(each.weighted(weight), outcome=outcomes[number]))
        return finished

    def _findings(self, keys: tuple[str, ...], record: _Record, form: tuple[str, ...]) -> list[Finding]:
        _refuse_unused({name: x for name, x in record.items() if name not in record.used}, form[0].endswith("_ids"))
        findings = [(Kind.IGNORED_COLUMN, key[:80]) for key in keys if self.name_of(key) not in record.used]
        has_prompt = not record.keys().isdisjoint((*PROMPTS, "prompt_ids"))
        if not has_prompt and isinstance(unpacked(record[form[0]]), str):
            findings.append((Kind.NOTE, "there is no prompt, so the completions' common beginning is taken for it"))
        return findings


def _refuse_unused(unused: dict[str, Any], tokenized: bool) -> None:
    refuse_unused_columns({name: value for name, value in unused.items() if name not in _OTHER_NAMES})
    for name in unused:
        if name in _OTHER_NAMES:
            raise SettingError(
                f"the record has {name}, which would be ignored. Call it {_OTHER_NAMES[name]}, or train without "
                f"it by data.ignore_columns=[{name}]."
            )
        if name == "labels" and tokenized:
            raise SettingError(
                "the record has labels, which would be ignored. Mask tokens by completion_mask, or train without "
                "it by data.ignore_columns=[labels]."
            )
        if name in _PADDING_MASKS and not np.all(integers(name, unpacked(unused[name]))):
            raise UserError(f"{name} has a 0. Give the tokens without padding.")


def _has_logprobs(record: _Record) -> bool:
    """In every turn of its rollouts."""
    turns = [turn for rollout in listed(unpacked(record.get("rollouts"))) for turn in listed(rollout)]
    return all(isinstance(turn, dict) and turn.get("logprobs") is not None for turn in turns)


def _completions(record: _Record, form: tuple[str, ...]) -> dict[str, Any]:
    """Each by a name for messages."""
    if len(form) > 1:
        return {name: record[name] for name in form}
    return items_of(form[0], record[form[0]], "completion" if form[0].startswith("completion") else form[0][:-1])


def _endings(record: _Record, completions: list[Any]) -> list[Ending]:
    """From a column, or else from each completion's last message."""
    name = next((name for name in _FINISH_REASONS if name in record), "")
    reasons = unpacked(record[name]) if name else list(map(_own_reason, completions))
    reasons = reasons if isinstance(reasons, list) else [reasons] * len(completions)
    if len(reasons) != len(completions):
        raise UserError(f"{name} has {len(reasons)} items, and the record has {len(completions)} completions.")
    return [ending_of(name or "finish_reason", reason) for reason in reasons]


def _own_reason(completion: Any) -> Any:
    """Beside its messages, or on the last of its messages or turns."""
    inner = unpacked(completion)
    if isinstance(inner, dict):
        return inner.get("finish_reason") or _own_reason(inner.get("messages"))
    return _own_reason(inner[-1]) if isinstance(inner, list) and inner else None


def _outcomes(record: _Record, completions: list[Any], endings: list[Ending] | None) -> list[Outcome]:
    """Beside `advantages`, rewards are only logged, and may be missing."""
    rewards, count = unpacked(record.get("rewards")), len(completions)
    if not isinstance(rewards, list) or len(rewards) != count:
        rewards = [None] * count
    is_known = not record.keys().isdisjoint(_FINISH_REASONS) or any(map(_own_reason, completions))
    known = endings if endings and is_known else [None] * count
    return [
        Outcome(np.nan if reward is None else number_of("a reward", reward), ending is Ending.CUT if ending else np.nan)
        for reward, ending in zip(rewards, known, strict=True)
    ]


def _tokenized(record: _Record, completions: dict[str, Any], vocab: int) -> list[Document]:
    if "prompt_ids" not in record:
        raise UserError("the record has its completions as tokens, but no prompt_ids.")
    masks = [None] * len(completions) if (given := record.get("completion_mask")) is None else given
    if not isinstance(masks, list) or len(masks) != len(completions):
        raise UserError(f"completion_mask is {brief(masks)}. It needs a list for each of {len(completions)}.")
    documents = [
        [completion_of(name, value, f"completion_mask[{number}]", masks[number], vocab)]
        for number, (name, value) in enumerate(completions.items())
    ]
    return record_of(tokens_of("prompt_ids", record["prompt_ids"], vocab), documents)


def _without_padding(value: Any, mask: Any) -> Any:
    if isinstance(value, list) and isinstance(mask, list) and len(value) == len(mask):
        return [item for item, real in zip(value, mask, strict=True) if real]
    return value


def _check_logprobs(name: str, values: np.ndarray) -> None:
    values = np.nan_to_num(values)
    if values.max() > 1e-3:
        raise UserError(f"{name} has {values.max():.4g}. A log-probability is never above 0.")
    if values.min() < _LOWEST_LOGPROB:
        raise UserError(
            f"{name} has {values.min():.4g}, and no sampler draws a token below {_LOWEST_LOGPROB}. "
            "If the sampler didn't draw it, give it a 0 in completion_mask."
        )
