"""Kafka's error code for each of mq's errors."""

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
