"""Telling the user what reading the data found, whether it was read just now or came from the cache."""

from collections.abc import Callable, Collection, Iterator

from jaxcp.data.cache import Corpus
from jaxcp.data.files.sources import place
from jaxcp.data.findings import Kind, Occurrences
from jaxcp.data.images.store import tokens_of
from jaxcp.data.rows import Rows
from jaxcp.errors import UserError
from jaxcp.formatting import amount


def report_findings(key: str, corpus: Corpus, may_drop: Collection[str] | None, warn: Callable[[str], None]) -> None:
    """`may_drop` is what the template may drop, or None for anything."""
    findings = corpus.findings()

    def where(found: Occurrences) -> str:
        return f"{amount(found.records, 'record')} of {key}, first {place(corpus.files[found.file], found.line)}"

    dropped, kept = findings.of(Kind.DROPPED), findings.of(Kind.KEPT)
    for what, found in dropped.items():
        name = "messages" if what.endswith(" messages") else what.replace(" ", "_")  # as in `data.allow_dropped`
        is_lost = name in ("messages", "tool_calls") or (name == "reasoning" and what not in kept)
        if is_lost and may_drop is not None and name not in may_drop:
            raise UserError(
                f"The chat template drops the {what} in {where(found)}. Set data.chat_template to one that keeps the "
                f"{what}, or train without by data.allow_dropped=[{name}]."
            )
    for sign, found in findings.of(Kind.WITHOUT_IMAGE).items():
        if len(corpus.views()):
            raise UserError(f"There is {sign} but no image in {where(found)}. Give each its image, or take it out.")
        warn(f"In {where(found)}, {sign} is trained as text, since the data has no images.")
    notes = findings.of(Kind.NOTE) | {f"the chat template drops {what}": found for what, found in dropped.items()}
    for note, found in notes.items():
        warn(f"In {where(found)}, {note}.")
    for column, found in findings.of(Kind.MARKED_BAD).items():
        warn(f"Left out for {column}: false are {where(found)}. data.ignore_columns=[{column}] would train on them.")
    causes = [f"{place(corpus.files[file], line)}: {cause}" for file, line, cause in findings.first_bad]
    if causes and len(corpus.documents()) == 0:
        raise UserError(f"{key} has {amount(findings.bad_count, 'bad record')}, and no good one. {causes[0]}")
    if causes:
        which = "" if findings.bad_count == len(causes) else f" The first {len(causes)} follow."
        warn(f"Skipped {amount(findings.bad_count, 'bad record')} of {key}.{which}")
    for cause in causes:
        warn(f"Skipped {cause}")


def require_trainable(where: str, rows: Rows, may_lose: float) -> None:
    """`may_lose` is the share of the records that may be left out unasked, for being too long."""
    overlong, policy = rows.overlong, rows.fitting.rules.policy
    if policy == "auto" and overlong.share_dropped > may_lose + 1e-9:
        raise UserError(
            f"{where} has records that don't fit a row of {rows.seq_len:,}, and {overlong.share_dropped:.0%} of it "
            "would be left out, since a cut completion doesn't deserve the whole one's reward or preference. "
            f"data.seq_len={overlong.longest_dropped} holds them all. To train without, set data.overlong=drop."
        )
    if rows.labels == 0 and overlong.labels_lost:
        raise UserError(
            f"{where} has no label left: data.overlong={policy} at data.seq_len={rows.seq_len} removed all "
            f"{overlong.labels_lost}. Raise data.seq_len."
        )
    if len(rows) == 0 and not overlong.unlabelled:
        raise UserError(f"{where} is empty, or all of it is left out. It needs at least one record.")
    if rows.labels == 0:
        raise UserError(
            f"{where} has no label. A conversation needs a reply of the assistant's, and tokens need a label other "
            "than -100 after a document's first."
        )


def describe_rows(split: str, rows: Rows) -> Iterator[str]:
    files = f" from {len(rows.corpus.files):,} files" if len(rows.corpus.files) > 1 else ""
    yield (
        f"{split:<10} {amount(int(rows.numbers[-1]) + 1, rows.unit)}{files} in {amount(len(rows), 'row')} "
        f"of {rows.seq_len:,}, {rows.tokens / (len(rows) * rows.seq_len):.0%} full, {amount(rows.labels, 'label')}"
    )
    yield from (f"           {line}" for line in (*describe_ignored_columns(rows), *describe_overlong(rows)))
    if saved := int(rows.spans.apart.sum()) - rows.tokens:
        apart = saved + rows.tokens
        yield f"           sharing saves {saved:,} of the {apart:,} tokens of its sequences, {saved / apart:.0%}"
    if len(views := rows.corpus.views()):
        images, tokens = int((views["number"] == 0).sum()), int(tokens_of(views).sum())
        yield f"           its files have {amount(images, 'image')} of {amount(tokens, 'token')}"
    if unlabelled := int((rows.spans.targets == 0).sum()):
        yield f"           {amount(unlabelled, rows.unit)} without a label"
    if rows.overlong.unlabelled:
        yield f"           {amount(rows.overlong.unlabelled, rows.unit)} left out, with no label to train"


def describe_prompts(split: str, rows: Rows, new_tokens: int) -> Iterator[str]:
    lengths = rows.spans.length
    sizes = " to ".join(dict.fromkeys(f"{x:,}" for x in (lengths.min(), lengths.max())))
    yield f"{split:<10} {amount(len(rows), 'prompt')} of {sizes} tokens"
    if tight := int((lengths + new_tokens > rows.seq_len).sum()):
        yield f"           after {tight:,} of them, data.seq_len leaves room for fewer than {new_tokens:,} new tokens"


def describe_ignored_columns(rows: Rows) -> Iterator[str]:
    if ignored := list(rows.corpus.findings().of(Kind.IGNORED_COLUMN)):
        yield f"columns that are ignored: {', '.join(ignored[:30])}{', …' * (len(ignored) > 30)}"


def describe_overlong(rows: Rows) -> Iterator[str]:
    if (long := rows.overlong).documents:
        divided = "split" if rows.unit == "document" else "parted over rows"
        done = {"cut": long.cut, "left out": long.dropped, divided: long.documents - long.cut - long.dropped}
        done["of their rollouts left out"] = long.rollouts_dropped
        yield (
            f"data.overlong={rows.fitting.rules.policy} touched {amount(long.documents, rows.unit)} with "
            f"{amount(long.labels, 'label')}, and removed {long.labels_lost:,} of those labels: "
            + ", ".join(f"{count:,} {verb}" for verb, count in done.items() if count)
        )
