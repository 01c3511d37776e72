"""`mq serve`: one node, in the foreground."""

import logging
from typing import Annotated

import typer

from mq import __version__, node
from mq.cli.app import FAILED, WRONG_USAGE
from mq.cli.commands.settings_check import check_settings
from mq.cli.first_steps import suggest_first_steps
from mq.cli.node_flags import ConfigFile, with_flags
from mq.cli.output import say
from mq.node.config_sources import load_with_sources
from mq.node.serving import Advertised
from mq.node.systemd import Systemd
from mq.protocol.errors import Error, InvalidConfig, Unavailable

logger = logging.getLogger(__name__)

app = typer.Typer()


@app.command()
@with_flags(*node.SETTINGS)
def serve(
    config: ConfigFile = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Check the settings and print them with their sources, only."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --check: print JSON.")] = False,
    **flags: object,
) -> None:
    """Run a broker node until Ctrl-C or SIGTERM.

    With no options it listens on 127.0.0.1:7650 and keeps its data in ./mq-data. Flags override
    MQ_* variables, which override the file.
    """
    if as_json and not check:
        raise InvalidConfig("--json goes with --check. For a log in JSON, give --log-format json.")
    loaded = load_with_sources(config, flags)
    systemd = Systemd.from_environment()
    if check:
        check_settings(loaded, as_json)
    elif systemd.listening or loaded.config.log_format == "json":
        _serve_unattended(loaded.config, systemd)
    else:
        _serve_for_a_person(loaded.config)


def _serve_unattended(config: node.NodeConfig, systemd: Systemd) -> None:
    """Whatever is said is a line of the log."""

    def announce(advertised: Advertised) -> None:
        address, folder = advertised.address, config.data_dir.absolute()
        logger.info("mq %s is ready at %s, with its data in %s.", __version__, address, folder)
        if advertised.kafka_address:
            logger.info("Kafka clients connect to %s.", advertised.kafka_address)

    try:
        node.serve(config, announce, systemd)
    except (Error, OSError) as error:
        logger.error("%s", error)
        systemd.report(str(error))
        raise typer.Exit(WRONG_USAGE if isinstance(error, InvalidConfig) else FAILED) from None


def _serve_for_a_person(config: node.NodeConfig) -> None:
    def announce(advertised: Advertised) -> None:
        address = advertised.address
        say(f"mq is ready at {address}, with its data in {config.data_dir.absolute()}.")
        if advertised.kafka_address:
            say(f"Kafka clients connect to {advertised.kafka_address}.")
        suggest_first_steps([address], config.key_file)

    try:
        node.serve(config, announce)
    except Unavailable as error:
        # A node that cannot go on is this command's failure, not an unreachable cluster.
        raise Error(str(error)) from None
