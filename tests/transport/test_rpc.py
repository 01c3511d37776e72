"""The request tracker that the SDK, the Kafka listener and the coordinator share."""

import math

from mq.protocol.errors import TimedOut, Unavailable
from mq.transport.rpc import MAX_REQUEST_ID, PendingRequest, RequestTracker

LOST, LATE = Unavailable("lost"), TimedOut("late")


def test_ids_wrap_around_and_skip_0():
    tracker = RequestTracker(last_id=MAX_REQUEST_ID - 1)
    assert [tracker.add(None) for _ in range(3)] == [MAX_REQUEST_ID, 1, 2]
    assert not tracker.pending


def test_a_request_ends_once():
    tracker, replies = RequestTracker(), []
    request_id = tracker.add(PendingRequest("a", replies.append, 1.0))
    tracker.complete(request_id, b"first")
    tracker.complete(request_id, b"second")
    tracker.fail_peer("a", LOST)
    tracker.expire(2.0, lambda _: LATE)
    assert replies == [b"first"]


def test_only_the_requests_that_are_due_expire():
    tracker, replies = RequestTracker(), []
    assert tracker.next_deadline == math.inf
    for deadline in 2.0, 1.0:
        tracker.add(PendingRequest("a", replies.append, deadline))
    tracker.expire(tracker.next_deadline, lambda _: LATE)
    assert (replies, tracker.next_deadline) == ([LATE], 2.0)


def test_a_lost_peer_fails_its_own_requests_but_not_the_retries_that_they_cause():
    tracker, replies = RequestTracker(), []

    def retry(error):
        replies.append(error)
        tracker.complete(second, b"given up")
        tracker.add(PendingRequest("a", replies.append, math.inf))

    tracker.add(PendingRequest("a", retry, math.inf))
    second = tracker.add(PendingRequest("a", replies.append, math.inf))
    tracker.add(PendingRequest("b", replies.append, math.inf))
    tracker.fail_peer("a", LOST)
    assert replies == [LOST, b"given up"]
    assert [request.peer for request in tracker.pending.values()] == ["b", "a"]
