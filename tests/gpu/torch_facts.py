"""Prints PyTorch's versions and the first GPU's free memory as a line of JSON."""

import json

import torch

facts = {"torch": torch.__version__, "cuda": torch.version.cuda, "gpu": torch.cuda.is_available()}
if facts["gpu"]:
    facts["freeBytes"] = torch.cuda.mem_get_info()[0]
    facts["nccl"] = torch.cuda.nccl.version()[:3] if torch.distributed.is_nccl_available() else []
print(json.dumps(facts))
