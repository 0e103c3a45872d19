"""What the machine can do, from its properties and never from timing."""

import ctypes
import platform

import torch

from slopecap.errors import SlopecapError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(name: str) -> torch.device:
    available = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in available.items() if count]
    kind, _, index = (present[0] if name == "auto" else name).partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= available.get(kind, 0):
        raise SlopecapError(
            f"There is no device {name!r} here. Choose from: auto, {', '.join(present)}."
        )
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def tune_process() -> None:
    """Settings for a process that does nothing but train.

    glibc hands each large freed block back to the kernel, which must then zero it page by page
    for the next tensor. Every step needs the same blocks, so keep them.
    """
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
