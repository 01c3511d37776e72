"""The command line: `app` finds a command in `commands`, and the commands share the rest."""

import sys


def main() -> None:
    try:
        from mq.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
