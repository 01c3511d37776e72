from tests.history.checker import Kind
from tests.history.history import History
from tests.history.keys import check_key_order


def test_only_a_first_handling_behind_a_later_send_of_its_key_and_producer_is_an_anomaly():
    history = History()
    sends, others = history.add_producer(), history.add_producer()
    first, second, other_key = sends.invoke(key=1), sends.invoke(key=1), sends.invoke(key=2)
    keyless = [sends.invoke(), sends.invoke()]
    foreign = others.invoke(key=1)
    sound = [foreign, other_key, first, second, first, *reversed(keyless)]
    assert check_key_order(history, "reader", sound) == []
    (anomaly,) = check_key_order(history, "reader", [second, other_key, first])
    assert anomaly.kind is Kind.KEY_ORDER
