#!/bin/sh
# Generates the API's Python modules, with their types, in DIRECTORY/gputally/v1.
# Usage: stubs.sh DIRECTORY [PROTO_DIRECTORY], after `pip install grpcio grpcio-tools mypy-protobuf`.
set -eu
out=${1:?usage: stubs.sh DIRECTORY [PROTO_DIRECTORY]}
protos=${2:-$(dirname "$0")/../../proto}

mkdir -p "$out"
python3 -m grpc_tools.protoc -I "$protos" --python_out="$out" --grpc_python_out="$out" \
    --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" "$protos"/gputally/v1/*.proto
# Without these, the package for marking regions, which is also named gputally, would be found first.
touch "$out/gputally/__init__.py" "$out/gputally/v1/__init__.py"
