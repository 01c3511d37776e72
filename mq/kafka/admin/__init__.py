"""Kafka's APIs for topics, their settings and the deletion of their records."""
