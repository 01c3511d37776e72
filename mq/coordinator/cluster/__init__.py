"""Cluster control, without I/O: nodes, topics, leaders and ISRs.

Each decision is made in a `Draft`, stored as one `MetadataEntry`, and then applied and published.
"""
