"""From which version each package behaves differently. Each row names where its source shows it.

Ask a row about the job's Python, or about a version that you hold:

    if versions.ONE_NODE_PICKS_A_PORT.holds_for(python):  # a PythonEnv, or None
        ...
    if versions.NCCL_CONNECTS_LAZILY.holds_for(library.version):  # a Version, a text or a stored tuple, or None
        ...

There is one rule. A version that was not seen counts as the newest, so `holds_for` is true of it, and what rests on it
is never certain: a failure asks `surely_holds_for`. `not holds_for(...)` is always about a version that was seen.

In a message, write `row.since`.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

from packaging.version import Version

T = TypeVar("T")


class Environment(Protocol):
    """Whatever knows which packages are installed, as `PythonEnv` does."""

    def installed(self, name: str) -> Version | None: ...


Stored = tuple[int, ...]  # how facts keep a version in a snapshot, as in (2, 21, 5)
Subject = Environment | Version | Stored | str | None


@functools.lru_cache(maxsize=1024)
def release(version: Version | Stored | str | None) -> Version | None:
    """Return the release that a version belongs to, or None if it is no version. "2.12.0a0+git" is 2.12.0."""
    if version is None:
        return None
    if isinstance(version, tuple):
        version = spell(version)
    try:
        return Version(Version(str(version)).base_version)
    except ValueError:
        return None


def spell(numbers: Stored) -> str:
    """Write a stored version or a compute capability as people do: (2, 21, 5) is "2.21.5"."""
    return ".".join(str(number) for number in numbers)


def satisfies(version: Version | str, wanted: str) -> bool:
    """Say whether a version meets a requirement such as ">=0.20,<0.21". What can't be read is no reason to object."""
    from packaging.specifiers import SpecifierSet

    try:
        specifier = SpecifierSet(wanted)
        exact = Version(str(version))
    except ValueError:
        return True
    # A release candidate or a vendor's build counts as its release.
    return specifier.contains(exact, prereleases=True) or specifier.contains(exact.base_version)


def seen_version(package: str, subject: Subject) -> Version | None:
    """Return the package's release in an environment, or that of a version which is given as it is."""
    if subject is not None and hasattr(subject, "installed"):
        return subject.installed(package)
    return release(subject)


class Change(NamedTuple):
    """Something that a package does from one version on."""

    package: str  # a distribution, or one of "python", "driver", "cuda" and "nccl"
    since: str
    source: str

    @property
    def version(self) -> Version:
        return Version(self.since)

    def holds_for(self, subject: Subject) -> bool:
        """Say whether the job has this change. A version that was not seen counts as the newest."""
        version = seen_version(self.package, subject)
        return version is None or version >= self.version

    def surely_holds_for(self, subject: Subject) -> bool:
        """Say whether the job's version was seen, and has this change."""
        version = seen_version(self.package, subject)
        return version is not None and version >= self.version


def latest_value(table: Mapping[Change, T], subject: Subject, default: T) -> T:
    """Return the value of the last row that holds, in a table that runs from old to new."""
    value = default
    for change, candidate in table.items():
        if change.holds_for(subject):
            value = candidate
    return value


# Python. The job's may be older or newer than ours.

ARGPARSE_SKIPS_LATER_AMBIGUITY = Change("python", "3.12", "argparse.py, _parse_optional")
STDLIB_ADDED = {
    Change("python", "3.9", "the files of Lib/"): ("graphlib", "zoneinfo"),
    Change("python", "3.11", "sys.stdlib_module_names"): ("tomllib",),
}
STDLIB_REMOVED = {
    Change("python", "3.10", "sys.stdlib_module_names"): ("formatter", "parser", "symbol"),
    Change("python", "3.11", "sys.stdlib_module_names"): ("binhex",),
    Change("python", "3.12", "sys.stdlib_module_names"): ("asynchat", "asyncore", "distutils", "imp", "smtpd"),
    Change("python", "3.13", "sys.stdlib_module_names"): (
        "aifc", "audioop", "cgi", "cgitb", "chunk", "crypt", "imghdr", "lib2to3", "mailcap", "nis", "nntplib",
        "ossaudiodev", "pipes", "sndhdr", "spwd", "sunau", "telnetlib", "uu", "xdrlib",
    ),
}  # fmt: skip

