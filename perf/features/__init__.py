"""Scripts that each measure one feature, for docs/feature-costs.md."""
