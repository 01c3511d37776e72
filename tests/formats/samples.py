"""Builds sample values from a type's annotations, so that no field can be left out of them.

A field's sample follows from its name on the wire. So renaming a field changes the sample's bytes,
and so does swapping two fields of a type that is encoded as an array.
"""

import zlib

from msgspec import inspect

SAVED_AS = {"ownership_number": "grant", "member_key": "seat"}
"""A field that is encoded by position can be renamed freely. Its sample stays the same if the name
under which it was saved is entered here, by the field's present name."""


def samples_of(annotation, seen=None):
    """Values that between them have every member of each union and enum, and every default.

    The first has every field filled. The classes that were met are added to `seen`.
    """
    return _samples(inspect.type_info(annotation), "value", set() if seen is None else seen)


def _samples(info, name, seen):
    number = 100 + zlib.crc32(name.encode()) % 900
    match info:
        case inspect.Metadata():
            return _samples(info.type, name, seen)
        case inspect.NoneType():
            return [None]
        case inspect.BoolType():
            # Two fields that were swapped differ in at least one of these, most likely.
            return [True, *(bool(number >> bit & 1) for bit in range(3))]
        case inspect.IntType():
            return [number]
        case inspect.FloatType():
            return [number + 0.5]
        case inspect.StrType():
            return [name]
        case inspect.BytesType():
            return [name.encode().ljust(info.min_length or 0, b"_")]
        case inspect.LiteralType():
            return sorted(info.values)
        case inspect.EnumType():
            return sorted(info.cls, key=lambda member: member.value)
        case inspect.UnionType():
            members = sorted(info.types, key=_union_order)
            return [each for member in members for each in _samples(member, name, seen)]
        case inspect.VarTupleType():
            return [(each,) for each in _samples(info.item_type, name, seen)]
        case inspect.ListType():
            return [[each] for each in _samples(info.item_type, name, seen)]
        case inspect.TupleType():
            items = enumerate(info.item_types)
            return _rows([_samples(item, f"{name}{place}", seen) for place, item in items])
        case inspect.DictType():
            key = _samples(info.key_type, f"{name}_key", seen)[0]
            return [{key: each} for each in _samples(info.value_type, name, seen)]
        case inspect.StructType() | inspect.NamedTupleType():
            return _records(info, seen)
    raise NotImplementedError(f"There is no sample for {info}.")


def _records(info, seen):
    seen.add(info.cls)
    saved_as = SAVED_AS if getattr(info, "array_like", True) else {}
    columns = {
        field.name: _samples(field.type, saved_as.get(field.name, field.encode_name), seen)
        for field in info.fields
    }
    records = [info.cls(**dict(zip(columns, row, strict=True))) for row in _rows(columns.values())]
    required = {field.name: columns[field.name][0] for field in info.fields if field.required}
    return records if len(required) == len(columns) else [*records, info.cls(**required)]


def _rows(columns):
    count = max(map(len, columns), default=1)
    return [tuple(column[row % len(column)] for column in columns) for row in range(count)]


def _union_order(info):
    return isinstance(info, inspect.NoneType), getattr(info, "tag", None) or "", type(info).__name__
