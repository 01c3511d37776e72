"""Runs a shard. The supervisor starts it."""

import sys

from mq.process.child import pin_loop, start_child
from mq.process.supervision import ShardSpec
from mq.shard.process import Shard

if __name__ == "__main__":
    spec = start_child(ShardSpec, lambda spec: f"shard {spec.number}")
    shard = Shard(spec)
    pin_loop(spec.loop_cpus)
    sys.exit(0 if shard.run() else 1)
