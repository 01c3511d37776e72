"""`mq key`: making key files, and saying which keys a cluster admits."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from mq.cli.commands.acl import show_rules
from mq.cli.offset_spec import offset_option
from mq.cli.options import Json, Servers, Timeout, Yes, connect
from mq.cli.output import command, confirm, counted, say, show, show_json, show_table
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import CLUSTER, Principal, parse_public_key
from mq.transport.keys import Key, read_key, write_key

app = typer.Typer(name="key", help="Make, allow and revoke keys.")

NewFile = Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that rules refer to.")]


@app.command("new-cluster")
def new_cluster(file: NewFile, as_json: Json = False) -> None:
    """Make the key that a cluster's nodes share, and print its public half."""
    write_key(file, key := Key.generate())
    _show_key(key, as_json)
    say(f"Copy {file} to every node, and start each with --key-file. It may do everything.")
    say("Clients need only the public half, to make keys of their own:")
    say(f"  {command(f'key new FILE --cluster {key.public}')}")


@app.command()
def new(
    file: NewFile,
    cluster: Annotated[
        str,
        typer.Option(metavar="KEY|FILE", help="The cluster's public key, or any key file for it."),
    ],
    as_json: Json = False,
) -> None:
    """Make a client's key, and print its public half. It needs no connection."""
    public = read_key(Path(cluster)).cluster if _is_path(cluster) else parse_public_key(cluster)
    write_key(file, key := Key.generate(public))
    _show_key(key, as_json)
    say(f"Keep {file} to yourself. To admit it, an administrator runs:")
    say(f"  {command(f'key allow NAME {key.public}')}")


@app.command("show")
def show_public(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A key file.")], as_json: Json = False
) -> None:
    """Print the public half of a key file."""
    _show_key(read_key(file), as_json)


@app.command()
def allow(
    name: Name,
    key: Annotated[str, typer.Argument(metavar="KEY|FILE", help="A public key, or its key file.")],
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Let a key connect under a name. A name can have several, so that one replaces another."""
    public = _public_half(key)
    with connect(servers, timeout) as admin:
        principal = admin.allow_key(name, public)
    if as_json:
        show_json(principal)
        return
    keys, rules = counted(len(principal.keys), "key"), counted(len(principal.rules), "rule")
    say(f"The key is allowed. {name} has {keys} and {rules}.")
    if not principal.rules:
        example = command(f"acl add {name} read,write --topic TOPIC", servers)
        say(f"It may do nothing until it has rules, as from `{example}`.")


@app.command()
def revoke(
    name: Name,
    key: Annotated[
        str | None,
        typer.Argument(
            metavar="[KEY|FILE]", help="One of its keys. Default: all, and its TLS certificates."
        ),
    ] = None,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Shut a name's keys out, on open connections too. The name keeps its rules."""
    public = None if key is None else _public_half(key)
    with connect(servers, timeout) as admin:
        if admin.list_principals(name):
            what = "that key" if public else "every key and certificate"
            confirm(f"Revoke {what} of {name}?", yes)
        principal = admin.revoke_key(name, public)
    if as_json:
        show_json(principal)
    else:
        keys, rules = counted(len(principal.keys), "key"), counted(len(principal.rules), "rule")
        say(f"Revoked on every live node. {name} has {keys} and {rules} left.")
        if public is None:
            say(_certificate_advice(principal))


@app.command("revoke-certificates")
def revoke_certificates(
    name: Name,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="@TIME", help="Only those valid before this, as in @-1h or @2026-01-31T09:00."
        ),
    ] = None,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Shut out the TLS certificates that a name's Kafka clients have so far. New ones work."""
    moment = None if before is None else _parse_time(before)
    with connect(servers, timeout) as admin:
        if admin.list_principals(name):
            confirm(f"Revoke the certificates of {name} from before {before or 'now'}?", yes)
        principal = admin.revoke_certificates(name, moment)
    if as_json:
        show_json(principal)
    else:
        say(f"Revoked on every live node. {_certificate_advice(principal)}")


@app.command("list")
def list_keys(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """List the allowed keys, and the names that have only rules, as for a certificate."""
    with connect(servers, timeout) as admin:
        principals = admin.list_principals()
    if as_json:
        show_json(principals)
    elif principals:
        rows = [
            (each.name, len(each.rules), key, _certificates_from(each))
            for each in principals
            for key in each.keys or [None]
        ]
        columns = 4 if any(row[-1] for row in rows) else 3
        show_table(row[:columns] for row in [("NAME", "RULES", "KEY", "CERTIFICATES_FROM"), *rows])
    else:
        say(f"Only the cluster key is allowed. Add one with `{command('key allow', servers)}`.")


@app.command()
def whoami(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """Show the name and the rules that your key has."""
    with connect(servers, timeout) as admin:
        principal = admin.whoami()
    if as_json:
        show_json(principal)
    elif principal.rules:
        show_rules([principal])
    else:
        show(principal.name)
        say("This key may do everything." if principal.name == CLUSTER else "It has no rules.")


def _parse_time(text: str) -> datetime:
    if not isinstance(moment := offset_option(f"@{text.removeprefix('@')}", "--before"), datetime):
        raise InvalidConfig("--before takes a time, as in @-1h or @2026-01-31T09:00.")
    return moment


def _certificates_from(principal: Principal) -> str | None:
    """Rounded up, as certificates count whole seconds."""
    if (before_ms := principal.certificates_revoked_before) is None:
        return None
    return f"{datetime.fromtimestamp(-(-before_ms // 1000), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _certificate_advice(principal: Principal) -> str:
    start = _certificates_from(principal)
    return f"A certificate for {principal.name} now has to start at {start} or later."


def _show_key(key: Key, as_json: bool) -> None:
    if as_json:
        show_json({"public": key.public, "cluster": key.cluster})
    else:
        show(key.public)


def _public_half(text: str) -> str:
    return read_key(Path(text)).public if _is_path(text) else parse_public_key(text)


def _is_path(text: str) -> bool:
    """What merely resembles a key is not repeated in an error, as a path would be."""
    return "." in text or "/" in text or os.path.exists(text)
