"""Debian's kcat."""

import json

from tests.kafka.clients.kills import ride_out_kills
from tests.kafka.clients.programs import PARTITIONS


def basics(bed):
    """It lists the cluster, finds an offset by time, and shares all four codecs with the SDK."""
    bed.topic("listed")
    listing = json.loads("".join(_run(bed, "-L", "-J")))
    assert {broker["name"] for broker in listing["brokers"]} == set(bed.servers.split(","))
    assert [len(t["partitions"]) for t in listing["topics"] if t["topic"] == "listed"] == [3]

    lines = [f"{number} {'again and ' * 50}" for number in range(200)]
    for codec in "gzip", "snappy", "lz4", "zstd":
        _run(bed, "-P", "-t", bed.topic(codec), "-p", "0", "-z", codec, "-H", "a=b", lines=lines)
        assert _run(bed, "-C", "-t", codec, "-e") == lines
        records = bed.records(codec)
        assert [record.value.decode() for record in records] == lines
        assert list(records[0].headers) == [("a", b"b")]
        stored_bytes = bed.admin.describe_topic(codec).partitions[0].size_bytes
        assert stored_bytes < len("".join(lines)) / 2, f"kcat did not use {codec}"

    time = records[-1].timestamp
    first = next(record.offset for record in records if record.timestamp >= time)
    assert _run(bed, "-Q", "-t", f"zstd:0:{time}") == [f"zstd [0] offset {first}"]


def through_kills(bed):
    """It produces, plainly and in a transaction, and reads in a group, through two kills."""
    ride_out_kills(bed, [_Piped(bed, "plain"), _Piped(bed, "transaction", transactional=True)])


class _Piped:
    """kcat names no single acknowledgement: it exits with 0 if it got them all.

    Its one transaction holds its whole input, so until that ends there is nothing to read.
    """

    def __init__(self, bed, name, transactional=False):
        self.name, self._bed, self._transactional = name, bed, transactional
        bed.group_at_start(name, bed.topic(name))
        extra = ["-X", f"transactional.id={name}"] if transactional else []
        self._producer = bed.start("kcat-P", _kcat(bed, "-P", "-t", name, "-K", ":", *extra))
        self._member = bed.start("kcat-G", _kcat(bed, "-u", "-f", r"%p %k\n", "-G", name, name))
        self._sent = []
        self.stop_sending = bed.repeat(self._send_line)

    def progress(self):
        read = [line.split()[0] for line in self._member.lines]
        counts = [] if self._transactional else [read.count(str(p)) for p in range(PARTITIONS)]
        return [*self._bed.ends(self.name), *counts]

    def judge(self):
        assert not (self._transactional and self._member.lines), "an open transaction was read"
        self._producer.finish()
        bed, sent = self._bed, set(self._sent)
        bed.until(
            "the group has it all", lambda: {x.split()[1] for x in self._member.lines} == sent
        )
        stored = [record.key.decode() for record in bed.records(self.name)]
        assert set(stored) == sent
        assert not self._transactional or len(stored) == len(sent)

    def _send_line(self):
        self._sent.append(key := str(len(self._sent)))
        # kcat reads its input a block at a time.
        self._producer.tell(f"{key}:{'x' * 500}".encode())


def _kcat(bed, *arguments):
    return ["kcat", "-b", bed.servers, *arguments]


def _run(bed, *arguments, lines=()):
    return bed.run("kcat", _kcat(bed, *arguments), lines)
