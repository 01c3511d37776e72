"""Whether a node is healthy, and whether it is ready. `None` for a sample means a silent router.

Neither asks the coordinator or the store: leaders go on serving without them, and a probe that
failed then would take every node out of service at once.
"""

from mq.monitor.samples import NodeSample


def why_unhealthy(sample: NodeSample | None) -> str | None:
    if sample is None:
        return "The router does not answer."
    if silent := sample.silent_shards:
        return f"Shard {silent[0]} does not answer."
    return None


def why_unready(sample: NodeSample | None) -> str | None:
    if reason := why_unhealthy(sample):
        return reason
    assert sample is not None
    if sample.router.node_epoch is None:
        return "The node has not joined its cluster yet."
    if opening := [number for number, shard in sample.shards.items() if not shard.started]:
        return f"Shard {opening[0]} is opening its logs."
    if not sample.router.alive:
        return "The cluster counts this node as down."
    return None


def known_problems(sample: NodeSample) -> str | None:
    """What a node that passes the probes knows to be wrong. Failing them would not mend it."""
    shards = sample.shards.values()
    faulty = sum(shard.faulty_replicas for shard in shards)
    found = {
        "its disk is full": any(shard.disk_full for shard in shards),
        f"{faulty:,} of its replicas are damaged or have failed": faulty > 0,
        "it is out of file descriptors": sample.short_of_files,
    }
    if not (problems := [text for text, holds in found.items() if holds]):
        return None
    return f"The node answers, but {' and '.join(problems)}. See `mq cluster health`."
