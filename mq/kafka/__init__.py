"""The process behind a node's Kafka address. It translates; `apis.py` lists what."""
