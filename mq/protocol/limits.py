"""The sizes that no setting can raise."""

MAX_RECORD_BYTES = 16 << 20
"""The highest `max.message.bytes`: a record's key, value and headers together."""

MAX_BATCH_BYTES = MAX_RECORD_BYTES + (64 << 10)
"""One batch, compressed or expanded: the largest record and room for its framing."""

MAX_BODY_BYTES = 17 << 20
"""The body of a request, and the batches of a produce request once expanded."""

MAX_REPLY_BYTES = MAX_BODY_BYTES + (4 << 20)
"""A fetch reply can be a full budget of notices and then the largest batch."""

MAX_CONTROL_BYTES = 1 << 20
"""The body of any request but produce."""

MAX_REQUEST_ENTRIES = 4096
"""The batches of one produce request."""

MAX_FETCH_BYTES = 4 << 20
"""The records in one fetch reply, unless its first batch alone is larger."""

MAX_FETCHES_IN_FLIGHT = 4
"""Per connection and shard."""

MAX_BATCHES_IN_FLIGHT = 16
"""Per producer and partition. A shard remembers this many, to recognise any retry."""

MAX_TRANSACTION_EPOCH = (1 << 15) - 2
"""The highest producer epoch of a transaction. Its markers carry the next, the last that fits."""

MAX_TRANSACTION_ROUND = (1 << 31) - 1
"""Rounds count the transactions of one epoch, in the field for a marker's sequence."""

MAX_LISTED_TRANSACTIONS = 1000
"""Per partition, in one reply."""

MAX_PARTITIONS = 10_000
"""Per topic."""

MAX_GROWTHS = 1000
"""How often partitions can be added to one topic."""

MAX_TOPIC_NAME_LENGTH = 249

MAX_CLUSTER_PARTITIONS = 100_000
MAX_CLUSTER_REPLICAS = 300_000
MAX_NODES = 1000
