from mq.protocol.replication import Report
from mq.replica.effects import (
    Disconnect,
    Effect,
    IssueTicket,
    SendFetchResponse,
    SendPeerRequest,
    SendPeerResponse,
)
from mq.shard.ports.table import RequestPort

def send_replies(
    effects: list[Effect], ports: dict[bytes, RequestPort]
) -> list[
    SendFetchResponse | SendPeerResponse | IssueTicket | SendPeerRequest | Disconnect | Report
]:
    """Returns the other effects. A reply to a port that has gone is dropped."""
