"""What one node's ranks hold in host RAM. Pages mapped from a file are shared and give way, so they don't count."""

from preflight.facts.workload import Workload
from preflight.memory.setup import WIDTH, Setup, loaded_dtype, stored_dtype
from preflight.memory.states import base_weights, optimizer_bytes, shards
from preflight.memory.versions import since

OLD_SHARD = 10**10  # what save_pretrained wrote in the days of .bin files


def one_load(setup: Setup) -> float:
    """The peak of one call of from_pretrained."""
    workload, training, model = setup.workload, setup.training, setup.workload.model
    stored = setup.shape.parameters * WIDTH[stored_dtype(workload)]
    unmapped = model.format == "bin" and not since(workload, ".bin files are mapped")
    shard = max(model.shards, default=min(stored, OLD_SHARD)) * unmapped
    leanest = workload.described and not workload.on_cpu  # no option says how the job loads
    if leanest or setup.quantized or training.device_map or _built_partitioned(setup):  # tensors go on to the GPU
        return shard
    whole = setup.shape.parameters * setup.loaded
    lean = training.low_cpu_mem_usage or since(workload, "loading is always lean")
    if loaded_dtype(workload) == stored_dtype(workload) and (lean or since(workload, "tensors are assigned")):
        return whole * unmapped  # the model's tensors are the file's
    return whole + shard


def loaders(setup: Setup) -> int:
    """How many of the node's ranks read the weights."""
    workload, training = setup.workload, setup.training
    efficient = training.strategy == "fsdp" and training.fsdp.cpu_ram_efficient_loading
    alone = _built_partitioned(setup) or (efficient and not since(workload, "every FSDP rank reads the weights"))
    return 1 if alone else workload.ranks


def fills_zeros(workload: Workload) -> bool:
    """Whether the ranks that should stay empty each hold a whole model."""
    efficient = workload.training.strategy == "fsdp" and workload.training.fsdp.cpu_ram_efficient_loading
    affected = since(workload, "other FSDP ranks fill zeros") and not since(workload, "other FSDP ranks stay empty")
    return efficient and affected


def loading(setup: Setup) -> float:
    zeros = fills_zeros(setup.workload) and not setup.quantized
    whole = setup.shape.parameters * setup.loaded
    return max(one_load(setup) * loaders(setup), whole * (setup.workload.ranks - 1) * zeros)


def preparing(setup: Setup) -> float:
    """accelerate upcasts what FSDP 2 will train while it is still on the host [utils/fsdp_utils.py]."""
    training = setup.training
    if training.strategy != "fsdp" or training.fsdp.version != 2 or setup.master <= setup.loaded:
        return 0
    return setup.trainable * setup.master * (1 if training.fsdp.cpu_ram_efficient_loading else setup.workload.ranks)


def offloaded(setup: Setup) -> tuple[float, float]:
    """The node's share of the offloaded states, and of the buffers that carry them to and from the GPUs."""
    training = setup.training
    if training.offload == "none" or training.strategy == "ddp":
        return 0, 0
    share = setup.workload.ranks / shards(setup)
    trained = setup.trainable * share
    frozen = 0 if setup.full else base_weights(setup, setup.loaded if training.strategy == "fsdp" else setup.weight)[0]
    if training.strategy == "fsdp":
        # On the CPU it steps unit by unit.
        scratch = trained * setup.master * bool(setup.optimizer.scratch) / setup.shape.layers
        return frozen * share + trained * (2 * setup.master + optimizer_bytes(setup, setup.master)), scratch
    ratio = setup.zero_setting("offload_optimizer.ratio")
    states = trained * (4 + 4 + optimizer_bytes(setup, 4))  # the fp32 master copy and its gradient too
    if _on_nvme(setup, "offload_optimizer"):
        states = 0
    elif isinstance(ratio, float) and 0 <= ratio < 1:  # the rest stays on the GPU
        states *= ratio
    if training.offload == "all" and training.strategy == "zero3" and not _on_nvme(setup, "offload_param"):
        states += frozen * share + trained * setup.weight
    return states, trained * setup.weight


def gathered(setup: Setup) -> tuple[float, float]:
    """What rank 0 gathers for a save: the weights, and the optimizer's states."""
    training = setup.training
    if training.strategy == "fsdp":
        if training.fsdp.state_dict_type == "sharded":
            return 0, 0
        frozen = 0 if setup.full else base_weights(setup, setup.loaded)[0]
        with_optimizer = training.saves_checkpoints and not training.save_only_model
        states = setup.trainable * optimizer_bytes(setup, setup.master) * with_optimizer
        return setup.trainable * setup.master + frozen, states
    if training.strategy == "zero3":
        gathers = setup.zero_setting("stage3_gather_16bit_weights_on_model_save") is True
        return setup.shape.parameters * setup.weight * gathers, 0
    return 0, 0


def written(setup: Setup) -> float:
    """safetensors copies one whole file's tensors from the GPU before it writes them."""
    shard = 50e9 if since(setup.workload, "saved shards are 50 GB") else 5e9
    return 0 if setup.workload.on_cpu else min(setup.trainable * setup.master, shard)


def _built_partitioned(setup: Setup) -> bool:
    return bool(setup.training.deepspeed and setup.training.deepspeed.zero_init)


def _on_nvme(setup: Setup, section: str) -> bool:
    return bool(setup.zero_setting(f"{section}.device") == "nvme")
