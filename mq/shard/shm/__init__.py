"""Serves clients on the shard's own machine, through rings in shared memory."""
