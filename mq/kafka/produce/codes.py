"""The error code that makes a Kafka producer do the right thing about a batch."""

from kio.schema.errors import ErrorCode

from mq.kafka.error_codes import code_of
from mq.protocol.errors import (
    CorruptRecord,
    Error,
    InvalidRequest,
    NotEnoughReplicas,
    NotEnrolled,
    NotLeader,
    Unavailable,
    Unconfirmed,
    UnknownProducer,
)


def produce_code_of(error: Error) -> ErrorCode:
    match error:
        case NotEnoughReplicas():
            return code_of(error)
        case Error(maybe_written=True):
            # Clients take any other code for proof that the batch is not in the log.
            return ErrorCode.request_timed_out
        case NotLeader():
            return code_of(error)
        case UnknownProducer() | Unconfirmed() | Unavailable():
            # To every client this means: not written, so send the same batch again. Several stop
            # for good at UNKNOWN_PRODUCER_ID, which Kafka no longer sends either.
            return ErrorCode.not_enough_replicas
        case NotEnrolled():
            return ErrorCode.not_enough_replicas  # Only the coordinator's refusal is final.
        case CorruptRecord():
            return ErrorCode.invalid_record  # CORRUPT_MESSAGE would be retried.
        case InvalidRequest():
            return ErrorCode.invalid_txn_state  # A plain batch amid its producer's transaction.
    return code_of(error)
