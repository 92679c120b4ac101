"""A device plug-in and a DRA driver for made-up GPUs, which containers get through CDI.

Usage: gpu_plugins.py RESOURCE=ID,ID...
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

PLUGINS = "/var/lib/kubelet/device-plugins"
DRIVER = "/var/lib/kubelet/plugins_registry/gpu.sock"
# No test's daemon has a GPU with the minor number 99, so only the kubelet can tell who holds which.
# The device "nvidia44" alone comes with its true file.
CDI = [
    {
        "name": f"nvidia{minor}",
        "containerEdits": {
            "deviceNodes": [{"path": f"/dev/nvidia{minor}", "type": "c", "major": 195, "minor": minor}]
        },
    }
    for minor in (44, 99)
]
CDI_NAME = "nvidia.com/gpu=nvidia99"


def field(number, value):
    """A string or a message of under 16 KiB, in protobuf's encoding."""
    value = value.encode() if isinstance(value, str) else value
    length = [len(value)] if len(value) < 128 else [len(value) & 127 | 128, len(value) >> 7]
    return bytes([number << 3 | 2, *length]) + value


def values(message, number):
    """The same the other way, for a message of short fields."""
    while message:
        if message[0] >> 3 == number:
            yield message[2 : 2 + message[1]]
        message = message[2 + message[1] :]


def serve(socket, services):
    server = grpc.server(ThreadPoolExecutor(8))
    for name, methods in services.items():
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    server.add_insecure_port(f"unix://{socket}")
    server.start()
    return server


def answer(function):
    return grpc.unary_unary_rpc_method_handler(lambda request, _: function(request))


def device_plugin(number, resource, ids):
    def list_and_watch(*_):
        yield b"".join(field(1, field(1, name) + field(2, "Healthy")) for name in ids)
        threading.Event().wait()

    given = "nvidia.com/gpu=nvidia44" if ids == ["nvidia44"] else CDI_NAME
    methods = {
        "GetDevicePluginOptions": answer(lambda _: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": answer(lambda _: field(1, field(5, field(1, given)))),
    }
    server = serve(f"{PLUGINS}/{number}.sock", {"v1beta1.DevicePlugin": methods})
    register = grpc.insecure_channel(f"unix://{PLUGINS}/kubelet.sock").unary_unary(
        "/v1beta1.Registration/Register"
    )
    register(field(1, "v1beta1") + field(2, f"{number}.sock") + field(3, resource))
    return server


def dra_driver():
    def for_each_claim(outcome):
        return answer(
            lambda request: b"".join(
                field(1, field(1, next(values(claim, 2))) + field(2, outcome)) for claim in values(request, 1)
            )
        )

    info = field(1, "DRAPlugin") + field(2, "gpu.nvidia.com") + field(3, DRIVER) + field(4, "v1.DRAPlugin")
    device = field(1, "gpu") + field(2, "node-1") + field(3, "gpu-0") + field(4, CDI_NAME)
    registration = {"GetInfo": answer(lambda _: info), "NotifyRegistrationStatus": answer(lambda _: b"")}
    claims = {
        "NodePrepareResources": for_each_claim(field(1, device)),
        "NodeUnprepareResources": for_each_claim(b""),
    }
    return serve(
        DRIVER,
        {"pluginregistration.Registration": registration, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": claims},
    )


Path("/var/run/cdi").mkdir(exist_ok=True)
Path("/var/run/cdi/gpu.json").write_text(
    json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": CDI})
)
resources = (argument.split("=") for argument in sys.argv[1:])
servers = [
    dra_driver(),
    *(device_plugin(number, name, ids.split(",")) for number, (name, ids) in enumerate(resources)),
]
print("ready", flush=True)
sys.stdin.read()
