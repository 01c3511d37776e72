"""`mq serve`: one node, in the foreground."""

import typer

from mq import node
from mq.cli.node_flags import ConfigFile, with_flags
from mq.cli.output import say
from mq.cli.welcome import suggest_first_steps
from mq.transport.address import Address

app = typer.Typer()


@app.command()
@with_flags(*node.SETTINGS)
def serve(config: ConfigFile = None, **flags: object) -> None:
    """Run a broker node until Ctrl-C or SIGTERM.

    With no options it listens on 127.0.0.1:7650 and keeps its data in ./mq-data. Flags override
    MQ_* variables, which override the file.
    """
    settings = node.load_config(config, flags)

    def announce(address: Address) -> None:
        say(f"mq is ready at {address}, with its data in {settings.data_dir.absolute()}.")
        suggest_first_steps([address])

    node.serve(settings, announce)