# NVIDIA's driver, and CUDA

DRIVER_DENIES_RTX_40_P2P = Change("driver", "550.40.07", "accelerate, utils/environment.py")
DRIVER_EVICTS_FILE_CACHE = Change("driver", "570", "eth-cscs/cscs-docs, running/known-issues.md")
OLDEST_DRIVER = {11: "450.80.02", 12: "525.60.13", 13: "580"}  # by CUDA major [NVIDIA, CUDA Compatibility]
CUDA_HAS_CUMEM = Change("cuda", "12.0", "NCCL, misc/cudawrap.cc")
CUDA_HAS_HOST_CUMEM = Change("cuda", "12.2", "NCCL, misc/cudawrap.cc")
CUDA_PREFERS_HOST_CUMEM = Change("cuda", "12.6", "NCCL, misc/cudawrap.cc")
JETSONS_RUN_SERVER_CODE = Change("cuda", "13.2", "torch 2.14, torch.cuda.DEVICE_REQUIREMENT")

# NCCL

NCCL_HAS_PROXY_POOL = Change("nccl", "2.12", "include/proxy.h")
NCCL_CONNECTIONS_ARE_KNOWN = Change("nccl", "2.14", "transport/shm.cc")  # the oldest whose sizes were read
NCCL_RESERVES_SHM = Change("nccl", "2.19", "misc/shmutils.cc")  # before, a full /dev/shm is a SIGBUS
NCCL_ARM_BUFFER_IS_USUAL = Change("nccl", "2.19", "init.cc, computeBuffSizes")  # 1 MiB before
NCCL_CONNECTS_LAZILY = Change("nccl", "2.22", "init.cc, initTransportsRank")
NCCL_COMPARES_VERSIONS = Change("nccl", "2.23", "init.cc, initTransportsRank")
NCCL_READS_CONF_FILE_VARIABLE = Change("nccl", "2.23", "misc/param.cc, initEnv")
NCCL_HAS_HOST_MEMORY = Change("nccl", "2.23", "misc/cudawrap.cc")
NCCL_PREFERS_HOST_MEMORY = Change("nccl", "2.24", "misc/cudawrap.cc")
NCCL_HOST_MEMORY_FALLS_BACK = Change("nccl", "2.26.5", "misc/cudawrap.cc")
NCCL_SKIPS_DOWN_LINKS = Change("nccl", "2.28.3", "misc/socket.cc")  # it wants IFF_RUNNING, and takes virbr* last
NCCL_READS_HOME_VARIABLE = Change("nccl", "2.30", "misc/param.cc")
NCCL_READS_CRLF = Change("nccl", "2.30", "misc/param.cc")
NCCL_IS_NEWER_THAN_READ = Change("nccl", "2.31", "the first whose source was not read")
NCCL_POOL_BYTES = {  # sizeof(ncclProxyOpsPool) on x86-64; there is no pool before the first row
    NCCL_HAS_PROXY_POOL: 4_194_656,
    Change("nccl", "2.20", "include/proxy.h"): 5_767_520,
    Change("nccl", "2.21", "include/proxy.h"): 7_340_384,
    Change("nccl", "2.23", "include/proxy.h"): 10_486_112,
    Change("nccl", "2.24", "include/proxy.h"): 14_156_128,
    Change("nccl", "2.25", "include/proxy.h"): 31_850_880,
    Change("nccl", "2.26", "include/proxy.h"): 33_030_528,
    Change("nccl", "2.28", "include/proxy.h"): 34_210_176,
}

# torch

