"""Every framework that we read. To add one, write its reader beside this file and give it an entry in `FRAMEWORKS`."""

from typing import NamedTuple


class Framework(NamedTuple):
    """How to tell that a job is one framework's."""

    package: str  # what pip installs it with
    # Its console scripts and the modules that are the same under `python -m`, and any subcommands that train.
    commands: tuple[str, ...] = ()
    training_verbs: tuple[str, ...] = ()
    # What the ranks run: how the module's name, or the script's path with dots for slashes, ends.
    programs: tuple[str, ...] = ()
    # For a script whose name says nothing: all that it holds, and a pattern for its line where the file isn't here.
    script_marks: tuple[bytes, ...] = ()
    script_line: str = ""
    own_layout: bool = False  # it doesn't load the model with from_pretrained
    weights_file: str | None = None  # what it loads instead, where that has one name


TRL_TASKS = ("sft", "dpo", "grpo", "kto", "reward", "rloo")
OPENRLHF_TASKS = ("sft", "dpo", "rm", "kto", "kd", "prm", "ppo", "ppo_ray")

# By the name of the module that reads it. The first that matches a script counts.
FRAMEWORKS = {
    "llamafactory": Framework(
        package="llamafactory",
        commands=("llamafactory-cli", "lmf", "llamafactory.cli"),
        training_verbs=("train", "sft", "dpo", "rm"),
        programs=("llamafactory.launcher",),
        script_marks=(b"run_exp()",),
        script_line=r"\bsrc/train(_bash\.py|\.py \S+\.(ya?ml|json)\b)| --finetuning_type\b",
    ),
    "axolotl": Framework(
        package="axolotl",
        commands=("axolotl", "axolotl.cli.main"),
        training_verbs=("train",),
        programs=("axolotl.cli.train",),
    ),
    "trl": Framework(
        package="trl",
        commands=("trl", "trl.cli", "trl.cli.main"),
        training_verbs=TRL_TASKS,
        programs=tuple(f"trl.scripts.{task}" for task in TRL_TASKS),
    ),
    "swift": Framework(
        package="ms-swift",
        commands=("swift", "swift.cli.main", "megatron"),
        training_verbs=("sft", "pt", "rlhf"),
        programs=("swift.cli.sft", "swift.cli.pt", "swift.cli.rlhf"),
        script_marks=(b"swift", b"sft_main()"),
        script_line=r" --(tuner|train|sft)_type\b",
    ),
    "openrlhf": Framework(
        package="openrlhf",
        programs=tuple(f"openrlhf.cli.train_{task}" for task in OPENRLHF_TASKS),
        script_marks=(b"openrlhf", b"get_strategy(args)"),
        script_line=r" --micro_train_batch_size\b",
    ),
    "cookbook": Framework(
        package="llama-cookbook",
        programs=("llama_cookbook.finetuning", "llama_recipes.finetuning"),
        script_marks=(b"llama_", b"finetuning import main"),
        script_line=r" --(enable_fsdp|batch_size_training)\b",
    ),
    "torchtune": Framework(
        package="torchtune",
        commands=("tune", "torchtune._cli.tune"),
        training_verbs=("run",),
        script_marks=(b"torchtune", b"@config.parse"),
        script_line=r"_(distributed|single_device)\.py .*--config ",
        own_layout=True,
    ),
    "litgpt": Framework(
        package="litgpt",
        commands=("litgpt",),
        training_verbs=(
            "finetune",
            "finetune_lora",
            "finetune_full",
            "finetune_adapter",
            "finetune_adapter_v2",
            "pretrain",
        ),
        own_layout=True,
        weights_file="lit_model.pth",
    ),
    "verl": Framework(
        package="verl",
        commands=("verl.trainer.main_ppo",),
        programs=("verl.trainer.main_ppo", "verl.trainer.fsdp_sft_trainer", "verl.trainer.sft_trainer"),
    ),
}

FRAMEWORK_COMMANDS = {command: framework for framework in FRAMEWORKS.values() for command in framework.commands}
