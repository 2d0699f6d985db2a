"""The flags of accelerate launch [accelerate commands/launch.py, 0.16 to 1.16]."""

from preflight.job.launchers.flags import Flag, Grammar, flags
from preflight.knowledge import versions

DEEPSPEED_FLAGS = [
    *flags(int, "zero_stage", "gradient_accumulation_steps"),
    Flag("gradient_clipping", float),
    *flags(str, "offload_optimizer_device", "offload_param_device"),
    *flags(str, "offload_optimizer_nvme_path", "offload_param_nvme_path"),
    *flags(str, "zero3_init_flag", "zero3_save_16bit_model"),
    *flags(str, "deepspeed_config_file", "deepspeed_hostfile", "deepspeed_moe_layer_cls_names"),
    *flags(str, "deepspeed_exclusion_filter", "deepspeed_inclusion_filter", "deepspeed_multinode_launcher"),
]
FSDP_KEYS = (
    "version",
    "offload_params",
    "min_num_params",
    "sharding_strategy",
    "reshard_after_forward",
    "auto_wrap_policy",
    "backward_prefetch",
    "backward_prefetch_policy",
    "transformer_layer_cls_to_wrap",
    "state_dict_type",
    "forward_prefetch",
    "use_orig_params",
    "cpu_ram_efficient_loading",
    "sync_module_states",
    "activation_checkpointing",
    "activation_checkpointing_offload",
)
PARALLELISM_KEYS = (
    "dp_replicate_size",
    "dp_shard_size",
    "tp_size",
    "cp_size",
    "cp_backend",
    "cp_comm_strategy",
    "sp_size",
    "sp_backend",
    "sp_seq_length",
    "sp_seq_length_is_variable",
    "sp_attn_implementation",
)
GRAMMAR = Grammar(
    tool="accelerate launch",
    newer_than_read=versions.ACCELERATE_IS_NEWER_THAN_READ,
    source="accelerate/commands/launch.py",
    abbreviations=False,
    open_prefixes=("megatron_lm_", "fp8_", "dynamo_", "aws_", "mpirun_"),
    flags=[
        *flags(None, "cpu", "multi_gpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm"),
        *flags(None, "use_parallelism_config", "same_network", "no_python", "debug", "enable_cpu_affinity"),
        *flags(None, "downcast_bf16", "ipex", "ipex_enabled", "use_xpu", "fp16", "use_mps_device", "mps", "use_tp"),
        *flags(None, "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"),
        *flags(None, "tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval"),
        Flag("module", None, alias="-m"),
        Flag("quiet", None, alias="-q"),
        *flags(int, "num_processes", "num_machines", "machine_rank", "main_process_port"),
        *flags(int, "num_cpu_threads_per_process", "max_restarts"),
        Flag("monitor_interval", float),
        Flag("mixed_precision", ("no", "fp16", "bf16", "fp8")),
        Flag("tee", alias="-t"),
        *flags(str, "config_file", "gpu_ids", "main_process_ip", "rdzv_backend", "rdzv_conf"),
        *flags(str, "log_dir", "role", "vm", "env", "main_training_function", "tp_size"),
        *(Flag(f"fsdp_{key}") for key in FSDP_KEYS),
        *(Flag(f"parallelism_config_{key}") for key in PARALLELISM_KEYS),
        *DEEPSPEED_FLAGS,
    ],
)
