"""Runs a router. The supervisor starts it."""

from mq.cluster.child import start_child
from mq.cluster.supervision import RouterSpec
from mq.router.process import Router

if __name__ == "__main__":
    Router(start_child(RouterSpec, lambda _: "router")).run()
