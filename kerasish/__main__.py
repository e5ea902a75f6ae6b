"""The `kerasish` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from kerasish.core import arguments
from kerasish.migrate import table


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is done, 1 if something is left to do by hand, 2 on misuse."""
    parser = argparse.ArgumentParser(prog="kerasish")
    summary = "Rewrite Keras scripts, notebooks and folders in place, keeping each original as NAME.orig."
    migrate = parser.add_subparsers(dest="command", required=True).add_parser(
        "migrate", help=summary, description=summary
    )
    migrate.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    migrate.add_argument("--diff", action="store_true", help="only show the change")
    migrate.add_argument(
        "--written-for",
        choices=table.ERAS,
        help="whose defaults the programs expect: standalone Keras up to 2.3, tensorflow.keras, or Keras 3 "
        "(by default judged from each file)",
    )
    options = parser.parse_args(argv)
    for path in options.paths:
        if not path.exists():
            migrate.error(f"'{path}' does not exist.")
    try:
        arguments.import_extra("libcst", "migrate")
    except ImportError as error:
        migrate.error(str(error))
    from kerasish.migrate import command

    return command.run(options.paths, options.diff, options.written_for)


if __name__ == "__main__":
    sys.exit(main())
