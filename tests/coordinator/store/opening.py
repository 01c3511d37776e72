"""Opening a store as a coordinator process does."""

from mq.coordinator.store import open_store
from mq.coordinator.store.location import parse_location
from mq.process.supervision import StoreCredentials


def open_at(location, ca=None, cert=None, key=None, user=None, password_file=None):
    given = (each and str(each) for each in (ca, cert, key, user, password_file))
    return open_store(parse_location(location), StoreCredentials(*given))
