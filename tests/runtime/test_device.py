import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from capmill.runtime import cpu_flags, device
from capmill.runtime.device import select_device
from capmill.runtime.errors import CapmillError
from capmill.runtime.gpu_locks import acquire_any_lock

CUDA_13 = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]
V100, A40 = (7, 0), (8, 6)
GPU_JOB = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def configure_machine(monkeypatch):
    def configure(cards=(), build="13.0", old_driver=False, environment=(), kernels=CUDA_13):
        def init():
            raise RuntimeError("The NVIDIA driver on your system is too old. Please update it.")

        for name in (*device._JOB_VARIABLES, "CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in dict(environment).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(device, "glob", lambda _: ["/dev/nvidia0"] * len(cards))
        monkeypatch.setattr(torch.version, "cuda", build)
        for name, fake in {
            "init": init,
            "is_available": lambda: bool(cards and build and not old_driver),
            "device_count": lambda: len(cards),
            "get_arch_list": lambda: kernels,
            "get_device_capability": lambda index: cards[index],
            "get_device_name": lambda index: "Tesla V100",
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    return configure


@pytest.mark.parametrize(
    ("configuration", "device"),
    [
        ({}, "cpu"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": "0"}}, "cpu"),
        ({"cards": [A40], "build": None}, "cpu"),
        ({"cards": [A40], "old_driver": True, "environment": {"SLURM_JOB_ID": "7"}}, "cpu"),
        ({"cards": [A40], "old_driver": True, "environment": {"CUDA_VISIBLE_DEVICES": ""}}, "cpu"),
        ({"cards": [A40], "environment": GPU_JOB}, "cuda"),
        ({"cards": [(13, 0)]}, "cuda"),
        ({"cards": [V100], "build": "12.6", "kernels": ["sm_60", "sm_70", "sm_90a"]}, "cuda"),
        ({"cards": [V100, A40]}, "cuda:1"),
    ],
)
def test_auto_selects_a_usable_gpu_or_the_cpu(configure_machine, configuration, device):
    configure_machine(**configuration)
    assert str(select_device("auto")) == device


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ({"cards": [A40], "old_driver": True, "environment": GPU_JOB}, r"too old\).*older CUDA"),
        ({"cards": [A40], "old_driver": True}, "update the driver"),
        ({"cards": [A40], "build": None, "environment": GPU_JOB}, "Install a build for CUDA"),
        ({"cards": [V100]}, "no kernels for the Tesla V100, of compute capability 7.0.*12.6"),
    ],
)
def test_unusable_gpu_raises_with_a_remedy(configure_machine, configuration, message):
    configure_machine(**configuration)
    with pytest.raises(CapmillError, match=f"{message}.*device: cpu"):
        select_device("auto")
    assert select_device("cpu").type == "cpu"


def test_locks_are_exclusive_and_released_on_kill(tmp_path):
    script = (
        "import pathlib, sys; from capmill.runtime.gpu_locks import acquire_any_lock\n"
        "with acquire_any_lock([['a'], ['b']], pathlib.Path(sys.argv[1])) as i: print(i, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert int(other.stdout.readline()) == 0
        with acquire_any_lock([["a"], ["b"]], tmp_path) as second:
            other.kill()
            with acquire_any_lock([["a"], ["b"]], tmp_path) as third:
                assert (second, third) == (1, 0)


def test_jobs_with_private_temporary_directories_get_different_gpus(
    configure_machine, monkeypatch, tmp_path
):
    configure_machine(cards=[A40, A40])
    cards = [SimpleNamespace(uuid=uuid.uuid4(), total_memory=48e9) for _ in range(2)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(device, "enable_determinism", lambda: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "first job"))
    with device.acquire_device("cuda") as first:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "second job"))
        with device.acquire_device("cuda") as second:
            assert (first.index, second.index) == (0, 1)
    with ExitStack() as jobs:
        shared = [jobs.enter_context(device.acquire_device("cuda", True)) for _ in range(8)]
        assert [card.index for card in shared] == [0, 1] * 4
    with device.acquire_device("cuda", True), device.acquire_device("cuda") as exclusive:
        assert exclusive.index == 1
        with device.acquire_device("cuda", True) as beside:
            assert beside.index == 0


@pytest.mark.parametrize(
    ("capability", "flags", "expected"),
    [("AVX512", "avx512_bf16 fma", True), ("AVX512", "fma", False), ("AVX2", "avx512_bf16", False)],
)
def test_bfloat16_requires_the_cpu_flag_and_avx512_kernels(
    monkeypatch, tmp_path, capability, flags, expected
):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: avx512f {flags}\n")
    monkeypatch.setattr(cpu_flags, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert device.has_bfloat16(torch.device("cpu")) == expected
