"""`generation.eval_samples`: what the model says to a few eval prompts, at each evaluation."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.checkpoints.names import PARTIAL
from jaxcp.data.rows import Rows
from jaxcp.loop.generating import Seeds, generate_records
from jaxcp.loop.run import Run

_SHOWN = 160  # characters at the end of a prompt, and at the start of its completion


def sample_for_show(run: Run, step: int, path: Path) -> list[dict[str, Any]]:
    """Returns the new lines of the file, on the main process."""
    rows = next((rows for name, rows in run.rows.items() if name != "train"), None)
    prompts = run.dist.on_main_process(lambda: list(_prompts(run, rows)) if rows else [])
    if not prompts:
        run.dist.console.warn("generation.eval_samples shows nothing: the first eval records all have images.")
        return []
    found = generate_records(run, [{"prompt_ids": ids} for ids in prompts], Seeds(run.config.train.seed, step), count=1)
    tokenizer, lines = run.saved_model.tokenizer, []
    for record in found if run.dist.cluster.is_main_process else ():
        ids = record["prompt_ids"], record["completion_ids"][0]
        prompt, completion = (tokenizer.decode(x) if tokenizer else " ".join(map(str, x)) for x in ids)
        lines.append(
            {"step": step, "prompt": prompt, "completion": completion, "finish_reason": record["finish_reasons"][0]}
        )
        shown = (
            f"{'…' * (len(prompt) > _SHOWN)}{prompt[-_SHOWN:]}⟦{completion[:_SHOWN]}{'…' * (len(completion) > _SHOWN)}⟧"
        )
        run.dist.console.say("sample     " + shown.replace("\n", "⏎"))
    run.dist.on_main_process(lambda: _add(path, step, lines))
    return lines


def _prompts(run: Run, rows: Rows) -> Iterator[list[int]]:
    """What precedes a record's first label. Of plain text, which has no prompt, it is the first half."""
    tokens, images, left = rows.corpus.tokens(), rows.corpus.views()["start"], run.config.generation.eval_samples
    for span in range(min(len(rows.spans.owner), 100 * left)):
        trees, branch = rows.fitting.trees, min(rows.branches(span))
        whole = branch._replace(start=branch.start - branch.position)
        sources = [source for source, _ in trees.tokens(int(rows.spans.owner[span]), whole)][::-1]
        ids, (own, _) = np.concatenate([tokens[source, 0] for source in sources]), trees.labels(branch)
        first = len(ids) - (own.stop - own.start) + int(np.append(tokens[own, 1] >= 0, True).argmax())
        if not any(((source.start <= images) & (images < source.stop)).any() for source in sources) and left:
            left -= 1
            yield ids[: min(first if first > 1 else -(-len(ids) // 2), rows.seq_len - 1)].tolist()


def _add(path: Path, step: int, lines: list[dict[str, Any]]) -> None:
    """A continued run takes some steps again, and their lines go."""
    earlier = [x for x in path.read_text().splitlines() if json.loads(x)["step"] < step] if path.exists() else []
    (partial := path.with_suffix(PARTIAL)).write_text("".join(f"{x}\n" for x in (*earlier, *map(json.dumps, lines))))
    partial.replace(path)
