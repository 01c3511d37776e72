"""One broker node: its settings, its data folder and the supervision of its processes."""

from mq.node.config import MEANINGS, NodeConfig, load_config
from mq.node.serving import serve

__all__ = ["MEANINGS", "NodeConfig", "load_config", "serve"]
