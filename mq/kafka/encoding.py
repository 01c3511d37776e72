"""Writes a response with kio, in a step for each entry of its arrays."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from functools import cache
from io import BytesIO
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from kio.index import load_response_schema
from kio.serial import entity_writer

from mq.kafka.decoding import shape_of
from mq.kafka.pacing import Steps

T = TypeVar("T")
Source = TypeVar("Source")


class _Array:
    """All that kio asks of one: its length, and then its entries."""

    def __init__(self, length: int, entries: Callable[[], Iterator[Any]]) -> None:
        self._length = length
        self._entries = entries

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._entries()


def array(make: Callable[[Source], T], sources: Collection[Source]) -> tuple[T, ...]:
    """Stands for an array of a response. Each entry is made in the step that writes it."""
    return cast("tuple[T, ...]", _Array(len(sources), lambda: map(make, sources)))


def encode(response: Any, version: int) -> Steps[bytes]:
    """The fields that the version lacks are left out."""
    written = BytesIO()
    yield from _write(written, _schema(response.__api_key__, version), response)
    return written.getvalue()


def _write(written: BytesIO, schema: Any, entity: Any) -> Steps[None]:
    """kio writes the entity around a gap for each array's entries."""
    names, arrays = _layout(schema)
    filled = [(name, item) for name, item in arrays if getattr(entity, name)]
    if not filled:
        entity_writer(schema)(written, entity)
        return
    shell = BytesIO()
    gaps: list[int] = []

    def leave_gap() -> Iterator[Any]:
        gaps.append(shell.tell())
        return iter(())

    values = {name: getattr(entity, name) for name in names}
    values |= {name: _Array(len(values[name]), leave_gap) for name, _ in filled}
    entity_writer(schema)(shell, SimpleNamespace(**values))
    around, start = shell.getvalue(), 0
    for (name, item), gap in zip(filled, gaps, strict=True):
        written.write(around[start:gap])
        start = gap
        for entry in getattr(entity, name):
            yield from _write(written, item, entry)
            yield
    written.write(around[start:])


# A version's module is imported when a client first speaks it: each takes some milliseconds.
_schema = cache(load_response_schema)


@cache
def _layout(schema: Any) -> tuple[list[str], list[tuple[str, Any]]]:
    """The names of all fields, and of the untagged arrays of entities, each with its class."""
    arrays = [
        (field.name, shape.item)
        for field in fields(schema)
        if (shape := shape_of(field)).is_array and not {"kafka_type", "tag"} & field.metadata.keys()
    ]
    return [field.name for field in fields(schema)], arrays
