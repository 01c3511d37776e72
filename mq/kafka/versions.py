"""Finds the row for a request, answers ApiVersions, and refuses what is in no row."""

from collections.abc import Iterable
from dataclasses import replace

from kio.index import KioIndexError, load_response_schema
from kio.schema.api_versions.v4 import ApiVersionsRequest, ApiVersionsResponse
from kio.schema.api_versions.v4.response import ApiVersion
from kio.schema.errors import ErrorCode
from kio.static.primitive import i16

from mq.kafka import decoding
from mq.kafka.api import Api
from mq.kafka.call import ApiCall
from mq.kafka.control import reply, row
from mq.kafka.encoding import encode
from mq.kafka.error_codes import NO_THROTTLE
from mq.kafka.pacing import at_once
from mq.protocol.errors import UnsupportedVersion


class ApiTable:
    def __init__(self, table: Iterable[Api]) -> None:
        own = self._own = row(ApiVersionsRequest, self._respond)
        self._apis: dict[tuple[int, int], Api] = {}
        versions: dict[int, list[int]] = {}
        for api in (own, *table):
            for version in api.versions:
                assert (api.key, version) not in self._apis, f"{api.name} {version} has two rows"
                self._apis[api.key, version] = api
                versions.setdefault(api.key, []).append(version)
        self._response = ApiVersionsResponse(
            error_code=ErrorCode.none,
            api_keys=tuple(
                ApiVersion(api_key=i16(key), min_version=i16(min(of)), max_version=i16(max(of)))
                for key, of in sorted(versions.items())
            ),
            throttle_time=NO_THROTTLE,
        )

    def find(self, key: int, version: int) -> Api:
        """Raises if the protocol has no way to say no."""
        if api := self._apis.get((key, version)):
            return api
        if key == self._own.key:
            # In version 0, with the list, so that the client can ask again in one that is on it.
            refusal = replace(self._response, error_code=ErrorCode.unsupported_version)
            return Api(
                key, self._own.name, range(0), lambda call: call.reply(at_once(encode(refusal, 0)))
            )
        return _refusing(key, version)

    async def _respond(self, call: ApiCall, request: ApiVersionsRequest) -> None:
        await reply(call, self._response)


def _refusing(key: int, version: int) -> Api:
    """A response with no error code of its own would look like a success, so Kafka hangs up."""
    try:
        schema = load_response_schema(key, version)
    except KioIndexError:
        raise UnsupportedVersion(
            f"It asked for API {key} in version {version}, which is unknown."
        ) from None
    name, blanks = schema.__name__.removesuffix("Response"), decoding.blanks(schema)
    if "error_code" not in blanks:
        raise UnsupportedVersion(f"It asked for {name} in version {version}, which is not served.")
    refusal = at_once(
        encode(schema(**blanks | {"error_code": ErrorCode.unsupported_version}), version)
    )
    flexible_from = version if schema.__flexible__ else None
    return Api(key, name, range(0), lambda call: call.reply(refusal), flexible_from)
