"""Compares deepspeed-config with the real transformers, accelerate and DeepSpeed on generated configs.

    python -m tools.compare_deepspeed [CASES]

The real classes run in the order in which a job calls them. Only the number of ranks is made up, so no GPU is needed.
"""

import json
import logging
import random
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

from preflight.core.findings import Status
from preflight_checks.deepspeed_config import config_is_consistent
from tests.support.scripts import TRAINER, Project

BY_HAND = "import deepspeed\ndeepspeed.initialize(model=None, config='ds.json')"
CHOICES = {
    "train_batch_size": [None, "auto", "auto", 4, 8, 12],
    "train_micro_batch_size_per_gpu": [None, "auto", "auto", "auto", 1, 2],
    "gradient_accumulation_steps": [None, "auto", "auto", 1, 2],
    "zero_optimization": [*[{"stage": stage} for stage in (0, 1, 2, 3)] * 4, None],
    "gradient_clipping": [None, None, "auto", 1.0, 1, 0.5],
    "bf16": [None, None, *({"enabled": value} for value in ("auto", "auto", "auto", True, False))],
    "fp16": [None, None, None, *({"enabled": value} for value in ("auto", "auto", False, True))],
    "optimizer": [None] * 6 + [{"type": "AdamW", "params": each} for each in ({"lr": 2e-5}, {"betas": [0.9, 0.999]})],
    "scheduler": [None] * 9 + [{"type": "WarmupLR", "params": {"warmup_num_steps": steps}} for steps in ("auto", 1, 5)],
}
FLAGS = {
    "per_device_train_batch_size": [1, 2],
    "gradient_accumulation_steps": [None, 2],
    "bf16": [None, True],
    "learning_rate": [None, 2e-5],
    "max_grad_norm": [None, None, 0.5],
    "warmup_steps": [None, 5],
}


def really_starts(path, flags, ranks):
    """`flags` is None for a script that calls DeepSpeed itself."""
    from accelerate.utils import DeepSpeedPlugin
    from deepspeed.runtime import config as runtime
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    ranks_of = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: ranks)
    with mock.patch.object(TrainingArguments, "world_size", ranks), mock.patch.object(runtime, "dist", ranks_of):
        arguments = TrainingArguments(use_cpu=True, **flags) if flags is not None else None
        try:
            config = str(path)
            if arguments:
                filled = HfTrainerDeepSpeedConfig(config)
                filled.trainer_config_process(arguments)
                DeepSpeedPlugin(hf_ds_config=filled)
                filled.trainer_config_finalize(arguments, None, 100)
                config = filled.config
            runtime.DeepSpeedConfig(config)
        except (ValueError, AssertionError, TypeError):
            return False
        finally:
            unset_hf_deepspeed_config()
    return True


def compare(cases, folder):
    """How many jobs really start, and the cases where we say otherwise."""
    chance, project = random.Random(0), Project(folder, transformers="5.27.1")
    started, wrong = 0, []
    for _ in range(cases):
        config, flags = ({k: v for k in t if (v := chance.choice(t[k])) is not None} for t in (CHOICES, FLAGS))
        ranks, by_trainer = chance.choice([1, 2, 4]), chance.random() < 0.75
        if not by_trainer and chance.random() < 0.8:
            config = {key: value for key, value in config.items() if "auto" not in str(value)}
        project.write("ds.json", json.dumps(config))
        line = "--deepspeed ds.json " + " ".join(f"--{name} {value}" for name, value in flags.items())
        project.read(TRAINER if by_trainer else BY_HAND, line=line * by_trainer, nproc_per_node=ranks)
        ours = [each.status for each in project.judge(config_is_consistent)]
        starts = really_starts(project.folder / "ds.json", flags if by_trainer else None, ranks)
        started += starts
        if (starts and ours) or (not starts and Status.FAIL not in ours):
            wrong.append((starts, config, flags if by_trainer else None, ranks))
    return started, wrong


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    cases = int(sys.argv[1]) if sys.argv[1:] else 3000
    with tempfile.TemporaryDirectory() as folder:
        started, wrong = compare(cases, folder)
    print(*wrong[:20], f"{cases} cases, {started} start; we differ on {len(wrong)}", sep="\n")
    sys.exit(bool(wrong))
