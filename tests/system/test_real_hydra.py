"""Our reading of Hydra's configs and overrides, against Hydra's own on random applications."""

import random

import pytest
import yaml

from preflight.job import hydra as ours
from preflight.job.hydra import tree
from preflight.job.hydra.repository import ConfigRepository

hydra = pytest.importorskip("hydra")
omegaconf = pytest.importorskip("omegaconf")
pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = [1, 8, 2.5, "1e-5", True, None, "a/b", {"deep": 1}, "${top}", "x-${top}", "${oc.env:NO_SUCH,7}"]
TYPED = ["3", "1e-4", "007", "1_000", "True", "null", "org/m-7B", "'1,2'", "[a,2]", "${top}", "a=b", "1,2", "", "1.0"]
KEYS = ["top", "size", "lr", "model.size", "model.lr", "model.opt.lr", "data.size", "data.lr.deep", "other.size"]
GROUPS = ["model=b", "model=c", "data=a", "+data=b", "~model", "model/opt=b", "model@other=b", "+trial=a", "trial=a"]


def write_application(folder, chance):
    def write(name, defaults=(), header="", **fixed):
        content = {key: chance.choice(VALUES) for key in chance.sample(["size", "lr"], chance.randint(1, 2))} | fixed
        if defaults:
            content["defaults"] = list(defaults)
        path = folder / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + yaml.safe_dump(content))

    def some(*items):
        chosen = [item for item in items if chance.random() < 0.6]
        chance.shuffle(chosen)
        return chosen

    for option in "ab":
        write(f"model/{option}", some("base", {"opt": "a"}, "_self_"))
        write(f"model/opt/{option}", header=chance.choice(["", "", "# @package other\n"]))
        write(f"data/{option}", header=chance.choice(["", "# @package _global_\n", "# note\n\n# @package data.x\n"]))
    write("model/base")
    write("trial/a", some({"override /model": "b"}), "# @package _global_\n")
    others = some({"data": chance.choice(["a", None])}, {"model@other": "a"}, {"optional extra": "a"}, "_self_")
    write("main", [{"model": "a"}, *others], top=5)


def real_config(folder, words):
    """The config, or None where Hydra refuses the line."""
    with hydra.initialize_config_dir(str(folder), version_base=None):
        try:
            config = hydra.compose("main", words)
        except hydra.errors.HydraException:
            return None
    return omegaconf.OmegaConf.to_container(config, resolve=True)


def as_plain(entry):
    if isinstance(entry, tree.Section):
        return {key: as_plain(each) for key, each in entry.items()}
    return entry.value


@pytest.mark.parametrize("seed", range(40))
def test_a_random_application(tmp_path, seed):
    chance = random.Random(seed)
    write_application(tmp_path, chance)
    words = chance.sample(GROUPS, chance.randint(0, 1))
    for key in chance.sample(KEYS[1:], chance.randint(0, 2)):
        prefix = chance.choice(["", "", "+", "++", "++", "~"])
        words.append(f"~{key}" if prefix == "~" else f"{prefix}{key}={chance.choice(TYPED)}")
    real = real_config(tmp_path, words)
    read = ours.compose(ours.Application(tmp_path, ".", "main"), words, ConfigRepository(tmp_path, ()), {})
    if real is None:
        assert read.problems, words
    else:
        assert not read.problems, words
        assert as_plain(read.config) == real, words
