"""Measures mq beside its peers, and writes docs/performance.md. `scripts/perf` runs it."""
