"""The SDK: state machines without I/O, and the thin shell that runs them on threads.

    producer, consumer, admin   one for each public class, which is in its `api`
    runtime                     a client's `Session`, and the driver that runs it
    net                         requests, metadata, sockets and shared memory
    arguments                   checks of the arguments that several clients take

Programs import `mq`, which has the public names.
"""
