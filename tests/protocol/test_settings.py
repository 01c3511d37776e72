import pytest

from mq.protocol.errors import InvalidConfig
from mq.protocol.settings import SETTINGS, TopicConfig, check_topic_name


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("retention.ms", "7d", 604_800_000),
        ("retention.ms", " 1.5 H ", 5_400_000),
        ("retention.ms", "-1", -1),
        ("retention.bytes", "10GiB", 10 << 30),
        ("Retention.Bytes", "10gb", 10**10),
        ("segment.bytes", "65536", 65536),
        ("flush.messages", "-1", -1),
        ("unclean.leader.election.enable", "TRUE", True),
        ("max.message.bytes", "16MiB", 16 << 20),
        ("cleanup.policy", "Compact", "compact"),
        ("cleanup.policy", "DELETE, compact", "compact,delete"),
        ("min.cleanable.dirty.ratio", " .25", 0.25),
    ],
)
def test_settings_are_read_as_people_write_them(name, text, value):
    assert TopicConfig().altered({name: text}).by_name()[name.lower()] == value


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("retension.ms", "1", "Did you mean 'retention.ms'"),
        ("retention.ms", "soon", "not a duration"),
        ("retention.ms", "1.000", "Write 1000 or 1"),
        ("retention.ms", "1GiB", "not a duration"),
        ("retention.ms", "9" * 19 + "d", "at most"),
        ("segment.bytes", "1KiB", "at least 64KiB"),
        ("max.message.bytes", "17MiB", "at most 16MiB"),
        ("cleanup.policy", "compact,", "not a policy"),
        ("min.cleanable.dirty.ratio", "nan", "not a ratio"),
        ("min.cleanable.dirty.ratio", "50", "at most 1"),
        ("flush.messages", "0", "use 1 to sync"),
        ("flush.messages", "-2", "at least -1"),
        ("min.insync.replicas", "0", "at least 1"),
        ("unclean.leader.election.enable", "yes", "true or false"),
    ],
)
def test_a_bad_setting_is_refused_with_the_fix(name, text, complaint):
    with pytest.raises(InvalidConfig, match=complaint):
        TopicConfig().altered({name: text})


def test_none_brings_back_the_default():
    assert TopicConfig(retention_ms=1).altered({"retention.ms": None}) == TopicConfig()


def test_every_default_is_shown_in_a_form_that_reads_back():
    shown = {s.name: None if s.default is None else s.show(s.default) for s in SETTINGS}
    assert TopicConfig().altered(shown) == TopicConfig()
    assert len(shown) == len(TopicConfig.__struct_fields__)


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/b", "-a", "a\n", "é", "a" * 250])
def test_a_name_that_could_be_more_than_a_name_is_refused(name):
    with pytest.raises(InvalidConfig, match="not a topic name"):
        check_topic_name(name)


def test_a_chosen_longest_compaction_lag_is_not_below_the_shortest():
    config = TopicConfig().altered({"min.compaction.lag.ms": "7d"})
    with pytest.raises(InvalidConfig, match="is below min"):
        config.altered({"max.compaction.lag.ms": "2d"})
