"""Write a run's newest checkpoint as a Hugging Face model folder."""

import argparse
import os
import sys
from pathlib import Path

from jaxcp.cli import exit_status
from jaxcp.errors import UserError, brief, explaining_os_errors

DTYPES = ("auto", "bfloat16", "float16", "float32")


def export(
    run_dir: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    dtype: str = "auto",
    merge: bool = False,
    base: str | None = None,
) -> Path | str:
    """Do what `python -m jaxcp.export RUN_DIR OUT_DIR` does, and return `out_dir`.

    Args:
        run_dir: A run's `output_dir`, or one checkpoint in it.
        out_dir: A new or empty folder.
        dtype: `auto` is the run's `model.save_dtype`, which by default rounds nothing that the run did not round.
        merge: Add a LoRA run's adapter to its base model, and write that.
        base: Where that model is now, if it has moved.
    """
    if dtype not in DTYPES:
        raise UserError(f"dtype is {brief(dtype)}. It must be one of {', '.join(DTYPES)}.")
    from jaxcp.checkpoints.export import export_weights, weights_to_export
    from jaxcp.checkpoints.folder import RunFolder
    from jaxcp.checkpoints.location import folder_for
    from jaxcp.checkpoints.manifest import first_complete
    from jaxcp.loop.reporting.console import Console
    from jaxcp.runtime.buckets.addresses import as_given

    out, run, console = folder_for("OUT_DIR", out_dir), RunFolder(run_dir, "RUN_DIR"), Console()

    def attempt(weights: Path) -> None:
        with console.working("exporting", str(weights)):
            merged_into = export_weights(run, weights, out, dtype, merge, base)
        if merged_into:
            console.say(f"merged     into {merged_into}")
        console.say(f"exported   {weights} to {out}")

    with explaining_os_errors():
        first_complete(weights_to_export(run, out), attempt, console.warn)
    return as_given(out)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxcp export", description=f"{__doc__} It does not need the mesh that trained it."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir, or one checkpoint in it")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="of the weights (auto: as the run saves them)")
    parser.add_argument("--merge", action="store_true", help="add a LoRA adapter to its base model, and write that")
    parser.add_argument("--base", metavar="MODEL", help="for --merge: the base model, if it has moved")
    args = parser.parse_args(argv)
    return exit_status(lambda: export(args.run_dir, args.out_dir, dtype=args.dtype, merge=args.merge, base=args.base))


if __name__ == "__main__":
    sys.exit(main())
