"""Members of a group for tests: on threads, or in processes that can be killed."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import mq
from mq.client import arguments
from mq.client.net import calls
from mq.client.runtime.driver import Driver
from mq.protocol.groups import DescribeGroup


def offsets(records):
    return [record.offset for record in records]


def take(consumer, count):
    return [next(consumer) for _ in range(count)]


def stored_group(servers, name):
    """The group as the coordinator has it, with the commits' epochs and metadata."""
    session = arguments.new_session(servers, 30, None, None)
    with closing(Driver(session)) as driver:
        return driver.run(calls.ask_coordinator(session, DescribeGroup(name), math.inf))


class Running:
    """Has a consumer `run` a handler on a thread. Leaving stops it, and closes it cleanly."""

    def __init__(self, consumer, handler, **options):
        self.consumer = consumer
        self.error = None
        self._thread = threading.Thread(target=self._run, args=[handler, options], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.consumer.stop()
        self._thread.join(30)
        assert not self._thread.is_alive()
        if self.error:
            raise self.error

    def _run(self, handler, options):
        try:
            with self.consumer:
                self.consumer.run(handler, **options)
        except Exception as error:
            self.error = error


class Worker:
    """A process that notes each value in an output file as its handler begins.

    `die_on`, `stop_on`, `fail_on` and `hang_on` list values; `consumer` and `run` hold further
    arguments.
    """

    def __init__(self, servers, topic, group, output, **plan):
        self.output = output
        output.touch()
        plan |= {"servers": servers, "topic": topic, "group": group, "output": str(output)}
        self.process = subprocess.Popen([sys.executable, __file__, json.dumps(plan)])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait(self):
        return self.process.wait(60)

    def handled(self):
        """By all the workers that share the file."""
        return self.output.read_text().split()


def _work(plan):
    output = Path(plan["output"]).open("ab", buffering=0)  # noqa: SIM115

    def handle(record):
        value = record.value.decode()
        output.write(record.value + b"\n")
        if value in plan.get("die_on", ()):
            os.kill(os.getpid(), signal.SIGKILL)
        if value in plan.get("fail_on", ()):
            raise ValueError(value)
        if value in plan.get("hang_on", ()):
            threading.Event().wait()
        time.sleep(plan.get("seconds", 0))
        if value in plan.get("stop_on", ()):
            os.kill(os.getpid(), signal.SIGSTOP)

    options = plan.get("consumer", {})
    with mq.Consumer(plan["servers"], plan["topic"], group=plan["group"], **options) as consumer:
        signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        consumer.run(handle, **plan.get("run", {}))


if __name__ == "__main__":
    _work(json.loads(sys.argv[1]))
