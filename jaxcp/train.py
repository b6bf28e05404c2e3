"""Fine-tune a model, evaluate it, and save it to output_dir/model."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcp.cli import config_parser, exit_status
from jaxcp.config.load import ConfigSource, load_config

if TYPE_CHECKING:
    from jaxcp.training.run import TrainResult


def train(config: ConfigSource, *overrides: str) -> "TrainResult":
    """Do what `python -m jaxcp.train CONFIG [key=value …]` does.

    Args:
        config: A YAML file, a preset's name, or a mapping with the same keys.
        overrides: Strings such as `"mesh.cp=4"`.

    Raises:
        jaxcp.UserError: The config, data, model or mesh can't work. `output_dir` is untouched.
        jaxcp.NonFiniteError: A loss or gradient was NaN or infinite.
    """
    checked = load_config(config, overrides)
    from jaxcp.training.run import Run  # only now, so that a mistake in the config doesn't wait for JAX

    return Run(checked, None if isinstance(config, Mapping) else Path(config).expanduser()).execute()


def main(argv: list[str] | None = None) -> int:
    args = config_parser("train", __doc__, "run.yaml mesh.cp=4 train.learning_rate=1e-4").parse_args(argv)
    return exit_status(lambda: train(args.config, *args.overrides))


if __name__ == "__main__":
    sys.exit(main())
