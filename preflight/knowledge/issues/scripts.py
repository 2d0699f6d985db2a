"""Scripts that contradict their launch."""

from preflight.core.edits import Edit
from preflight.knowledge.issues.row import KnownIssue

ISSUES = (
    KnownIssue(
        id="several-models-in-one-prepare",
        check="deepspeed-config",
        source="accelerate, accelerator.py, prepare",
        confirmed=True,
        features=("prepares_several_models", "config_filled_by_accelerate"),
        error=r"can't use same `Accelerator\(\)` instance with multiple models when using DeepSpeed",
        fatal=True,
        fault="job",
        summary="{where} prepares several models under DeepSpeed",
        cause="A DeepSpeed engine holds one model, so accelerate would stop with an AssertionError.",
        fix=(
            "Launch with a config that has no DeepSpeed, or give each model an Accelerator and a plugin of its own:",
            "  accelerate config default --config_file plain.yaml",
            "  accelerate launch --config_file plain.yaml ...",
        ),
    ),
    KnownIssue(
        id="one-device-for-every-rank",
        check="gpu-count",
        source="NCCL, init.cc, initTransportsRank",
        confirmed=True,
        features=("one_device_for_every_rank", "nccl"),
        error=r"Duplicate GPU detected",
        error_is_common=True,
        fault="job",
        summary="every rank would take the same GPU",
        detail="The script picks no GPU by its rank before {where}.",
        cause='NCCL would stop with "Duplicate GPU detected".',
        fix=(
            'Pick the GPU first, and then name it only as "cuda", with no number and no device_ids:',
            '  torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        ),
    ),
    KnownIssue(
        id="quantised-model-on-one-device",
        check="gpu-count",
        source="accelerate, accelerator.py, prepare_model",
        confirmed=True,
        features=("quantizes_on_one_device", "accelerate"),
        error=r"loaded in 8-bit (or 4-bit )?precision on a different device",
        fault="job",
        summary="{where} loads every rank's model onto one GPU",
        cause="accelerate refuses to train a quantised model that was loaded on another GPU than the rank's.",
        fix=("Give each rank its own:", Edit("device_map", "device")),
    ),
)
