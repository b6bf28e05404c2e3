"""A run's data, read and checked before the first step."""

from dataclasses import dataclass
from pathlib import Path

from jaxcp.data.corpus import load_corpus
from jaxcp.data.rows import Rows, build_rows
from jaxcp.data.sources import find_files
from jaxcp.errors import UserError
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.training.console import Console
from jaxcp.training.process import Process
from jaxcp.training.setup import Setup


@dataclass(frozen=True)
class Split:
    rows: Rows | None  # None on a process that is handed its batches
    count: int
    labels: int
    digest: str


def load_splits(setup: Setup, tokenizer: Tokenizer | None, process: Process) -> dict[str, Split]:
    """`train`, and `eval` if there is one."""
    cluster, dispatch = process.cluster, setup.config.data.dispatch
    with process.preparing():
        rows = _read(setup, tokenizer, process.console) if cluster.leads or not dispatch else {}
        facts = {name: (len(split), split.labels, split.digest()) for name, split in rows.items()}
    if dispatch:
        facts = cluster.share(facts)
    cluster.require_same(
        {f"the digest of data.{name}": digest for name, (*_, digest) in facts.items()},
        "Give every host the same files and tokenizer, or set data.dispatch=true.",
    )
    return {name: Split(rows.get(name), *known) for name, known in facts.items()}


def _read(setup: Setup, tokenizer: Tokenizer | None, console: Console) -> dict[str, Rows]:
    named = {"train": setup.config.data.train, "eval": setup.config.data.eval}
    files = {split: find_files(f"data.{split}", names, console.warn) for split, names in named.items() if names}
    if shared := {file.resolve() for file in files["train"]} & {file.resolve() for file in files.get("eval", [])}:
        console.warn(f"{min(shared)} is in both data.train and data.eval, so the eval loss is not held out.")
    return {split: _load_rows(split, paths, setup, tokenizer, console) for split, paths in files.items()}


def _load_rows(split: str, files: list[Path], setup: Setup, tokenizer: Tokenizer | None, console: Console) -> Rows:
    key, data = f"data.{split}", setup.config.data
    with console.counting(f"reading {key}", "records") as progress:
        corpus = load_corpus(files, tokenizer, setup.source.spec.vocab, progress)
    # The order of evaluation changes no number, so it is packed as tightly as can be.
    rows = build_rows(corpus, data, keep_order=split == "train" and not data.shuffle, seed=setup.config.train.seed)
    where = f"{key} ({files[0]}{f' and {len(files) - 1} more' if len(files) > 1 else ''})"
    if rows.labels == 0 and rows.overlong.labels_lost:
        raise UserError(
            f"{where} has no label left: data.overlong={data.overlong} at data.seq_len={data.seq_len} removed all "
            f"{rows.overlong.labels_lost}. Raise data.seq_len."
        )
    if len(rows) == 0:
        raise UserError(f"{where} is empty. It needs at least one row with input_ids or text.")
    if rows.labels == 0:
        raise UserError(
            f"{where} has no label. At least one token after a document's first needs a label other than -100."
        )
    return rows
