"""Continue each prompt of data.eval on the mesh, and write output_dir/generations.jsonl."""

import sys
from typing import TYPE_CHECKING

from jaxcp.cli import config_parser, exit_status
from jaxcp.config.load import ConfigSource, load_config

if TYPE_CHECKING:
    from jaxcp.commands.generate import Generations


def generate(config: ConfigSource, *overrides: str) -> "Generations":
    """Do what `python -m jaxcp.generate CONFIG [key=value …]` does."""
    checked = load_config(config, overrides, trains=False)
    from jaxcp.commands.generate import run_generation

    return run_generation(checked)


def main(argv: list[str] | None = None) -> int:
    about = f"{__doc__}\nThe weights are the newest of this model's run in output_dir, or else those of model.path."
    example = "run.yaml data.eval=prompts.jsonl generation.temperature=0"
    args = config_parser("generate", about, example).parse_args(argv)
    return exit_status(lambda: generate(args.config, *args.overrides))


if __name__ == "__main__":
    sys.exit(main())
