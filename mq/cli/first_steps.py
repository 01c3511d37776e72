"""What a broker that has just started suggests trying."""

import os
import shlex
import sys
from pathlib import Path

from mq.cli.output import command, say
from mq.transport.address import DEFAULT_PORT, Address


def suggest_first_steps(addresses: list[Address], key_file: Path | None) -> None:
    listed = ",".join(map(str, addresses))
    default = os.environ.get("MQ_SERVERS") or f"127.0.0.1:{DEFAULT_PORT}"
    servers = None if listed == default else listed
    say()
    say("In another terminal, try:")
    if key_file:
        say(f"  export MQ_CREDENTIALS={shlex.quote(str(key_file.absolute()))}")
    say(f"  {command('topic create greetings', servers)}")
    say(f"  echo hello | {command('produce greetings', servers)}")
    say(f"  {command('consume greetings -e', servers)}")
    say(f"  {command('cluster status' if len(addresses) > 1 else 'bench', servers)}")
    say()
    say(f"Programs that import mq run with {shlex.quote(sys.executable)}.")
    say("Ctrl-C stops it, and keeps the data.")
