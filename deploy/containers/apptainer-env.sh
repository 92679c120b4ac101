# shellcheck shell=sh
# Apptainer reads this inside each container, after the image's own variables. It puts gputally's shim
# into them, with or without --cleanenv. apptainer.conf beside it says how to install it.

# Sets gputally_list to the shim and the other entries of a list. A sanitizer's runtime must stay first.
gputally_add() {
    gputally_first='' gputally_list='' gputally_rest=$1:
    while [ -n "$gputally_rest" ]; do
        gputally_entry=${gputally_rest%%:*} gputally_rest=${gputally_rest#*:}
        case $gputally_list/${gputally_entry##*/} in
        */ | */libgputally.so) ;;
        /lib*san.so* | /libclang_rt.*) gputally_first=$gputally_first$gputally_entry: ;;
        *) gputally_list=$gputally_list:$gputally_entry ;;
        esac
    done
    gputally_list=$gputally_first$gputally_shim$gputally_list
}

# Slurm's TaskProlog passes the task's levels under names that --cleanenv lets through.
if [ -z "${GPUTALLY_LEVEL:-}" ] && [ -n "${GPUTALLY_TASK_LEVEL:-}" ]; then
    export GPUTALLY_LEVEL="$GPUTALLY_TASK_LEVEL"
fi
if [ -z "${GPUTALLY_CUDA_HIP_LEVEL:-}" ] && [ -z "${GPUTALLY_RUN:-}" ]; then
    export GPUTALLY_CUDA_HIP_LEVEL="${GPUTALLY_TASK_CUDA_HIP_LEVEL:-states}"
fi

gputally_shim=/usr/lib/gputally/libgputally.so
if [ -f "$gputally_shim" ] && [ "${GPUTALLY_LEVEL:-}" != off ]; then
    gputally_add "${LD_PRELOAD:-}"
    export LD_PRELOAD="$gputally_list"
    gputally_add "${OPENCL_LAYERS:-}"
    export OPENCL_LAYERS="$gputally_list"
    case ${CUDA_INJECTION64_PATH:-} in
    '' | */libgputally.so) export CUDA_INJECTION64_PATH="$gputally_shim" ;;
    esac
fi
unset gputally_shim gputally_first gputally_list gputally_rest gputally_entry
unset -f gputally_add
