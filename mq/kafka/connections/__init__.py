"""Clients' sockets, within `mq.kafka.limits`.

The `listener` accepts a `connection`, whose `request_reader` turns bytes into calls and whose
`response_writer` sends the replies, over a plain `stream` or over `tls`.
"""
