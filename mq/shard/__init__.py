"""The process that owns a share of a node's partitions."""
