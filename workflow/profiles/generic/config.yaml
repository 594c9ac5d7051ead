# Any scheduler with a submit command: snakemake --profile workflow/profiles/generic TARGET
# The commands below are for PBS Pro. The first must print the job's id.
executor: cluster-generic
jobs: 32  # in the queue at once
cluster-generic-submit-cmd: >-
  qsub -V -N capmill-{rule} -A {resources.account} -q {resources.partition}
  -l select=1:ncpus={threads}:mem={resources.mem_mb}mb:ngpus={resources.gpu}
  -l walltime=00:{resources.runtime}:00
cluster-generic-status-cmd: sh workflow/profiles/generic/status.sh
cluster-generic-cancel-cmd: qdel
retries: 2  # with more memory and time; extraction and training go on where they stopped
latency-wait: 60
local-cores: 2

default-resources:
  account: my-account
  partition: my-queue
  gpu: 0
  # tmpdir: /scratch/me

set-resources:
  features: {gpu: 1}
  train: {gpu: 1}
  search: {gpu: 1}
  references: {gpu: 1}
  meaning: {gpu: 1}
  caption: {gpu: 1}
