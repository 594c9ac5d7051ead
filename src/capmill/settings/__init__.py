"""Frozen, validated settings: one file for each stage."""
