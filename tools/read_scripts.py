"""Runs the script reader and its checks over real training scripts, to find false alarms and what it fails to see.

    python tools/read_scripts.py [--verbose] [--site FOLDER] FOLDER...

Each folder is the root of a project. Every script that trains is judged under FSDP 1, FSDP 2 and ZeRO-3, with no flags
and with each command line that the project's own documents and shell scripts give for it. Every alarm is printed, for a
person to judge. Missing imports are printed only where the project holds a module of that name. The libraries'
releases are those in the --site folders.
"""

import argparse
import importlib.metadata
import re
import shlex
import statistics
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

from preflight.core.findings import Status
from preflight.core.plugins import Unavailable
from preflight.facts.job import AccelerateSettings, Job, Launch, Launcher, Program
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Environ, Options
from preflight.job.arguments import read_arguments
from preflight.job.declarations.review import review
from preflight.job.script import read_script
from preflight.job.training import read_training
from preflight_checks.checkpoint_save import all_ranks_gather
from preflight_checks.deepspeed_config import config_is_consistent
from preflight_checks.launch import keys_are_declared
from preflight_checks.launch.flags import takes_its_config_file, takes_its_flags
from preflight_checks.precision import settings_agree

TRAINS = re.compile(r"[tT]rainer\.train\(|\.backward\(|^\s+train\(\w*=?.*\)$", re.MULTILINE)
MAIN_SETTINGS = ("model", "strategy", "precision", "tuning", "micro_batch", "seq_len")
MODES = {
    "FSDP 1": AccelerateSettings(distributed_type="FSDP", fsdp={"fsdp_version": 1}),
    "FSDP 2": AccelerateSettings(distributed_type="FSDP", fsdp={"fsdp_version": 2}),
    "ZeRO-3": AccelerateSettings(distributed_type="DEEPSPEED", deepspeed={"zero_stage": 3}),
}


def documented_lines(script, texts):
    """The flags after the script's name, in the documents near it."""
    for folder, text in texts:
        if script.is_relative_to(folder) or str(script.relative_to(script.parents[1])) in text:
            for line in re.findall(rf"[ /]{re.escape(script.name)} +(--[^\n`|&>#]*)", text):
                try:
                    yield tuple(shlex.split(line))
                except ValueError:
                    continue


def judge(root, path, line, python):
    environ = Environ(cwd=root)
    program = Program(script=str(path.relative_to(root)), arguments=line)
    arguments = read_arguments(line, environ)
    jobs = [
        Job(launcher=Launcher(name="accelerate"), program=program, nproc_per_node=8, accelerate=settings)
        for settings in MODES.values()
    ]
    started = time.process_time()
    script = read_script(jobs[0], arguments, environ, python, time.monotonic() + 60)
    seconds = time.process_time() - started
    findings = takes_its_flags(Launch(job=jobs[0]), arguments, script)
    findings += takes_its_config_file(jobs[0], arguments, script)
    training = read_training(jobs[0], arguments, Options(), environ, script=script, python=python)
    keys = review(jobs[0], training, environ, python, script, None, time.monotonic() + 60)
    findings += keys_are_declared(keys)
    for job in jobs:
        training = read_training(job, arguments, Options(), environ, script=script, python=python)
        findings += all_ranks_gather(job, training, script) + settings_agree(job, training, python, None)
        findings += config_is_consistent(job, training, python, keys)
    return script, training, [each for each in findings if each.status in (Status.WARN, Status.FAIL)], seconds


def survey(root, sites, verbose):
    installed = importlib.metadata.distributions(path=[str(site) for site in reversed(sites)])
    versions = {each.name.lower().replace("_", "-"): Package(each.version) for each in installed}
    paths = (root, Path(sysconfig.get_path("stdlib")), *sites)
    python = PythonEnv(
        executable=Path(sys.executable),
        prefix=Path(sys.prefix),
        python=sys.version_info[:2],
        paths=paths,
        packages=versions,
    )
    files = sorted(path for suffix in ("py", "md", "sh") for path in root.rglob(f"*.{suffix}"))
    texts = {path: re.sub(r"\\ *\n", " ", path.read_text(errors="replace")) for path in files}
    near = [(path.parent if path.suffix != ".py" else path, text) for path, text in texts.items() if ".py " in text]
    modules = {path.parent.name if path.stem == "__init__" else path.stem for path in files if path.suffix == ".py"}
    totals, times = Counter(), []
    for path in (path for path in files if path.suffix == ".py" and TRAINS.search(texts[path])):
        if "__main__" not in texts[path] and not re.search(r"^\w*[tT]rainer\.train\(", texts[path], re.MULTILINE):
            continue
        totals["scripts"] += 1
        alarms = set()
        for line in list(dict.fromkeys([(), *documented_lines(path, near)]))[:6]:
            try:
                script, training, findings, seconds = judge(root, path, line, python)
            except Unavailable as reason:
                alarms.add(f"unread: {reason.reason}")
                continue
            times.append(seconds)
            totals.update(["runs", *(["documented"] if line else [])])
            totals.update(f"{name} certain" for name in ("model", "tuning") if line and training.certain(name))
            if line and all(training.certain(name) for name in MAIN_SETTINGS):
                totals["all main settings certain"] += 1
            alarms |= {f"{each.status}: {each.summary}" for each in findings} | set(script.unread)
            alarms |= {f"missing: {each}" for each in script.missing if each.certain and each.module in modules}
            if verbose:
                fields = ("model", "tuning", "weights_dtype", "precision", "attention", "micro_batch", "seq_len")
                read = (f"{getattr(training, name)}{'' if training.certain(name) else '?'}" for name in fields)
                print(" ", path.relative_to(root), f"({len(line)} words):", *read)
        for alarm in sorted(alarms):
            print(path.relative_to(root), alarm)
    print(f"== {root.name}: {dict(totals)}; CPU ms: median {statistics.median(times or [0]) * 1e3:.0f}", end="")
    print(f", most {max(times, default=0) * 1e3:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print what was read; a guess ends in ?")
    parser.add_argument(
        "--site", type=Path, action="append", help="a folder with the libraries that they were written for; repeatable"
    )
    options = parser.parse_args()
    sites = [site.resolve() for site in options.site or [Path(sysconfig.get_path("purelib"))]]
    for folder in options.folders:
        survey(folder.resolve(), sites, options.verbose)
