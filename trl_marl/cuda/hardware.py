"""What a GPU is."""

import torch


def total_memory(device: str) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def describe(device: str) -> str:
    gpu = torch.cuda.get_device_properties(device)
    facts = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name} ({facts}), CUDA {torch.version.cuda}"
