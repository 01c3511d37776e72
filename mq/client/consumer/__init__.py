"""The consumer. A poll goes from `api` through `calls` to `core`, which takes from `fetcher`.

    api            `mq.Consumer`, and the constructor that `mq.aio.Consumer` shares
    calls          each call as a script, with the rebalance callbacks
    core           seeks, pauses and positions; `group.core` extends it
      poller       what a poll returns and when; `group.poller` extends it
    fetcher        which partitions are in which fetch session; notices and errors
      prefetcher   fetch sessions, their replies, and the queue of completed fetches
    partition      where one partition starts and stops
      buffer       its position, its `FetchState` and its completed fetches
    unfinished     the records that a poll has returned and that are not done
      open_fetches the cursors that the user may read
    pending_sends  the sends that those records' commits wait for
    retry          `run`: retries, and then `dead_letters`
    subscription   the topics to read, by name or pattern
    key_order      holding records back after a topic has grown

An indented module is the compiled base of the one above it. It has what runs for each section of a
reply, each poll and each turn, and calls its Python subclass for all that is rare.

Only `api`, `arguments` and `group.processes` touch threads, sockets or clocks.
"""
