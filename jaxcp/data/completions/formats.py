"""What a record means under an objective other than SFT: a pair, a group of rollouts, or one document."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.completions.documents import (
    advantages_of,
    per_token,
    record_of,
    record_of_document,
    record_of_sequences,
)
from jaxcp.data.completions.rollouts import Ending, Rollouts, ending_of
from jaxcp.data.completions.texts import LIKELY_PROMPTS, PROMPTS, with_their_prompt
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.formats import VERDICTS, Columns, Parsed, normalized
from jaxcp.data.forms import PAIRS, SYSTEM, Form
from jaxcp.data.refusals import refuse_unused_columns
from jaxcp.data.tokenized import IGNORE, PER_TOKEN, Document, Outcome, check_mask, check_vocabulary, integers
from jaxcp.data.values import number_of, unpacked
from jaxcp.errors import SettingError, UserError, brief

# The columns that hold the completions. A record that has those of several forms takes the first.
_FORMS = {
    "dpo": (("chosen_ids", "rejected_ids"), ("chosen", "rejected")),
    "grpo": (("completion_ids",), ("completions",)),
}
_NEEDS = {
    "dpo": "chosen and rejected, or prompt_ids, chosen_ids and rejected_ids",
    "grpo": "prompt and completions, or prompt_ids and completion_ids",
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

    has_completions: ClassVar[bool] = True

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
        forms = _FORMS.get(self.objective) or (*_FORMS["dpo"], *_FORMS["grpo"])
        form = next((form for form in forms if all(name in columns for name in form)), None)
        if self.objective == "custom" and (form is None or self.text or self.format != "auto"):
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
            self._finish, values=values, weight=weight, outcomes=_outcomes(record, len(completions), endings)
        )
        if form[0].endswith("_ids"):
            parsed = Parsed(finish(_tokenized(record, completions, vocab), tokenized=True), sampled=len(form) == 1)
        elif "completion_mask" in record:
            raise SettingError("completion_mask needs completion_ids. In text, a tool's output is a tool message.")
        elif isinstance(texts := with_their_prompt(record, completions, self.ignored, endings), Rollouts):
            parsed = Parsed(texts, finish=lambda each: finish(record_of(each[0].ids, each[1:])), sampled=True)
        else:
            cut_off = [ending is Ending.CUT for ending in endings or [Ending.STOP] * len(completions)]
            parsed = Parsed(texts, finish=lambda each: finish(record_of_sequences(list(completions), each, cut_off)))
        return parsed._replace(findings=tuple(self._findings(keys, record, form)))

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
            return parsed._replace(content=finish(parsed.content))
        return parsed._replace(finish=finish)

    def _finish_document(self, values: list[Any], documents: list[Document]) -> list[Document]:
        if len(documents) > 1:
            raise UserError("the record packs several documents. For a loss of your own, give each a record.")
        prompt, completion = record_of_document(documents[0])
        named = zip(self.names, values, strict=True)
        columns = [per_token(name, value, completion, len(completion.ids)) for name, value in named]
        return [prompt, _with_columns(completion, columns)]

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
            elif self.objective != "grpo":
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
        prompt, *completions = documents
        if self.objective == "dpo":
            for name, each in zip(("chosen", "rejected"), completions, strict=True):
                if (each.labels == IGNORE).all():
                    raise UserError(f"the {name} completion has no token to train. It needs at least its end token.")
        for number, completion in enumerate(completions):
            tokens, columns = len(completion.ids) - 1 if tokenized else None, {}
            for name, items in values.items():
                if items is None:
                    columns[name] = np.full(len(completion.ids), np.nan)
                else:
                    columns[name] = per_token(f"{name}[{number}]", items[number], completion, tokens)
            if self.objective == "grpo" and columns:
                _check_logprobs(f"logprobs[{number}]", columns["logprobs"])
            completion = replace(completion.weighted(weight), outcome=outcomes[number])
            completions[number] = _with_columns(completion, list(columns.values()))
        return [prompt, *completions]

    def _findings(self, keys: tuple[str, ...], record: _Record, form: tuple[str, ...]) -> list[Finding]:
        unused = {name: value for name, value in record.items() if name not in record.used}
        refuse_unused_columns({name: value for name, value in unused.items() if name not in _OTHER_NAMES})
        for name in unused:
            if name in _OTHER_NAMES:
                raise SettingError(
                    f"the record has {name}, which would be ignored. Call it {_OTHER_NAMES[name]}, or train without "
                    f"it by data.ignore_columns=[{name}]."
                )
            if name == "labels" and form[0].endswith("_ids"):
                raise SettingError(
                    "the record has labels, which would be ignored. Mask tokens by completion_mask, or train without "
                    "it by data.ignore_columns=[labels]."
                )
            if name in _PADDING_MASKS and not np.all(integers(name, unpacked(unused[name]))):
                raise UserError(f"{name} has a 0. Give the tokens without padding.")
        findings = [(Kind.IGNORED_COLUMN, key[:80]) for key in keys if self.name_of(key) not in record.used]
        if record.keys().isdisjoint((*PROMPTS, "prompt_ids")) and isinstance(unpacked(record[form[0]]), str):
            findings.append((Kind.NOTE, "there is no prompt, so the completions' common beginning is taken for it"))
        return findings


def _completions(record: _Record, form: tuple[str, ...]) -> dict[str, Any]:
    """Each by a name for messages."""
    if len(form) > 1:
        return {name: record[name] for name in form}
    if not isinstance(items := unpacked(record[form[0]]), list) or not items:
        raise UserError(f"{form[0]} is {brief(items)}. It must be a list with an item for each completion.")
    return {f"{form[0]}[{number}]": item for number, item in enumerate(items)}


def _endings(record: _Record, completions: list[Any]) -> list[Ending]:
    """From a column, or else from each completion's last message."""
    name = next((name for name in _FINISH_REASONS if name in record), "")
    lasts = (listed(each)[-1] if each else None for each in completions)
    reasons = (
        unpacked(record[name]) if name else [x.get("finish_reason") if isinstance(x, dict) else None for x in lasts]
    )
    reasons = reasons if isinstance(reasons, list) else [reasons] * len(completions)
    if len(reasons) != len(completions):
        raise UserError(f"{name} has {len(reasons)} items, and the record has {len(completions)} completions.")
    return [ending_of(name or "finish_reason", reason) for reason in reasons]


