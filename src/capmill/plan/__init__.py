"""From the config to job specs. Runs inside Snakemake, so nothing here imports torch."""
