#!/bin/sh
# Usage: torchrun.sh RANKS SCRIPT...
# torchrun listens on every address, so it gets a network namespace that has only loopback.
set -eu
torchrun=$(dirname "$0")/../../.tools/torch/bin/torchrun ranks=$1
shift
export GLOO_SOCKET_IFNAME=lo PATH="$PATH:/usr/sbin:/sbin"
exec unshare --net sh -ec 'ip link set lo up; exec "$@"' sh \
    "$torchrun" --standalone --local-addr=127.0.0.1 --nproc-per-node="$ranks" "$@"
