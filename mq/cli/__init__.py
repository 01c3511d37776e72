"""The command line."""

import sys


def main() -> None:
    try:
        from mq.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
