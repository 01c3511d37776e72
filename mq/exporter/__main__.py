"""Runs an exporter. The supervisor starts it."""

from mq.cluster.child import start_child
from mq.cluster.supervision import ExporterSpec
from mq.exporter.process import run

if __name__ == "__main__":
    run(start_child(ExporterSpec, lambda _: "exporter"))
