"""`mq acl`: what each name may do."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from mq import Principal
from mq.cli.options import Json, Servers, Timeout, Yes, connect
from mq.cli.output import command, confirm, say, show_json, show_table
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import RIGHTS, Right

app = typer.Typer(name="acl", help="Give and take rights. What no rule allows is denied.")


def _patterns(flag: str, what: str) -> Any:
    help = f"{what}, or a prefix as in 'billing.*'. May be repeated."
    return typer.Option(flag, metavar="NAME", help=help)


Name = Annotated[
    str,
    typer.Argument(metavar="NAME", help="As in `mq key allow`, or a certificate's common name."),
]
Rights = Annotated[
    str, typer.Argument(metavar="RIGHTS", help="read, write or admin, or several as in read,write.")
]
Topics = Annotated[list[str] | None, _patterns("--topic", "A topic")]
Groups = Annotated[list[str] | None, _patterns("--group", "A group")]
TransactionalIds = Annotated[list[str] | None, _patterns("--transactional-id", "An id")]
Cluster = Annotated[bool, typer.Option("--cluster", help="The cluster itself.")]


@app.command()
def add(
    name: Name,
    rights: Rights,
    topics: Topics = None,
    groups: Groups = None,
    transactional_ids: TransactionalIds = None,
    cluster: Cluster = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Give a name rights, on every node at once.

    \b
                      read           write       admin (includes both)
    topic             consume        produce     create, alter, delete
    group             join, commit   seek, skip  delete
    transactional id  list           use         abort
    cluster           describe all   -           everything
    """
    wanted, things = _parse_rights(rights), _things(topics, groups, transactional_ids, cluster)
    with connect(servers, timeout) as admin:
        principal = admin.add_acl(name, wanted, **things)
    _show_outcome(principal, as_json)
    if not principal.keys:
        allow = command(f"key allow {name} KEY", servers)
        say(f"{name} has no key, so only Kafka clients with a certificate for CN={name} get in.")
        say(f"For other clients, check the spelling, or run `{allow}`.")


@app.command()
def remove(
    name: Name,
    rights: Rights,
    topics: Topics = None,
    groups: Groups = None,
    transactional_ids: TransactionalIds = None,
    cluster: Cluster = False,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Take rules back, spelled as they were added. Running clients lose the rights at once."""
    wanted, things = _parse_rights(rights), _things(topics, groups, transactional_ids, cluster)
    with connect(servers, timeout) as admin:
        confirm(f"Take these rights from {name}?", yes)
        principal = admin.remove_acl(name, wanted, **things)
    _show_outcome(principal, as_json)


@app.command("list")
def list_rules(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: all.")] = None,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """List the rules."""
    with connect(servers, timeout) as admin:
        principals = admin.list_principals(name)
    if as_json:
        show_json(principals)
    elif any(each.rules for each in principals):
        show_rules(principals)
    else:
        say(f"{f'{name} has' if name else 'There are'} no rules. See `{command('acl add -h')}`.")


def show_rules(principals: Iterable[Principal]) -> None:
    rows = [
        (each.name, rule.right, rule.resource, rule.pattern or None)
        for each in principals
        for rule in each.rules
    ]
    show_table([("NAME", "RIGHT", "RESOURCE", "PATTERN"), *rows])


def _show_outcome(principal: Principal, as_json: bool) -> None:
    if as_json:
        show_json(principal)
    elif principal.rules:
        show_rules([principal])
    else:
        say(f"{principal.name} has no rules left.")


def _parse_rights(text: str) -> list[Right]:
    words = {word.strip() for word in text.lower().split(",")}
    if unknown := sorted(words.difference(RIGHTS)):
        raise InvalidConfig(f"{unknown[0][:80]!r} is not a right. Use read, write or admin.")
    return [right for right in RIGHTS if right in words]


def _things(
    topics: list[str] | None, groups: list[str] | None, ids: list[str] | None, cluster: bool
) -> dict[str, Any]:
    if not (topics or groups or ids or cluster):
        raise InvalidConfig("Say on what, with --topic, --group, --transactional-id or --cluster.")
    return {
        "topics": topics or (),
        "groups": groups or (),
        "transactional_ids": ids or (),
        "cluster": cluster,
    }