def _outcomes(record: _Record, count: int, endings: list[Ending] | None) -> list[Outcome]:
    """Beside `advantages`, rewards are only logged, and may be missing."""
    rewards = unpacked(record.get("rewards"))
    if not isinstance(rewards, list) or len(rewards) != count:
        rewards = [None] * count
    known = endings if endings and not record.keys().isdisjoint(_FINISH_REASONS) else [None] * count
    return [
        Outcome(np.nan if reward is None else number_of("a reward", reward), ending is Ending.CUT if ending else np.nan)
        for reward, ending in zip(rewards, known, strict=True)
    ]


def _tokenized(record: _Record, completions: dict[str, Any], vocab: int) -> list[Document]:
    def tokens(name: str, value: Any) -> np.ndarray:
        check_vocabulary(name, ids := integers(name, unpacked(value)), vocab)
        return ids

    if "prompt_ids" not in record:
        raise UserError("the record has its completions as tokens, but no prompt_ids.")
    documents = [Document(ids := tokens(name, value), ids) for name, value in completions.items()]
    if (masks := record.get("completion_mask")) is not None:
        if not isinstance(masks, list) or len(masks) != len(documents):
            raise UserError(f"completion_mask is {brief(masks)}. It needs a list for each of {len(documents)}.")
        for number, (name, each) in enumerate(zip(completions, documents, strict=True)):
            check_mask(its_name := f"completion_mask[{number}]", mask := integers(its_name, masks[number]))
            if len(mask) != len(each.ids):
                raise UserError(f"{its_name} has {len(mask)} values, and {name} has {len(each.ids)}.")
            documents[number] = Document(each.ids, np.where(mask, each.ids, IGNORE))
    return record_of(tokens("prompt_ids", record["prompt_ids"]), documents)


def _without_padding(value: Any, mask: Any) -> Any:
    if isinstance(value, list) and isinstance(mask, list) and len(value) == len(mask):
        return [item for item, real in zip(value, mask, strict=True) if real]
    return value


def _check_logprobs(name: str, values: np.ndarray) -> None:
    if values.max() > 1e-3:
        raise UserError(f"{name} has {values.max():.4g}. A log-probability is never above 0.")
    if values.min() < _LOWEST_LOGPROB:
        raise UserError(
            f"{name} has {values.min():.4g}, and no sampler draws a token below {_LOWEST_LOGPROB}. "
            "If the sampler didn't draw it, give it a 0 in completion_mask."
        )


def _with_columns(document: Document, columns: list[np.ndarray]) -> Document:
    return replace(document, columns=np.stack(columns, axis=1)) if columns else document
