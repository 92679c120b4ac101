#!/bin/sh
# Gives each unit test named fuzz_* to libFuzzer. Its corpus, and any input that fails, go to target/fuzz/NAME.
# Usage: run.sh SECONDS [FILTER]
set -eu

# Cargo calls this script in place of rustc, for the workspace's own crates.
if [ -n "${FUZZ_WRAPS_RUSTC-}" ]; then
    case ${CARGO_CRATE_NAME-} in
    "" | build_script_* | gputally_fuzz | gputally_proto) exec "$@" ;;
    esac
    exec "$@" -Copt-level=1 -Cdebug-assertions -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
        -Cllvm-args=-sanitizer-coverage-trace-compares
fi

cd "$(dirname "$0")/../.."
tests() {
    FUZZ_WRAPS_RUSTC=1 RUSTC_WORKSPACE_WRAPPER=$PWD/tests/fuzz/run.sh "${CARGO:-cargo}" test --locked --quiet \
        -p gputally -p gputally-daemon -p gputally-model -p gputally-fuzz --features gputally-fuzz/guided --lib --bins -- "$@"
}

listed=$(tests --list --format terse "fuzz_${2-}")
names=$(echo "$listed" | sed -n 's/: test$//p')
[ -n "$names" ] || { echo "there is no test named fuzz_${2-}*" >&2; exit 1; }
for name in $names; do
    directory=$PWD/target/fuzz/${name##*::fuzz_}
    mkdir -p "$directory/corpus"
    echo "$name"
    # Tests run in their crate's directory, and libFuzzer's arguments can hold no spaces.
    near=../${directory#"$PWD"/}
    if FUZZ_ARGUMENTS="-max_total_time=$1 -len_control=0 -timeout=20 -artifact_prefix=$near/ $near/corpus" \
        tests --exact --nocapture "$name" >"$directory/log" 2>&1; then
        grep 'DONE' "$directory/log"
    else
        tail -n 40 "$directory/log"
        exit 1
    fi
done
