#!/usr/bin/env bash
# A Slurm cluster of two nodes that listens on loopback only, for the tests. Needs root.
#
#   tests/support/local_slurm.sh start DIR && . DIR/env.sh
#   tests/support/local_slurm.sh stop DIR
#
# Everything lives in DIR. On Debian and Ubuntu, `start` installs Slurm if it is missing.
set -euo pipefail
export PATH=$PATH:/usr/sbin

fail() {
    echo "local_slurm.sh: $1" >&2
    exit 1
}

action=${1:-}
[[ $# == 2 && ($action == start || $action == stop) ]] || fail "give 'start DIR' or 'stop DIR'"
[[ $(id -u) == 0 ]] || fail "Slurm's daemons need root"
home=$(realpath --canonicalize-missing "$2")
[[ ${#home} -le 80 && $home != *[^[:alnum:]/._-]* ]] ||
    fail "$home holds sockets, so it must be short and plain"
export SLURM_CONF=$home/slurm.conf
daemons=(auth controller node1 node2)

# Prints the daemon's process id, if that process still belongs to this cluster.
pid_of() {
    local pid
    pid=$(cat "$home/$1.pid" 2>/dev/null) &&
        tr '\0' ' ' 2>/dev/null <"/proc/$pid/cmdline" | grep -qF "$home/" && echo "$pid"
}

within() {
    local tries=$(($1 * 5))
    shift
    while ! "$@" >/dev/null 2>&1; do
        ((--tries > 0)) || return 1
        sleep 0.2
    done
}

is_down() { ! pid_of "$1"; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }
both_nodes_answer() { [[ $(sinfo --noheader --responding --states=idle,mixed,allocated -o %D) == 2 ]]; }

run_daemon() {
    local name=$1
    shift
    pid_of "$name" >/dev/null && return
    setsid "$@" </dev/null >>"$home/$name.log" 2>&1 &
    echo $! >"$home/$name.pid"
}

# The first of three ports in a row that nothing uses, below the kernel's ephemeral range.
free_ports() {
    local port
    while port=$((20000 + RANDOM % 10000)); do
        grep -qE "$(printf ':(%04X|%04X|%04X) ' $port $((port + 1)) $((port + 2)))" /proc/net/tcp ||
            break
    done
    echo $port
}

configure() {
    local port node
    port=$(free_ports)
    mkdir -p "$home/state"
    {
        cat <<SETTINGS
ClusterName=treadle
SlurmUser=root
MailProg=/bin/true
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
# cred_expire is also how long a requeued job must wait.
AuthInfo=socket=$home/auth.socket,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool-%n
SlurmctldPidFile=$home/state/controller.pid
SlurmdPidFile=$home/state/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=20
GresTypes=gpu
SETTINGS
        # A node is named by its address, so that the name resolves.
        for node in 1 2; do
            echo "NodeName=127.0.0.$node NodeAddr=127.0.0.1 NodeHostname=127.0.0.$node" \
                "Port=$((port + node)) CPUs=8 RealMemory=16000 Gres=gpu:4"
        done
        echo "PartitionName=main Nodes=ALL Default=YES"
    } >"$SLURM_CONF"
    # Empty files stand for the GPUs, so that jobs may ask for some.
    touch "$home"/gpu-{1..4}
    echo "Name=gpu File=$home/gpu-[1-4]" >"$home/gres.conf"
    # No cgroup is used, but Slurm 22.05 loads a plugin for them, and version 2 needs systemd.
    echo "CgroupPlugin=cgroup/v1" >"$home/cgroup.conf"
    (umask 077 && head -c 128 /dev/urandom >"$home/auth.key")
    echo "export SLURM_CONF=$SLURM_CONF TREADLE_TEST_SLURM=1 GLOO_SOCKET_IFNAME=lo" >"$home/env.sh"
}

start() {
    if ! type munged slurmctld slurmd sbatch >/dev/null 2>&1; then
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
            munge slurm-client slurmctld slurmd >/dev/null
    fi
    # With NoInAddrAny, the daemons listen at whatever this machine's name stands for.
    getent ahostsv4 "$(hostname)" | head -n 1 | grep -q '^127\.0\.0\.1 ' ||
        fail "the name $(hostname) must stand for 127.0.0.1, or Slurm would listen on the network"
    pid_of controller >/dev/null || { stop && configure; }
    run_daemon auth munged --foreground --force --origin=127.0.0.1 --key-file="$home/auth.key" \
        --socket="$home/auth.socket" --pid-file="$home/state/auth.pid" --seed-file="$home/state/seed"
    within 10 test -S "$home/auth.socket" || fail "munged did not start: see $home/auth.log"
    run_daemon controller slurmctld -D -c -f "$SLURM_CONF"
    run_daemon node1 slurmd -D -c -N 127.0.0.1 -f "$SLURM_CONF"
    run_daemon node2 slurmd -D -c -N 127.0.0.2 -f "$SLURM_CONF"
    if ! within 60 both_nodes_answer; then
        stop
        fail "the nodes did not come up: see the logs in $home"
    fi
    echo "Slurm is running. To use it: . $home/env.sh"
}

stop() {
    local index pid
    if pid_of controller >/dev/null; then
        scancel --user=root || true # A job would outlive its node's daemon.
        within 30 queue_is_empty || true
    fi
    for index in 3 2 1 0; do
        if pid=$(pid_of "${daemons[index]}"); then
            kill "$pid"
            within 10 is_down "${daemons[index]}" || kill -KILL "$pid"
        fi
    done
    rm -f "$home/env.sh" "$home/auth.socket"
}

"$action"
