"""Serves an API with a coroutine that takes and returns kio's classes of one version."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

from kio.index import load_request_schema

from mq.kafka import decoding
from mq.kafka.api import Api
from mq.kafka.call import ApiCall
from mq.kafka.encoding import encode
from mq.protocol.errors import Error
from mq.transport.loop import spawn

Request = TypeVar("Request")
Response = TypeVar("Response")


def control(
    request_type: type[Request],
    response_type: type[Response],
    handler: Callable[[ApiCall, Request], Awaitable[Response]],
    refuse: Callable[[Request, Error], Response],
    first: int = 0,
) -> Api:
    """Serve the versions from `first` to that of the classes, which are all that the handler sees.

    `refuse` makes the response when the handler raises an `Error`.
    """

    async def respond(call: ApiCall, request: Request) -> None:
        try:
            response = await handler(call, request)
        except Error as error:
            response = refuse(request, error)
        await reply(call, response)

    return row(request_type, respond, first)


def row(
    request_type: type[Request],
    respond: Callable[[ApiCall, Request], Awaitable[None]],
    first: int = 0,
) -> Api:
    """For a coroutine that answers the call itself."""
    schema: Any = request_type
    key, versions = int(schema.__api_key__), range(first, schema.__version__ + 1)

    async def run(call: ApiCall) -> None:
        try:
            sent = _request_schema(key, call.version)
            await respond(call, await call.pace.run(decoding.decode(call.body, sent, request_type)))
        except Exception as error:
            call.connection.fail(error)

    flexible_from = None
    for version in reversed(versions):
        if not _request_schema(key, version).__flexible__:
            break
        flexible_from = version
    name = request_type.__name__.removesuffix("Request")
    return Api(key, name, versions, lambda call: spawn(run(call)), flexible_from)


async def reply(call: ApiCall, response: object) -> None:
    call.reply(await call.pace.run(encode(response, call.version)))


# A version's module is imported when a client first speaks it: each takes some milliseconds.
_request_schema = cache(load_request_schema)
