"""Hands each of a turn's replies to the port that its request came through."""

from libc.string cimport memcmp

from mq.replica.effects import Reply
from mq.shard.ports.table import KEY_BYTES


def send_replies(list effects not None, dict ports not None):
    cdef Py_ssize_t key_bytes = KEY_BYTES
    cdef bytes client, key = None
    cdef list others = []
    send = None
    for effect in effects:
        if type(effect) is not Reply:
            others.append(effect)
            continue
        client = effect.client
        if key is None or memcmp(<const char*>client, <const char*>key, key_bytes):
            key = client[:key_bytes]
            port = ports.get(key)
            send = None if port is None else port.send
        if send is not None:
            send(client, effect.header, effect.body)
    return others
