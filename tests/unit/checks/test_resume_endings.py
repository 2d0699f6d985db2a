"""Compares the verdicts with how real jobs ended. The checkpoints are rebuilt from their listings."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from tests.support.inputs import Folder, archive, loud
from tests.support.storage import write_shard


def table(name):
    text = (Path(__file__).parents[2] / "data/checkpoints" / name).read_text()
    return [line for line in text.splitlines() if not line.startswith("#")]


LISTINGS = {line.split()[0]: line.split()[1:] for line in table("listings.txt")}
ENDINGS = table("endings.txt")
VERDICTS = {"resumes": {"pass"}, "differs": {"warn"}, "stops": {"warn", "fail"}}
OTHERWISE = {
    # The job asks to keep no optimizer.
    "differs plain-only-model plain-only-model 2": {"pass"},
    # accelerate 1.16 leaves these unread, and so loses the optimizer's state. 1.1 stops.
    "resumes fsdp1-sharded fsdp1-sharded 2 cut=optimizer_0/__0_0.distcp": {"warn"},
    "resumes fsdp1-sharded fsdp1-sharded 2 cut=optimizer_0/__1_0.distcp": {"warn"},
    "resumes fsdp1-sharded fsdp1-sharded 2 rm=optimizer_0/__0_0.distcp": {"warn"},
    # Misses, where only the pickles or torch's own state would tell.
    "stops zero2 zero2-scheduler 2": {"pass"},
    "stops zero2 zero2 1 rm=*/*rank_1_*": {"pass"},
    "stops fsdp1-full-lora fsdp1-full-lora 1": {"pass"},
}


def rebuild(path, setup):
    for name in LISTINGS[setup]:
        file = path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            write_shard(file, {"w": ("F32", [99])})
        elif name.endswith(".json"):
            file.write_text(json.dumps({"r": rank_of(setup), "other": "x" * 20}, indent=2))
        elif name.endswith(".metadata"):
            file.write_bytes(pickle.dumps({"files": ["__0_0.distcp", "__1_0.distcp"], "version": 10**40}))
        elif name.endswith(".distcp"):
            file.write_bytes(archive() * 3)
        else:
            file.write_bytes(b"global_step2" if name == "latest" else archive())


def rank_of(setup):
    return 8 if "lora8" in setup else 4


def spoil(path, damage):
    how, pattern = damage.split("=")
    for file in path.glob(pattern):
        if how == "cut":
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        elif file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink()


def script_of(setup):
    arguments = {"output_dir": "out", "save_only_model": "only-model" in setup}
    if setup.startswith("zero"):
        config = {"zero_optimization": {"stage": int(setup[4])}}
        if setup.endswith(("optimizer", "scheduler")):
            config["optimizer"] = {"type": "AdamW"}
        if setup.endswith("scheduler"):
            config["scheduler"] = {"type": "WarmupLR"}
        arguments["deepspeed"] = config
    if setup.startswith("fsdp"):
        kind = f"{setup.split('-')[1].upper()}_STATE_DICT"
        arguments |= {"fsdp": "full_shard", "fsdp_config": {"version": int(setup[4]), "state_dict_type": kind}}
    code = 'model = AutoModelForCausalLM.from_pretrained("m")\n'
    if "lora" in setup:
        code += f"model = get_peft_model(model, LoraConfig(r={rank_of(setup)}))\n"
    return code + f'Trainer(model, TrainingArguments(**{arguments})).train("out/checkpoint-2")'


@pytest.mark.parametrize("setup", LISTINGS)
def test_the_verdicts_agree_with_real_endings(tmp_path, setup):
    folder = Folder(tmp_path, transformers="5.27.1", accelerate="1.16.0")
    checkpoint = tmp_path / "out/checkpoint-2"
    wrong = []
    for line in ENDINGS:
        ending, written, job, ranks, *damages = line.split()
        if written != setup:
            continue
        rebuild(checkpoint, written)
        for damage in damages:
            spoil(checkpoint, damage)
        found = loud(folder.of_script("resume", script_of(job), nproc_per_node=int(ranks)))
        verdict = found[0][:4] if found else "pass"
        if verdict not in OTHERWISE.get(line, VERDICTS[ending]):
            wrong.append((line, found))
    assert not wrong, wrong
