"""Caption metrics, and the statistics built on them."""
