"""Finds damaged batches in a log, and replaces them with those of another replica."""
