"""Scripts that get their settings from Hydra or OmegaConf, or that train through Unsloth or Lightning."""

import pytest

from preflight.core.edits import Edit, texts
from preflight.job.edits import lines_for
from tests.support.scripts import Project

CONFIG = """
defaults: [{model: small}, _self_]
size: 2
training:
  output_dir: out/${model.name}
  per_device_train_batch_size: ${size}
  bf16: true
"""
BODY = """
    model = transformers.AutoModelForCausalLM.from_pretrained(cfg.model.name)
    transformers.Trainer(model, transformers.TrainingArguments(**cfg.training)).train()
main()
"""
HEAD = """\
import hydra, transformers
@hydra.main(config_path="conf", config_name="main", version_base=None)
def main(cfg):"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def app(project):
    project.write("conf/main.yaml", CONFIG)
    project.write("conf/model/small.yaml", "name: org/small\n")
    project.write("conf/model/large.yaml", "name: org/large\n")
    project.write("train.py", HEAD + BODY)
    return project


def fix(project, *edits):
    return texts(lines_for(edits, project.job, project.training))


def test_groups_and_references_reach_the_trainer(app):
    app.read(line="model=large size=4")
    assert app.seen("model") == ("org/large", True)
    assert app.seen("micro_batch") == (4, True)
    assert app.seen("output_dir") == ("out/org/large", True)


def test_fixes_are_overrides(app):
    app.read()
    assert fix(app, Edit("micro_batch", 1)) == ["training.per_device_train_batch_size=1"]
    assert fix(app, Edit("precision", "fp16")) == ["training.bf16=False", "++training.fp16=True"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("training.bf61=false", "training.bf16=false"),
        ("bf16=false", "training.bf16=false"),
        ("seed=1", "+seed=1"),
        ("+size=1", "  size=1"),
        ("~sise", "~size"),
        ("model=lage", "model=large"),
        ("+model=large", "  model=large"),
        ("=4", "key=value"),
        ("--size 4", "size=4"),
        ("--config-name mian", "--config-name main"),
        ("--config_name main", "--config-name main"),
        ("model.name=epoch=3", "\"model.name='epoch=3'\""),
    ],
)
def test_what_hydra_refuses(app, line, advice):
    [problem] = app.read(line=line).training.problems
    assert problem.certain
    assert advice in problem.fix


@pytest.mark.parametrize("line", ["-m size=1,2", "hydra.run.dir=. hydra/job_logging=none", "--cfg job", "+a=1 a=2"])
def test_what_hydra_takes(app, line):
    assert not app.read(line=line).training.problems


def test_a_config_from_a_library_may_have_any_key(app):
    app.write("conf/main.yaml", CONFIG.replace("_self_", "_self_, their_schema"))
    assert not app.read(line="theirs=1 size=3").training.problems


def test_a_changed_key_unsettles_what_refers_to_it(app):
    app.read(HEAD + "\n    cfg.size = 16" + BODY)
    assert not app.training.certain("micro_batch")


def test_hydra_once_changed_the_folder(app):
    assert app.read(HEAD.replace(", version_base=None", "") + BODY).script.changes_folder


def test_a_structured_config(project):
    schema = """
        from dataclasses import dataclass, field
        from hydra.core.config_store import ConfigStore
        @dataclass
        class Model:
            name: str = "org/a"
        @dataclass
        class Config:
            model: Model = field(default_factory=Model)
            training: dict = field(default_factory=lambda: {"per_device_train_batch_size": 3})
        ConfigStore.instance().store(name="main", node=Config)
    """
    project.read(schema, HEAD + BODY, line="model.name=org/b")
    assert (project.seen("model"), project.seen("micro_batch")) == (("org/b", True), (3, True))
    assert "model.name=x" in project.read(line="model.nme=x").training.problems[0].fix


def test_instantiate_calls_its_target(app):
    app.write("conf/model/small.yaml", "_target_: transformers.AutoModel.from_pretrained\n_convert_: all\n")
    app.read(HEAD + "\n    hydra.utils.instantiate(cfg.model, 'org/made')\nmain()")
    assert app.seen("model") == ("org/made", True)


def test_omegaconf_merges_before_it_expands(app):
    app.write("a.yaml", CONFIG + "model: {name: org/a}\n")
    head = """
        import transformers
        from omegaconf import OmegaConf
        def main():
            typed = OmegaConf.from_cli()
            cfg = OmegaConf.merge(OmegaConf.load(typed.config), typed)"""
    app.read(head, BODY, line="config=a.yaml size=5")
    assert app.seen("micro_batch") == (5, True)
    assert not app.training.problems
    assert fix(app, Edit("loader_workers", 1)) == ["dataloader_num_workers: 1  # in a.yaml, under training"]


@pytest.mark.parametrize(("keywords", "tuning"), [("", "qlora"), (", load_in_4bit=False", "lora")])
def test_unsloth_loads_in_four_bits_by_default(project, keywords, tuning):
    project.read(f"""
        from unsloth import FastLanguageModel
        model, tokenizer = FastLanguageModel.from_pretrained("./base", max_seq_length=512{keywords})
        model = FastLanguageModel.get_peft_model(model, r=32)
    """)
    training = project.training
    assert (training.model, training.tuning, training.lora_rank, training.seq_len) == ("./base", tuning, 32, 512)


@pytest.mark.parametrize(
    ("parse", "line", "advice"),
    [
        ("draccus.parse", "--data.per_step 4", "--data.per_step 1"),
        ("tyro.cli", "", "--data.per-step 1"),
        ("simple_parsing.parse", "", "--per_step 1"),
    ],
)
def test_a_dataclass_is_changed_by_its_parsers_flag(project, parse, line, advice):
    script = f"""
        import torch, {parse.partition(".")[0]}
        class Data:
            per_step: int = 4
        class Config:
            data: Data
        torch.utils.data.DataLoader([], batch_size={parse}(Config).data.per_step)
    """
    assert project.read(script, line=line).seen("micro_batch") == (4, True)
    assert fix(project, Edit("micro_batch", 1)) == [advice]


def test_lightnings_precision(project):
    project.read("import lightning\nlightning.Trainer(precision='bf16-mixed', strategy='fsdp')")
    assert project.seen("precision") == ("bf16", True)
    assert project.training.unmodelled == ("Lightning's fsdp",)