TORCH_FLAGS_TAKE_HYPHENS = Change("torch", "2.0", "distributed/run.py")  # and the ranks get --local-rank
ZERO_GRAD_FREES = Change("torch", "2.0", "optim/optimizer.py, the default of set_to_none")
ADAMW_IS_FOREACH = Change("torch", "2.0", "optim/adamw.py")
FOREACH_ADAMW_NEEDS_ONE_COPY = Change("torch", "2.1", "optim/adamw.py, _multi_tensor_adamw")  # two before
STANDALONE_PICKS_A_PORT = Change("torch", "2.1", "distributed/run.py")
TORCH_SDPA_IS_USABLE = Change("torch", "2.1.1", "transformers, is_torch_sdpa_available")
TORCH_EMULATES_BF16 = Change("torch", "2.3", "cuda/__init__.py, is_bf16_supported")
TRAINER_MAY_FUSE_ADAMW = Change("torch", "2.8", "transformers, training_args.py, default_optim")
ONE_NODE_PICKS_A_PORT = Change("torch", "2.12", "distributed/run.py")
BUILD_LOCKS_ARE_ADVISORY = Change("torch", "2.14", "utils/cpp_extension.py")  # the kernel drops them with their holder

# transformers

TRAINER_NEEDS_ACCELERATE = Change("transformers", "4.29", "training_args.py")
# From here it hands DeepSpeed's config to accelerate. Before, save_model calls a bare state_dict().
TRAINER_USES_ACCELERATE = Change("transformers", "4.30", "trainer.py")
TRAINER_USES_TORCH_ADAMW = Change("transformers", "4.32", "training_args.py, default_optim")
FSDP_CAN_LOAD_ON_ONE_RANK = Change("transformers", "4.32", "modeling_utils.py, is_fsdp_enabled")
ATTENTION_IS_SDPA = Change("transformers", "4.36", "modeling_utils.py, _check_and_enable_sdpa")
READS_HF_HUB_CACHE = Change("transformers", "4.36", "utils/hub.py")
BIN_FILES_ARE_MAPPED = Change("transformers", "4.37", "modeling_utils.py, load_state_dict")
TRAINER_SAVES_AT_THE_END = Change("transformers", "4.42", "trainer_callback.py, DefaultFlowCallback")
TENSORS_ARE_ASSIGNED = Change("transformers", "4.43", "modeling_utils.py, check_support_param_buffer_assignment")
TRAINER_HAS_LIGER = Change("transformers", "4.45", "training_args.py, use_liger_kernel")
HF_PARSER_TAKES_HYPHENS = Change("transformers", "4.46", "hf_argparser.py")
HALF_LOGITS_OUTLIVE_THEIR_COPY = Change("transformers", "4.46", "loss/loss_utils.py, ForCausalLMLoss")
LABELS_ARE_SHIFTED = Change("transformers", "4.49", "loss/loss_utils.py, ForCausalLMLoss")  # the logits before
LOADING_IS_ALWAYS_LEAN = Change("transformers", "4.51", "modeling_utils.py, from_pretrained")  # low_cpu_mem_usage
LAYERS_CHECKPOINT_THEMSELVES = Change("transformers", "4.52", "modeling_layers.py, GradientCheckpointingLayer")
TRAINER_UNWRAPS_COMPILED_MODELS = Change("transformers", "4.52", "trainer.py, _wrap_model")
TRAINER_FUSES_ADAMW = Change("transformers", "4.55", "training_args.py, default_optim")
RESUMING_NEEDS_THE_STATE = Change("transformers", "4.38", "trainer.py, train")  # the oldest that was seen to
NO_DEFAULT_CHAT_TEMPLATE = Change("transformers", "4.44", "tokenization_utils_base.py, get_chat_template")
DTYPE_IS_THE_KEYWORD = Change("transformers", "4.56", "modeling_utils.py, from_pretrained")  # torch_dtype before
DTYPE_IS_AUTO = Change("transformers", "5.0", "modeling_utils.py, from_pretrained")  # it is the checkpoint's
EVERY_FSDP_RANK_READS_THE_WEIGHTS = Change("transformers", "5.0", "core_model_loading.py")
ROBERTA_PADS_PAST_ITS_TABLE = Change("transformers", "5.0", "models/roberta, buffered_token_type_ids")
EXPERTS_ARE_STACKED = Change("transformers", "5.0", "models/mixtral, MixtralExperts")
SAVED_SHARDS_ARE_50_GB = Change("transformers", "5.0", "modeling_utils.py, save_pretrained")
IGNORES_OLD_CACHE_VARIABLES = Change("transformers", "5.0", "utils/hub.py")  # TRANSFORMERS_CACHE and PYTORCH_*_CACHE
REPORTS_TO_NONE = Change("transformers", "5.0", "training_args.py")  # before, to every tracker that is installed
BF16_ON_A_CPU_NEEDS_USE_CPU = Change("transformers", "5.0", "training_args.py")
OTHER_FSDP_RANKS_FILL_ZEROS = Change("transformers", "5.6", "modeling_utils.py, _move_missing_keys_from_meta_to_device")
TRAINER_USES_FSDP_2 = Change("transformers", "5.10", "training_args.py, _process_fsdp_args")
OTHER_FSDP_RANKS_STAY_EMPTY = Change(
    "transformers", "5.23", "modeling_utils.py, _move_missing_keys_from_meta_to_device"
)

