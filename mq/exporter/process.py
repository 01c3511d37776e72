"""The exporter's threads and its three pages."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from mq.exporter import metrics
from mq.exporter.cache import CachedResult
from mq.exporter.http import HttpResponse, Server
from mq.exporter.scrape import NodeReader
from mq.monitor import probes
from mq.monitor.samples import NodeSample
from mq.process.child import SupervisorLink
from mq.process.supervision import ExporterSpec
from mq.transport.loop import Loop

_NICENESS = 5
"""Where it shares a core with a shard, the shard goes first."""


def run(spec: ExporterSpec) -> None:
    """The main thread only reports to the supervisor, so no scraper can hold that up."""
    os.nice(_NICENESS)
    loop = Loop()
    supervisor = SupervisorLink(loop, spec, lambda _: None)
    serving = threading.Thread(target=asyncio.run, args=[_serve(spec)], daemon=True)
    serving.start()
    while supervisor.running and serving.is_alive():
        loop.turn()
    os._exit(1 if supervisor.running else 0)  # It has nothing to save, and waits for no scrape.


async def _serve(spec: ExporterSpec) -> None:
    reader = NodeReader(spec)
    sample: CachedResult[NodeSample | None] = CachedResult(reader.sample)
    exposition = CachedResult(lambda: metrics.render(reader.read_all()))

    async def scrape() -> HttpResponse:
        return HttpResponse(HTTPStatus.OK, await exposition.get(), CONTENT_TYPE_PLAIN_0_0_4)

    async def health() -> HttpResponse:
        return _probe(probes.why_unhealthy, await sample.get())

    async def readiness() -> HttpResponse:
        return _probe(probes.why_unready, await sample.get())

    pages = {"/metrics": scrape, "/health": health, "/ready": readiness}
    await Server(pages).serve(socket.socket(fileno=spec.listener_fd))


def _probe(
    why_not: Callable[[NodeSample | None], str | None], sample: NodeSample | None
) -> HttpResponse:
    if reason := why_not(sample):
        return HttpResponse.text(HTTPStatus.SERVICE_UNAVAILABLE, reason)
    assert sample is not None
    return HttpResponse.text(HTTPStatus.OK, probes.known_problems(sample))
