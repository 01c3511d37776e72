"""The consumer. A poll goes from `api` through `calls` to `core`, which takes from `fetcher`.

    api            `mq.Consumer`, and the constructor that `mq.aio.Consumer` shares
    calls          each call as a script, with the rebalance callbacks
    core           what a poll returns and when; `group.core` extends it
    fetcher        fetch sessions and the buffer of completed fetches
    partition      one partition's position and `FetchState`
    unfinished     the records that a poll has returned and that are not done
    pending_sends  the sends that those records' commits wait for
    retry          `run`: retries, and then `dead_letters`
    subscription   the topics to read, by name or pattern
    key_order      holding records back after a topic has grown

Only `api`, `arguments` and `group.processes` touch threads, sockets or clocks.
"""
