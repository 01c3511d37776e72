"""What a cluster is doing and how healthy it is, as data. Nothing here prints.

    samples    asks routers and shards for their stats
    lag        measures how far each consumer group is behind
    health     turns the metadata and the samples into a verdict, its causes and advice
    probes     judges one node from its sample, for `/health` and `/ready`
    overview   turns successive samples into rates, for `mq top`

The command line and the exporter both use it. It reaches the cluster as a client does.
"""
