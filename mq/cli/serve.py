"""`mq serve`: one node, in the foreground."""

from pathlib import Path

import click

from mq import node
from mq.cli.output import say
from mq.cli.welcome import suggest_first_steps
from mq.transport.address import Address

_FLAGS = {
    "data_dir": "FOLDER",
    "listen": "HOST:PORT",
    "advertise": "HOST:PORT",
    "node_id": "N",
    "shards": "N",
    "cpus": "LIST",
    "store": "URL",
    "rack": "NAME",
    "peer_port": "PORT",
    "log_level": "LEVEL",
}
"""The node settings that have a flag, each with a word for its value."""


@click.command(
    params=[
        click.Option([f"--{name.replace('_', '-')}"], metavar=word, help=f"{node.MEANINGS[name]}.")
        for name, word in _FLAGS.items()
    ]
)
@click.option("--config", type=Path, metavar="FILE", help="A TOML file of settings.")
def serve(config: Path | None, **flags: str | None) -> None:
    """Run a broker node until Ctrl-C or SIGTERM.

    With no options it listens on 127.0.0.1:7650 and keeps its data in ./mq-data. Flags override
    MQ_* variables, which override the file.
    """
    settings = node.load_config(config, flags)

    def announce(address: Address) -> None:
        say(f"mq is ready at {address}, with its data in {settings.data_dir.absolute()}.")
        suggest_first_steps([address])

    node.serve(settings, announce)
