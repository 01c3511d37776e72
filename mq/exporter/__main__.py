"""Runs an exporter. The supervisor starts it."""

from mq.exporter.process import run
from mq.process.child import start_child
from mq.process.supervision import ExporterSpec

if __name__ == "__main__":
    run(start_child(ExporterSpec, lambda _: "exporter"))
