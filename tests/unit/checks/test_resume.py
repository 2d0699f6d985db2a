import os

import pytest

from tests.support.inputs import Folder, archive, loud
from tests.support.storage import write_shard

ZERO = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def code(resume, arguments=""):
    return f"""\
model = AutoModelForCausalLM.from_pretrained("m")
Trainer(model, TrainingArguments(output_dir="out", {arguments})).train(resume_from_checkpoint={resume})
"""


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    for step in (2, 10):
        folder.write(f"out/checkpoint-{step}/trainer_state.json", '{\n  "log_history": [\n    {\n    }\n  ]\n}\n')
        for name in ("optimizer.pt", "scheduler.pt"):
            folder.write(f"out/checkpoint-{step}/{name}", archive())
        write_shard(tmp_path / f"out/checkpoint-{step}/model.safetensors", {"w": ("F32", [9])})
    return folder


@pytest.mark.parametrize("resume", ["'out/checkpoint-2'", "True", "None", "False"])
def test_a_whole_checkpoint(folder, resume):
    assert loud(folder.of_script("resume", code(resume))) == []


@pytest.mark.parametrize(
    ("path", "detail"), [("out/checkpoint-500", "does not exist"), ("out", "is no whole checkpoint")]
)
def test_the_newest_is_offered(folder, path, detail):
    found = folder.of_script("resume", code(repr(path)))
    assert loud(found) == [f"fail: {path} {detail}"]
    assert 'resume_from_checkpoint="out/checkpoint-10"  # train.py:8' in found[0].fix


@pytest.mark.parametrize("name", ["trainer_state.json", "optimizer.pt", "scheduler.pt", "model.safetensors"])
def test_a_file_that_is_cut_short(folder, name):
    path = folder.folder / "out/checkpoint-10" / name
    path.write_bytes(path.read_bytes()[: -7 if name.endswith(".json") else -40])
    (finding,) = folder.of_script("resume", code("True"))
    assert loud([finding]) == ["fail: out/checkpoint-10 is no whole checkpoint"]
    assert finding.cause.startswith(name)
    assert finding.data["newest_whole"] == "out/checkpoint-2"


def test_a_lost_optimizer_warns_unless_none_is_saved(folder):
    (folder.folder / "out/checkpoint-10/optimizer.pt").unlink()
    assert loud(folder.of_script("resume", code("True"))) == [
        "warn: out/checkpoint-10 lacks optimizer.pt or scheduler.pt"
    ]
    assert loud(folder.of_script("resume", code("True", "save_only_model=True"))) == []


def test_the_flag_takes_true_for_a_path(folder):
    script = "from transformers import HfArgumentParser\n"
    script += "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()\n"
    script += "Trainer(None, args).train(args.resume_from_checkpoint)"
    found = folder.of_script("resume", script, line="--output_dir out --resume_from_checkpoint True")
    assert loud(found) == ["fail: True does not exist"]
    assert found[0].fix.endswith("--resume_from_checkpoint out/checkpoint-10")


def test_a_first_run(tmp_path):
    folder = Folder(tmp_path)
    assert loud(folder.of_script("resume", code("True"))) == ["fail: out holds no checkpoint to resume from"]
    assert loud(folder.of_script("resume", code("True if os.listdir('out') else None"))) == []
    assert loud(folder.of_script("resume", code("'old' if os.path.isdir('old') else None"))) == []
    assert loud(folder.of_script("resume", code("None", "resume_from_checkpoint='never-handed-on'"))) == []


def test_zero_needs_its_ranks_and_its_stage(folder):
    def judge(stage, ranks):
        folder.write("ds.json", f'{{"zero_optimization": {{"stage": {stage}}}}}')
        script = code("'out/checkpoint-2'", "deepspeed='ds.json'")
        return loud(folder.of_script("resume", script, nproc_per_node=ranks))

    assert judge(2, 2) == ["fail: out/checkpoint-2 holds no state of DeepSpeed's"]
    folder.write("out/checkpoint-2/latest", "global_step2")
    for name in (ZERO.format(0), ZERO.format(1), "global_step2/mp_rank_00_model_states.pt"):
        folder.write(f"out/checkpoint-2/{name}", archive())
    assert judge(2, 2) == []
    assert judge(2, 4) == ["fail: out/checkpoint-2 holds the state of 2 ranks, and the job has 4"]
    assert judge(3, 2) == ["fail: out/checkpoint-2 is of ZeRO-1 or 2, and the job of ZeRO-3"]

    for rank in (2, 3):
        folder.write(f"out/checkpoint-2/{ZERO.format(rank)}", archive())
    assert judge(2, 2) == ["fail: out/checkpoint-2 holds the state of 4 ranks, and the job has 2"]
    for rank in (2, 3):  # left by an earlier run with more ranks
        os.utime(folder.folder / "out/checkpoint-2" / ZERO.format(rank), (0, 0))
    assert judge(2, 2) == []


