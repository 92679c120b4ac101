"""Prints each card as NVIDIA's own Python client reads it, one JSON object a line."""

import json

import pynvml as nvml

nvml.nvmlInit()
for index in range(nvml.nvmlDeviceGetCount()):
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    memory = nvml.nvmlDeviceGetMemoryInfo(card, version=nvml.nvmlMemory_v2)
    processes = nvml.nvmlDeviceGetComputeRunningProcesses(card)
    account = {
        "uuid": nvml.nvmlDeviceGetUUID(card),
        "name": nvml.nvmlDeviceGetName(card),
        "pci": nvml.nvmlDeviceGetPciInfo(card).busId,
        "minor": nvml.nvmlDeviceGetMinorNumber(card),
        "utilization": nvml.nvmlDeviceGetUtilizationRates(card).gpu,
        "memory": [memory.used, memory.total],
        "power": nvml.nvmlDeviceGetPowerUsage(card),
        "temperature": nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU),
        "processes": [[process.pid, process.usedGpuMemory] for process in processes],
    }
    print(json.dumps(account))
nvml.nvmlShutdown()
