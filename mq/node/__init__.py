"""One broker node: its settings, its data folder and the supervision of its processes."""

from mq.node.config import SETTINGS, NodeConfig
from mq.node.config_sources import load_config
from mq.node.serving import serve

__all__ = ["SETTINGS", "NodeConfig", "load_config", "serve"]
