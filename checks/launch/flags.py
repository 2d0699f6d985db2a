"""launch: the script takes what it will be given, and suits a launch of several ranks."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile

from preflight.core.edits import Edit, Fix
from preflight.core.findings import Finding, failed, flagged, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote, shorten
from preflight.facts.job import Job, Launch
from preflight.facts.script import Parser, Script
from preflight.facts.training import Arguments, Training

EXITS = 'Every rank would exit at once with "unrecognized arguments", or its like.'


@check("launch")
def takes_local_rank(job: Job, script: Script) -> Iterator[Finding]:
    parser, flag = script.parser, job.program.injected
    if not parser or not flag or _accepts(parser, flag):
        return
    other = "--local_rank" if flag == "--local-rank" else "--local-rank"
    omit = Edit("omit_local_rank", True)
    if parser.generated and other in parser.flags:
        fix: Fix = ["Launch with torchrun, or add this before the script's name:", omit]
    else:
        fix = [
            'Declare both spellings:\n  parser.add_argument("--local-rank", "--local_rank", type=int)',
            "Or, if the script reads LOCAL_RANK, add before its name:",
            omit,
        ]
    instead = f"declares {other}" if other in parser.flags else "lacks that flag"
    yield flagged(
        f"the script gets {flag}, but {instead}",
        certain=parser.certain,
        cause=f"The launcher adds {flag}=N, which the parser at {parser.where} refuses. {EXITS}",
        fix=fix,
        data={"flag": flag, "parser": parser.where},
    )


@check("launch")
def takes_its_flags(launch: Launch, arguments: Arguments, script: Script) -> Iterator[Finding]:
    parser = script.parser
    if not parser or parser.partial or not parser.certain:
        return
    if launch.job and "--" in launch.job.program.arguments:  # what follows it is no flag
        return
    misplaced = {problem.flag for problem in launch.problems}  # a launcher's flag, which is reported as such
    typed = [each.source.where for each in arguments.flags.values()]
    judged = [flag for flag in typed if flag.startswith("--") and flag not in misplaced]
    refused = [flag for flag in judged if not _accepts(parser, flag)]
    if not refused:
        return
    cause = f"The parser at {parser.where} doesn't declare {listing(refused)}. {EXITS}"
    if parser.generated:
        cause += " The Trainer's flags differ between versions of transformers."
    yield failed(
        f"the script has no flag {listing((shorten(flag, 40) for flag in refused), 1)}",
        cause=cause,
        fix=_corrections(refused, launch.job.program.arguments if launch.job else (), parser),
        data={"flags": refused, "parser": parser.where},
    )


@check("launch")
def takes_its_config_file(job: Job, arguments: Arguments, script: Script) -> Iterator[Finding]:
    parser, file = script.parser, arguments.file
    if not parser or parser.partial or not parser.certain or parser.takes_positionals:
        return
    if file is None or job.program.arguments[:1] != (file,):
        return
    if "--config" in parser.flags and "config" not in arguments.flags:
        fix = f"Name it with its flag:\n  --config {quote(file)}"
    else:
        fix = "Give its settings as flags, or in the form that the script reads, such as a JSON file alone."
    yield failed(
        f"the script takes no bare {shorten(os.path.basename(file), 40)}",
        cause=f"The parser at {parser.where} gets {file} without a flag, and declares only flags. {EXITS}",
        fix=fix,
        data={"file": file, "parser": parser.where},
    )


@check("launch")
def one_device_per_rank(job: Job, training: Training) -> Iterator[Finding]:
    spreads = training.device_map not in (None, "device") and training.certain("device_map")
    several_gpu_ranks = (job.nproc_per_node or 0) > 1 and not job.on_cpu
    if spreads and several_gpu_ranks and training.uses_trainer:
        where = training.sources["device_map"].where
        yield warned(
            f'device_map="{training.device_map}" under {job.nproc_per_node} ranks',
            cause=f"With it ({where}) each rank spreads the model over all the GPUs that it sees, and accelerate "
            "refuses to train such a model in any distributed mode.",
            fix=["Leave device_map out, or give each rank its own GPU:", Edit("device_map", "device")],
        )


def _corrections(refused: Sequence[str], argv: Sequence[str], parser: Parser) -> str:
    """For each refused flag, the nearest that the script has, with the same value, or else its removal."""
    lines = []
    for flag in refused:
        close = _nearest_flag(flag, parser, argv)
        if close:
            corrected = " ".join(map(quote, [close, *_values_of(flag, argv)]))
            lines.append(f"  {corrected}  # in place of {quote(flag)}")
        else:
            lines.append(f"  # remove {quote(flag)}")
    return "\n".join(["Remove what it lacks, or use the nearest flag that it has:", *lines])


def _nearest_flag(flag: str, parser: Parser, argv: Sequence[str]) -> str | None:
    """The flag that was probably meant, unless the command has that one too."""
    from preflight.knowledge.renames import nearest

    name = nearest(flag[2:], [own[2:] for own in parser.flags if own.startswith("--")])
    if name is None or any(word.partition("=")[0] == f"--{name}" for word in argv):
        return None
    return f"--{name}"


def _values_of(flag: str, argv: Sequence[str]) -> list[str]:
    for index, word in enumerate(argv):
        name, equals, value = word.partition("=")
        if name != flag:
            continue
        if equals:
            return [value]
        return list(takewhile(lambda following: not following.startswith("--"), argv[index + 1 :]))
    return []


def _accepts(parser: Parser, flag: str) -> bool:
    if flag in parser.flags:
        return True
    return parser.abbreviations and any(own.startswith(flag) for own in parser.flags)
