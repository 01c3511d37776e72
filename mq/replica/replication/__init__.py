"""Moves batches from leaders to followers, in one session for each pair of shards."""
