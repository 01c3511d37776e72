"""A producer's transactions, without I/O.

`block` is the `with` block, as scripts over two sessions. In the producer's, `transactor` talks to
the coordinator and `lane` holds batches back until their partition is enrolled. In the consumer's,
`group.participant` supplies the offsets and follows the outcome.
"""
