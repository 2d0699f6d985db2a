"""The manual's commands are accepted, its samples are what the program prints, and its links lead somewhere."""

import importlib
import json
import re
import shlex
from unittest import mock

import jsonschema
import pytest

from preflight.catalog import discover
from preflight.cli import COMMANDS, parser
from preflight.cli.options import Subcommand
from preflight.settings import parse
from preflight.settings.files import read_stored
from preflight.settings.table import SETTINGS
from tests.support import rig
from tests.support.manual import PAGES, assert_as_shown, blocks, samples
from tests.support.running import ROOT, preflight
from tests.support.snapshots import node

MANUAL = "\n".join(page.read_text() for page in PAGES)
SHOWN_COMMANDS = sorted(
    {
        found[0].strip()
        for page in PAGES
        for block in blocks(page, "sh", "console")
        for found in re.finditer(rf"\bpreflight ({'|'.join(COMMANDS)})\b[^\n#>|]*", block.replace("\\\n", " "))
    }
)
needs_the_rig = pytest.mark.skipif(bool(rig.obstacle()), reason=str(rig.obstacle()))


@pytest.mark.parametrize("line", SHOWN_COMMANDS)
def test_a_command_is_accepted(line):
    _, name, *arguments = shlex.split(line)
    command = importlib.import_module(f"preflight.cli.{name}").app
    with mock.patch.object(Subcommand, "call", return_value=0) as call:
        parser.run(parser.build(command), arguments, name)
    for option, value in call.call_args.args[0].items():
        assert parse(option, value, option) is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_check_and_option_is_described():
    assert [id for id in discover().ids if not re.search(rf"(?m)^#+ .*`{id}`", MANUAL)] == []
    assert [setting.flag for setting in SETTINGS.values() if not re.search(rf"{setting.flag}\b", MANUAL)] == []


def test_the_sample_settings(tmp_path):
    (tmp_path / "preflight.toml").write_text(blocks(ROOT / "docs/commands.md", "toml")[0])
    stored = read_stored(tmp_path, tmp_path / "absent")
    assert stored.mistakes == []
    (settings,) = stored.layers
    assert (settings["expect_gpus"], settings["seq_len"]) == (8, 4096)


def test_the_python_samples(capsys):
    calling, plugin = blocks(ROOT / "docs/plugins.md", "python")
    exec(calling, {})
    assert capsys.readouterr().out.endswith("fail False\n")
    names = {"__name__": __name__}
    exec(plugin, names)
    (finding,) = names["scratch_is_mounted"](names["Scratch"](False), None)
    assert finding.fault == "node"


@pytest.mark.parametrize(
    "launch", [[], ["--", "torchrun", "--nproc=2", "a.py"], ["--model=7B", "--", "python", "a.py"]]
)
def test_reports_follow_their_schema(launch):
    report = json.loads(preflight("check", "--format=json", *launch).stdout)
    jsonschema.validate(report, json.loads((ROOT / "docs/schemas/report.json").read_text()))


def test_every_sample_is_tested():
    """That of fleet is in test_fleet.py, beside its hosts, and that of --smoke in smoke/test_trainer.py."""
    shown = sorted(command.split()[1] for command in samples())
    assert shown == ["check", "check", "clean", "compare", "explain", "fleet", "run"]


@needs_the_rig
def test_the_first_use_ends_in_a_launch():
    page = ROOT / "docs/first-use.md"
    command = blocks(page, "console")[0].splitlines()[0].removeprefix("$ ")
    machine = rig.resolve({"like": "a100-node", "env": {"PREFLIGHT_SKIP": "cpu", "PREFLIGHT_TIMEOUT": "60"}})
    assert_as_shown(command, rig.enter(machine, command, capture_output=True).stdout)
    mended = rig.enter(machine, blocks(page, "sh")[-1], capture_output=True)
    assert "No blockers" in mended.stderr
    assert "LAUNCHED" in mended.stdout


@needs_the_rig
def test_the_readmes_sample():
    (command,) = (command for command in samples() if command.startswith("preflight run"))
    machine = {
        "like": "v100-node",
        "gpus": ["8xV100-PCIe"],
        "shm": "64MiB",
        "models": {"llama-7b": {"config": "huggyllama--llama-7b"}},
        "env": {"KUBERNETES_SERVICE_HOST": "10.77.0.200", "PREFLIGHT_SKIP": "cpu", "PREFLIGHT_TIMEOUT": "60"},
        "processes": [{"kind": "other", "port": 29500, "script": "serve.py"}],
    }
    done = rig.enter(rig.resolve(machine), command, capture_output=True)
    assert_as_shown(command, done.stderr.replace("/run/rig/earlier/", ""))


@needs_the_rig
def test_the_sample_of_clean():
    machine = {"like": "a100-node", "processes": [{"kind": "orphan", "port": 29500, "holds": "60GiB"}]}
    done = rig.enter(rig.resolve(machine), "preflight clean --yes", capture_output=True)
    assert_as_shown("preflight clean --yes", done.stdout.replace("/run/rig/earlier/", ""))


def test_the_sample_of_explain(tmp_path):
    (tmp_path / "train.log").write_text(
        "Loading checkpoint shards:   0%|          | 0/2 [00:00<?, ?it/s]\n"
        "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 0 (pid: 4100) "
        "of binary: /opt/venv/bin/python\n"
    )
    assert_as_shown("preflight explain train.log", preflight("explain", "train.log", cwd=tmp_path).stdout)


def test_the_sample_of_compare(tmp_path):
    odd = {7: {"driver__gpus__driver": "535.104.05"}, 12: {"rdma__ports__1__state": "DOWN"}}
    (tmp_path / "snapshots").mkdir()
    for number in range(1, 17):
        (tmp_path / f"snapshots/{number}.json").write_text(json.dumps(node(f"gpu{number:02}", **odd.get(number, {}))))
    assert_as_shown("preflight compare snapshots/", preflight("compare", "snapshots/", cwd=tmp_path).stdout)
