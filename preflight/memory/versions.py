"""From which version each library does something that changes memory. Each row names where its source shows it."""

from typing import Literal

from preflight.facts.workload import Workload

CHANGES: dict[str, tuple[Literal["transformers", "torch", "accelerate"], tuple[int, ...]]] = {
    "Trainer uses torch's AdamW": ("transformers", (4, 32)),  # training_args.py, default_optim
    "Trainer uses accelerate": ("transformers", (4, 30)),  # trainer.py; before, save_model calls a bare state_dict()
    "FSDP can load on one rank": ("transformers", (4, 32)),  # modeling_utils.py, is_fsdp_enabled
    "attention is SDPA": ("transformers", (4, 36)),  # modeling_utils.py, _check_and_enable_sdpa
    ".bin files are mapped": ("transformers", (4, 37)),  # modeling_utils.py, load_state_dict
    "tensors are assigned": ("transformers", (4, 43)),  # check_support_param_buffer_assignment
    "16-bit logits outlive their copy": ("transformers", (4, 46)),  # loss/loss_utils.py, ForCausalLMLoss
    "labels are shifted, not logits": ("transformers", (4, 49)),  # the same
    "loading is always lean": ("transformers", (4, 51)),  # modeling_utils.py, from_pretrained
    "layers checkpoint themselves": ("transformers", (4, 52)),  # modeling_layers.py, GradientCheckpointingLayer
    "Trainer fuses AdamW": ("transformers", (4, 55)),  # training_args.py, default_optim
    "dtype is auto": ("transformers", (5, 0)),  # modeling_utils.py, from_pretrained
    "every FSDP rank reads the weights": ("transformers", (5, 0)),  # core_model_loading.py
    "experts are stacked": ("transformers", (5, 0)),  # models/mixtral, MixtralExperts
    "saved shards are 50 GB": ("transformers", (5, 0)),  # modeling_utils.py, save_pretrained
    # modeling_utils.py, _move_missing_keys_from_meta_to_device
    "other FSDP ranks fill zeros": ("transformers", (5, 6)),
    "other FSDP ranks stay empty": ("transformers", (5, 23)),  # the same
    "Trainer uses FSDP 2": ("transformers", (5, 10)),  # training_args.py, _process_fsdp_args
    "FSDP gets fp32 masters": ("accelerate", (0, 30)),  # accelerator.py, prepare_model
    "zero_grad frees": ("torch", (2, 0)),  # optim/optimizer.py, the default of set_to_none
    "AdamW is foreach": ("torch", (2, 0)),  # optim/adamw.py
    "foreach AdamW needs one copy": ("torch", (2, 1)),  # optim/adamw.py, _multi_tensor_adamw; two before
    "Trainer may fuse AdamW": ("torch", (2, 8)),  # transformers' training_args.py, default_optim
}


def since(workload: Workload, change: str) -> bool:
    """Whether the job has this change. A library that is not installed is taken to be current."""
    library, first = CHANGES[change]
    version = getattr(workload, library)
    return version is None or version >= first