# accelerate

FSDP_GETS_FP32_MASTERS = Change("accelerate", "0.30", "accelerator.py, prepare_model")
ACCELERATE_KNOWS_RTX_40 = Change("accelerate", "0.25", "utils/environment.py, check_cuda_p2p_ib_support")
ACCELERATE_ASKS_THE_DRIVER = Change("accelerate", "0.29", "utils/environment.py, check_cuda_p2p_ib_support")
UNWRAP_CAN_KEEP_COMPILE = Change("accelerate", "1.3", "accelerator.py, unwrap_model")
FLAGS_BEAT_SECTIONS = Change("accelerate", "1.5", "commands/launch.py, _validate_launch_command")
PORT_ZERO_PICKS = Change("accelerate", "1.7", "utils/launch.py, prepare_multi_gpu_env")
BUSY_PORT_MOVES = Change("accelerate", "1.8", "utils/launch.py, prepare_multi_gpu_env")

# DeepSpeed

DEEPSPEED_BUILDS_WITHOUT_CUDA = Change("deepspeed", "0.9.1", "op_builder/builder.py")  # where nvcc doesn't match
DEEPSPEED_CAN_SKIP_CUDA_CHECK = Change("deepspeed", "0.9.3", "op_builder/builder.py, DS_SKIP_CUDA_CHECK")
# `import deepspeed` may have torch count the GPUs, and keep that count.
DEEPSPEED_COUNTS_TOO_EARLY = Change("deepspeed", "0.10.0", "launcher/runner.py")
DEEPSPEED_INSISTS_ON_CUDA = Change("deepspeed", "0.12.4", "op_builder/builder.py")
DEEPSPEED_IMPORT_RUNS_NVCC = Change("deepspeed", "0.14.1", "git_version_info.py")
DEEPSPEED_HAS_NO_SSH = Change("deepspeed", "0.14.5", "launcher/runner.py")  # before, it is short for --no_ssh_check
DEEPSPEED_FP16_NEEDS_VOLTA = Change("deepspeed", "0.15", "accelerator/cuda_accelerator.py")
# Between these two, --include takes any slot, and a bare host selects nothing.
DEEPSPEED_TAKES_ANY_SLOT = Change("deepspeed", "0.15.2", "launcher/runner.py")
DEEPSPEED_CHECKS_SLOTS_AGAIN = Change("deepspeed", "0.19.6", "launcher/runner.py")
DEEPSPEED_IMPORT_NEEDS_NO_NVCC = Change("deepspeed", "0.19.5", "git_version_info.py")
DEEPSPEED_TAKES_ANY_CUDA_MINOR = Change("deepspeed", "0.19.6", "op_builder/builder.py")  # and CPU ops need no CUDA
DEEPSPEED_CUDA_12_MINORS = {  # those that may differ from torch's; none before the first row
    Change("deepspeed", "0.9.3", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1),
    Change("deepspeed", "0.12.1", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1, 2, 3),
    Change("deepspeed", "0.14.3", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1, 2, 3, 4, 5),
    Change("deepspeed", "0.15.3", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1, 2, 3, 4, 5, 6),
    Change("deepspeed", "0.16.4", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1, 2, 3, 4, 5, 6, 8),
    Change("deepspeed", "0.17.2", "op_builder/builder.py, cuda_minor_mismatch_ok"): (0, 1, 2, 3, 4, 5, 6, 8, 9),
}

# The launchers' flags. A flag that we lack is surely wrong only up to the last release whose parser was read.

