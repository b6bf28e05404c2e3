"""Figures of a run and of a batch. They are made without pyplot, so they need no display and leave no state."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxcp.cp.layout import Layout
from jaxcp.data.batch import Batch
from jaxcp.data.tokenized import IGNORE
from jaxcp.loop.metrics import Line, eval_sets, objective_metrics

_FORK, _MOST_FORKS = "#1b1b1b", 256
_MOST_ROWS, _MOST_COLUMNS, _MOST_CURVES, _MOST_METRICS = 16, 2048, 5, 12
_TOKENS = {"trained": "#24425f", "context only": "#a9c0d6", "padding": "#ececec"}


class Picture(Figure):
    """A notebook shows it even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        with io.BytesIO() as file:
            self.savefig(file, format="png")
            return file.getvalue()


def draw_run(lines: Sequence[Line]) -> Picture:
    """An objective's own metrics take the place of SFT's loss by position. Those named `a/b` share the panel `a`."""
    own = list(dict.fromkeys(name for line in lines if "loss" in line for name in objective_metrics(line)))
    panels = {
        "Loss": [
            "loss",
            "eval_loss",
            *(f"eval_{name}_loss" for name in sorted({n for x in lines for n in eval_sets(x)})),
        ],
        "Learning rate": ["learning_rate"],
        "Tokens a second": ["tokens_per_second"],
    }
    for name in own[:_MOST_METRICS]:
        title = name if name.endswith("accuracies") else name.partition("/")[0]
        panels.setdefault(title, []).extend([name, f"eval_{name}"])
    rows = max(-(-len(panels) // 2), 2)
    picture = Picture(figsize=(10, 3 * rows), dpi=90)
    picture.subplots_adjust(0.08, 0.18 / rows, 0.98, 1 - 0.12 / rows, 0.22, 0.42)
    for number, (title, keys) in enumerate(panels.items(), 1):
        _draw_curves(picture.add_subplot(rows, 2, number), title, keys, lines)
    picture.axes[2].set_ylim(0, 1.1 * picture.axes[2].get_ylim()[1])
    if not own:
        _draw_by_position(picture.add_subplot(rows, 2, 4), [line for line in lines if "eval_loss_by_position" in line])
    return picture


def _draw_curves(axes: Axes, title: str, keys: list[str], lines: Sequence[Line]) -> None:
    for key in keys:
        if points := [(line["step"], line[key]) for line in lines if key in line]:
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else None, markersize=3, label=key)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(keys) > 1 and axes.lines:
        for text in axes.legend(fontsize="small").get_texts():
            text.set_parse_math(False)


def _draw_by_position(axes: Axes, evaluations: list[Line]) -> None:
    axes.set(title="Eval loss by position in the document", xlabel="tokens before the label")
    if not evaluations:
        axes.text(0.5, 0.5, "no evaluation", ha="center", transform=axes.transAxes)
        return
    for number in np.unique(np.linspace(0, len(evaluations) - 1, _MOST_CURVES).round().astype(int)):
        parts, step = evaluations[number]["eval_loss_by_position"], evaluations[number]["step"]
        axes.plot([part["start"] for part in parts], [part["loss"] for part in parts], ".-", label=f"step {step}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.legend()


def draw_batch(batch: Batch, layout: Layout, dp: int, tp: int) -> Picture:
    """For a batch of [microbatch, row, token]. A long row is sampled evenly."""
    (_, each, seq_len), ranks = batch.shape, layout.ranks
    targets, segments = (x.reshape(-1, seq_len)[:_MOST_ROWS] for x in (batch.targets, batch.segment_ids))
    at = np.linspace(0, seq_len, min(seq_len, _MOST_COLUMNS), endpoint=False).astype(int)
    picture = Picture(figsize=(10, 1.7 + 0.32 * len(targets)), dpi=90, layout="constrained")
    top, rows = picture.subplots(2, sharex=True, height_ratios=[1, len(targets)])

    rank = layout.in_text_order(np.arange(ranks).repeat(layout.local_len)[None])[:, at]
    colors = colormaps["Set2"](np.arange(ranks)) if ranks <= 8 else colormaps["turbo"](np.linspace(0, 1, ranks))
    top.imshow(colors[rank], aspect="auto", extent=(0, seq_len, 0.5, -0.5), interpolation="nearest")
    top.set(yticks=[0], yticklabels=["cp rank"])
    top.set_title(f"dp={dp} takes rows, cp={ranks} takes chunks of {layout.chunk}, and tp={tp} shares the same tokens")

    kinds = np.where(segments[:, at] == 0, 2, targets[:, at] == IGNORE)
    shades = np.array([to_rgb(color) for color in _TOKENS.values()])
    rows.imshow(shades[kinds], aspect="auto", extent=(0, seq_len, len(kinds) - 0.5, -0.5), interpolation="nearest")
    ends = [ranges.end for ranges in batch.tree.earlier] if batch.tree else [0 * batch.segment_ids]
    forks, begins = (
        np.max(ends, 0).reshape(-1, seq_len)[:_MOST_ROWS],
        (np.diff(segments, prepend=0) != 0) & (segments != 0),
    )
    row, start = np.nonzero(begins & (forks == 0))
    rows.vlines(start, row - 0.5, row + 0.5, color="#e4572e", linewidth=1.2)
    row, start = np.nonzero(begins & (forks > 0))
    rows.vlines(start, row - 0.5, row + 0.5, color=_FORK, linewidth=1.2)
    for y, x in zip(row[:_MOST_FORKS], start, strict=False):
        along, fork = np.linspace(0, 1, 30), forks[y, x]
        rows.plot(fork + (x - fork) * along, y + 0.35 - 0.75 * np.sin(np.pi * along), color=_FORK, linewidth=0.8)
    rows.hlines(np.arange(1, len(kinds)) - 0.5, 0, seq_len, color="white", linewidth=3)
    labels = [f"microbatch {n // each}, dp {n % each * dp // each}" for n in range(len(kinds))]
    rows.set(yticks=range(len(kinds)), yticklabels=labels, xlabel="token", xlim=(0, seq_len))

    keys = {f"cp {n}": color for n, color in enumerate(colors[:8])} | _TOKENS | {"a document starts": "#e4572e"}
    keys |= {"a branch, joined to its fork": _FORK} if batch.tree else {}
    handles = [Patch(color=color, label=name) for name, color in keys.items()]
    picture.legend(handles=handles, loc="outside lower center", ncols=8, frameon=False, fontsize="small")
    return picture
