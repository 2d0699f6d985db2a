"""Compiled packages that were built for another torch or CUDA, and kernels that don't serve the GPU."""

from preflight.core.edits import AccelerateKey, TrainerArgument
from preflight.knowledge.issues.row import Found, Install, KnownIssue

# Issues that come about in several ways. Each way is a row below, which adds its own conditions.
OTHER_TORCH = KnownIssue(
    id="torchvision-of-another-torch",
    check="packages",
    source="torchvision, its pin of torch",
    confirmed=True,
    versions={"torchvision": "<0.30", "torch": ">=2"},
    features=("torchvision_of_another_torch", "torchvision"),
    error=r"operator torchvision::nms does not exist",
    summary="torchvision {torchvision} was built for another torch than {torch}",
    cause='Its import may stop with "operator torchvision::nms does not exist". transformers imports it by itself.',
    fix=(
        "Take the one for this torch:",
        Install("torchvision", Found("matching", ""), (Found("same_torch", "torch"),)),
    ),
)
FROM_TORCHS_INDEX = (
    "--force-reinstall",
    "--no-deps",
    "--index-url",
    Found("index", default="https://download.pytorch.org/whl/cu128"),
)
OTHER_CUDA = KnownIssue(
    id="torchvision-of-another-cuda",
    check="packages",
    source="torchvision, extension.py, _check_cuda_version",
    confirmed=True,
    features=("torchvision_of_another_cuda", "torchvision"),
    error=r"PyTorch and torchvision were compiled with different CUDA",
    summary="torchvision is for CUDA {built_for}, and torch for {torch_cuda}",
    cause="Its import would stop, since the two must be built for the same major version of CUDA.",
    fix=(
        "Take it from the index of torch's CUDA:",
        Install("torchvision", Found("same_release", ""), FROM_TORCHS_INDEX),
    ),
)
NO_BINARY = KnownIssue(
    id="bitsandbytes-without-cuda-12.8",
    check="packages",
    source="bitsandbytes, .github/workflows/python-package.yml",
    confirmed=True,
    versions={"bitsandbytes": "<0.45.3", "torch-cuda": "==12.8"},
    features=("bitsandbytes",),
    unless=("bitsandbytes_library_is_chosen",),
    error=r"libbitsandbytes_cuda128\.so",
    summary="bitsandbytes {bitsandbytes} has no kernels for CUDA {torch-cuda}",
    cause="Unless you built it yourself, it finds no library for torch's CUDA, and its first call would fail.",
    fix=("Upgrade it:", Install("bitsandbytes", ">=0.48")),
)

ISSUES = (
    OTHER_TORCH,
    OTHER_TORCH._replace(
        id="torchaudio-of-another-torch",
        source="torchaudio, its pin of torch, which 2.11 dropped",
        versions={"torchaudio": "<2.11", "torch": ">=2"},
        features=("torchaudio_of_another_torch", "torchaudio"),
        error=r"libtorchaudio\S*\.so: undefined symbol",
        summary="torchaudio {torchaudio} was built for another torch than {torch}",
        cause='Its import may stop with "undefined symbol".',
        fix=(
            "Take the one for this torch:",
            Install("torchaudio", Found("matching", ""), (Found("same_torch", "torch"),)),
        ),
    ),
    OTHER_CUDA,
    OTHER_CUDA._replace(
        id="torchaudio-of-another-cuda",
        source="torchaudio, _extension/utils.py, _check_cuda_version",
        features=("torchaudio_of_another_cuda", "torchaudio"),
        error=r"PyTorch and TorchAudio were compiled with different CUDA",
        summary="torchaudio is for CUDA {built_for}, and torch for {torch_cuda}",
        fix=(
            "Take it from the index of torch's CUDA:",
            Install("torchaudio", Found("same_release", ""), FROM_TORCHS_INDEX),
        ),
    ),
    KnownIssue(
        id="torchao-needs-torch-2.6",
        check="packages",
        source="torchao, quantization/quant_primitives.py; transformers, modeling_utils.py",
        confirmed=True,
        versions={"torchao": ">=0.13", "torch": "<2.6", "transformers": ">=4.51,<5"},
        features=("transformers_model",),
        error=r"module 'torch' has no attribute 'int1'",
        summary="torchao {torchao} can't be imported with torch {torch}",
        cause="It uses torch.int1, which came with 2.6. transformers imports torchao wherever it is installed.",
        fix=("Take the last that does without:", Install("torchao", "==0.12.0")),
    ),
    NO_BINARY,
    NO_BINARY._replace(
        id="bitsandbytes-without-cuda-12.9",
        versions={"bitsandbytes": "<0.46.1", "torch-cuda": "==12.9"},
        error=r"libbitsandbytes_cuda129\.so",
    ),
    NO_BINARY._replace(
        id="bitsandbytes-without-cuda-13",
        versions={"bitsandbytes": "<0.48", "torch-cuda": ">=13"},
        error=r"libbitsandbytes_cuda13\d\.so",
        fix=("Upgrade it:", Install("bitsandbytes", ">=0.50")),
    ),
    KnownIssue(
        id="bitsandbytes-imports-triton-ops",
        check="packages",
        source="bitsandbytes, triton/int8_matmul_mixed_dequantize.py; Triton, its list of files",
        confirmed=True,
        versions={"bitsandbytes": "<0.45.1", "triton": ">=3.2"},
        features=("bitsandbytes",),
        error=r"No module named 'triton\.ops'",
        summary="bitsandbytes {bitsandbytes} can't be imported with Triton {triton}",
        cause="It imports triton.ops, which Triton dropped in 3.2.",
        fix=("Upgrade it:", Install("bitsandbytes", ">=0.48")),
    ),
    KnownIssue(
        id="grouped-gemm-before-ampere",
        check="precision",
        source="Megatron-LM, training/arguments.py, validate_args, as its copies have it",
        confirmed=False,
        gpus=range(80),
        features=("grouped_gemm",),
        error=r"Unsupported compute capability for GroupedGEMM kernels",
        fault="job",
        summary="grouped GEMM doesn't run on the {gpu}",
        cause="Megatron-LM refuses moe_grouped_gemm below compute capability 8.0.",
        fix=("Run the experts one by one:", TrainerArgument("moe_grouped_gemm", False)),
    ),
    KnownIssue(
        id="fp8-before-ada",
        check="precision",
        source="accelerate, state.py and utils/environment.py, check_cuda_fp8_capability",
        confirmed=True,
        gpus=range(80, 89),
        features=("fp8",),
        error="",
        fault="job",
        summary="fp8 doesn't run on the {gpu}",
        cause="It needs compute capability 8.9. Below that, accelerate trains in fp16 instead.",
        fix=("Use bf16, which doesn't overflow:", AccelerateKey("mixed_precision", "bf16")),
    ),
)
