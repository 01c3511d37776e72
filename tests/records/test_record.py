import gc
import pickle
import weakref

import pytest

from mq.records import Record
from mq.records.record import deserialized

RECORD = Record("orders", 1, 2, 3, b"k", b'{"paid": true}', {"trace": b"7"})


def test_a_record_is_an_immutable_value():
    copy = pickle.loads(pickle.dumps(RECORD))
    assert copy == RECORD == eval(repr(RECORD))
    assert hash(copy) == hash(RECORD)
    assert Record("orders") != RECORD
    copy.headers.clear()
    assert copy.headers == [("trace", b"7")]
    with pytest.raises(AttributeError):
        copy.offset = 9


def test_json_parses_the_value():
    assert RECORD.json() == {"paid": True}
    assert Record(value=None).json() is None


@pytest.mark.parametrize("value", [b"", b"{", b'"\xff"', b"[" * 100_000], ids=range(4))
def test_bad_json_names_its_record(value):
    with pytest.raises(ValueError, match="offset 2 of topic 'orders', partition 1"):
        Record("orders", 1, 2, value=value).json()


def test_a_deserialized_record_keeps_the_stored_one():
    record = pickle.loads(pickle.dumps(deserialized(RECORD, "k", {"paid": 1})))
    assert record == Record("orders", 1, 2, 3, "k", {"paid": 1}, {"trace": b"7"})
    assert record == eval(repr(record))
    assert (record.raw, RECORD.raw, record.json()) == (RECORD, RECORD, {"paid": True})
    assert record in {record}


def test_a_value_that_refers_to_its_record_is_collected():
    class Order:
        pass

    order = Order()
    order.record, alive = deserialized(RECORD, None, order), weakref.ref(order)
    del order
    gc.collect()
    assert alive() is None
