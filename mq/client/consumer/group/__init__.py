"""A consumer in a group.

core             what a poll may return, by commit mode
member           the owned partitions: adding them, committing what is done, releasing them
membership       `MemberState`: joining, heartbeats and leaving
owned_partition  `OwnershipState`, and one partition's committed offset
committer        commits, one request at a time
transactions     offsets that a producer's transaction commits
poison           finding the record that kills its consumer
key_order        telling other members how far a grown topic is read
processes        knowing that a static member's predecessor has died
"""
