# snakemake --profile workflow/profiles/slurm results/msrvtt_rsfd.json
executor: slurm
jobs: 32  # in the queue at once
retries: 2  # with more memory and time; extraction and training go on where they stopped
latency-wait: 60
local-cores: 2

default-resources:
  disk_mb: 1000
  # slurm_account: my-account
  # slurm_partition: my-partition
  # tmpdir: /scratch/me

# `gpu: 1` asks with --gpus. For --gres, write `gres: "gpu:1"` instead.
# With no GPUs, delete this section and set `machine: {device: cpu}` in config.yaml.
set-resources:
  features: {gpu: 1}
  train: {gpu: 1}
  search: {gpu: 1}
  references: {gpu: 1}
  meaning: {gpu: 1}
  caption: {gpu: 1}
