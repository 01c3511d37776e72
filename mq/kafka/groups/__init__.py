"""Kafka's group APIs. The coordinator runs the groups: see `mq.protocol.classic_groups`."""

from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.groups import offset_delete
from mq.kafka.groups.admin import GroupAdmin
from mq.kafka.groups.members import MemberHandler
from mq.kafka.groups.offsets import OffsetHandler


def apis(broker: Broker) -> tuple[Api, ...]:
    return (
        *MemberHandler(broker).apis(),
        *OffsetHandler(broker).apis(),
        *GroupAdmin(broker).apis(),
        offset_delete.api(broker),
    )
