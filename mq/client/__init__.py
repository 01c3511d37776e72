"""The SDK: state machines without I/O, and the thin shell that runs them on threads.

A `Session` is one client's whole state. It tracks requests (`exchange`) and metadata
(`directory`), and runs operations: generators that wait by yielding.

    Producer   intake (compiled `send`) -> accumulator -> lane -> sender
    Consumer   reader <- fetcher <- stream
    Admin      administration

Only `driver`, `links` and the three public classes touch threads, sockets or clocks.
"""
