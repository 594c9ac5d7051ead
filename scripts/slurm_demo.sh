#!/usr/bin/env bash
# Runs the demo on a real one-node Slurm, in namespaces of its own that have no network, and then
# captions three of its clips as a collection.
# Needs root, Debian's slurm-wlm, munge and iproute2, an activated .venv, and the weights in the
# Hugging Face cache (`make demo` fetches them).
set -euo pipefail
if [ -z "${INSIDE:-}" ]; then
    INSIDE=1 exec unshare --net --uts --mount --pid --fork --mount-proc bash "$0"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir "$work"/{etc,state,spool,munge}
chmod 755 "$work"
echo "127.0.0.1 localhost node" > "$work/hosts"
mount --bind "$work/hosts" /etc/hosts

# The GPU is /dev/null: enough to show which jobs ask for one.
echo "Name=gpu File=/dev/null" > "$work/etc/gres.conf"
cat > "$work/etc/slurm.conf" <<CONF
ClusterName=demo
SlurmctldHost=node(127.0.0.1)
AuthInfo=socket=$work/munge/socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
MinJobAge=3600
NodeName=node NodeAddr=127.0.0.1 CPUs=8 RealMemory=20000 Gres=gpu:1
PartitionName=main Nodes=node Default=YES State=UP
CONF
mount --bind "$work/etc" /etc/slurm
mungekey --create --keyfile "$work/munge/key"
munged --force --key-file "$work/munge/key" --socket "$work/munge/socket" \
    --pid-file "$work/munge/pid" --log-file "$work/munge/log" --seed-file "$work/munge/seed"
slurmctld
slurmd
for _ in $(seq 30); do sinfo --noheader | grep -q idle && break || sleep 1; done

capmill init "$work/project"
cd "$work/project"
sed -i 's/# slurm_partition: .*/slurm_partition: main/' workflow/profiles/slurm/config.yaml
# A job that is given a GPU which PyTorch cannot use would stop, so the device is named.
cat > "$work/config.yaml" <<CONFIG
machine: {device: cpu}
collections:
  archive: {videos: archive, model: demo_rsfd}
CONFIG
cp "$work/config.yaml" config.yaml

build() {
    # With no accounting database, the plugin must ask squeue.
    snakemake --profile workflow/profiles/slurm --slurm-status-command squeue \
        --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2 -- "$1"
}
gpu_jobs() { squeue --noheader --states=all --Format=tres-per-job | grep -c gpu; }

# Once the first job is queued, config.yaml is wrecked. No job may notice.
(until squeue --noheader --states=all | grep -q .; do sleep 1; done; echo "broken: [" > config.yaml) &
build results/demo_rsfd.json
test "$(gpu_jobs)" = 3
python -c 'import json; print(json.load(open("results/demo_rsfd.json"))["metrics"])'

cp "$work/config.yaml" config.yaml
mkdir archive
cp data/demo/videos/12[0-2]-*.mp4 archive
build results/archive_captions.csv
cat results/archive_captions.csv
test "$(grep -c '12[0-2]-' results/archive_captions.csv)" -ge 3
test "$(gpu_jobs)" -gt 3

squeue --states=all --Format=JobID:6,Comment:50,State:12,tres-per-job:14,MinMemory:12,TimeLimit:10
