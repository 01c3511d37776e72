"""Turns the results into docs/performance.md and its plots."""
