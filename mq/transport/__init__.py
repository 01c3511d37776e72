"""Addresses, sockets and the poll loop."""
