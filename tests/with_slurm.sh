#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster on loopback: tests/with_slurm.sh make test
# Needs root and Debian's slurm-wlm, munge and iproute2. Without them the command runs alone and Slurm's tests skip.
# EXPKIT_TEST_MAX_SUBMIT_JOBS=4 limits the jobs in its queue, and also needs slurmdbd and mariadb-server.
set -euo pipefail

if [[ $EUID != 0 ]] || ! type slurmctld slurmd munged ip >/dev/null 2>&1; then
    exec "$@"
fi

# TensorFlow's workers listen on all interfaces, so everything runs where loopback is the only one.
if [[ -z ${EXPKIT_TEST_NAMESPACE:-} ]] && unshare --net true 2>/dev/null; then
    EXPKIT_TEST_NAMESPACE=1 exec unshare --net "$BASH" "$0" "$@"
fi
if [[ -n ${EXPKIT_TEST_NAMESPACE:-} ]]; then
    ip link set lo up
    ip addr add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, Slurm resolves no address at all.
fi

folder=$(mktemp -d)
chmod 755 "$folder"
mkdir "$folder"/{state,spool,run}
head -c 1024 /dev/urandom >"$folder/munge.key"
chmod 600 "$folder/munge.key"

export SLURM_CONF=$folder/slurm.conf EXPKIT_TEST_SLURM=1
# The node claims more cores than it may have, so that a trainer's two tasks and a watcher fit.
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$folder/run/munge.sock,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/ctld.pid
SlurmdPidFile=$folder/d.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
MaxArraySize=3
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF

# Slurm hands out any character device as a GPU.
printf 'Name=gpu File=/dev/%s\n' null zero full random >"$folder/gres.conf"

daemons=()
stop() {
    scancel --user=root || true
    for _ in {1..100}; do [[ -z $(squeue --noheader 2>/dev/null) ]] && break || sleep 0.1; done
    kill "${daemons[@]}" || true
    wait
    rm -rf "$folder"
}
trap stop EXIT

munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/run/munge.sock" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" >"$folder/munged.log" 2>&1 &
daemons+=($!)
for _ in {1..100}; do [[ -S $folder/run/munge.sock ]] && break || sleep 0.1; done
if [[ -n ${EXPKIT_TEST_MAX_SUBMIT_JOBS:-} ]]; then  # Slurm keeps such limits in a database.
    mariadb-install-db --no-defaults --datadir="$folder/db" --skip-test-db >"$folder/mariadb.log" 2>&1
    mariadbd --no-defaults --user=root --datadir="$folder/db" --socket="$folder/run/db.sock" --skip-grant-tables \
        --bind-address=127.0.0.1 --port=3307 >>"$folder/mariadb.log" 2>&1 &
    daemons+=($!)
    for _ in {1..300}; do [[ -S $folder/run/db.sock ]] && break || sleep 0.1; done
    printf '%s\n' "AuthInfo=socket=$folder/run/munge.sock" DbdHost=localhost DbdAddr=127.0.0.1 \
        CommunicationParameters=NoInAddrAny "PidFile=$folder/dbd.pid" StorageType=accounting_storage/mysql \
        StorageHost=127.0.0.1 StoragePort=3307 >"$folder/slurmdbd.conf"
    chmod 600 "$folder/slurmdbd.conf"
    printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1 \
        "AccountingStoragePass=$folder/run/munge.sock" AccountingStorageEnforce=limits >>"$SLURM_CONF"
    slurmdbd -D >"$folder/slurmdbd.log" 2>&1 &
    daemons+=($!)
    for _ in {1..60}; do sacctmgr -i add cluster test >/dev/null 2>&1 && break || sleep 0.5; done
    sacctmgr -i modify user root set MaxSubmitJobs="$EXPKIT_TEST_MAX_SUBMIT_JOBS" >/dev/null || cat "$folder"/*.log
fi
slurmctld -D -c >"$folder/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N localhost >"$folder/slurmd.log" 2>&1 &
daemons+=($!)

is_idle() { [[ $(sinfo --noheader --partition=main --format=%t 2>/dev/null) == idle ]]; }
for _ in {1..60}; do is_idle && break || sleep 0.5; done
is_idle || { cat "$folder"/*.log; exit 1; }

"$@"
