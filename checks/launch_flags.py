"""launch: the script's own parser takes the flags that it will be given."""

from collections.abc import Iterator

from preflight.facts.job import Job, Launch
from preflight.facts.script import Parser, Script
from preflight.facts.training import Arguments
from preflight.findings import Finding, flagged
from preflight.plugins import check
from preflight.text import listing, quote, shorten

EXITS = 'Every rank would exit at once with "unrecognized arguments", or its like.'


@check("launch")
def takes_local_rank(job: Job, script: Script) -> Iterator[Finding]:
    parser, flag = script.parser, job.program.injected
    if not parser or not flag or _accepts(parser, flag):
        return
    other = "--local_rank" if flag == "--local-rank" else "--local-rank"
    without = "--no_local_rank" if job.launcher.name == "deepspeed" else "--use-env"
    declare = '\n  parser.add_argument("--local-rank", "--local_rank", type=int)'
    if parser.partial and other in parser.flags:
        fix = f"Launch with torchrun, or add this before the script's name:\n  {without}"
    else:
        fix = f"Declare both spellings:{declare}\nOr, if the script reads LOCAL_RANK, add before its name:\n  {without}"
    yield flagged(
        f"the script gets {flag}, but " + (f"declares {other}" if other in parser.flags else "lacks that flag"),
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
    misplaced = {problem.flag for problem in launch.problems}  # a launcher's flag, which is reported as such
    typed = [each.source.where for each in arguments.flags.values()]
    refused = [flag for flag in typed if flag[:2] == "--" and flag not in misplaced and not _accepts(parser, flag)]
    if not refused:
        return
    import difflib

    close = difflib.get_close_matches(refused[0], sorted(parser.flags), 1)
    yield flagged(
        f"the script has no flag {shorten(listing(refused, 3), 50)}",
        certain=True,
        cause=f"The parser at {parser.where} doesn't declare {listing(refused)}. {EXITS}",
        fix=f"Remove {quote(refused[0])}"
        + (f", or use the nearest that it has:\n  {quote(close[0])}" if close else "."),
        data={"flags": refused, "parser": parser.where},
    )


def _accepts(parser: Parser, flag: str) -> bool:
    return flag in parser.flags or (parser.abbreviations and any(own.startswith(flag) for own in parser.flags))
