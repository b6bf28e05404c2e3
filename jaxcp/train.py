"""Fine-tune a model, evaluate it, and save it to output_dir/model. An unfinished run there is continued."""

import sys
from typing import TYPE_CHECKING

from jaxcp.cli import config_parser, exit_status
from jaxcp.config.load import ConfigSource, config_file, load_config

if TYPE_CHECKING:
    from jaxcp.loop.loop import TrainResult


def train(config: ConfigSource, *overrides: str) -> "TrainResult":
    """Do what `python -m jaxcp.train CONFIG [key=value …]` does.

    Args:
        config: A YAML file, a preset's name, or a mapping with the same keys.
        overrides: Strings such as `"mesh.cp=4"`.

    Raises:
        jaxcp.UserError: The config, data, model or mesh can't work. `output_dir` is untouched.
        jaxcp.NonFiniteError: A loss or gradient was NaN or infinite. The steps before it are in a checkpoint.
        KeyboardInterrupt: Ctrl-C stopped the run, after a checkpoint was saved.
        SystemExit: SIGTERM or SIGUSR1 did so. The code is 128 + the signal's number.
    """
    checked = load_config(config, overrides)
    from jaxcp.commands.train import run_training  # only now, so that a mistake in the config doesn't wait for JAX

    return run_training(checked, config_file(config))


def main(argv: list[str] | None = None) -> int:
    args = config_parser("train", __doc__, "run.yaml mesh.cp=4 train.learning_rate=1e-4").parse_args(argv)
    return exit_status(lambda: train(args.config, *args.overrides))


if __name__ == "__main__":
    sys.exit(main())
