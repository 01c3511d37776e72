"""Kafka's error code for each of mq's errors.

`code_of` is the general mapping. Clients retry or give up on different codes in different APIs, so
each family of APIs has a function that departs from it.
"""

from datetime import timedelta

from kio.schema.errors import ErrorCode
from kio.static.primitive import i32Timedelta

from mq.protocol import errors
from mq.protocol.errors import Error

NO_THROTTLE = i32Timedelta.parse(timedelta())


class KafkaError(Error):
    """An error that only Kafka has."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.kafka_code = code


_CODES: dict[type, ErrorCode] = {
    Error: ErrorCode.unknown_server_error,
    errors.InvalidRequest: ErrorCode.invalid_request,
    errors.UnsupportedVersion: ErrorCode.unsupported_version,
    errors.InvalidConfig: ErrorCode.invalid_config,
    errors.UnknownTopic: ErrorCode.unknown_topic_or_partition,
    errors.TopicExists: ErrorCode.topic_already_exists,
    errors.MessageTooLarge: ErrorCode.message_too_large,
    errors.CorruptRecord: ErrorCode.corrupt_message,
    errors.OffsetOutOfRange: ErrorCode.offset_out_of_range,
    errors.DiskFull: ErrorCode.kafka_storage_error,
    errors.StorageFailed: ErrorCode.kafka_storage_error,
    errors.OutOfSequence: ErrorCode.out_of_order_sequence_number,
    errors.Fenced: ErrorCode.invalid_producer_epoch,
    errors.NotEnoughReplicas: ErrorCode.not_enough_replicas,
    errors.Unavailable: ErrorCode.request_timed_out,
    errors.NotLeader: ErrorCode.not_leader_or_follower,
    errors.NotCoordinator: ErrorCode.not_coordinator,
    errors.PartitionsLost: ErrorCode.unknown_member_id,
    errors.UnknownGroup: ErrorCode.group_id_not_found,
    errors.GroupInUse: ErrorCode.non_empty_group,
    errors.MissingKey: ErrorCode.invalid_record,
    errors.NotEnrolled: ErrorCode.invalid_txn_state,
    errors.TransactionAborted: ErrorCode.invalid_txn_state,
}
_MEMBER_CODES: dict[type[Error], ErrorCode] = {
    errors.StaleGeneration: ErrorCode.illegal_generation,
    errors.Rebalancing: ErrorCode.rebalance_in_progress,
    errors.ProtocolMismatch: ErrorCode.inconsistent_group_protocol,
    errors.Fenced: ErrorCode.fenced_instance_id,
}
_TRANSACTION_CODES: dict[type[Error], ErrorCode] = {
    errors.Busy: ErrorCode.concurrent_transactions,
    errors.TransactionAborted: ErrorCode.invalid_producer_id_mapping,
    errors.StaleGeneration: ErrorCode.illegal_generation,
    errors.InstanceFenced: ErrorCode.fenced_instance_id,
}
_ADMIN_CODES: dict[type[Error], ErrorCode] = {
    errors.InvalidTopic: ErrorCode.invalid_topic_exception,
    errors.InvalidPartitionCount: ErrorCode.invalid_partitions,
    errors.InvalidReplicaCount: ErrorCode.invalid_replication_factor,
    errors.InvalidPlacement: ErrorCode.invalid_replica_assignment,
}


def code_of(error: Error, denied: ErrorCode = ErrorCode.topic_authorization_failed) -> ErrorCode:
    """`denied` is for `Unauthorized`, since Kafka has a code for each kind of thing."""
    if isinstance(error, KafkaError):
        return error.kafka_code
    if isinstance(error, errors.Unauthorized):
        return denied
    if isinstance(error, errors.NotEnoughReplicas) and error.maybe_written:
        return ErrorCode.not_enough_replicas_after_append
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def coordinator_code_of(
    error: Error, denied: ErrorCode = ErrorCode.group_authorization_failed
) -> ErrorCode:
    """For groups and transactions, whose clients give up on most codes that others retry."""
    if isinstance(error, errors.Busy):
        return ErrorCode.coordinator_load_in_progress
    if isinstance(error, errors.NotCoordinator):
        return ErrorCode.not_coordinator
    if error.retriable or isinstance(error, errors.DiskFull | errors.StorageFailed):
        return ErrorCode.coordinator_not_available
    return code_of(error, denied)


def member_code_of(error: Error) -> ErrorCode:
    """Only NOT_COORDINATOR makes every client retry each of a member's requests."""
    if error.retriable:
        return ErrorCode.not_coordinator
    return _MEMBER_CODES.get(type(error)) or code_of(error, ErrorCode.group_authorization_failed)


def commit_code_of(error: Error) -> ErrorCode:
    if isinstance(error, errors.Busy):
        return ErrorCode.coordinator_load_in_progress
    if isinstance(error, errors.MessageTooLarge | errors.InvalidConfig):
        return ErrorCode.invalid_commit_offset_size
    return member_code_of(error)


def transaction_code_of(error: Error) -> ErrorCode:
    denied = ErrorCode.transactional_id_authorization_failed
    return _TRANSACTION_CODES.get(type(error)) or coordinator_code_of(error, denied)


def txn_commit_code_of(error: Error) -> ErrorCode:
    """In Kafka the group's coordinator answers this request, so clients expect its codes."""
    if isinstance(error, errors.Busy):
        return ErrorCode.coordinator_load_in_progress
    if isinstance(error, errors.MessageTooLarge | errors.InvalidConfig):
        return ErrorCode.invalid_commit_offset_size
    return transaction_code_of(error)


def admin_code_of(error: Error) -> ErrorCode:
    return _ADMIN_CODES.get(type(error)) or code_of(error)


def produce_code_of(error: Error) -> ErrorCode:
    """The code that makes a Kafka producer do the right thing about a batch."""
    match error:
        case errors.NotEnoughReplicas():
            return code_of(error)
        case Error(maybe_written=True):
            # Clients take any other code for proof that the batch is not in the log.
            return ErrorCode.request_timed_out
        case errors.NotLeader():
            return code_of(error)
        case errors.UnknownProducer() | errors.Unconfirmed() | errors.Unavailable():
            # To every client this means: not written, so send the same batch again. Several stop
            # for good at UNKNOWN_PRODUCER_ID, which Kafka no longer sends either.
            return ErrorCode.not_enough_replicas
        case errors.NotEnrolled():
            return ErrorCode.not_enough_replicas  # Only the coordinator's refusal is final.
        case errors.CorruptRecord():
            return ErrorCode.invalid_record  # CORRUPT_MESSAGE would be retried.
        case errors.InvalidRequest():
            return ErrorCode.invalid_txn_state  # A plain batch amid its producer's transaction.
    return code_of(error)
