"""What a shard's logs share to reach the device: files, I/O threads, caches and free space."""
