"""The producer. A record crosses these files in order:

    api                   `Producer`, with the manual of `send`
    append.pyx            the body of `send`: the record joins its partition's open batch
    buffer.pyx            seals batches, and bounds their memory and age
    partition_queue.pyx   numbers one partition's batches, and decides what a failure means
    sender.pyx            puts batches in requests, and takes in the replies
    delivery.pyx          the batch's result, and each record's `Delivery`

The first two run on the user's thread, and the next three in the session's turns. `accumulator`
has the buffer follow its topics, `transactions` adds to the queue and the sender, and `failures`
keeps the errors that nobody has read.
"""
