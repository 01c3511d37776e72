"""A topic's name and settings: one definition, from which parsing and the manual follow."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, structs

from mq.protocol import units
from mq.protocol.errors import InvalidConfig, InvalidTopic
from mq.protocol.limits import MAX_RECORD_BYTES, MAX_TOPIC_NAME_LENGTH

UNLIMITED = -1
"""No limit, as Kafka spells it for `retention.ms` and `retention.bytes`."""

SettingValue = int | float | bool | str
_LARGEST = (1 << 63) - 1
_RATIO = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-[0-9]{1,3})?")
_TOPIC_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9._-]{{0,{MAX_TOPIC_NAME_LENGTH - 1}}}")


class TopicConfig(Struct, frozen=True, omit_defaults=True, rename=lambda f: f.replace("_", ".")):
    """A topic's settings. A field is Kafka's name for it, with underscores for the dots."""

    retention_ms: int = 7 * 86_400_000
    retention_bytes: int = UNLIMITED
    segment_bytes: int = 1 << 30
    segment_ms: int = 7 * 86_400_000
    cleanup_policy: str = "delete"
    delete_retention_ms: int = 86_400_000
    min_cleanable_dirty_ratio: float = 0.5
    min_compaction_lag_ms: int = 0
    max_compaction_lag_ms: int = 86_400_000
    min_insync_replicas: int | None = None
    unclean_leader_election_enable: bool = False
    max_message_bytes: int = 1 << 20
    flush_messages: int = 1

    @property
    def deletes(self) -> bool:
        """Whether `retention.ms` and `retention.bytes` apply."""
        return "delete" in self.cleanup_policy

    @property
    def compacts(self) -> bool:
        return "compact" in self.cleanup_policy

    def altered(self, changes: Mapping[str, str | None]) -> "TopicConfig":
        """A copy with settings changed by name. `None` brings back the default."""
        values = {}
        for name, text in changes.items():
            setting = find_setting(name)
            values[setting.field] = setting.default if text is None else setting.read(text)
        config = structs.replace(self, **values)
        most_ms = config.max_compaction_lag_ms
        if (
            most_ms < config.min_compaction_lag_ms
            and most_ms != TopicConfig().max_compaction_lag_ms
        ):
            raise InvalidConfig(
                "max.compaction.lag.ms is below min.compaction.lag.ms. Raise the first, or lower "
                "the second."
            )
        return config

    def with_policies(self, added: Iterable[str], dropped: Iterable[str]) -> "TopicConfig":
        policies = _policies(self.cleanup_policy).union(*map(_policies, added))
        if not (policies := policies.difference(*map(_policies, dropped))):
            raise InvalidConfig(
                "cleanup.policy cannot be empty. To keep records for ever, set retention.ms=-1."
            )
        return self.altered({"cleanup.policy": ",".join(sorted(policies))})

    def by_name(self) -> dict[str, SettingValue | None]:
        return {setting.name: getattr(self, setting.field) for setting in SETTINGS}


@dataclass(frozen=True)
class Setting:
    name: str
    meaning: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str
    bounds: tuple[int, int] | None = None

    @property
    def field(self) -> str:
        return self.name.replace(".", "_")

    @property
    def default(self) -> SettingValue | None:
        value: SettingValue | None = getattr(TopicConfig(), self.field)
        return value

    def spell(self, value: SettingValue | None) -> str:
        return "unset" if value is None else self.show(value)

    def read(self, text: str) -> SettingValue:
        try:
            value = self.parse(text)
        except ValueError as error:
            raise InvalidConfig(f"{self.name}: {error}") from None
        if self.bounds:
            low, high = self.bounds
            if value < low:
                raise InvalidConfig(f"{self.name} must be at least {self.show(low)}, not {text!r}")
            if value > high:
                raise InvalidConfig(f"{self.name} must be at most {self.show(high)}, not {text!r}")
        parsed: SettingValue = value
        return parsed


def _policies(text: str) -> set[str]:
    return {word.strip() for word in text.lower().split(",")}


def _parse_policy(text: str) -> str:
    policies = _policies(text)
    if not policies <= {"compact", "delete"}:
        raise ValueError(f"{text[:80]!r} is not a policy; use delete, compact or compact,delete")
    return ",".join(sorted(policies))


def _parse_ratio(text: str) -> float:
    if not _RATIO.fullmatch(text.strip()):
        raise ValueError(f"{text[:80]!r} is not a ratio; use a number from 0 to 1, such as 0.5")
    return float(text)


def _parse_flush_count(text: str) -> int:
    count = units.parse_count(text)
    if count == 0:
        raise ValueError("use 1 to sync before every acknowledgement, or -1 not to, but not 0")
    return count


_DURATION = (units.parse_milliseconds, units.format_milliseconds)
_SIZE = (units.parse_bytes, units.format_bytes)

SETTINGS = (
    Setting(
        "retention.ms",
        "How long records are kept; -1 keeps them for ever",
        *_DURATION,
        bounds=(UNLIMITED, _LARGEST),
    ),
    Setting(
        "retention.bytes",
        "How much each partition keeps; -1 sets no limit",
        *_SIZE,
        bounds=(UNLIMITED, _LARGEST),
    ),
    Setting(
        "segment.bytes",
        "The size at which a new segment file begins, at the latest",
        *_SIZE,
        bounds=(64 << 10, 64 << 30),
    ),
    Setting(
        "segment.ms",
        "The age at which a new segment file begins",
        *_DURATION,
        bounds=(1, _LARGEST),
    ),
    Setting(
        "cleanup.policy",
        "`delete` applies retention, `compact` keeps the latest record of each key, "
        "and `compact,delete` does both",
        _parse_policy,
    ),
    Setting(
        "delete.retention.ms",
        "How long compaction keeps a tombstone, so that slow consumers see it",
        *_DURATION,
        bounds=(0, _LARGEST),
    ),
    Setting(
        "min.cleanable.dirty.ratio",
        "The share of a partition's full segments that is new when compaction begins",
        _parse_ratio,
        bounds=(0, 1),
    ),
    Setting(
        "min.compaction.lag.ms",
        "How long a record is stored before compaction may touch it",
        *_DURATION,
        bounds=(0, _LARGEST),
    ),
    Setting(
        "max.compaction.lag.ms",
        "How long a record waits for compaction at most, whatever the ratio and the segment",
        *_DURATION,
        bounds=(1, _LARGEST),
    ),
    Setting(
        "min.insync.replicas",
        'The copies that `acks="all"` needs. Unset, it is 2, or 1 with one replica',
        units.parse_count,
        bounds=(1, 255),
    ),
    Setting(
        "unclean.leader.election.enable",
        "Whether a replica that may lack acknowledged records can lead when no other is left",
        units.parse_switch,
        lambda switch: str(switch).lower(),
    ),
    Setting(
        "max.message.bytes",
        "The largest record: key, value and headers together, before compression",
        *_SIZE,
        bounds=(1, MAX_RECORD_BYTES),
    ),
    Setting(
        "flush.messages",
        "1 syncs before every acknowledgement. -1 acknowledges from the page cache and syncs "
        "every few seconds; a higher number also syncs after that many records",
        _parse_flush_count,
        bounds=(UNLIMITED, _LARGEST),
    ),
)
_BY_NAME = {setting.name: setting for setting in SETTINGS}


def find_setting(name: str) -> Setting:
    if setting := _BY_NAME.get(name.strip().lower()):
        return setting
    hint = did_you_mean(name, _BY_NAME) or f"The settings are {', '.join(_BY_NAME)}."
    raise InvalidConfig(f"There is no topic setting {name[:80]!r}. {hint}")


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    """A sentence that suggests the nearest known word, if one is near."""
    nearest = difflib.get_close_matches(word[:MAX_TOPIC_NAME_LENGTH], list(known), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else None


def check_topic_name(name: str) -> None:
    if not _TOPIC_NAME.fullmatch(name):
        raise InvalidTopic(
            f"{name[:80]!r} is not a topic name. Use 1 to {MAX_TOPIC_NAME_LENGTH} letters, "
            "digits, '_', '.' or '-', and begin with neither '.' nor '-'."
        )
