# Snakemake reads this on every run, after any --profile. The command line overrides it.

cores: 8  # capmill uses no more than the machine has; on a cluster, the most for one job
rerun-incomplete: true
logger: [capmill]  # progress bars and results; --logger-capmill-off shows Snakemake's own output
# Heavy jobs each take a share of this machine, so that -j cannot start too many of them.
resources: [share=1000]
set-resource-scopes: [share=local]
