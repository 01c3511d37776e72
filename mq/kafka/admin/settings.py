"""Settings as Kafka's clients write and read them. None is accepted that would have no effect."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from mq.protocol.errors import InvalidConfig, InvalidRequest
from mq.protocol.metadata import Node, PartitionId, Topic, usual_replica_count
from mq.protocol.settings import SETTINGS, Setting, SettingValue, find_setting
from mq.protocol.view import View

DEFAULT_PARTITIONS = 1

_NEVER = str((1 << 63) - 1)

_FIXED = {
    "compression.type": "producer",
    "local.retention.bytes": "-2",
    "local.retention.ms": "-2",
    "message.downconversion.enable": "false",
    "message.timestamp.after.max.ms": _NEVER,
    "message.timestamp.before.max.ms": _NEVER,
    "message.timestamp.difference.max.ms": _NEVER,
    "message.timestamp.type": "CreateTime",
    "preallocate": "false",
    "remote.storage.enable": "false",
    "segment.jitter.ms": "0",
}
"""Kafka's topic settings that mq lacks, each with the value that says what mq does."""

_BROKER_NAMES = {
    "cleanup.policy": "log.cleanup.policy",
    "compression.type": "compression.type",
    "delete.retention.ms": "log.cleaner.delete.retention.ms",
    "flush.messages": "log.flush.interval.messages",
    "max.compaction.lag.ms": "log.cleaner.max.compaction.lag.ms",
    "max.message.bytes": "message.max.bytes",
    "message.timestamp.type": "log.message.timestamp.type",
    "min.cleanable.dirty.ratio": "log.cleaner.min.cleanable.ratio",
    "min.compaction.lag.ms": "log.cleaner.min.compaction.lag.ms",
    "retention.bytes": "log.retention.bytes",
    "retention.ms": "log.retention.ms",
    "segment.bytes": "log.segment.bytes",
    "segment.ms": "log.roll.ms",
    "unclean.leader.election.enable": "unclean.leader.election.enable",
}
"""What a Kafka broker calls the default of a topic setting."""


class ConfigSource(IntEnum):
    TOPIC = 1
    BROKER = 4
    DEFAULT = 5


class ConfigValue(NamedTuple):
    name: str
    text: str
    source: ConfigSource


class ConfigEntry(NamedTuple):
    value: ConfigValue
    read_only: bool
    synonyms: tuple[ConfigValue, ...]
    """The value in force, and then the one that it hides."""


class RequestedConfig(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def value(self) -> str | None: ...


def check_distinct(given: Sequence[RequestedConfig]) -> None:
    names: set[str] = set()
    for each in given:
        if (name := _normal(each.name)) in names:
            raise InvalidRequest(f"The setting {name[:80]!r} is given twice. Give it once.")
        names.add(name)


def to_native(given: Sequence[RequestedConfig]) -> dict[str, str | None]:
    check_distinct(given)
    config: dict[str, str | None] = {}
    for each in given:
        config |= setting_to(each.name, require_value(each))
    return config


def require_value(given: RequestedConfig) -> str:
    if given.value is None:
        raise InvalidConfig(f"The setting {given.name[:80]!r} needs a value.")
    return given.value


def setting_to(name: str, text: str | None) -> dict[str, str | None]:
    """The native change that gives a setting this value, or with `None` its default."""
    if (fixed := _FIXED.get(_normal(name))) is None:
        return {find_setting(name).name: text}
    if text is not None and _normal(text) != _normal(fixed):
        raise InvalidConfig(
            f"mq always works as with {_normal(name)}={fixed}, so it cannot be {text[:80]!r}. "
            "Leave the setting out."
        )
    return {}


def of_topic(view: View, topic: Topic) -> Iterator[ConfigEntry]:
    """A topic does not record which settings were given, so its own are those that differ."""
    for setting in SETTINGS:
        value = getattr(topic.config, setting.field)
        default = _default_of(setting)
        if setting.name == "min.insync.replicas":  # Its default follows the replica count.
            default = str(view.partitions[PartitionId(topic.id, 0)].min_isr)
        if value == setting.default:
            yield _inherited(setting.name, default, read_only=topic.internal)
        else:
            own = ConfigValue(setting.name, _text(value), ConfigSource.TOPIC)
            hidden = (_broker_default(setting.name, default),) * (setting.name in _BROKER_NAMES)
            yield ConfigEntry(own, topic.internal, (own, *hidden))
    for name, text in _FIXED.items():
        yield _inherited(name, text, read_only=topic.internal)


def of_broker(view: View, node: Node) -> Iterator[ConfigEntry]:
    own = {"broker.id": str(node.id), "node.id": str(node.id)}
    own |= {"broker.rack": node.rack} if node.rack else {}
    of_topics = _FIXED | {setting.name: _default_of(setting) for setting in SETTINGS}
    defaults = {theirs: of_topics[ours] for ours, theirs in _BROKER_NAMES.items()} | {
        "auto.create.topics.enable": "false",
        "default.replication.factor": str(usual_replica_count(view.nodes.values())),
        "delete.topic.enable": "true",
        "num.partitions": str(DEFAULT_PARTITIONS),
    }
    for source, texts in ((ConfigSource.BROKER, own), (ConfigSource.DEFAULT, defaults)):
        for name, text in texts.items():
            value = ConfigValue(name, text, source)
            yield ConfigEntry(value, read_only=True, synonyms=(value,))


def _inherited(name: str, text: str, *, read_only: bool) -> ConfigEntry:
    return ConfigEntry(
        ConfigValue(name, text, ConfigSource.DEFAULT), read_only, (_broker_default(name, text),)
    )


def _broker_default(name: str, text: str) -> ConfigValue:
    return ConfigValue(_BROKER_NAMES.get(name, name), text, ConfigSource.DEFAULT)


def _default_of(setting: Setting) -> str:
    return _NEVER if setting.default is None else _text(setting.default)


def _text(value: SettingValue) -> str:
    return str(value).lower()


def _normal(text: str) -> str:
    return text.strip().lower()
