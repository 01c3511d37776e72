"""A producer's first send to a topic, against scripted routers."""

import msgspec
from msgspec.structs import replace

from mq.client.net.requests import SendRequest
from mq.client.producer.append import PendingRecord
from tests.client.producer.test_sender import Producing


class ManyTopics(Producing):
    def __init__(self, count):
        super().__init__()
        self.names_asked = 0
        self.delayed = None
        """A list, to keep back the questions about several topics."""

        (topic,) = self.metadata.topics
        self.change(topics=tuple(replace(topic, id=n + 1, name=f"t{n}") for n in range(count)))

    def first_send(self, name):
        return self.start(self.accumulator.send(name, PendingRecord(b"", None, b"", 0, 0)))

    def _carry_out(self, effect):
        if isinstance(effect, SendRequest) and not effect.flow:
            names = msgspec.json.decode(bytes(effect.frames[1]))["topics"]
            self.names_asked += len(names)
            if self.delayed is not None and len(names) > 1:
                self.delayed.append(effect)
                return
        super()._carry_out(effect)


def test_the_work_for_a_new_topic_does_not_grow_with_those_in_use():
    script = ManyTopics(200)
    for number in range(200):
        script.first_send(f"t{number}").result()
        for request in script.take():
            request.results(*[0] * len(request.batches))
    assert script.names_asked < 2 * 200
    assert script.session.metadata.version < 10


def test_a_reply_that_was_asked_for_earlier_does_not_seem_to_delete_a_new_topic():
    script = ManyTopics(3)
    script.first_send("t0"), script.first_send("t1")
    script.delayed = []
    script.run(4, until=lambda: script.delayed)
    delivery = script.first_send("t2").result()
    delayed, script.delayed = script.delayed, None
    assert delayed
    for effect in delayed:
        script._carry_out(effect)
    script.run()
    assert not delivery.done()


def test_a_node_that_is_silent_or_behind_does_not_hold_up_a_new_topic():
    script = ManyTopics(3)
    script.first_send("t0")
    script.run(4)
    asked = script.session.metadata.latest.answered_by
    script.stale[asked] = replace(script.metadata, revision=0, topics=())
    first = script.first_send("t1")
    script.silent.add(script.session.metadata.latest.answered_by)
    second = script.first_send("t2")
    script.run(0.5)
    assert not any(task.result().done() for task in (first, second))
