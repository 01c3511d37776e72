"""The inside of a `child.Child`: events go to stdout, a line each, and the log to stderr."""

import logging
import os
import sys

import msgspec


def tell(event):
    os.write(sys.stdout.fileno(), msgspec.json.encode(event) + b"\n")


def run(main):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    main(*sys.argv[1:])
