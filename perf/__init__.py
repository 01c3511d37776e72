"""Measures mq beside its peers, and writes the performance page. `scripts/perf` runs it."""
