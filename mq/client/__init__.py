"""The SDK: state machines without I/O, and the thin shell that runs them on threads.

A `Session` is one client's whole state. It tracks requests (`requests`) and metadata
(`metadata`), and runs operations: generators that wait by yielding.

    Producer   intake (compiled `send`) -> accumulator -> lane -> sender
               transaction.block -> transaction.transactor
    Consumer   handling -> reading -> feed (or group.feed) -> reader <- fetcher <- stream
    Admin      administration, group.administration

A consumer's calls are scripts (`script`): they run on the caller's thread, and yield operations and
calls of the user's code for the facade to carry out.

Only `driver`, `links` and the three public classes touch threads, sockets or clocks.
"""
