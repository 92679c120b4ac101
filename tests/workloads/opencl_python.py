"""Runs kernels through pyopencl's own ICD loader, and prints its own account.

With the argument "both" it also writes to a buffer through the system's loader.
"""

import ctypes
import json
import sys

import numpy as np
import pyopencl as cl

SOURCE = """
kernel void spin(global float *x) {
    float value = x[get_global_id(0)];
    for (int i = 0; i < 20000; i++) value = value * 0.999f + 1;
    x[get_global_id(0)] = value;
}
"""


def write_through_system_loader(queue: cl.CommandQueue, buffer: cl.Buffer, size: int) -> None:
    loader = ctypes.CDLL("libOpenCL.so.1")
    word = ctypes.c_size_t
    assert loader.clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint())) == 0
    handles = word(queue.int_ptr), word(buffer.int_ptr)
    assert loader.clEnqueueWriteBuffer(*handles, 1, word(0), word(size), bytes(size), 0, None, None) == 0


def main() -> None:
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    context = cl.Context([max(devices, key=lambda device: bool(device.type & cl.device_type.GPU))])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    kernel = cl.Program(context, SOURCE).build().spin
    data = np.ones(1024, dtype=np.float32)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    extra = 100 if sys.argv[1:] == ["both"] else 0
    if extra:
        write_through_system_loader(queue, buffer, extra)
    events = [kernel(queue, data.shape, None, buffer) for _ in range(12)]
    cl.enqueue_copy(queue, data, buffer)

    with open("/proc/self/maps") as maps:
        loaders = {line.split()[-1] for line in maps if "/libOpenCL" in line}
    account = {
        "kernels": len(events),
        "kernelSeconds": sum(event.profile.end - event.profile.start for event in events) / 1e9,
        "hostToDeviceBytes": data.nbytes + extra,
        "deviceToHostBytes": data.nbytes,
        "loaders": sorted(loaders),
    }
    print(json.dumps(account))


main()
