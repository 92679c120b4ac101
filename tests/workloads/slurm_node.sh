#!/bin/bash
# The first process of a Slurm node, in namespaces of its own. Usage: slurm_node.sh DIRECTORY NAME
# The node n1 has the controller too, and comes first. Any other must share its network.
# DIRECTORY/root holds what a package and an operator would install. It ends with its standard input.
set -eu
directory=$1 name=$2
PATH=$PATH:/usr/sbin:/sbin

if [ "$name" = n1 ]; then
    ip link set lo up
    # With 127.0.0.1 alone, Slurm cannot resolve any name.
    ip address add 127.0.0.2/8 dev lo
    mungekey --create --keyfile "$directory/munge.key"
fi
hostname "$name"
for top in /etc /usr; do
    mount -t overlay overlay -o "lowerdir=$directory/root$top:$top" $top
done
for top in /run /var/log /var/spool /sys/fs/cgroup; do
    mount -t tmpfs -o mode=755 tmpfs $top
done
# Two clusters have the same job numbers, after which PMIx and Open MPI name their files.
mount -t tmpfs tmpfs /dev/shm
for controller in freezer devices; do
    mkdir /sys/fs/cgroup/$controller
    mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
done
# The major number 120 is kept for local use, so these files lead to no driver.
for minor in 0 1 2 3; do
    mknod -m 666 /run/gpu$minor c 120 $minor
done
install -d -o daemon /run/gputally /run/state

mkdir /run/munge
munged --force --key-file "$directory/munge.key" --seed-file /run/munge/seed --log-file "$directory/munge-$name.log"
if [ "$name" = n1 ]; then
    slurmctld -D -c >"$directory/slurmctld.log" 2>&1 &
fi
slurmd -D -N "$name" >"$directory/slurmd-$name.log" 2>&1 &
echo started
read -r _ || true
