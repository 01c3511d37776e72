"""InitProducerId. Without a transactional id it is a random number, which any node can draw."""

from functools import partial
from random import SystemRandom

from kio.schema.errors import ErrorCode
from kio.schema.init_producer_id.v4 import InitProducerIdRequest, InitProducerIdResponse
from kio.schema.types import ProducerId
from kio.static.primitive import i16

from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.control import control
from mq.kafka.error_codes import NO_THROTTLE, coordinator_code_of
from mq.kafka.transactions import init_transactional
from mq.protocol.errors import Error
from mq.protocol.principals import draw_producer_id


def api(broker: Broker) -> Api:
    return control(InitProducerIdRequest, InitProducerIdResponse, partial(_init, broker), _refuse)


async def _init(
    broker: Broker, call: ApiCall, request: InitProducerIdRequest
) -> InitProducerIdResponse:
    """A producer that asks for its next epoch gets a new id instead, as in Kafka (KIP-360)."""
    if request.transactional_id is not None:
        return await init_transactional(broker, call, request)
    rights = broker.rights(call)
    if rights.limited:
        rights.require_some_topic("write")
    id_space = rights.principal.id_space if broker.guard.secured else None
    return _response(ErrorCode.none, draw_producer_id(id_space, SystemRandom()), 0)


def _refuse(request: InitProducerIdRequest, error: Error) -> InitProducerIdResponse:
    return _response(coordinator_code_of(error, ErrorCode.cluster_authorization_failed), -1, -1)


def _response(code: ErrorCode, producer_id: int, epoch: int) -> InitProducerIdResponse:
    return InitProducerIdResponse(
        throttle_time=NO_THROTTLE,
        error_code=code,
        producer_id=ProducerId(producer_id),
        producer_epoch=i16(epoch),
    )
