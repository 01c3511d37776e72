"""Real clusters for tests."""
