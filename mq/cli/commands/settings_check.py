"""`mq serve --check`: the settings that a node would run with, and where each comes from."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path

from mq.cli.output import say, show_json, show_table
from mq.coordinator.store.credentials import read_password, tls_context
from mq.coordinator.store.location import SqliteLocation
from mq.machine.files import SystemFiles
from mq.node.config import SETTINGS, NodeConfig
from mq.node.config_sources import Loaded
from mq.node.cores import plan_cores, survey_for
from mq.node.folder import STORE_FILE
from mq.node.listeners import check_peer_ports
from mq.protocol.errors import InvalidConfig


@dataclass(frozen=True)
class _Effective:
    setting: str
    value: str | None
    source: str


def check_settings(loaded: Loaded, as_json: bool) -> None:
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
        rows.append(_Effective(name, spelled, loaded.sources.get(name, "default")))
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
