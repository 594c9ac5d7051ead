"""Reading annotations and video directories into a corpus."""
