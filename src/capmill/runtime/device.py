"""Device, precision, thread and memory configuration for a job."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from glob import glob

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from capmill.runtime.cpu_flags import has_avx512_bfloat16
from capmill.runtime.errors import CapmillError
from capmill.runtime.gpu_locks import (
    LOCK_DIRECTORY,
    MAX_JOBS_PER_GPU,
    acquire_any_lock,
    list_slot_names,
)

_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
_CPU_HINT = "To use the CPU, set `machine: {device: cpu}` in config.yaml, or pass `--device cpu`."
_OLDER_CUDA_HINT = "install a build of PyTorch for an older CUDA, such as 12.6 (docs/clusters.md)"


def select_device(name: str = "auto") -> torch.device:
    """Resolve `name`. `auto` selects the CPU only without a GPU; an unusable GPU raises."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or _is_gpu_expected() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        usable = _list_usable_gpus()
        keep_index = device.index is not None or 0 in usable
        return device if keep_index else torch.device("cuda", usable[0])
    if device.type != "cpu" and not getattr(torch, device.type).is_available():
        raise CapmillError(f"PyTorch finds no '{name}' device here. Set the device to 'auto'.")
    return device


def _is_gpu_expected() -> bool:
    """Whether a scheduler allocated a GPU, or a CUDA build of PyTorch has an NVIDIA device."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        return False
    if any(name in os.environ for name in _JOB_VARIABLES):  # ignore unallocated GPUs
        return bool(visible or os.environ.get("SLURM_JOB_GPUS"))
    return bool(torch.version.cuda and glob("/dev/nvidia[0-9]*"))


def _list_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that PyTorch supports. Raise if there are none."""
    if not (torch.version.cuda or torch.version.hip):
        raise CapmillError(
            f"A GPU was asked for, but PyTorch {torch.__version__} is built for the CPU alone. "
            f"Install a build for CUDA. {_CPU_HINT}"
        )
    if not torch.cuda.is_available():
        raise CapmillError(
            f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use a GPU "
            f"here{_get_cuda_error()}. If `nvidia-smi` shows a lower CUDA version, update the "
            f"driver, or {_OLDER_CUDA_HINT}. {_CPU_HINT}"
        )
    if usable := [index for index in range(torch.cuda.device_count()) if _has_kernels(index)]:
        return usable
    major, minor = torch.cuda.get_device_capability(0)
    raise CapmillError(
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}, of "
        f"compute capability {major}.{minor}. For a card older than the build, {_OLDER_CUDA_HINT}; "
        f"for a newer one, upgrade PyTorch. {_CPU_HINT}"
    )


def _get_cuda_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f" ({str(error).partition('. ')[0].strip()})"
    return ""


def _has_kernels(index: int) -> bool:
    """Binary code (sm) runs on later minor compute capabilities, and PTX (compute) on any later."""
    capability = torch.cuda.get_device_capability(index)
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not architectures or any(  # ROCm builds use other architecture names
        (int(major), int(minor)) <= capability
        and (form == "compute" or int(major) == capability[0])
        for form, major, minor in architectures
    )


@contextmanager
def acquire_device(name: str, is_shared: bool = False) -> Iterator[torch.device]:
    """Yield the job's device. A GPU is locked against this user's other capmill jobs.

    A job with `is_shared` locks only one of the card's slots.
    """
    device = select_device(name)
    if device.type != "cuda":
        yield device
        return
    enable_determinism()
    cards = {index: torch.cuda.get_device_properties(index) for index in _list_usable_gpus()}
    slots = {
        index: list_slot_names(str(card.uuid), card.total_memory) for index, card in cards.items()
    }
    options = list(slots.items())
    if is_shared:  # every card's first slot comes before any second one
        options = [
            (i, s[n : n + 1])
            for n in range(MAX_JOBS_PER_GPU)
            for i, s in slots.items()
            if n < len(s)
        ]
    with acquire_any_lock([names for _, names in options], LOCK_DIRECTORY) as choice:
        torch.cuda.set_device(index := options[choice][0])
        yield torch.device("cuda", index)


def enable_determinism() -> None:
    """Select deterministic CUDA kernels, process-wide."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False  # TF32 has a 10-bit mantissa


def use_deterministic_attention(device: torch.device) -> AbstractContextManager[object]:
    """Select the math kernel on CUDA, where fused attention has nondeterministic gradients."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext()


def use_decoding_attention(device: torch.device) -> AbstractContextManager[object]:
    """Exclude cuDNN on CUDA. It builds a plan for each new shape, and decoding keeps changing it."""
    kernels = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()


def get_device_cache_bytes(device: torch.device) -> float:
    """Return the bytes for caching data: 0 on a CPU. Jobs that share a GPU take half in all."""
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    return free_bytes / 2 / MAX_JOBS_PER_GPU


def get_batch_multiplier(device: torch.device) -> int:
    """Return the multiplier of the CPU batch size: 2 for a GPU with 8 GB, and 32 for 80 GB."""
    if device.type != "cuda":
        return 1
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    return max(
        factor for factor in (1, 2, 4, 8, 16, 32) if factor == 1 or 2.5 * factor <= gigabytes
    )


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and has_avx512_bfloat16()
    )


def select_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        return "bfloat16" if has_bfloat16(device) else "float32"
    return name


def adapt_precision(stated: str, device: torch.device) -> str:
    """Return `stated`, or the nearest precision that `device` supports."""
    if stated == "float32" or (stated == "int8" and device.type == "cpu"):
        return stated
    return select_precision("auto", device)


def get_float_dtype(precision: str) -> torch.dtype:
    """Return the dtype of the activations, and of the weights that are not quantised."""
    return torch.float32 if precision == "int8" else getattr(torch, precision)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


@contextmanager
def use_thread_count(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory() -> None:
    """Return free heap pages to the kernel, which bounds fragmentation in a long run."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def retain_freed_memory() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed tensor memory is reused.

    Page faults otherwise take a third of the CPU time. This is process-wide, so only capmill's
    entry points call it.
    """
    if libc := _load_glibc():
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)
        libc.mallopt(top_pad, 64 << 20)
