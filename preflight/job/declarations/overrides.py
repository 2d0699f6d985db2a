"""Compares the methods of a script's own Trainer with the calls that the installed Trainer makes of them."""

import ast
import re
from collections.abc import Iterator

from preflight.facts.command import Problem
from preflight.facts.script import Script
from preflight.job.declarations.source import Installed, parse, statement_at

LOOP = ("train", "_inner_training_loop", "_run_epoch")
AFTER_A_STEP = (*LOOP, "_maybe_log_save_evaluate")
# Each method that training reaches, with the methods on the way to it.
CALLERS = {
    "get_batch_samples": LOOP,
    "training_step": LOOP,
    "compute_loss": (*LOOP, "training_step"),
    "_maybe_log_save_evaluate": LOOP,
    "log": AFTER_A_STEP,
    "_save_checkpoint": AFTER_A_STEP,
    "_get_train_sampler": (*LOOP, "get_train_dataloader", "_get_dataloader"),
}
AT_EVERY_STEP = ("get_batch_samples", "training_step", "compute_loss")
# The trainers that leave the loop, the step and the loader to transformers.
STOCK = ("transformers.Trainer", "transformers.Seq2SeqTrainer", "trl.SFTTrainer", "trl.DPOTrainer")


def stale_overrides(installed: Installed, script: Script) -> Iterator[Problem]:
    """Report each method that can't take the arguments which the installed Trainer gives it."""
    if script.trainer not in STOCK or not script.imported:  # which is empty where a library patches the Trainer
        return
    code = installed.code("transformers.trainer")
    for name, callers in CALLERS.items():
        if name not in script.trainer_methods or script.trainer_methods.keys() & callers:
            continue
        own = parse(f"def {name}({script.trainer_methods[name]}): ...")
        stock = _method(code, name)
        if not isinstance(own, ast.FunctionDef) or stock is None:
            continue
        refusals = [_refusal(own.args, call) for call in _calls(code, name, callers)]
        refusal = next(filter(None, refusals), None)
        always_refused = all(refusals)  # the Trainer may choose among several calls, by the model
        if refusal:
            yield Problem(
                summary=f"the script's {name} doesn't fit the installed Trainer",
                cause=f"Each rank would stop with a TypeError: {refusal}.",
                fix=f"Give it the Trainer's parameters:\n  def {name}({_without_types(stock.args)}):",
                certain=name in AT_EVERY_STEP and always_refused and not script.may_shadow_libraries,
            )


def _method(code: str, name: str) -> ast.FunctionDef | None:
    start = re.search(rf"\n    def {name}\(", code)
    if start is None:
        return None
    node = parse(statement_at(code, start.start() + 1, "    "))
    return node if isinstance(node, ast.FunctionDef) else None


def _calls(code: str, name: str, callers: tuple[str, ...]) -> Iterator[ast.Call]:
    """Yield the calls of a method. The sampler's is handed on as `sampler_fn`."""
    targets = [f"self.{name}"]
    if f"sampler_fn=self.{name}" in code:
        targets.append("sampler_fn")
    for caller in callers:
        method = _method(code, caller)
        if method is None:
            continue
        for node in ast.walk(method):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in targets:
                yield node


def _refusal(parameters: ast.arguments, call: ast.Call) -> str | None:
    """Say why a method with these parameters refuses the call, or return None if it takes it."""
    keywords = [keyword.arg for keyword in call.keywords]
    if None in keywords or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    given = len(call.args) + 1  # with self
    if given > len(positional) and not parameters.vararg:
        return f"it has no place for {ast.unparse(call.args[-1])}"
    by_name = [*positional[given:], *(each.arg for each in parameters.kwonlyargs)]
    unknown = [name for name in keywords if name not in by_name]
    if unknown and not parameters.kwarg:
        return f"it takes no keyword {unknown[0]}"
    required = positional[given : len(positional) - len(parameters.defaults)]
    missing = [name for name in required if name not in keywords]
    if missing:
        return f"it gets no {missing[0]}"
    return None


def _without_types(parameters: ast.arguments) -> str:
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(parameters)
