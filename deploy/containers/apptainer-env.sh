# shellcheck shell=sh
# Apptainer reads this inside each container, after the image's own variables. It puts gputally's shim
# into them, with or without --cleanenv. apptainer.conf beside it says how to install it.

# Usage: gputally_add SHIM LIST. Sets gputally_list to the shim and the list's other entries.
# A sanitizer's runtime must stay first.
gputally_add() {
    gputally_first='' gputally_list='' gputally_rest=$2:
    while [ -n "$gputally_rest" ]; do
        gputally_entry=${gputally_rest%%:*} gputally_rest=${gputally_rest#*:}
        case $gputally_list/${gputally_entry##*/} in
        */ | */libgputally.so) ;;
        /lib*san.so* | /libclang_rt.*) gputally_first=$gputally_first$gputally_entry: ;;
        *) gputally_list=$gputally_list:$gputally_entry ;;
        esac
    done
    gputally_list=$gputally_first$1$gputally_list
}

# Sets gputally_value to what a variable will hold. Apptainer hides the host's variables from this script,
# and afterwards gives back only those that no script has set.
gputally_get() {
    gputally_line='
'
    gputally_rest=$gputally_line${__exported_env__:-} gputally_value=''
    case $gputally_rest in
    *"$gputally_line$1="*)
        gputally_rest=${gputally_rest#*"$gputally_line$1="}
        gputally_value=${gputally_rest%%"$gputally_line"*}
        ;;
    esac
    eval "gputally_value=\${$1-\$gputally_value}"
}

# Slurm's TaskProlog passes the task's levels under names that --cleanenv lets through.
gputally_get GPUTALLY_CUDA_HIP_LEVEL
[ -n "$gputally_value" ] || gputally_get GPUTALLY_RUN
[ -n "$gputally_value" ] || export GPUTALLY_CUDA_HIP_LEVEL="${GPUTALLY_TASK_CUDA_HIP_LEVEL:-states}"
gputally_get GPUTALLY_LEVEL
if [ -z "$gputally_value" ] && [ -n "${GPUTALLY_TASK_LEVEL:-}" ]; then
    gputally_value=$GPUTALLY_TASK_LEVEL
    export GPUTALLY_LEVEL="$gputally_value"
fi

gputally_shim=/usr/lib/gputally/libgputally.so
if [ -f "$gputally_shim" ] && [ "$gputally_value" != off ]; then
    gputally_get LD_PRELOAD
    # shellcheck disable=SC2016 # the loader replaces the token
    gputally_entry='/usr/lib/gputally/preload/${PLATFORM}/libgputally.so'
    [ -f "$gputally_entry" ] || gputally_entry=$gputally_shim
    gputally_add "$gputally_entry" "$gputally_value"
    export LD_PRELOAD="$gputally_list"
    gputally_get OPENCL_LAYERS
    gputally_add "$gputally_shim" "$gputally_value"
    export OPENCL_LAYERS="$gputally_list"
    gputally_get CUDA_INJECTION64_PATH
    case $gputally_value in
    '' | */libgputally.so) export CUDA_INJECTION64_PATH="$gputally_shim" ;;
    esac
    gputally_get NCCL_SET_THREAD_NAME
    [ -n "$gputally_value" ] || export NCCL_SET_THREAD_NAME=1
fi
unset gputally_shim gputally_first gputally_list gputally_rest gputally_entry gputally_value gputally_line
unset -f gputally_add gputally_get
