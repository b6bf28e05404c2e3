"""What a run would train on, shown without devices or weights."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcp.commands.splits import SplitReader
from jaxcp.config.schema import Config
from jaxcp.data.completions.rows import CompletionRows
from jaxcp.data.files.sources import place
from jaxcp.data.images.store import read_source, tokens_of
from jaxcp.data.rows import Rows
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import explaining_os_errors
from jaxcp.formatting import amount
from jaxcp.hf.image_processor import ImageProcessor
from jaxcp.hf.source import open_source
from jaxcp.hf.tokenizer import Tokenizer, find_tokenizer
from jaxcp.reporting.console import Console
from jaxcp.reporting.summary import describe_objective, describe_rows

_RUN_ENDS, _MOST_RUNS = 100, 12  # tokens shown at each end of a long span; spans shown of a document
_MOST_COMPLETIONS = 16
_BAR = 40
_REPEATED_TAG = re.compile(r"(<[\w|]{1,30}>)\1{7,}")  # such as an image's tokens


@explaining_os_errors()
def run_inspection(config: Config, documents: int, whole: bool = False, line: int | None = None) -> None:
    console, source = Console(), open_source(config.model)
    for note in config.notes():
        console.say(note)
    for text in describe_objective(config.objective, source.spec):
        console.say(text)
    tokenizer = find_tokenizer(config.model, source.folder, config.data)
    names = ("train", "eval") if config.data.train or not config.data.eval else ("eval",)
    processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
    for split, rows in SplitReader.for_model(config, tokenizer, source.spec, console, processor).read(names).items():
        views = rows.corpus.views()
        console.say("")
        for text in (*describe_rows(split, rows, config.data.overlong), *_sizes(rows)):
            console.say(text)
        for spans in _sample(rows, documents, line):
            for document in spans if whole else spans[:1]:
                _show(console, rows, views, document, _Shown(tokenizer, whole), config.objective.type)


class _Shown(NamedTuple):
    tokenizer: Tokenizer | None
    whole: bool  # whether nothing is elided


def _show(console: Console, rows: Rows, views: np.ndarray, document: int, how: _Shown, kind: str) -> None:
    start, length, labels = (int(x[document]) for x in (rows.spans.start, rows.spans.length, rows.spans.targets))
    console.say("")
    console.say(f"{place(*rows.origin(document))}: {amount(length, 'token')}, {labels:,} ⟦trained⟧")
    for text in _images(rows, views, document):
        console.say(text)
    if isinstance(rows, CompletionRows):
        _show_record(console, rows, document, how, kind)
        return
    console.show(*_marked(rows.corpus.tokens()[start : start + length], how))
    owner = rows.spans.owner[document]
    end = int(rows.index["length"][: owner + 1].sum())
    if how.whole and start == rows.spans.start[rows.spans.owner == owner].max() and end > start + length:
        console.show(("cut off: ", "bold"), *_marked(rows.corpus.tokens()[start + length : end], how, end))


def _images(rows: Rows, views: np.ndarray, document: int) -> Iterator[str]:
    start = rows.spans.start[document]
    stop = start + rows.spans.length[document]
    if isinstance(rows, CompletionRows):
        stop = max(piece.source.stop for piece in rows.pieces(document))
    own = views[(views["start"] >= start) & (views["start"] < stop)]
    for image in filter(len, np.split(own, np.flatnonzero(own["number"] == 0))):
        first, tiles = image[0], f"{len(image)} views of " * (len(image) > 1)
        yield (
            f"image {read_source(rows.corpus.folder, first)}: {first['width']} × {first['height']} pixels, "
            f"{amount(int(tokens_of(image).sum()), 'token')} ({tiles}{first['rows']} rows × {first['columns']} columns)"
        )


def _show_record(console: Console, rows: CompletionRows, document: int, how: _Shown, kind: str) -> None:
    """With the mean, over each completion's labels, of each column that the loss reads."""
    tokens, values = rows.corpus.tokens(), rows.corpus.columns(len(rows.stored))
    prompt, *others = rows.pieces(document)
    console.show(("prompt: ", "bold"), *_marked(tokens[prompt.source.start : prompt.source.stop + 1], how))
    completions = [piece for piece in others if piece.completion]
    for piece in completions if how.whole else completions[:_MOST_COMPLETIONS]:
        own = np.arange(piece.source.start + 1, piece.source.stop)
        labelled = own[tokens[own, 1] != IGNORE]
        means = dict(zip(rows.stored, values[labelled].mean(0), strict=True)) if rows.stored and len(labelled) else {}
        name = ("chosen", "rejected")[piece.completion - 1] if kind == "dpo" else f"completion {piece.completion - 1}"
        about = "".join(f", {column} {mean:.4g}" for column, mean in means.items() if not np.isnan(mean))
        console.show((f"{name}{about}: ", "bold"), *_marked(tokens[own], how, predicted_from=0))
    if not how.whole and len(completions) > _MOST_COMPLETIONS:
        console.say(f"… {len(completions) - _MOST_COMPLETIONS:,} more completions")


def _sizes(rows: Rows) -> Iterator[str]:
    chosen = np.union1d(rows.spans.owner, rows.overlong.which)
    index = rows.index[chosen]
    index["length"] = rows.uncut_lengths[chosen]
    filled = np.add.reduceat(rows.spans.length[rows.members], rows.bounds[:-1]) / rows.seq_len
    yield f"           rows are {filled.min():.0%} to {filled.max():.0%} full, with a median of {np.median(filled):.0%}"
    for entry in index[index["length"] > rows.seq_len][:3]:
        where = place(rows.corpus.files[entry["file"]], entry["line"])
        yield f"           overlong: {where} has {entry['length']:,} tokens"
    octaves = np.frexp(np.maximum(index["length"] - 1, 0))[1]
    counts, tokens = np.bincount(octaves), np.bincount(octaves, index["length"])
    yield f"{'tokens up to':>14} {rows.unit + 's':>10} {'of all tokens':>14}"
    for octave in range(octaves.min(), len(counts)):
        bar = "█" * -(-_BAR * counts[octave] // counts.max())
        yield f"{2**octave:14,} {counts[octave]:10,} {tokens[octave] / tokens.sum():14.0%}  {bar}"


def _sample(rows: Rows, count: int, line: int | None) -> Iterator[np.ndarray]:
    """For each document shown, its pieces. They are spread over the files, so that each source is likely to show."""
    owners = np.unique(rows.spans.owner)
    if line is not None:
        owners = owners[rows.index["line"][owners] == line]
    for owner in owners[np.linspace(0, len(owners) - 1, np.clip(count, 0, len(owners))).round().astype(int)]:
        spans = np.flatnonzero(rows.spans.owner == owner)
        yield spans[np.unique(rows.spans.part[spans], return_index=True)[1]]  # a weighted source is repeated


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
