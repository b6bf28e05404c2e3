"""How fast files become a token cache, beside the tokenizer alone, and in how much memory."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jaxcp.config.load import load_config
from jaxcp.data.files.manual import manual_topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = 10**7  # bytes that the tokenizer alone is timed on, before and after each case


def rows(kind: str, size: int) -> Iterator[dict]:
    """Random runs of the paragraphs of Python's manual: about 4 kB a row, and for chats 6 turns."""
    chance, paragraphs = random.Random(0), "\n\n".join(manual_topics("python-manual:train")).split("\n\n")
    while size > 0:
        parts = ["\n\n".join(chance.choices(paragraphs, k=chance.randint(1, 7))) for _ in range(6)]
        size -= sum(map(len, parts))
        turns = [{"role": ("user", "assistant")[n % 2], "content": part} for n, part in enumerate(parts)]
        yield {"text": "\n\n".join(parts)} if kind == "text" else {"messages": turns}


def tokenizer_alone(kind: str) -> tuple[float, float]:
    """Tokens a second on texts that are in memory and rendered already: through transformers, and in Rust alone."""
    from transformers import AutoTokenizer

    tokenizer, speeds = AutoTokenizer.from_pretrained(MODEL), []
    texts = [
        row.get("text") or tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows(kind, SAMPLE)
    ]
    for encode in (lambda some: tokenizer(some)["input_ids"], tokenizer.backend_tokenizer.encode_batch_fast):
        began = time.perf_counter()
        tokens = sum(len(ids) for first in range(0, len(texts), 500) for ids in encode(texts[first : first + 500]))
        speeds.append(tokens / (time.perf_counter() - began))
    return speeds[0], speeds[1]


def prepare(path: Path) -> tuple[int, float, float, int]:
    """(tokens, seconds from the file to packed rows, seconds from the cache, peak bytes)"""
    from jaxcp.data.splits import SplitReader
    from jaxcp.hf.source import open_source
    from jaxcp.hf.tokenizer.tokenizer import find_tokenizer
    from jaxcp.loop.reporting.console import Console

    os.environ["JAXCP_CACHE"] = str(path.with_name("cache"))
    raw = {"output_dir": "unused", "model": {"path": MODEL}, "data": {"train": path, "seq_len": 8192}}
    config, seconds = load_config(raw, trains=False), []
    source = open_source(config.model)
    inputs = SplitReader(config, find_tokenizer(config.model, source.folder), source.spec.vocab, Console(quiet=True))
    inputs.tokenizer.encode(["loads it"])
    for _ in range(2):
        began = time.perf_counter()
        tokens = inputs.read(["train"])["train"].tokens
        seconds.append(time.perf_counter() - began)
    return tokens, seconds[0], seconds[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["text:50", "text:500", "chat:50"], metavar="KIND:MB")
    print("| Rows | Seconds | Tokens/s | Of `tokenizer(texts)` | Of Rust alone | Peak memory | From the cache |")
    print("|---" * 7 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        for kind, megabytes in (case.split(":") for case in parser.parse_args().cases):
            with tempfile.TemporaryDirectory() as scratch, Path(scratch, "rows.jsonl").open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows(kind, int(megabytes) * 10**6))
                file.flush()
                before = apart.submit(tokenizer_alone, kind).result()
                tokens, took, again, peak = apart.submit(prepare, Path(file.name)).result()
                after = apart.submit(tokenizer_alone, kind).result()
            shares = " | ".join(f"{tokens / took / ((a + b) / 2):.0%}" for a, b in zip(before, after, strict=True))
            cells = f"{took:.1f} | {tokens / took:,.0f} | {shares} | {peak / 1e9:.2f} GB | {again:.1f} s"
            print(f"| {megabytes} MB of {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
