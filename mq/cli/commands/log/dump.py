"""A log's batches or records as lines of text, none of which a terminal would obey."""

from collections.abc import Iterator
from pathlib import Path

from mq.cli import record_json
from mq.cli.output import json_line
from mq.log.offline import LogFinding, Severity, StoredLog, ValidBatch, finding_of
from mq.log.offline.verification import lost_journal_finding
from mq.records import RecordCursor
from mq.records.codecs import CODECS


def scan(log: StoredLog, offset: int) -> Iterator[tuple[Path, ValidBatch] | LogFinding]:
    """The batches that end after `offset`, and what is wrong between them."""
    for segment in log.segments:
        if segment.next_offset > offset or log.is_guessed:
            for piece in log.pieces(segment):
                if not isinstance(piece, ValidBatch):
                    if piece.offsets.stop > offset or not piece.offsets:
                        yield finding_of(Severity.DAMAGED, segment.path, piece)
                elif piece.header.next_offset > offset:
                    yield segment.path, piece
    for path, piece in log.tail():
        if not isinstance(piece, ValidBatch):
            yield finding_of(Severity.TORN_TAIL, path, piece)
        elif piece.header.next_offset > offset:
            yield path, piece
    if log.lost_journal:
        yield lost_journal_finding(log)


def batch_line(path: Path, valid: ValidBatch, as_json: bool) -> str:
    header = valid.header
    kind = "transactional" if header.transactional else "plain"
    if header.control:
        kind = "abort" if header.aborts else "commit" if header.count else "marker"
    fields: dict[str, object] = {
        "offset": header.base_offset,
        "last_offset": header.next_offset - 1,
        "records": header.count,
        "kind": kind,
        "leader_epoch": header.leader_epoch,
        "max_timestamp": header.max_timestamp,
        "compression": codec.name if (codec := CODECS.get(header.codec)) else None,
        "file": path.name,
        "position": valid.position,
        "size_bytes": header.size,
    }
    if header.producer_id >= 0:
        fields["producer_id"] = header.producer_id
        fields["producer_epoch"] = header.producer_epoch
        fields["sequence"] = header.base_sequence
    return json_line(fields) if as_json else _pairs(fields)


def record_lines(log: StoredLog, valid: ValidBatch, offset: int, as_json: bool) -> Iterator[str]:
    topic, number = (log.label.topic.name, log.label.number) if log.label else ("", 0)
    for record in map(record_json.as_json_record, RecordCursor(valid.batch, topic, number, offset)):
        fields = {"offset": record.offset, "timestamp": record.timestamp, "key": record.key}
        headers = {"headers": record.headers} if record.headers else {}
        yield json_line(record) if as_json else _pairs({**fields, **headers, "value": record.value})


def _pairs(fields: dict[str, object]) -> str:
    return " ".join(f"{name}={json_line(value)}" for name, value in fields.items())
