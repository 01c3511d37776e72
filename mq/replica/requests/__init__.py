"""Serves the requests of clients, of the Kafka listener and of the coordinator."""
