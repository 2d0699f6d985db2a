import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from preflight.facts.model import Model
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.training import Fsdp, Training
from preflight.probes.libraries import flash_attention_build, transformers_code


def model_of(**config):
    return Model(name="model", origin="config", config=config)


@pytest.mark.parametrize(
    ("config", "layers", "unknown", "absent"),
    [
        ({"model_type": "llama"}, ("LlamaDecoderLayer", "Embedding"), None, ()),
        ({"model_type": "gpt_neox"}, ("LlamaDecoderLayer",), None, ("LlamaDecoderLayer",)),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, ("LlamaDecoderLayer",), None, ()),
        ({"model_type": "tomorrow"}, ("TomorrowBlock",), "tomorrow", ()),
        ({"model_type": "tomorrow", "auto_map": {}}, (), None, ()),
        ({"model_type": ["llama"]}, (), None, ()),
    ],
)
def test_against_the_installed_transformers(config, layers, unknown, absent):
    metadata = Path(sysconfig.get_path("purelib"), "transformers.dist-info")
    packages = {"transformers": Package(version("transformers"), metadata)}
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11), packages=packages)
    code = transformers_code(python, Training(fsdp=Fsdp(layers=layers)), model_of(**config))
    assert (code.unknown_type, code.absent_layers) == (unknown, absent)


def test_a_real_extension_of_this_torch_resolves(tmp_path):
    torch = Torch(version=version("torch"), folder=Path(sysconfig.get_path("purelib"), "torch"))
    (tmp_path / "flash_attn_2_cuda.abi3.so").symlink_to(torch.folder / "lib/libtorch_python.so")
    own = tmp_path / "torch/lib"
    own.mkdir(parents=True)
    packages = {"flash-attn": Package("2.8.3", tmp_path / "flash_attn.dist-info")}
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11), packages=packages)

    def unresolved(cpu_library):
        for name, real in {"libc10.so": "libc10.so", "libtorch_cpu.so": cpu_library}.items():
            (own / name).unlink(missing_ok=True)
            (own / name).symlink_to(torch.folder / "lib" / real)
        beside = Torch(version=torch.version, folder=own.parent)
        return flash_attention_build(python, beside, Training(attention="flash"), None).unresolved

    assert unresolved("libc10.so")
    if "+cpu" in torch.version:  # a CUDA build's own extension needs its CUDA libraries too
        assert not unresolved("libtorch_cpu.so")
        (own / "libc10_hip.so").symlink_to(torch.folder / "lib/libtorch_cpu.so")  # where only ROCm's library has them
        assert not unresolved("libc10.so")
