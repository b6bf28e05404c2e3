"""`jaxcp NAME …` is `python -m jaxcp.NAME …`."""

import argparse
import sys

from jaxcp import __version__, export, generate, inspect, plan, predict, train, verify

COMMANDS = {"inspect": inspect, "plan": plan, "verify": verify, "train": train, "predict": predict}
COMMANDS |= {"generate": generate, "export": export}


def main() -> int:
    argv = sys.argv[1:]
    parser = argparse.ArgumentParser(prog="jaxcp", description="Fine-tune language models on very long sequences.")
    parser.add_argument("--version", action="version", version=f"jaxcp {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    return COMMANDS[parser.parse_args(argv[:1]).command].main(argv[1:])


if __name__ == "__main__":
    sys.exit(main())
