"""The names that ``device`` may have. Needs no torch."""

import re

from trl_marl.errors import UsageError


def check_device_name(device: str) -> str:
    name = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise UsageError(f"device must be auto, cpu, cuda or cuda:N, but it is '{device}'.")
    return name
