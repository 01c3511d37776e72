"""What the processes of a broker share."""
