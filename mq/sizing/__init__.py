"""How many nodes a workload needs, by arithmetic alone."""
