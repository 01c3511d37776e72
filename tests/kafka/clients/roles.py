"""A program that plays roles with one Python client, each on a thread. `Roles.java` is its twin.

A line on stdin is an `Order` in JSON. A line on stdout is a role's name, an event, and numbers:

produce   acknowledged VALUE PARTITION OFFSET; sent COUNT, at its end
consume   assigned or revoked ASKED_NS NOW_NS PARTITION...;
          read ASKED_NS NOW_NS PARTITION OFFSET VALUE
copy      committed; aborted
any       stopped; failed, with the reason on stderr
"""

import importlib
import itertools
import logging
import os
import sys
import threading
import time
import traceback

import msgspec

SEND_INTERVAL_SECONDS = 0.05
POLL_SECONDS = 0.2
ABORT_EVERY = 4


class Order(msgspec.Struct):
    name: str
    role: str
    """produce, consume, copy, or stop for the role of that name."""

    topic: str = ""
    group: str = ""
    output: str = ""
    settings: dict[str, object] = {}
    """By the client's own names. Whatever is not here, or needed by the role, is its default."""


class Role:
    def __init__(self, order, servers):
        self.order, self.servers = order, servers
        self.stopping = threading.Event()
        self._asked_ns = 0
        self._transactions = itertools.count(1)

    def say(self, *words):
        os.write(1, f"{self.order.name} {' '.join(map(str, words))}\n".encode())

    def fail(self, error):
        traceback.print_exception(error)
        self.say("failed")

    def values(self):
        """The numbers from 0, until the role is stopped. The caller sets the pace."""
        count = 0
        while not self.stopping.is_set():
            yield str(count).encode()
            count += 1
        self.say("sent", count)

    def polls_again(self):
        self._asked_ns = time.monotonic_ns()
        return not self.stopping.is_set()

    def report(self, event, *numbers):
        """For what a poll brought."""
        self.say(event, self._asked_ns, time.monotonic_ns(), *numbers)

    def moved(self, event, partitions):
        self.report(event, *(each.partition for each in partitions))

    def aborts_this_one(self):
        return next(self._transactions) % ABORT_EVERY == 0

    def play(self, client):
        try:
            getattr(client, self.order.role)(self)
        except Exception as error:
            self.fail(error)
        else:
            self.say("stopped")


def main(module, servers):
    logging.basicConfig(format="%(asctime)s %(threadName)s %(message)s")
    client, roles = importlib.import_module(f"tests.kafka.clients.{module}"), {}
    for line in sys.stdin:
        order = msgspec.json.decode(line, type=Order)
        if order.role == "stop":
            roles[order.name].stopping.set()
        else:
            roles[order.name] = role = Role(order, servers)
            threading.Thread(target=role.play, name=order.name, args=[client], daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
