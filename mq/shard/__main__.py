"""Runs a shard. The supervisor starts it."""

import sys

from mq.cluster.child import start_child
from mq.cluster.supervision import ShardSpec
from mq.shard.process import Shard

if __name__ == "__main__":
    spec = start_child(ShardSpec, lambda spec: f"shard {spec.number}")
    sys.exit(0 if Shard(spec).run() else 1)
