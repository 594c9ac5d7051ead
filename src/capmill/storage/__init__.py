"""What capmill keeps on disk, and how it gets there whole."""
