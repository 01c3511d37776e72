"""Runs a router. The supervisor starts it."""

from mq.cluster.child import pin_loop, start_child
from mq.cluster.supervision import RouterSpec
from mq.router.process import Router

if __name__ == "__main__":
    spec = start_child(RouterSpec, lambda _: "router")
    router = Router(spec)
    pin_loop(spec.loop_cpus)
    router.run()
