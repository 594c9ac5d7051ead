"""From clips and a model to caption rows: loading, batching, generation and decoding."""
