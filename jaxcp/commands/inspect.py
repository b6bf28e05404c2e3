"""What a run would train on, shown without devices or weights."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxcp.config.schema import Config
from jaxcp.data.files.sources import place
from jaxcp.data.fitting import Fitting
from jaxcp.data.images.store import read_source, tokens_of
from jaxcp.data.report import describe_rows
from jaxcp.data.rows import Rows
from jaxcp.data.tokenized import IGNORE
from jaxcp.data.trees.layout import Branch
from jaxcp.errors import explaining_os_errors
from jaxcp.formatting import amount
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.reporting.summary import describe_objective
from jaxcp.loop.run import reader_for, tools_for

_RUN_ENDS, _MOST_RUNS = 100, 12  # tokens shown at each end of a long span; spans shown of a document
_MOST_COMPLETIONS = 16
_NEAREST = 64  # sequences above, among which a sequence's fork is looked for
_BAR = 40
_REPEATED_TAG = re.compile(r"(<[\w|]{1,30}>)\1{7,}")  # such as an image's tokens


@explaining_os_errors()
def run_inspection(config: Config, documents: int, whole: bool = False, line: int | None = None) -> None:
    console, source = Console(), open_source(config.model)
    for note in config.notes():
        console.say(note)
    for text in describe_objective(config.objective, source.spec):
        console.say(text)
    reader, tokenizer, processor = reader_for(config, source, console)
    if tools := tools_for(config, source, tokenizer, processor):
        reader = replace(reader, tools=tools.as_json)
    names = ("train", "eval") if config.data.train or not config.data.eval else ("eval",)
    for split, rows in replace(reader, prompts=config.objective.samples).read(names).items():
        views = rows.corpus.views()
        console.say("")
        for text in (*describe_rows(split, rows), *_sizes(rows)):
            console.say(text)
        is_parted = rows.spans.part[rows.spans.sequences > 0].any()
        shown = _unfitted(rows) if whole or line or is_parted else rows
        if not len(spans := _sample(shown, documents, line)) and line:
            console.say(f"No record of data.{split} that is trained on begins at line {line}.")
        for span in spans:
            _show(console, shown, views, span, _Shown(tokenizer, whole), config.objective.completion_names)
            if shown.spans.length[span] > rows.seq_len:
                own = rows.spans.take(rows.spans.owner == shown.spans.owner[span])
                kept = own.targets[np.unique(own.part, return_index=True)[1]]  # a weighted source is repeated
                console.say(
                    f"It is longer than a row, and data.overlong keeps {amount(int(kept.sum()), 'label')} of it."
                )


def _unfitted(rows: Rows) -> Rows:
    """The same records, as they are before they are made to fit."""
    fitting = Fitting(rows.corpus, replace(rows.fitting.rules, seq_len=2**62, needs_labels=False))
    spans, _ = fitting.fit(np.isin(np.arange(len(rows.index)), np.union1d(rows.spans.owner, rows.overlong.which)))
    return replace(rows, fitting=fitting, spans=spans)


class _Shown(NamedTuple):
    tokenizer: Tokenizer | None
    whole: bool  # whether nothing is elided


def _show(console: Console, rows: Rows, views: np.ndarray, span: int, how: _Shown, names: Sequence[str]) -> None:
    """The trunk, and then each sequence from where it leaves those above it, or from its first label if that is sooner.

    `names` are those of the first completions. Each has the mean, over its labels, of each column of the loss.
    """
    trees, root, branches = rows.fitting.trees, int(rows.spans.owner[span]), sorted(rows.branches(span))
    length, labels, tokens = rows.spans.length[span], rows.spans.targets[span], rows.corpus.tokens()
    apart = f" ({rows.spans.apart[span]:,} apart)" * bool(rows.spans.apart[span] > length)
    console.say("")
    console.say(f"{place(*rows.origin(span))}: {amount(length, 'token')}{apart}, {labels:,} ⟦trained⟧")
    sources = {(source.start, source.stop) for branch in branches for source, _ in trees.tokens(root, branch)}
    for text in (text for ends in sorted(sources) for text in _images(rows, views, slice(*ends))):
        console.say(text)
    if not rows.spans.sequences[span]:
        console.show(*_marked(tokens[trees.starts[root] :][branches[0].start : branches[0].stop], how))
        return
    # A trunk's last token is stored with each sequence, which may also have another first token.
    trunk = int(rows.index["length"][root])
    trunk += (
        len({tokens[next(trees.tokens(root, Branch(x.document, trunk, trunk + 1)))[0].start, 0] for x in branches}) == 1
    )
    above = list[tuple[str, np.ndarray]]()
    for branch in branches if how.whole else branches[:_MOST_COMPLETIONS]:
        pieces = [tokens[source] for source, _ in trees.tokens(root, branch._replace(start=0))]
        own, (stored, _) = np.concatenate(pieces[::-1]), trees.labels(branch)
        own[: len(own) - (stored.stop - stored.start), 1] = IGNORE
        if not above:
            console.show(("shared: " if rows.columns is None else "prompt: ", "bold"), *_marked(own[:trunk], how))
        common, parent = max(((_common(own[:, 0], ids), name) for name, ids in above[-_NEAREST:]), default=(0, ""))
        first = max(min(common, int(np.append(own[:, 1] != IGNORE, True).argmax())), trunk)
        name = _name(rows, root, branch.document, names)
        about = f", forks from {parent} after {amount(common, 'token')}" * (first > trunk)
        console.show((f"{name}{_columns(rows, stored)}{about}: ", "bold"), *_marked(own[first:], how, predicted_from=0))
        above.append((name, own[:, 0].copy()))
    if not how.whole and len(branches) > _MOST_COMPLETIONS:
        console.say(
            f"… {len(branches) - _MOST_COMPLETIONS:,} more {'sequences' if rows.columns is None else 'completions'}"
        )


def _common(one: np.ndarray, other: np.ndarray) -> int:
    return int(np.append(one[: len(other)] != other[: len(one)], True).argmax())


def _name(rows: Rows, root: int, document: int, names: Sequence[str]) -> str:
    sequences = rows.fitting.trees.sequences(root)
    number = int(rows.index["completion"][document])
    own = sequences[rows.index["completion"][sequences] == number]
    if rows.columns is None and len(own) == len(sequences):
        return f"sequence {document - own[0]}"
    name = names[number] if names else f"{'sequence' if rows.columns is None else 'completion'} {number}"
    return name + f" turn {document - own[0]}" * (len(own) > 1)


def _columns(rows: Rows, stored: slice) -> str:
    values = rows.corpus.columns(len(rows.stored))[stored]
    if not rows.stored or not len(values := values[rows.corpus.tokens()[stored, 1] != IGNORE]):
        return ""
    means = zip(rows.stored, values.mean(0), strict=True)
    return "".join(f", {column} {mean:.4g}" for column, mean in means if not np.isnan(mean))


def _images(rows: Rows, views: np.ndarray, tokens: slice) -> Iterator[str]:
    own = views[(views["start"] >= tokens.start) & (views["start"] < tokens.stop)]
    for image in filter(len, np.split(own, np.flatnonzero(own["number"] == 0))):
        first, tiles = image[0], f"{len(image)} views of " * (len(image) > 1)
        source = read_source(rows.corpus.buffer("images.bin"), first)
        yield (
            f"image {source}: {first['width']} × {first['height']} pixels, "
            f"{amount(int(tokens_of(image).sum()), 'token')} ({tiles}{first['rows']} rows × {first['columns']} columns)"
        )


def _sizes(rows: Rows) -> Iterator[str]:
    chosen = np.union1d(rows.spans.owner, rows.overlong.which)
    index = rows.index[chosen]
    index["length"] = rows.fitting.trees.sizes[chosen]
    filled = np.add.reduceat(rows.spans.length[rows.members], rows.bounds[:-1]) / rows.seq_len
    yield f"           rows are {filled.min():.0%} to {filled.max():.0%} full, with a median of {np.median(filled):.0%}"
    for entry in index[index["length"] > rows.seq_len][:3]:
        yield f"           overlong: {rows.corpus.place(entry)} has {entry['length']:,} tokens"
    octaves = np.frexp(np.maximum(index["length"] - 1, 0))[1]
    counts, tokens = np.bincount(octaves), np.bincount(octaves, index["length"])
    yield f"{'tokens up to':>14} {rows.unit + 's':>10} {'of all tokens':>14}"
    for octave in range(octaves.min(), len(counts)):
        bar = "█" * -(-_BAR * counts[octave] // counts.max())
        yield f"{2**octave:14,} {counts[octave]:10,} {tokens[octave] / tokens.sum():14.0%}  {bar}"


def _sample(rows: Rows, count: int, line: int | None) -> np.ndarray:
    """Spread over the files, so that each source is likely to show."""
    distinct = np.unique(rows.spans.start, return_index=True)[1]
    distinct = distinct[rows.index["line"][rows.spans.owner[distinct]] == line] if line else distinct
    return distinct[np.linspace(0, len(distinct) - 1, np.clip(count, 0, len(distinct))).round().astype(int)]


def _marked(tokens: np.ndarray, how: _Shown, predicted_from: int = 1) -> Iterator[tuple[str, str]]:
    """Where a token is trained, its label is shown."""
    (ids, labels), length = tokens.T, len(tokens)
    trained = (labels != IGNORE) & (np.arange(length) >= predicted_from)
    borders = [0, *(np.flatnonzero(np.diff(trained)) + 1), length] if length else []
    most_runs, run_ends = (length, length) if how.whole else (_MOST_RUNS, _RUN_ENDS)

    def text(first: int, last: int) -> str:
        some = (labels if trained[first] else ids)[first:last].tolist()
        said = how.tokenizer.decode(some) if how.tokenizer else " ".join(map(str, some))
        return said if how.whole else _REPEATED_TAG.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", said)

    for first, last in itertools.pairwise(borders[: most_runs + 1]):
        if (hidden := last - first - 2 * run_ends) > run_ends:
            said = f"{text(first, first + run_ends)} … {hidden:,} tokens … {text(last - run_ends, last)}"
        else:
            said = text(first, last)
        yield (f"⟦{said}⟧", "green") if trained[first] else (said, "dim")
    if len(borders) > most_runs + 1:
        yield f" … {length - borders[most_runs]:,} tokens", ""
