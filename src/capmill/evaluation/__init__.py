"""Metrics, significance tests, result records and the report."""
