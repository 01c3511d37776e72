"""Judges a machine's set-up for the node that will run on it. It changes nothing."""
