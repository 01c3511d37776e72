"""Runs real Kafka clients against three nodes: a fresh cluster, and a line, for each check."""

import argparse
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from perf.cell import Failed
from tests.kafka.clients import java_client, kcat, python_clients, streams, tools
from tests.kafka.clients.programs import java, three_nodes

CHECKS = {
    "python-kills": python_clients.through_kills,
    "kcat-basics": kcat.basics,
    "kcat-kills": kcat.through_kills,
    "java-codecs": java_client.codecs,
    "java-cooperative": java_client.cooperative,
    "java-static": java_client.static,
    "java-kills": java_client.through_kills,
    "tools-topics": tools.topics,
    "tools-configs": tools.configs,
    "tools-console": tools.console,
    "tools-groups": tools.groups,
    "tools-offsets": tools.offsets,
    "tools-kills": tools.verifiable,
    "streams-at-least-once": streams.at_least_once,
    "streams-exactly-once": streams.exactly_once,
}


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/kafka-clients",
        description=__doc__,
        epilog="checks:\n" + "\n".join(f"  {n:22} {check.__doc__}" for n, check in CHECKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a check, or how some begin; by default all"
    )
    names = parser.parse_args().names
    for name in names:
        if not any(check.startswith(name) for check in CHECKS):
            parser.error(f"there is no check {name!r}; --help names them")
    chosen = [check for check in CHECKS if check.startswith(tuple(names) or "")]
    _prepare(chosen)
    passed = sum(map(_passes, chosen))
    print(f"{passed} of {len(chosen)} checks passed.")
    return 0 if passed == len(chosen) else 1


def _prepare(chosen):
    clients = {name.partition("-")[0] for name in chosen}
    if "kcat" in clients and not shutil.which("kcat"):
        raise Failed("kcat is missing. On Debian: apt install kcat")
    if clients - {"kcat", "python"}:
        print("Getting Kafka's jars ready. The first time takes a minute or two.", file=sys.stderr)
        java("Roles")


def _passes(name):
    folder, began = Path(tempfile.mkdtemp(prefix=f"mq-{name}-")), time.monotonic()
    try:
        with three_nodes(folder) as bed:
            CHECKS[name](bed)
    except Exception:
        print(f"FAILED {name:22} {time.monotonic() - began:3.0f} s  Logs: {folder}", flush=True)
        traceback.print_exc()
        return False
    shutil.rmtree(folder)
    print(f"ok     {name:22} {time.monotonic() - began:3.0f} s  {CHECKS[name].__doc__}", flush=True)
    return True


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failed as error:
        sys.exit(f"kafka-clients: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
