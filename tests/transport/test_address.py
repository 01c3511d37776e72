import pytest

from mq.protocol.errors import InvalidConfig
from mq.transport.address import Address


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("10.0.0.1:9000", "10.0.0.1:9000"),
        (" Broker-1.Example ", "broker-1.example:7650"),
        ("[::1]:9000", "[::1]:9000"),
    ],
)
def test_addresses_are_read_as_people_write_them(text, shown):
    assert str(Address.parse(text)) == shown


@pytest.mark.parametrize("text", ["", ":1", "a:b", "a:65536", "http://a:1", "a;b:1", "::1"])
def test_anything_else_is_refused(text):
    with pytest.raises(InvalidConfig, match="host:port"):
        Address.parse(text)
