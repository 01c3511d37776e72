"""The producer. A record crosses these files in order:

    api               `Producer`, with the manual of `send`
    append.pyx        the body of `send`: the record joins its partition's open batch
    accumulator       seals batches, bounds their memory and age, and follows the topic
    partition_queue   numbers one partition's batches, and decides what a failure means
    sender            puts batches in requests, and takes in the replies
    delivery.pyx      the batch's result, and each record's `Delivery`

The first two run on the user's thread, and the next three in the session's turns. `transactions`
adds to the queue and the sender, and `failures` keeps the errors that nobody has read.
"""
