"""What is done to a store while no coordinator runs: moving it, and making it again from disks."""
