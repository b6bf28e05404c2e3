"""What a run would train on, shown without devices or weights."""

import itertools
import re
from collections.abc import Iterator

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
_BAR = 40
_REPEATED_TAG = re.compile(r"(<[\w|]{1,30}>)\1{7,}")  # such as an image's tokens


@explaining_os_errors()
def run_inspection(config: Config, documents: int) -> None:
    console, source = Console(), open_source(config.model)
    for note in config.notes():
        console.say(note)
    for line in describe_objective(config.objective, source.spec):
        console.say(line)
    tokenizer = find_tokenizer(config.model, source.folder, config.data.chat_template)
    names = ("train", "eval") if config.data.train or not config.data.eval else ("eval",)
    processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
    for split, rows in SplitReader.for_model(config, tokenizer, source.spec, console, processor).read(names).items():
        views = rows.corpus.views()
        console.say("")
        for line in (*describe_rows(split, rows, config.data.overlong), *_sizes(rows)):
            console.say(line)
        for document in _sample(rows, documents):
            length, labels = rows.spans.length[document], rows.spans.targets[document]
            console.say("")
            console.say(f"{place(*rows.origin(document))}: {amount(length, 'token')}, {labels:,} ⟦trained⟧")
            for line in _images(rows, views, document):
                console.say(line)
            if isinstance(rows, CompletionRows):
                _show_record(console, rows, document, tokenizer, config.objective.type)
            else:
                start = rows.spans.start[document]
                console.show(*_marked(rows.corpus.tokens()[start : start + length], tokenizer))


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


def _show_record(console: Console, rows: CompletionRows, document: int, tokenizer: Tokenizer | None, kind: str) -> None:
    """With the mean, over each completion's labels, of each column that the loss reads."""
    tokens, values = rows.corpus.tokens(), rows.corpus.columns(len(rows.stored))
    prompt, *others = rows.pieces(document)
    console.show(("prompt: ", "bold"), *_marked(tokens[prompt.source.start : prompt.source.stop + 1], tokenizer))
    for piece in filter(lambda piece: piece.completion, others):
        own = np.arange(piece.source.start + 1, piece.source.stop)
        labelled = own[tokens[own, 1] != IGNORE]
        means = dict(zip(rows.stored, values[labelled].mean(0), strict=True)) if rows.stored and len(labelled) else {}
        name = ("chosen", "rejected")[piece.completion - 1] if kind == "dpo" else f"completion {piece.completion - 1}"
        about = "".join(f", {column} {mean:.4g}" for column, mean in means.items() if not np.isnan(mean))
        console.show((f"{name}{about}: ", "bold"), *_marked(tokens[own], tokenizer, predicted_from=0))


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


def _sample(rows: Rows, count: int) -> np.ndarray:
    """Spread over the files, so that each source is likely to show."""
    distinct = np.unique(rows.spans.start, return_index=True)[1]
    return distinct[np.linspace(0, len(distinct) - 1, np.clip(count, 0, len(distinct))).round().astype(int)]


def _marked(tokens: np.ndarray, tokenizer: Tokenizer | None, predicted_from: int = 1) -> Iterator[tuple[str, str]]:
    (ids, labels), length = tokens.T, len(tokens)
    trained = (labels != IGNORE) & (np.arange(length) >= predicted_from)
    borders = [0, *(np.flatnonzero(np.diff(trained)) + 1), length] if length else []

    def text(first: int, last: int) -> str:
        some = ids[first:last].tolist()
        said = tokenizer.decode(some) if tokenizer else " ".join(map(str, some))
        return _REPEATED_TAG.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", said)

    for first, last in itertools.pairwise(borders[: _MOST_RUNS + 1]):
        if (hidden := last - first - 2 * _RUN_ENDS) > _RUN_ENDS:
            said = f"{text(first, first + _RUN_ENDS)} … {hidden:,} tokens … {text(last - _RUN_ENDS, last)}"
        else:
            said = text(first, last)
        yield (f"⟦{said}⟧", "green") if trained[first] else (said, "dim")
    if len(borders) > _MOST_RUNS + 1:
        yield f" … {length - borders[_MOST_RUNS]:,} tokens", ""
