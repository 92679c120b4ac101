#!/bin/sh
# An Enroot hook that binds gputally's shim, its sockets' directory and the node's libcupti into each container.
# Install it as /etc/enroot/hooks.d/90-gputally.sh. Under Pyxis, Slurm's TaskProlog gives the variables.

# For CUDA images that have no libcupti: the node's directory that has one.
cupti=/usr/local/cuda/extras/CUPTI/lib64
shim=/usr/lib/gputally/libgputally.so

# Usage: bind SOURCE TARGET file|dir. What the node lacks is left out, so that the container still starts.
bind() {
    if [ -e "$1" ]; then
        echo "$1 $2 none x-create=$3,bind,ro,nosuid,nodev,nofail,silent" >>"$ENROOT_MOUNTS"
    fi
}

bind "$shim" "$shim" file
bind /usr/lib/gputally/preload /usr/lib/gputally/preload dir
bind /run/gputally /run/gputally dir
bind "$cupti" /usr/lib/gputally/cupti dir
exit 0
