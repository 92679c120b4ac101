#!/bin/sh
# Runs an MPI program on this machine alone, as any user and on any number of cores.
# Usage: mpirun.sh openmpi|mpich RANKS PROGRAM [ARGUMENT...]
set -eu
mpi=$1 ranks=$2
shift 2

case $mpi in
openmpi)
    set -- mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none \
        --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none -np "$ranks" "$@"
    ;;
mpich)
    export UCX_TLS=self,sm
    set -- mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n "$ranks" "$@"
    ;;
*)
    echo "mpirun.sh: unknown MPI '$mpi'; use openmpi or mpich" >&2
    exit 2
    ;;
esac

# Launchers listen on every interface, so give them a network with only loopback where we may.
if unshare --net ip link set lo up 2>/dev/null; then
    exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
exec "$@"
