"""The Trainer's arguments, hand-written loops and data files."""

import pytest

from tests.support.edits import spelt
from tests.support.scripts import HEAD, LOAD, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_arguments_set_in_code_beat_flags_and_give_their_spelling(project):
    project.read(
        """
        import argparse
        from transformers import *
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--bs", type=int, default=3)
            args = parser.parse_args()
            model = AutoModelForCausalLM.from_pretrained("org/small")
            made = TrainingArguments("o", per_device_train_batch_size=args.bs, gradient_accumulation_steps=4, bf16=True)
            Trainer(model, made).train()
        if __name__ == "__main__":
            main()
        """,
        line="--bs 5 --fsdp full_shard",
    )
    assert [project.seen(name) for name in ("micro_batch", "precision", "strategy", "output_dir")] == [
        (5, True), ("bf16", True), ("ddp", True), ("o", True),
    ]  # fmt: skip
    assert spelt(project.training, "micro_batch", 7) == "--bs 7"
    assert spelt(project.training, "gradient_accumulation", 7) == "gradient_accumulation_steps=7  # train.py:9"


def test_subclassed_trainer(project):
    own = "class Mine(Trainer):\n def __init__(self, *a, extra, **k):\n  super().__init__(*a, **k)\n"
    project.read(HEAD, LOAD, own, "Mine(model=model, args=training, extra=1).train()", line="--fp16")
    assert (project.script.trainer, project.seen("precision")) == ("transformers.Trainer", ("fp16", True))


def test_hand_written_fsdp(project):
    loop = """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel as FSDP, MixedPrecision, ShardingStrategy
        torch.distributed.init_process_group("nccl")
        model = FSDP(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, cpu_offload=CPUOffload(offload_params=True),
                     mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
        torch.optim.SGD(model.parameters())
        torch.utils.data.DataLoader([], batch_size=7)
    """  # noqa: E501
    read = project.read(HEAD, LOAD, loop).training
    assert (read.strategy, read.fsdp.sharding, read.fsdp.wrapped, read.offload) == ("fsdp", "grad_op", False, "all")
    assert (read.precision, read.optimizer, read.micro_batch, project.script.backend) == ("bf16", "sgd", 7, "nccl")


@pytest.mark.parametrize(
    ("use", "certain"),
    [
        ("open(a.data_path)", True),
        ("open('d/' + a.data_path)", False),
        ("os.stat(a.data_path)\nopen(a.data_path)", False),
    ],
)
def test_a_data_file_is_certain_only_where_it_is_opened_as_named(project, use, certain):
    body = "import argparse, os\np = argparse.ArgumentParser()\np.add_argument('--data_path')\na = p.parse_args()\n"
    assert project.read(body, use, line="--data_path x.json").seen("data_files") == (("x.json",), certain)
