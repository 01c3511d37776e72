"""A consumer in a group, and an administrator's view of groups. Nothing here does I/O.

A read goes from `feed` down this list:

    feed         what may be handed out, by commit mode
    trials       finding the record that kills its consumer
    vigil        not taking a dead member's partitions for the end
    member       the partitions held: taking them on, committing what is done, letting them go
    watch        whether the caller is stuck on a record, or has stalled
    committer    commits, one request at a time
    membership   joining, heartbeats, leaving, and the proof that the session is alive
"""
