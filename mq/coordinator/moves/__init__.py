"""Changing where replicas and leaders are: one move, a plan of many, and draining a node."""
