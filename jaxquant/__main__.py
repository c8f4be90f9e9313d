"""The command line. With no command, it compares each spec with native."""

import argparse
import sys
from collections.abc import Sequence

from jaxquant.cli import check, inspect, quantize, tour, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jaxquant", description=tour.__doc__)
    tour.add_arguments(parser)
    parser.set_defaults(run=tour.run)
    commands = parser.add_subparsers(title="other commands")
    for command in (quantize, check, tune, inspect):
        name = command.__name__.rpartition(".")[2]
        summary = (command.__doc__ or "").partition("\n")[0]
        own = commands.add_parser(name, help=summary, description=command.__doc__)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
