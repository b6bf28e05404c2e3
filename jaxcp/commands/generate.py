"""Sampling outside a run, with the weights that `predict` would take."""

import json
import time

from jaxcp.checkpoints.folder import RunFolder
from jaxcp.config.schema import Config
from jaxcp.formatting import amount
from jaxcp.loop.distributed import joined
from jaxcp.loop.generating import Seeds, as_record, generate
from jaxcp.loop.lines_file import Lines, LinesFile
from jaxcp.loop.newest import load_newest, open_newest
from jaxcp.loop.reporting.summary import introduce


class Generations(Lines):
    """What `generate` returns. Iterating over it gives the file's lines."""


def run_generation(config: Config, use_run: bool = True) -> Generations:
    folder = RunFolder(config.output_dir)
    with joined(config) as dist, LinesFile(folder.path / "generations.jsonl") as file:
        run, console = open_newest(config, dist, folder if use_run else None, prompts=True), dist.console
        introduce(console, run.engine, run.rows, prompts=True)
        dist.on_main_process(file.open)
        console.say(f"weights    {load_newest(run, folder if use_run else None)}")
        total, done, tokens, began = sum(split.count for split in run.splits.values()), 0, 0, time.perf_counter()
        with console.working("sampling", amount(total, "prompt")), console.bar(total) as move_bar:
            for name, split in run.splits.items():
                for group in generate(run, split, range(split.count), Seeds(config.train.seed, 0), progress=dist.meet):
                    with dist.preparing():
                        if split.rows is not None and dist.cluster.is_main_process:
                            named = {"set": name.partition(".")[2]} if "." in name else {}
                            file.write([json.dumps(named | as_record(run, split.rows, group)) + "\n"])
                    done, tokens = done + 1, tokens + sum(len(each.ids) for each in group.samples)
                    move_bar(done, "")
        dist.on_main_process(file.finish)
        generations = Generations(file.path, file.content())
    console.say(f"done       {amount(tokens, 'new token')} in {time.perf_counter() - began:.1f} s")
    console.say(f"saved      {file.path}")
    return generations
