"""`mq serve`: one node, in the foreground."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mq import node
from mq.cli.output import say
from mq.cli.welcome import suggest_first_steps
from mq.transport.address import Address

app = typer.Typer()


def _flag(setting: str, metavar: str) -> Any:
    return typer.Option(
        f"--{setting.replace('_', '-')}", metavar=metavar, help=f"{node.MEANINGS[setting]}."
    )


@app.command()
def serve(
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
    ] = None,
    data_dir: Annotated[str | None, _flag("data_dir", "FOLDER")] = None,
    listen: Annotated[str | None, _flag("listen", "HOST:PORT")] = None,
    advertise: Annotated[str | None, _flag("advertise", "HOST:PORT")] = None,
    node_id: Annotated[str | None, _flag("node_id", "N")] = None,
    shards: Annotated[str | None, _flag("shards", "N")] = None,
    cpus: Annotated[str | None, _flag("cpus", "LIST")] = None,
    store: Annotated[str | None, _flag("store", "URL")] = None,
    rack: Annotated[str | None, _flag("rack", "NAME")] = None,
    peer_port: Annotated[str | None, _flag("peer_port", "PORT")] = None,
    log_level: Annotated[str | None, _flag("log_level", "LEVEL")] = None,
) -> None:
    """Run a broker node until Ctrl-C or SIGTERM.

    With no options it listens on 127.0.0.1:7650 and keeps its data in ./mq-data. Flags override
    MQ_* variables, which override the file.
    """
    flags = {
        "data_dir": data_dir,
        "listen": listen,
        "advertise": advertise,
        "node_id": node_id,
        "shards": shards,
        "cpus": cpus,
        "store": store,
        "rack": rack,
        "peer_port": peer_port,
        "log_level": log_level,
    }
    settings = node.load_config(config, flags)

    def announce(address: Address) -> None:
        say(f"mq is ready at {address}, with its data in {settings.data_dir.absolute()}.")
        suggest_first_steps([address])

    node.serve(settings, announce)