def test_fsdps_checkpoint_needs_fsdp(folder):
    folder.write("out/checkpoint-2/pytorch_model_fsdp.bin", archive())
    assert loud(folder.of_script("resume", code("'out/checkpoint-2'"))) == [
        "fail: out/checkpoint-2 was written under FSDP"
    ]
    assert loud(folder.of_script("resume", code("'out/checkpoint-2'", "fsdp='full_shard'"))) == []


def test_llama_factory_resumes_by_itself(folder):
    (folder.folder / "out/checkpoint-10/trainer_state.json").unlink()
    command = "llamafactory-cli train --do_train --finetuning_type full --output_dir out"
    assert loud(folder.of_framework("resume", command)) == ["fail: out/checkpoint-10 is no whole checkpoint"]
    assert loud(folder.of_framework("resume", command + " --overwrite_output_dir")) == []


@pytest.mark.parametrize("given", ["bool(args.resume_from_checkpoint)", "args.resume_from_checkpoint is not None"])
def test_a_flag_that_only_says_whether_to_resume(folder, given):
    script = "from transformers import HfArgumentParser\n"
    script += "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()\n"
    script += f"Trainer(None, args).train({given})"
    assert loud(folder.of_script("resume", script, line="--output_dir out --resume_from_checkpoint yes")) == []


def test_a_trl_that_does_not_resume(folder):
    command = "trl sft --model_name_or_path m --resume_from_checkpoint gone"
    assert loud(folder.of_framework("resume", command)) == ["fail: gone does not exist"]
    folder.install("trl/scripts/sft.py", "trainer.train()")
    assert loud(folder.of_framework("resume", command)) == []
    (problem,) = folder.recipe.problems
    assert (problem.summary, problem.certain) == ("the installed trl sft ignores resume_from_checkpoint", False)


def test_the_rank_counts_only_for_a_new_lora_adapter(folder):
    checkpoint = folder.folder / "out/checkpoint-10"
    (checkpoint / "model.safetensors").rename(checkpoint / "adapter_model.safetensors")
    folder.write(checkpoint / "adapter_config.json", '{"peft_type": "LORA", "r": 4}')
    command = "llamafactory-cli train --do_train --model_name_or_path m --output_dir out --lora_rank 8"
    assert loud(folder.of_framework("resume", command)) == ["warn: out/checkpoint-10 has LoRA's rank 4, and the job 8"]
    assert loud(folder.of_framework("resume", f"{command} --adapter_name_or_path out/checkpoint-10")) == []
    folder.write(checkpoint / "adapter_config.json", '{"peft_type": "OFT", "r": 0}')
    assert loud(folder.of_framework("resume", f"{command} --finetuning_type oft")) == []


def test_a_saved_adapter_is_no_checkpoint(folder):
    folder.write("adapter/adapter_config.json", '{"r": 8}')
    write_shard(folder.folder / "adapter/adapter_model.safetensors", {"w": ("F32", [9])})
    (finding,) = folder.of_script("resume", code("'adapter'"))
    assert loud([finding]) == ["fail: adapter is a saved adapter, not a checkpoint"]
    assert "is_trainable=True" in finding.fix
    assert 'resume_from_checkpoint="out/checkpoint-10"' in finding.fix


LOADS_STATE = "from accelerate import Accelerator\naccelerator = Accelerator()\n{}accelerator.load_state('step_10')"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("random_states_0.pkl", b"PK\3\4", []),
        ("optimizer.bin", b"PK\3\4", ["fail: step_10 is no whole checkpoint"]),
        ("scheduler.bin", b"", ["fail: step_10 is no whole checkpoint"]),
        ("optimizer.bin", None, ["warn: step_10 holds no optimizer.bin"]),
    ],
)
def test_what_accelerate_saved(folder, name, content, expected):
    for step in (2, 10):
        for each in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
            folder.write(f"step_{step}/{each}", archive())
    (folder.folder / "step_10" / name).unlink()
    if content is not None:
        folder.write(f"step_10/{name}", content)
    found = folder.of_script("resume", LOADS_STATE.format(""))
    assert loud(found) == expected
    assert not expected or found[0].fix.endswith("\n  step_2")


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", ["fail: step_10 does not exist"]),
        ("if os.path.isdir('step_10'): ", []),
        ("accelerator.save_state('step_10')\n", []),
    ],
)
def test_a_state_that_is_not_there(folder, before, expected):
    assert loud(folder.of_script("resume", LOADS_STATE.format(before))) == expected


def test_accelerates_state_of_zero_needs_its_ranks(folder):
    folder.write("ds.json", '{"zero_optimization": {"stage": 2}}')
    for name in (ZERO.format(0), ZERO.format(1), "global_step2/mp_rank_00_model_states.pt"):
        folder.write("step_10/" + name.replace("global_step2", "pytorch_model"), archive())
    env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json"}
    assert loud(folder.of_script("resume", LOADS_STATE.format(""), env=env)) == []
    assert loud(folder.of_script("resume", LOADS_STATE.format(""), env=env, nproc_per_node=4)) == [
        "fail: step_10 holds the state of 2 ranks, and the job has 4"
    ]
