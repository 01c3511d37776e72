"""Client programs that load a broker. `protocol` says how they talk to the harness."""
