"""Runs a router. The supervisor starts it."""

from mq.process.child import pin_loop, start_child
from mq.process.supervision import RouterSpec
from mq.router.process import Router

if __name__ == "__main__":
    spec = start_child(RouterSpec, lambda _: "router")
    router = Router(spec)
    pin_loop(spec.loop_cpus)
    router.run()
