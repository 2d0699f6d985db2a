"""Reads every training config that the frameworks ship, on eight A100s.

    python tools/framework_examples.py --llama-factory DIR --axolotl DIR --trl DIR --torchtune DIR --swift DIR \\
        --openrlhf DIR --litgpt DIR

Each DIR is a checkout. A job is complete when its ranks and the fields of NEEDED are all certain. The configs are
taken to be healthy, so each warning or failure of the checks that judge only the job's settings is listed too.
Keys are judged only with --site, a folder with the packages that the configs were written for; it may be repeated.
"""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from preflight.core.findings import Status
from preflight.core.text import GiB
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Options
from preflight.facts.training import Training
from preflight.inspection import prepare

NEEDED = ("model", "strategy", "tuning", "precision", "micro_batch", "seq_len")
CHECKS = ("launch", "gpu-count", "deepspeed-config", "precision")
A100S = Gpus(devices=tuple(Gpu(index=n, name="A100", total=80 * GiB, capability=(8, 0)) for n in range(8)))
FACTORY_MODES = {"v1": "USE_V1", "megatron": "USE_MCA"}  # the variable that a folder's examples are run with
NAME_WIDTH = 70  # of the end of a line, which names it
Line = list[str]


def configs(root: Path, key: str) -> Iterator[Path]:
    for path in sorted(root.glob("examples/**/*.y*ml")):
        if re.search(key, path.read_text(), re.MULTILINE):
            yield path.relative_to(root)


def llama_factory(root: Path) -> Iterator[Line]:
    for path in configs(root, r"^(do_train: true|train_dataset:)"):
        variables = [f"{name}=1" for folder, name in FACTORY_MODES.items() if folder in path.parts]
        yield [*variables, "llamafactory-cli", "train", str(path)]


def axolotl(root: Path) -> Iterator[Line]:
    for path in configs(root, "^base_model:"):
        yield ["axolotl", "train", str(path)]


def trl(root: Path) -> Iterator[Line]:
    """It ships one training config; that is read alone, and with each of its files for accelerate."""
    for path in configs(root, "^model_name_or_path:"):
        yield (line := ["trl", "sft", "--config", str(path)])
        names = [
            *configs(root, "^distributed_type:"),
            *(file.stem for file in root.glob("trl/accelerate_configs/*.yaml")),
        ]
        yield from ([*line, "--accelerate_config", str(name)] for name in names)


def torchtune(root: Path) -> Iterator[Line]:
    for entry in (root / "torchtune/_recipe_registry.py").read_text().split("    Recipe(")[1:]:
        recipe, *names = re.findall(r'name="(.*?)"', entry)
        ranks = ["--nproc_per_node=8"] * ("supports_distributed=True" in entry)
        if not re.search("generate|eval|quantize", recipe):
            yield from (["tune", "run", *ranks, recipe, "--config", name] for name in names)


def swift(root: Path) -> Iterator[Line]:
    """Its examples are shell scripts. One that uses the shell's variables is left out."""
    for path in sorted(root.glob("examples/**/*.sh")):
        text = re.sub(r"\\ *\n", " ", path.read_text())
        text = text.replace("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        exported = re.findall(r"(?m)^export (\w+=[\w,]+)$", text)
        for line in re.findall(r"(?m)^(?:\w+=[^\s$<]+ +)*swift (?:sft|pt|rlhf) [^$\n]*$", text):
            try:
                yield [*exported, *shlex.split(line, comments=True)]
            except ValueError:
                continue


def openrlhf(root: Path) -> Iterator[Line]:
    """Its examples are shell scripts. Only the module's own words are taken, and variables stay as they are written."""
    for path in sorted(root.glob("examples/**/*.sh")):
        text = re.sub(r"\\ *\n", " ", path.read_text())
        for module, flags in re.findall(r"(?m)^[^#\n]*?(openrlhf\.cli\.train_\w+) ([^\n]*)$", text):
            launcher = ["python", "-m"] if module.endswith("_ray") else ["deepspeed", "--module"]
            try:
                yield [*launcher, module, *shlex.split(flags.partition(" &>")[0].removesuffix('"'), comments=True)]
            except ValueError:
                continue


def litgpt(root: Path) -> Iterator[Line]:
    for path in sorted(root.glob("config_hub/**/*.yaml")):
        task = "finetune_full" if "full" in path.stem else "finetune_lora"
        if "pretrain" in path.parts:
            task = "pretrain"
        yield ["litgpt", task, "--config", str(path.relative_to(root))]


def judge(line: Line, root: Path, sites: list[Path]) -> tuple[list[str], list[str]]:
    """The fields that are not certain, and the warnings and failures."""
    packages = {
        "torch": "2.9.0",
        "transformers": "5.0.0",
        "accelerate": "1.12.0",
        "trl": "1.9.0",
        "deepspeed": "0.18.0",
    }
    for site in reversed(sites):
        packages |= dict(found.stem.replace("_", "-").rsplit("-", 1) for found in site.glob("*.dist-info"))
    python = PythonEnv(
        executable=root, prefix=root, python=(3, 12), paths=(root, *sites),
        packages={name: Package(version) for name, version in packages.items()},
    )  # fmt: skip
    inspection = prepare(line, Options(only=CHECKS), env={}, cwd=root, given={Gpus: A100S, PythonEnv: python})
    findings = inspection.report().findings
    job, training = inspection.engine.known(Job), inspection.engine.known(Training)
    gaps = [field for field in NEEDED if not (training and training.certain(field))]
    alarms = [each for each in findings if each.status in (Status.WARN, Status.FAIL) and each.fault == "job"]
    return gaps + ["ranks"] * (not job or not job.world_size), [f"{each.status}: {each.summary}" for each in alarms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sources = (llama_factory, axolotl, trl, torchtune, swift, openrlhf, litgpt)
    parser.add_argument("--site", type=Path, action="append", default=[], metavar="FOLDER")
    for source in sources:
        parser.add_argument("--" + source.__name__.replace("_", "-"), type=Path, metavar="DIR")
    roots = vars(parser.parse_args())
    for source in (source for source in sources if roots[source.__name__]):
        root = roots[source.__name__].resolve()
        results = [(line, *judge(line, root, roots["site"])) for line in source(root)]
        for line, gaps, alarms in results:
            if alarms or set(gaps) - {"seq_len"}:
                print(f"  {' '.join(line)[-NAME_WIDTH:]}: {', '.join([*(f'no {field}' for field in gaps), *alarms])}")
        complete, unlimited = (sum(gaps == wanted for _, gaps, _ in results) for wanted in ([], ["seq_len"]))
        alarmed = sum(bool(alarms) for _, _, alarms in results)
        print(
            f"{source.__name__}: {complete} of {len(results)} complete, {unlimited} more lack only a length limit;",
            end=" ",
        )
        print(f"{alarmed} with a warning or failure")


if __name__ == "__main__":
    main()
