"""Compaction: the cleaner on the loop, its passes on an I/O thread, and how far it has come."""
