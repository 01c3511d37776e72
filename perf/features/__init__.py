"""Scripts that each measure one feature, for docs/operations/feature-costs.md."""
