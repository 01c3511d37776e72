"""What a machine has and how its kernel is set, as /sys and /proc tell it. Nothing here writes."""
