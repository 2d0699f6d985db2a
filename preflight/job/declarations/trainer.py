"""The Trainer's rules across fields. Each holds only where the installed source is seen to raise its error."""

import re
from collections.abc import Iterator
from typing import Any

from preflight.core.edits import AnyEdit, SpelledEdit, TrainerArgument
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.arguments import number_or_text, truth
from preflight.job.declarations.classes import Declared, post_inits
from preflight.job.declarations.source import Installed

EVAL_STRATEGY = ("evaluation_strategy", "eval_strategy")  # the old name overrules the new
STRATEGIES = ("no", "steps", "epoch")
CHANGES_A_RULE = re.compile(r"self\.((eval|save|logging)_(strategy|steps)|load_best_model_at_end) = ")
AT_ONCE = "The Trainer's arguments refuse that, on every rank."


class TrainerArguments:
    """The values that TrainingArguments is built with. One that was not seen is None."""

    def __init__(self, handover: Handover, declared: Declared, checks: str) -> None:
        self.handover = handover
        self.declared = declared
        self.checks = checks  # the code that tests them
        given = [name for name in EVAL_STRATEGY if name in handover.settings and name in declared.names]
        newest = "eval_strategy" if "eval_strategy" in declared.names else "evaluation_strategy"
        self.eval_strategy_name = given[0] if given else newest

    def get(self, name: str) -> Any:
        if setting := self.handover.settings.get(name):
            if setting.certain:
                return number_or_text(setting.value)
            return None
        default = self.declared.fields[name].default() if self.keeps_default(name) else None
        if default:
            return default.value
        return None

    def keeps_default(self, name: str) -> bool:
        handover = self.handover
        # A name that is unknown may be this one, abbreviated or misspelt.
        all_seen = handover.complete and handover.settings.keys() <= self.declared.names | handover.others
        return all_seen and name in self.declared.fields.keys() - handover.settings.keys() - handover.others

    def edit(self, name: str, value: Any) -> AnyEdit:
        setting = self.handover.settings.get(name)
        if setting and setting.spelling:
            return SpelledEdit(name, value, setting.spelling)
        if self.handover.pattern:
            return SpelledEdit(name, value, self.handover.pattern.named(name))
        return TrainerArgument(name, value)

    def problem(self, summary: str, cause: str, advice: str, *edits: AnyEdit) -> Problem:
        return Problem(summary=summary, cause=f"{cause} {AT_ONCE}", fix=[advice, *edits], certain=self.handover.certain)


def broken_rules(installed: Installed, handover: Handover, declared: Declared) -> Iterator[Problem]:
    """Report what TrainingArguments.__post_init__ would refuse."""
    checks = _trainer_checks(installed, declared)
    if not checks or not handover.values_arrive:
        return
    arguments = TrainerArguments(handover, declared, checks)
    yield from _best_model(arguments)
    yield from _plateau(arguments)
    yield from _steps(arguments)


def evaluation_without_data(installed: Installed, script: Script, training: Training) -> Iterator[Problem]:
    if script.trainer_without_eval_data is None:
        return
    if "do_eval" in script.arguments and script.arguments["do_eval"].value is False:
        return  # a strategy turns it on, and the script may then choose its data by it
    name = next((name for name in EVAL_STRATEGY if name in script.arguments), "eval_strategy")
    strategy = training.argument(name)
    if strategy is None or not strategy.certain or strategy.value not in ("steps", "epoch"):
        return
    if name not in installed.code("transformers.training_args"):  # then the name itself is the fault
        return
    trainer = installed.code("transformers.trainer")
    if "evaluation requires an eval_dataset" not in trainer:
        return
    refuses_at_once = "didn't pass an `eval_dataset`" in trainer
    when = "once the model has loaded" if refuses_at_once else "at the first evaluation"
    yield Problem(
        summary=f"{name} is {strategy.value}, but the Trainer gets no eval_dataset",
        cause=f"The Trainer at {script.trainer_without_eval_data} would stop {when}.",
        fix=["Pass it an eval_dataset, or don't evaluate:", TrainerArgument(name, "no")],
        certain=refuses_at_once,
    )


