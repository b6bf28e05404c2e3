"""Telling the user what reading the data found, whether it was read just now or came from the cache."""

from collections.abc import Callable, Collection

from jaxcp.data.cache import Corpus
from jaxcp.data.files.sources import place
from jaxcp.data.findings import Kind, Occurrences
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
