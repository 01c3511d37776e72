from types import SimpleNamespace

import pytest

from tests.history.checker import Kind
from tests.history.history import Outcome, Sends, tag
from tests.history.tables import Update, check_table

PUT, DELETE = (False, Outcome.ACKNOWLEDGED), (True, Outcome.ACKNOWLEDGED)
PUT_UNKNOWN, DELETE_UNKNOWN = (False, Outcome.UNKNOWN), (True, Outcome.UNKNOWN)
PUT_FAILED, DELETE_FAILED = (False, Outcome.FAILED), (True, Outcome.FAILED)


@pytest.mark.parametrize(
    ("sent", "kept", "kind"),
    [
        ([PUT, PUT], [0, 1], None),
        ([PUT, PUT], [1], None),
        ([PUT, PUT], [0], Kind.STALE),
        ([PUT, PUT], [1, 0], Kind.STALE),
        ([PUT, PUT], [], Kind.LOST),
        ([PUT, DELETE], [0, None], None),
        ([PUT, DELETE], [], None),
        ([PUT, DELETE], [0], Kind.REVIVED),
        ([DELETE, PUT], [None], Kind.LOST),
        ([PUT, PUT_UNKNOWN], [0], None),
        ([PUT, PUT_UNKNOWN], [1], None),
        ([PUT_UNKNOWN, PUT], [0], Kind.STALE),
        ([PUT, DELETE_UNKNOWN], [0], None),
        ([PUT, DELETE_UNKNOWN], [], None),
        ([DELETE_UNKNOWN, PUT], [], Kind.LOST),
        ([PUT, DELETE_FAILED], [], Kind.LOST),
        ([PUT, PUT_FAILED], [1], Kind.ABORTED_READ),
        ([PUT], [7], Kind.PHANTOM),
    ],
)
def test_a_key_rests_at_its_last_acknowledged_send_or_a_later_unknown_one(sent, kept, kind):
    sends = Sends(0)
    for _, outcome in sent:
        sends.outcomes[sends.invoke()] = outcome
    updates = [Update(b"key", deletes) for deletes, _ in sent]
    rows = [SimpleNamespace(key=b"key", value=None if n is None else tag(n)) for n in kept]
    found = [anomaly.kind for anomaly in check_table(sends, updates, rows)]
    assert found == ([kind] if kind else [])
