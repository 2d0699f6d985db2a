"""The columns that TRL's trainers read [0.12 to 1.20: `_prepare_dataset` in trainer/*_trainer.py]."""

from preflight.facts.inputs import Columns

PAIRS = ("chosen", "rejected")
# Rows that are tokenised already, or have pictures, take other ways through the trainer.
SFT_ALTERNATIVES = (
    ("messages",),
    ("prompt", "completion"),
    ("conversations",),
    ("input_ids",),
    ("image",),
    ("images",),
)
CHOICES: dict[str, tuple[tuple[str, ...], ...]] = {
    "dpo": (PAIRS, ("chosen_input_ids",), ("chosen_ids",)),
    "orpo": (PAIRS,),
    "cpo": (PAIRS,),
    "reward": (PAIRS, ("chosen_input_ids",), ("input_ids_chosen",), ("chosen_ids",)),
    "kto": (("completion", "label"), PAIRS),
    "grpo": (("prompt",),),
    "rloo": (("prompt",), ("input_ids",)),
}


def trl_columns(task: str, text_field: str, *, all_rows: bool = True) -> tuple[Columns, ...]:
    """Return what the trainer of a task, such as "dpo", needs. `all_rows` says that none is filtered out before."""
    reader = "RewardTrainer" if task == "reward" else f"{task.upper()}Trainer"
    if task == "sft":
        choices = ((text_field,), *SFT_ALTERNATIVES)
        return (Columns(reader, choices, in_every_row=all_rows, argument="dataset_text_field"),)
    if task in CHOICES:
        return (Columns(reader, CHOICES[task], in_every_row=all_rows),)
    return ()
