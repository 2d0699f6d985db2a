"""Which GPUs a job sees, and what is read about them."""

import os
import sys
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from preflight.facts.cuda import TorchKernels
from preflight.facts.gpus import Gpu, Gpus
from tests.support import rig

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"]
FOUR = Gpus(devices=tuple(Gpu(index=index, name="A100", uuid=uuid) for index, uuid in enumerate(UUIDS)))
ENTRIES = ["0", "1", "2", "3", "9", "-1", "+2", " 1", "3 ", "01", "1gpu2", "0 1", "", "all", '"0', "0.5"]
ENTRIES += [*UUIDS, "GPU-a", "GPU-b", "GPU-", "GPU-zz", " GPU-cc44"]


def visible(gpus, value, **more):
    return [gpu.index for gpu in gpus.visible({"CUDA_VISIBLE_DEVICES": value, **more})]


@pytest.fixture(scope="module")
def cuda():
    return pytest.importorskip("torch.cuda")


@settings(derandomize=True, max_examples=600, deadline=None)
@given(entries=st.lists(st.sampled_from(ENTRIES), max_size=5))
def test_visible_devices_agree_with_torch(cuda, entries):
    value = ",".join(entries)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=value):
        parsed = cuda._parse_visible_devices()
        with mock.patch.multiple(cuda, _raw_device_count_nvml=lambda: 4, _raw_device_uuid_nvml=lambda: UUIDS):
            number = cuda._device_count_nvml()
    # torch minds a repeat even past the end of the list, where we take the favourable reading.
    assume(parsed or not {"9", "GPU-a", "GPU-", "GPU-zz"} & set(entries))
    ordinals = cuda._transform_uuid_to_ordinals(parsed, UUIDS) if value.startswith("GPU-") else parsed
    assert visible(FOUR, value) == ordinals[:number]


def test_mixed_models_come_fastest_first_unless_told_otherwise():
    mixed = Gpus(devices=(Gpu(index=0, name="T400", capability=(7, 5)), Gpu(index=1, name="H100", capability=(9, 0))))
    assert visible(mixed, "0") == [1]
    assert not mixed.order_known({})
    assert visible(mixed, "0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0]


def test_a_mig_instance_has_its_own_memory():
    split = Gpus(devices=(Gpu(index=0, uuid="GPU-aa", mig=True, instances=(("MIG-1", 10, 9), ("MIG-2", 40, 39))),))
    assert [gpu.total for gpu in split.visible({"CUDA_VISIBLE_DEVICES": "MIG-2"})] == [40]
    assert [gpu.total for gpu in split.visible({"CUDA_VISIBLE_DEVICES": "MIG-GPU-aa/1/0"})] == [None]
    assert visible(split, "MIG-3") == []


def test_a_lost_gpu_may_be_the_uuid_that_is_asked_for():
    gpus = Gpus(devices=(FOUR.devices[0], Gpu(index=1, error="GPU is lost", lost=True)))
    assert visible(gpus, "GPU-aa11,GPU-bb33") == [0, 1]


def test_native_code_agrees_with_torch(cuda):
    if not hasattr(cuda, "DEVICE_REQUIREMENT"):
        pytest.skip("this torch has no table of compatible devices yet")
    codes = set(cuda.DEVICE_REQUIREMENT) - {101}  # renamed 110 in CUDA 13
    for code in codes:
        for device in codes:
            ours = TorchKernels((f"sm_{code}",)).native(divmod(device, 10), cuda=(13, 0))  # the table of a CPU build
            assert ours == (device in cuda.DEVICE_REQUIREMENT[code]), (code, device)


def test_a_jetson_runs_server_code_from_cuda_13_2():
    kernels = TorchKernels(("sm_80",))
    assert (kernels.native((8, 7), (13, 0)), kernels.native((8, 7), (13, 2))) == (False, True)


def test_code_for_one_architecture_only():
    kernels = TorchKernels(("sm_100a", "compute_90a", "compute_120"))
    assert kernels.native((10, 0))
    assert not kernels.native((10, 3))
    assert not kernels.compilable((10, 3))
    assert kernels.compilable((13, 0))


def on_machine(code, **changes):
    if reason := rig.obstacle():
        pytest.skip(reason)
    scenario = rig.resolve({"like": "workstation", "models": {}, "files": {"probe.py": code}, **changes})
    done = rig.enter(scenario, f"{sys.executable} probe.py", capture_output=True, timeout=rig.PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


SAMPLE = """
import os, queue, psutil
from preflight.probes.gpus import sampling_memory
samples = queue.Queue()
with sampling_memory(os.environ, lambda *sample: samples.put(sample), 0.01):
    print([samples.get(timeout=60)[:2] for _ in range({})])
print(psutil.Process().children())
"""


def test_memory_is_sampled_again_and_again():
    output = on_machine(SAMPLE.format(3), processes=[{"kind": "foreign", "gpu": 1, "holds": "1GiB"}])
    assert output == f"[(0, {2**22}), (1, {2**30 + 2**22}), (0, {2**22})]\n[]\n"


def test_sampling_a_hung_driver_ends_and_leaves_no_child():
    assert on_machine(SAMPLE.format(0), nvml_hangs=True) == "[]\n[]\n"


READ = """
import preflight.inspection, preflight.facts.gpus
gpus = preflight.inspection.prepare().engine.get(preflight.facts.gpus.Gpus)
print([(gpu.unified, gpu.total) for gpu in gpus.devices])
"""


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"gpus": ["1xGB10"]}, "[(True, None)]"),
        ({"gpus": []}, "[]"),
        ({"nvml_error": 9, "setup": "rm /dev/nvidia*; mount -t tmpfs none /sys/bus"}, "[]"),
    ],
    ids=["unified-memory", "no-driver", "login-node-with-the-library"],
)
def test_machines_without_gpu_memory(changes, expected):
    assert on_machine(READ, **changes).strip() == expected
