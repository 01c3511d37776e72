"""What all of a node's processes share: how they start, log, and talk to each other."""
