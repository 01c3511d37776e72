"""Turns the results into docs/operations/performance.md and its plots."""
