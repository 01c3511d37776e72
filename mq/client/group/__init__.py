"""A consumer in a group, and an administrator's view of groups. Nothing here does I/O.

membership   joining, heartbeats, leaving, and the proof that the session is alive
committer    commits, one request at a time
member       the partitions held: taking them on, committing what is done, letting them go
feed         what may be handed out, by commit mode
watch        whether the caller is stuck on a record, or has stalled
trials       finding the record that kills its consumer
"""
