"""python -m singa doctor"""

import argparse
import sys

from singa import doctor

_LONGEST_SECONDS = 86400


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LONGEST_SECONDS}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m singa")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check this installation, or under mpiexec the whole job"
    commands.add_parser("doctor", help=summary, description=summary).add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long one check may take (default: 60)",
    )
    return doctor.examine(parser.parse_args().timeout)


if __name__ == "__main__":
    sys.exit(main())
