"""What one node's ranks hold in host RAM. Pages mapped from a file are shared and give way, so they don't count."""

from typing import NamedTuple

from preflight.facts.workload import Workload
from preflight.knowledge import versions
from preflight.memory.setup import FP32, WIDTH, Setup, loaded_dtype, stored_dtype
from preflight.memory.states import frozen_weights, optimizer_bytes, shards

# The largest file that save_pretrained writes: in the days of .bin files, then of safetensors, and now.
BIN_SHARD, SMALL_SHARD, LARGE_SHARD = 10e9, 5e9, 50e9


class Offloaded(NamedTuple):
    """A node's share of what is offloaded, in bytes."""

    states: float = 0
    buffers: float = 0  # that carry them to and from the GPUs


class Gathered(NamedTuple):
    """What rank 0 gathers for a save, in bytes."""

    weights: float = 0
    optimizer: float = 0


def one_load(setup: Setup) -> float:
    """Count the peak of one call of from_pretrained."""
    workload, model = setup.workload, setup.workload.model
    mapped = model.format != "bin" or versions.BIN_FILES_ARE_MAPPED.holds_for(workload)
    shard: float = 0
    if not mapped:
        stored = setup.shape.parameters * WIDTH[stored_dtype(workload)]
        shard = max(model.shards, default=min(stored, BIN_SHARD))
    if _loads_onto_the_gpu(setup):
        return shard
    whole = setup.shape.parameters * setup.loaded
    if not _keeps_the_files_tensors(workload):
        return whole + shard
    if mapped:
        return 0
    return whole


def loaders(setup: Setup) -> int:
    """Count the node's ranks that read the weights."""
    workload = setup.workload
    if _built_partitioned(setup):
        return 1
    if _asks_one_rank_to_load(workload) and not versions.EVERY_FSDP_RANK_READS_THE_WEIGHTS.holds_for(workload):
        return 1
    return workload.ranks


def fills_zeros(workload: Workload) -> bool:
    """Tell whether the ranks that should stay empty each hold a whole model."""
    if not _asks_one_rank_to_load(workload):
        return False
    return versions.OTHER_FSDP_RANKS_FILL_ZEROS.holds_for(
        workload
    ) and not versions.OTHER_FSDP_RANKS_STAY_EMPTY.holds_for(workload)


def loading(setup: Setup) -> float:
    """Count the peak while all the node's ranks load."""
    read = one_load(setup) * loaders(setup)
    if not fills_zeros(setup.workload) or setup.quantized:
        return read
    zeros = setup.shape.parameters * setup.loaded * (setup.workload.ranks - 1)
    return max(read, zeros)


def preparing(setup: Setup) -> float:
    """Count accelerate's upcast of what FSDP 2 will train, made while it is on the host [utils/fsdp_utils.py]."""
    training = setup.training
    uses_fsdp_2 = training.strategy == "fsdp" and training.fsdp.version == 2
    if not uses_fsdp_2 or setup.master <= setup.loaded:
        return 0
    upcast = setup.trainable * setup.master
    if training.fsdp.cpu_ram_efficient_loading:
        return upcast
    return upcast * setup.workload.ranks


def offloaded(setup: Setup) -> Offloaded:
    """Count what the node holds for its GPUs during training."""
    training = setup.training
    if training.offload == "none" or training.strategy == "ddp":
        return Offloaded()
    share = setup.workload.ranks / shards(setup)
    if training.strategy == "fsdp":
        return _offloaded_by_fsdp(setup, share)
    return _offloaded_by_zero(setup, share)


def gathered(setup: Setup) -> Gathered:
    """Count what rank 0 gathers for a save."""
    training = setup.training
    if training.strategy == "fsdp" and training.fsdp.state_dict_type != "sharded":
        weights = setup.trainable * setup.master + frozen_weights(setup, setup.loaded)
        if training.save_only_model or not training.saves_checkpoints:
            return Gathered(weights)
        return Gathered(weights, setup.trainable * optimizer_bytes(setup, setup.master))
    if training.strategy == "zero3" and setup.zero_setting("stage3_gather_16bit_weights_on_model_save") is True:
        return Gathered(setup.shape.parameters * setup.weight)
    return Gathered()


def written(setup: Setup) -> float:
    """Count one whole file's tensors, which safetensors copies from the GPU before it writes them."""
    if setup.workload.on_cpu:
        return 0
    shard = LARGE_SHARD if versions.SAVED_SHARDS_ARE_50_GB.holds_for(setup.workload) else SMALL_SHARD
    return min(setup.trainable * setup.master, shard)


def _loads_onto_the_gpu(setup: Setup) -> bool:
    """Tell whether each tensor goes on to the GPU as it is read."""
    workload = setup.workload
    if workload.described and not workload.on_cpu:  # no option says how the job loads, so it is the leanest way
        return True
    return setup.quantized or bool(setup.training.device_map) or _built_partitioned(setup)


def _keeps_the_files_tensors(workload: Workload) -> bool:
    """Tell whether the model takes the tensors that were read as its own, rather than copy them."""
    if loaded_dtype(workload) != stored_dtype(workload):
        return False
    lean = workload.training.low_cpu_mem_usage or versions.LOADING_IS_ALWAYS_LEAN.holds_for(workload)
    return lean or versions.TENSORS_ARE_ASSIGNED.holds_for(workload)


def _asks_one_rank_to_load(workload: Workload) -> bool:
    return workload.training.strategy == "fsdp" and workload.training.fsdp.cpu_ram_efficient_loading


def _built_partitioned(setup: Setup) -> bool:
    deepspeed = setup.training.deepspeed
    return deepspeed is not None and deepspeed.zero_init


def _offloaded_by_fsdp(setup: Setup, share: float) -> Offloaded:
    trained = setup.trainable * share
    per_parameter = 2 * setup.master + optimizer_bytes(setup, setup.master)  # with the weight and its gradient
    states = frozen_weights(setup, setup.loaded) * share + trained * per_parameter
    if not setup.optimizer.scratch:
        return Offloaded(states)
    return Offloaded(states, trained * setup.master / setup.shape.layers)  # on the CPU it steps unit by unit


def _offloaded_by_zero(setup: Setup, share: float) -> Offloaded:
    training = setup.training
    trained = setup.trainable * share
    states = trained * (2 * FP32 + optimizer_bytes(setup, FP32))  # the fp32 master copy and its gradient too
    ratio = setup.zero_setting("offload_optimizer.ratio")
    if _on_nvme(setup, "offload_optimizer"):
        states = 0
    elif isinstance(ratio, float) and 0 <= ratio < 1:  # the rest stays on the GPU
        states *= ratio
    offloads_weights = training.offload == "all" and training.strategy == "zero3"
    if offloads_weights and not _on_nvme(setup, "offload_param"):
        states += frozen_weights(setup, setup.weight) * share + trained * setup.weight
    return Offloaded(states, trained * setup.weight)


def _on_nvme(setup: Setup, section: str) -> bool:
    return bool(setup.zero_setting(f"{section}.device") == "nvme")
