"""FindCoordinator: every group and every transactional id has the active coordinator's node."""

from kio.schema.errors import ErrorCode
from kio.schema.find_coordinator.v2 import FindCoordinatorRequest, FindCoordinatorResponse
from kio.schema.types import BrokerId
from kio.static.primitive import i32

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import NO_THROTTLE, coordinator_code_of
from mq.protocol.errors import Error, InvalidRequest, Unavailable
from mq.transport.address import Address

_GROUP, _TRANSACTION = 0, 1


async def find(
    broker: Broker, call: ApiCall, request: FindCoordinatorRequest
) -> FindCoordinatorResponse:
    if request.key_type not in (_GROUP, _TRANSACTION):
        raise InvalidRequest("Only groups and transactions have a coordinator.")
    is_group = request.key_type == _GROUP
    broker.rights(call).require("see", "group" if is_group else "transactional-id", request.key)
    node = broker.view.nodes.get(broker.view.coordinator)
    if not (node and node.alive):
        raise Unavailable("The coordinator's node is starting. Try again shortly.")
    if not node.kafka_address:
        raise Unavailable(f"The coordinator is node {node.id}, which needs kafka_listen set.")
    return _response(ErrorCode.none, None, node.id, Address.parse(node.kafka_address))


def refuse(request: FindCoordinatorRequest, error: Error) -> FindCoordinatorResponse:
    denied = ErrorCode.transactional_id_authorization_failed
    if request.key_type == _GROUP:
        denied = ErrorCode.group_authorization_failed
    return _response(coordinator_code_of(error, denied), str(error), -1, Address("", -1))


def _response(
    code: ErrorCode, message: str | None, node_id: int, address: Address
) -> FindCoordinatorResponse:
    return FindCoordinatorResponse(
        throttle_time=NO_THROTTLE,
        error_code=code,
        error_message=message,
        node_id=BrokerId(node_id),
        host=address.host,
        port=i32(address.port),
    )
