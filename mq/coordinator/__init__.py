"""The process that decides who leads what."""
