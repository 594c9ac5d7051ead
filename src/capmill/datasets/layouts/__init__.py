"""One reader for each kind of annotation file."""
