"""From videos to vectors, and from the store to batches."""
