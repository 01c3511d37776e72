"""The table of requests, against the messages and the handlers."""

from typing import get_args

import msgspec
import pytest

from mq import InvalidRequest
from mq.coordinator.core import Request as CoreRequest
from mq.protocol.acls import AccessQuery
from mq.protocol.apis import APIS, Route, decode_request
from tests.formats.samples import samples_of

each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)


@each_api
def test_a_request_is_decoded_under_its_name_and_on_its_route_alone(api):
    request = samples_of(api.request)[0]
    body = msgspec.json.encode(request)
    assert msgspec.json.decode(body)["type"] == api.name
    assert decode_request(api.route, body) == request
    for route in set(Route) - {api.route}:
        with pytest.raises(InvalidRequest):
            decode_request(route, body)


@each_api
def test_each_need_finds_its_targets_in_the_request(api):
    for need in api.needs or ():
        requests = [each for each in samples_of(api.request) if need.when(each)]
        assert requests
        if need.targets is None:
            assert need.resource == "topic"
            continue
        types = {type(target) for request in requests for target in need.targets(request)}
        assert types == {str} or (types == {int} and need.resource == "topic")


def test_the_coordinator_has_a_handler_for_each_request_that_is_routed_to_it():
    routed = {api.request for api in APIS if api.route is Route.COORDINATOR}
    assert routed == set(get_args(CoreRequest | AccessQuery))
