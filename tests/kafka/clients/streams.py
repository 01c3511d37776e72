"""A Kafka Streams word count, with its state in RocksDB."""

import random
import tempfile
from collections import Counter

import mq
from tests.kafka.clients.kills import kill_twice
from tests.kafka.clients.programs import java

_WORDS = [f"word{number}" for number in range(40)]


def at_least_once(bed):
    """On its defaults the counts are right, also after a restart with no local state."""
    counting = _Counting(bed, "at_least_once")
    counting.count_more()
    counting.restart_without_state()


def exactly_once(bed):
    """With exactly_once_v2 they stay right through two kills, and then such a restart."""
    counting = _Counting(bed, "exactly_once_v2")
    counting.count_more()
    stop_sending = bed.repeat(counting.send_line)
    kill_twice(bed, counting.await_output)
    stop_sending()
    counting.await_counts()
    for node in bed.cluster.ids:
        bed.cluster.start(node)
    counting.restart_without_state()


class _Counting:
    def __init__(self, bed, guarantee):
        self._bed, self._guarantee = bed, guarantee
        self._random, self._expected = random.Random(0), Counter()
        self._producer = bed.enter_context(mq.Producer(bed.cluster.servers))
        bed.topic("lines")
        bed.topic("counts")
        self._start()

    def count_more(self):
        for _ in range(300):
            self.send_line()
        self.await_counts()

    def await_output(self):
        sent = self._expected
        self._bed.until("the counts catch up", lambda: self._counts() >= sent)

    def await_counts(self):
        self._producer.flush()
        self.await_output()
        assert self._counts() == self._expected, (
            f"counted too often: {self._counts() - self._expected}"
        )

    def restart_without_state(self):
        self._application.finish()
        assert self._counts() == self._expected
        self._start()
        self.count_more()
        restored = sum(int(line.split()[1]) for line in self._application.finish())
        assert restored >= len(_WORDS), f"only {restored} records came from the changelog"
        assert self._counts() == self._expected

    def _start(self):
        settings = {
            "application.id": "word-count",
            "bootstrap.servers": self._bed.servers,
            "processing.guarantee": self._guarantee,
            "state.dir": tempfile.mkdtemp(prefix="state-", dir=self._bed.folder),
        }
        command = java("WordCount", *map("=".join, settings.items()))
        self._application = self._bed.start("streams", command)

    def send_line(self):
        words = self._random.choices(_WORDS, k=8)
        self._producer.send("lines", " ".join(words), key=words[0])
        # A new object, since another thread may be reading the old one.
        self._expected = self._expected + Counter(words)

    def _counts(self):
        return Counter({r.key.decode(): int(r.value) for r in self._bed.records("counts")})
