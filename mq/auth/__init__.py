"""Who sent a request, whether they may, and what they may see of the reply."""
