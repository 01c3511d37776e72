"""`mq serve`: runs one node in the foreground, or with `--check` shows its settings."""

import logging
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from mq import __version__, node
from mq.cli.app import FAILED, WRONG_USAGE
from mq.cli.first_steps import suggest_first_steps
from mq.cli.node_flags import ConfigFile, with_flags
from mq.cli.output import say, show_json, show_table
from mq.coordinator.store.credentials import read_password, tls_context
from mq.coordinator.store.location import SqliteLocation
from mq.machine.files import SystemFiles
from mq.node.config import SETTINGS, NodeConfig
from mq.node.config_sources import Loaded, load_with_sources
from mq.node.cores import plan_cores, survey_for
from mq.node.folder import STORE_FILE
from mq.node.listeners import check_peer_ports
from mq.node.serving import Advertised
from mq.node.systemd import Systemd
from mq.protocol.errors import Error, InvalidConfig, Unavailable

logger = logging.getLogger(__name__)

app = typer.Typer()


@dataclass(frozen=True)
class _EffectiveSetting:
    setting: str
    value: str | None
    source: str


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
        _check_settings(loaded, as_json)
    elif systemd.listening or loaded.config.log_format == "json":
        _serve_unattended(loaded.config, systemd)
    else:
        _serve_for_a_person(loaded.config)


def _serve_unattended(config: node.NodeConfig, systemd: Systemd) -> None:
    """Every message goes to the log, and none straight to stderr."""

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


def _check_settings(loaded: Loaded, as_json: bool) -> None:
    """It binds no port and writes no file, so it can run beside the node itself."""
    config = _with_defaults_worked_out(loaded.config)
    read_password(config.store_credentials)
    rows = []
    for name, setting in SETTINGS.items():
        value = getattr(config, name)
        if isinstance(value, Path):
            value = value.absolute()
            if setting.placeholder == "FILE":
                _check_readable(name, value)
        spelled = None if value is None else setting.spell(value)
        rows.append(_EffectiveSetting(name, spelled, loaded.sources.get(name, "default")))
    tls_context(config.store_credentials)
    if as_json:
        show_json(rows)
    else:
        show_table([("SETTING", "VALUE", "SOURCE"), *map(astuple, rows)])
        say("The settings are valid. Nothing was started.")


def _with_defaults_worked_out(config: NodeConfig) -> NodeConfig:
    machine = survey_for(config, SystemFiles())
    plan = plan_cores(config, machine)
    check_peer_ports(config, len(plan.shards))
    advertise = config.advertise or config.listen
    return replace(
        config,
        advertise=advertise._replace(port=advertise.port or config.listen.port),
        kafka_advertise=config.kafka_address,
        standalone=not config.expects_peers,
        shards=len(plan.shards),
        cpus=tuple(plan.node),
        nic=machine.network.interface,
        store=config.store or SqliteLocation(config.data_dir.absolute() / STORE_FILE),
    )


def _check_readable(setting: str, file: Path) -> None:
    try:
        file.open("rb").close()
    except OSError as error:
        raise InvalidConfig(
            f"{setting}: cannot read {file}: {error.strerror}. Check the path and its permissions."
        ) from None
