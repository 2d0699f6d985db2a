"""Files as editors and people save them are read as the real tools read them, or refused where those refuse."""

import pytest

from tests.support.fuzzing import LINES, inspect_here, write_project

FORMS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "comment": lambda text: f"# für alle\n{text}".encode(),
    "Latin-1": lambda text: f"# für alle\n{text}".encode("latin-1"),
    "tabs": lambda text: text.replace("\n ", "\n\t").replace(" slots", "\tslots").encode(),
    "no-break space": lambda text: text.replace(": ", ":\xa0", 1).replace(" slots", "\xa0slots").encode(),
    "fenced": lambda text: f"```\n{text}\n```\n".encode(),
    "twice": lambda text: f"{text}\n{text}".encode(),
    "empty": lambda text: b"",
    "decimal point": lambda text: text.replace('"stage": 3', '"stage": 3.0').encode(),
    "empty value": lambda text: text.replace("distributed_type: FSDP", "distributed_type:").encode(),
    "escape": lambda text: text.replace("rdzv_backend: static", r'tpu_name: "\ud83d\ude00"').encode(),
}


def real_stage(path):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    return {"strategy": f"zero{HfDeepSpeedConfig(path).get_value('zero_optimization.stage'):.0f}"}


def real_accelerate(path):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(path)
    return {"nproc_per_node": config.num_processes if config.distributed_type else 1}


def real_hosts(path):
    from deepspeed.launcher.runner import fetch_hostfile

    hosts = fetch_hostfile(path)
    if not all(map(str.isascii, hosts)):
        raise ValueError("ssh would find no such host")
    return {"nnodes": len(hosts)}


@pytest.mark.parametrize(
    ("name", "real"), [("ds.json", real_stage), ("accelerate.yaml", real_accelerate), ("hostfile", real_hosts)]
)
def test_beside_the_real_tool(tmp_path, name, real):
    write_project(tmp_path)
    text = (tmp_path / name).read_text()
    for data in {save(text) for save in FORMS.values()}:
        (tmp_path / name).write_bytes(data)
        report = inspect_here(tmp_path, LINES[name].split())
        refusals = [each.summary for each in report.blockers if each.summary.startswith(name)]
        try:
            expected = real(str(tmp_path / name))
        except Exception:
            assert len(refusals) == 1, data
        else:
            assert (refusals, {key: (report.job or {}).get(key) for key in expected}) == ([], expected), data
