"""Show the data as a run would see it: trained tokens, lengths, and how full the rows are. No weights are read."""

import sys

from jaxcp.cli import config_parser, exit_status
from jaxcp.config.load import ConfigSource, load_config


def inspect(
    config: ConfigSource, *overrides: str, documents: int = 3, whole: bool = False, line: int | None = None
) -> None:
    """Do what `python -m jaxcp.inspect CONFIG [key=value …]` does, showing this many `documents` of each split.

    They are shown `whole` on request, and may be chosen by the `line` of their file.
    """
    checked = load_config(config, overrides, trains=False)
    from jaxcp.commands.inspect import run_inspection

    run_inspection(checked, documents, whole, line)


def main(argv: list[str] | None = None) -> int:
    parser = config_parser("inspect", __doc__, "run.yaml data.seq_len=32768 --documents 5")
    parser.add_argument("--documents", type=int, default=3, metavar="N", help="how many of each split to show (3)")
    parser.add_argument("--whole", action="store_true", help="leave nothing out of a long one")
    parser.add_argument("--line", type=int, metavar="N", help="show the record at this line, or row, of each file")
    args = parser.parse_intermixed_args(argv)
    return exit_status(
        lambda: inspect(args.config, *args.overrides, documents=args.documents, whole=args.whole, line=args.line)
    )


if __name__ == "__main__":
    sys.exit(main())