TORCHRUN_FILTERS_RANKS = Change("torch", "2.3", "distributed/run.py")
TORCHRUN_LOGS_EVENTS = Change("torch", "2.8", "distributed/run.py")
TORCHRUN_BINDS_NUMA = Change("torch", "2.9", "distributed/run.py")
TORCHRUN_CHOOSES_SIGNALS = Change("torch", "2.10", "distributed/run.py")
TORCHRUN_TIMES_SHUTDOWN = Change("torch", "2.12", "distributed/run.py")
TORCHRUN_PREFIXES_LINES = Change("torch", "2.14", "distributed/run.py")
TORCHRUN_IS_NEWER_THAN_READ = Change("torch", "2.15", "the first whose distributed/run.py was not read")
DEEPSPEED_BINDS_CORES = Change("deepspeed", "0.9", "launcher/runner.py")
DEEPSPEED_TAKES_SSH_PORT = Change("deepspeed", "0.10.2", "launcher/runner.py")
DEEPSPEED_TAKES_VENV_SCRIPT = Change("deepspeed", "0.17.1", "launcher/runner.py")
DEEPSPEED_TAKES_LOG_LEVEL = Change("deepspeed", "0.17.6", "launcher/runner.py")
DEEPSPEED_RUNNER_IS_NEWER_THAN_READ = Change("deepspeed", "0.21", "the first whose launcher/runner.py was not read")
ACCELERATE_IS_NEWER_THAN_READ = Change("accelerate", "1.17", "the first whose commands/launch.py was not read")

# TRL

TRL_HAS_PRESETS = Change("trl", "0.18", "accelerate_configs/")  # and its command takes accelerate's flags
TRL_DEFAULTS_TO_BF16 = Change("trl", "0.19", "trainer/sft_config.py")
TRL_DEFAULTS_TO_CHECKPOINTING = Change("trl", "0.22", "trainer/sft_config.py")
TRL_LOADS_FP32 = Change("trl", "0.27", "trainer/utils.py")  # before, it leaves the dtype to transformers
TRL_DEFAULTS_TO_CHUNKED_LOSS = Change("trl", "1.7", "trainer/sft_config.py")
TRL_FUSES_LOSSES = Change("trl", "1.15", "trainer/utils.py, add_fused_lm_head")  # the logits are never held whole

# Frameworks, and other packages

LLAMAFACTORY_READS_NODE_RANK = Change("llamafactory", "0.9.1", "cli.py")
LLAMAFACTORY_HAS_LONGER_CUTOFF = Change("llamafactory", "0.9.1", "hparams/data_args.py")
LLAMAFACTORY_TAKES_OVERRIDES = Change("llamafactory", "0.9.3", "hparams/parser.py, read_args")
LLAMAFACTORY_LOADS_WITH_OMEGACONF = Change("llamafactory", "0.9.4", "hparams/parser.py, read_args")
SWIFT_HAS_FSDP_PRESET = Change("ms-swift", "4.0", "config/fsdp2.json")  # the oldest that was seen to
SWIFT_SAYS_TUNER_TYPE = Change("ms-swift", "4.0", "base_args.py")  # train_type before
TORCHTUNE_IS_STANDALONE = Change("torchtune", "0.5", "_cli/run.py")
# Before, its Trainer took one CPU unless told otherwise. pytorch-lightning has the same versions.
LIGHTNING_TAKES_ALL_DEVICES = Change("lightning", "2.0", "trainer/trainer.py")
HYDRA_HAS_NESTED_DEFAULTS = Change("hydra-core", "1.1", "_internal/defaults_list.py")
FLASH_ATTENTION_NEEDS_AMPERE = Change("flash-attn", "2.0", "csrc/flash_attn/flash_api.cpp")
DATASETS_TAKES_MIXED_TYPES = Change("datasets", "4.7", "packaged_modules/json/json.py, on_mixed_types")
PYARROW_REFUSES_NAN = Change("pyarrow", "27.0", "json.read_json, run on 26.0 and 27.0")
HUB_COMMAND_IS_HF = Change("huggingface-hub", "0.34", "its console scripts")  # huggingface-cli before
WANDB_SERVER_IS_COREWEAVE = Change("wandb", "0.31", "sdk/wandb_settings.py, base_url")
