"""Accelerators that NVML doesn't show. We can tell that one is there, and nothing more about it."""

from preflight.facts.gpus import Gpus
from preflight.facts.python import PythonEnv, Torch

AMD, JETSON = "AMD GPUs", "Jetson GPUs"
DEVICE_FILES = {  # patterns under /dev
    "kfd": AMD,
    "davinci[0-9]*": "Ascend NPUs",
    "hl[0-9]*": "Gaudi HPUs",
    "neuron[0-9]*": "Neuron devices",
    "cambricon_dev[0-9]*": "Cambricon MLUs",
    "mtgpu*": "Moore Threads GPUs",
    "accel[0-9]*": "TPUs",
    "accel/accel[0-9]*": "compute accelerators",
    "nvhost-gpu": JETSON,
    "nvgpu": JETSON,
}
PLUGINS = {  # packages that give torch another kind of device; Neuron's also installs XLA's
    "torch-npu": "Ascend NPUs",
    "habana-torch-plugin": "Gaudi HPUs",
    "torch-neuronx": "Neuron devices",
    "torch-mlu": "Cambricon MLUs",
    "torch-musa": "Moore Threads GPUs",
    "torch-xla": "XLA devices",
    "torch-directml": "DirectML devices",
}


def other_accelerator(python: PythonEnv | None, torch: Torch | None, gpus: Gpus | None) -> str | None:
    """Name what a job under this Python would train on, where that is neither the CPU nor a GPU that we read."""
    if torch is None:
        return gpus.other if gpus else None
    if torch.hip:
        return AMD
    if "xpu" in torch.version:
        return "Intel GPUs"
    has_nvidia_gpus = gpus is None or bool(gpus.devices)  # a driver that doesn't answer is there all the same
    if torch.cuda and has_nvidia_gpus:
        return None
    if torch.cuda and gpus and gpus.other == JETSON:
        return JETSON
    for package, name in PLUGINS.items():
        if python and package in python.packages:
            return name
    return None
