"""What the hardware can do."""

import ctypes
import os
import platform
import resource
import sys

import torch
import torch.distributed as dist

from redraft import __version__
from redraft.errors import RedraftError, require


def pick_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise RedraftError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps") from None
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    require((device.index or 0) < counts.get(device.type, 0), f"this machine has no device {name}; use cpu")
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions bfloat16 is emulated, several times slower than float32.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def usable_memory(device: torch.device) -> int:
    """In bytes: what a GPU has free, or all of the host's, where other programs can be paged out."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def least_over_ranks(value: int, device: torch.device) -> int:
    values = torch.tensor(value, device=device)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began. On a CPU it includes Python and torch themselves."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and loading would leave a quarter of a model's worth."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} {device.type}, {instructions}, {torch.get_num_threads()} threads"
    return {
        "hardware": hardware,
        "versions": f"redraft {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
    }