def _trainer_checks(installed: Installed, declared: Declared) -> str:
    """Return the methods of transformers' TrainingArguments, if a subclass surely leaves the rules to them."""
    for lineage in declared.lineages:
        for body in post_inits(installed, lineage):
            if body.definition.module.name == "transformers.training_args":
                return body.definition.text
            if CHANGES_A_RULE.search(body.methods["__post_init__"]):
                break
    return ""


def _best_model(arguments: TrainerArguments) -> Iterator[Problem]:
    if not truth(arguments.get("load_best_model_at_end")):
        return
    name = arguments.eval_strategy_name
    evaluation, saving = arguments.get(name), arguments.get("save_strategy")
    if evaluation not in STRATEGIES or saving not in STRATEGIES:
        return
    if evaluation != saving and "requires the save and eval strategy to match" in arguments.checks:
        if evaluation == "no":
            advice, edit = "Evaluate, or do without:", arguments.edit("load_best_model_at_end", None)
        else:
            advice, edit = "Save when it evaluates:", arguments.edit("save_strategy", evaluation)
        summary = f"save_strategy is {saving}, but {name} is {evaluation}"
        yield arguments.problem(summary, "With load_best_model_at_end they must match.", advice, edit)
    elif evaluation == "steps" and "round multiple of the evaluation" in arguments.checks:
        save_steps, eval_steps = arguments.get("save_steps"), _eval_steps(arguments)
        if _is_count(save_steps) and _is_count(eval_steps) and save_steps % eval_steps:
            multiple = int(max(round(save_steps / eval_steps), 1) * eval_steps)
            yield arguments.problem(
                f"save_steps {save_steps:g} is no multiple of eval_steps {eval_steps:g}",
                "With load_best_model_at_end each save needs an evaluation.",
                "Use the nearest multiple:",
                arguments.edit("save_steps", multiple),
            )


def _plateau(arguments: TrainerArguments) -> Iterator[Problem]:
    scheduler = arguments.get("lr_scheduler_type")
    needs_metrics = f"lr_scheduler_type {scheduler} requires an eval strategy" in arguments.checks
    if needs_metrics and arguments.get(arguments.eval_strategy_name) == "no":
        yield arguments.problem(
            f"the scheduler {scheduler} gets no evaluation",
            f"It follows a metric, but {arguments.eval_strategy_name} is no.",
            "Evaluate, or use another scheduler:",
            arguments.edit("lr_scheduler_type", "linear"),
        )


def _steps(arguments: TrainerArguments) -> Iterator[Problem]:
    """Report an interval that is neither a whole number of steps nor a share of the run."""
    strategies = {"eval": arguments.eval_strategy_name, "save": "save_strategy", "logging": "logging_strategy"}
    for kind, strategy in strategies.items():
        name = f"{kind}_steps"
        steps = arguments.get(name)
        if arguments.get(strategy) != "steps" or not isinstance(steps, int | float):
            continue
        is_fraction = 1 < steps < 2**53 and steps != int(steps) and f"{name} must be an integer" in arguments.checks
        is_zero = steps == 0 and f"requires non-zero --{name}" in arguments.checks
        if is_fraction or is_zero:
            cause = "It must be a whole number of steps, or a share of the run below 1."
            edit = arguments.edit(name, max(round(steps), 1))
            yield arguments.problem(f"{name} can't be {steps:g}", cause, "Use a whole number:", edit)


def _eval_steps(arguments: TrainerArguments) -> Any:
    """Return the steps between evaluations, which are those between logs unless they are set."""
    if arguments.keeps_default("eval_steps"):
        return arguments.get("logging_steps")
    return arguments.get("eval_steps")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and 1 <= value < 2**53
