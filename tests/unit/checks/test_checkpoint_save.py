"""The `checkpoint-save` check: a gather that only some ranks reach, and one that is too large."""

import pytest

from preflight.core.findings import Status
from preflight.facts.script import Save
from preflight.facts.training import Fsdp
from preflight_checks.checkpoint_save import all_ranks_gather
from tests.support.edits import TRAINER_FLAGS
from tests.support.memory import ram, saving
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project
from tests.support.workloads import workload

FSDP, ZERO3, ZERO2 = "--fsdp 'full_shard auto_wrap'", "--deepspeed 3.json", "--deepspeed 2.json"


SAVE = "trainer.model.state_dict()\n"


FIRST = "if training.should_save:\n "


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    for stage in (2, 3):
        project.write(f"{stage}.json", f'{{"zero_optimization": {{"stage": {stage}}}}}')
    return project


def statuses(project):
    return [each.status for each in project.findings(all_ranks_gather)]


@pytest.mark.parametrize(
    "ending",
    [
        "if training.local_rank == 0:\n " + SAVE,
        "if training.local_rank in (-1, 0):\n " + SAVE,
        "if trainer.is_world_process_zero():\n trainer.save_model()",
        "if trainer.accelerator.is_main_process:\n model.save_pretrained('x')",
        "import torch.distributed as dist\nif not dist.is_initialized() or dist.get_rank() == 0:\n " + SAVE,
        "main = int(os.environ.get('RANK', 0)) < 1\nif main:\n " + SAVE,
        "if os.getenv('LOCAL_RANK', '0') != '0':\n pass\nelse:\n " + SAVE,
        "def first():\n return training.process_index == 0\nif first():\n " + SAVE,
        "def save(m):\n if training.process_index:\n  return\n m.state_dict()\nsave(model)",
        "if training.process_index > 0:\n sys.exit()\n" + SAVE,
        "weights = model.state_dict() if training.should_save else None",
        "def once(f):\n def g(*a):\n  if training.should_save:\n   f(*a)\n return g\n@once\ndef s(m):\n m.state_dict()\ns(model)",  # noqa: E501
        FIRST + "trainer.accelerator.save_state('x')",
        FIRST + "model.save_pretrained('x', state_dict=trainer.accelerator.get_state_dict(model))",
    ],
)
def test_a_lone_gather_fails(project, ending):
    assert statuses(project.read(TRAINER, ending, line=FSDP)) == [Status.FAIL]
    assert statuses(project.read(line="")) == []
    assert statuses(project.read(line=FSDP, nproc_per_node=1)) == []


@pytest.mark.parametrize(
    "ending",
    [
        "weights = " + SAVE + FIRST + "torch.save(weights, 'x')",
        "weights = " + SAVE + FIRST + "model.save_pretrained('x', state_dict=weights)",
        "trainer.save_model()\n" + FIRST + "trainer.save_state()",
        FIRST + "trainer.optimizer.state_dict()",
        FIRST + "transformers.AutoTokenizer.from_pretrained('x').save_pretrained('y')",
        FIRST + "model.config.save_pretrained('y')",
        FIRST + "model = AutoModelForCausalLM.from_pretrained('x')\n model.save_pretrained('y')",
        FIRST + SAVE + "else:\n " + SAVE,
        "if training.should_save and not training.fsdp:\n " + SAVE,
        "if training.fsdp:\n trainer.save_model()\nelif training.should_save:\n " + SAVE,
        "if torch.distributed.get_rank(torch.replicas()) == 0:\n " + SAVE,
        "import house\nif house.settings().local_rank in (-1, 0):\n " + SAVE,
        "if training.local_rank != -1:\n " + SAVE,
        "def log():\n if training.process_index:\n  return\nlog()\n" + SAVE,
        "for x in os.listdir():\n if training.process_index:\n  continue\n" + SAVE,
        "def unused():\n if training.should_save:\n  " + SAVE,
    ],
)
def test_look_alikes_pass(project, ending):
    assert statuses(project.read(TRAINER, ending, line=FSDP)) == [Status.PASS]


@pytest.mark.parametrize(
    "ending",
    [
        FIRST + "model.save_pretrained('x')\nelse:\n " + SAVE,
        "import house\n" + FIRST + SAVE + "else:\n house.take_part(model)",
        "torch.FSDP.set_state_dict_type(model, torch.StateDictType.LOCAL_STATE_DICT)\n" + FIRST + SAVE,
    ],
)
def test_a_gather_that_may_work_is_no_failure(project, ending):
    assert statuses(project.read(TRAINER, ending, line=FSDP)) == [Status.WARN]


def test_a_save_before_training_gathers_nothing(project):
    assert statuses(project.read(HEAD, LOAD, FIRST + "model.save_pretrained('x')\n", TRAIN, line=FSDP)) == [Status.PASS]


def test_through_a_helper_in_another_file(project):
    project.write("saving.py", "def save(trainer):\n    return trainer.model.state_dict()\n")
    [finding] = project.read(TRAINER, "import saving\n" + FIRST + "saving.save(trainer)", line=FSDP).judge(
        all_ranks_gather
    )
    assert finding.data == {"call": "state_dict", "where": "saving.py:2", "guard": "train.py:16"}


def test_in_a_callback_it_is_a_warning(project):
    callback = """
        class Saver(transformers.TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                if state.is_world_process_zero:
                    kwargs["model"].save_pretrained("x")
        Trainer(model=model, args=training, callbacks=[Saver()]).train()
    """
    assert statuses(project.read(HEAD, LOAD, callback, line=FSDP)) == [Status.WARN]


@pytest.mark.parametrize(
    ("line", "call", "expected"),
    [
        (ZERO3, "trainer.save_model()", Status.FAIL),
        (ZERO3, SAVE, Status.WARN),  # no hang, but no weights either
        (ZERO2, "trainer.save_model()", Status.PASS),
        (ZERO2, "trainer.model_wrapped.save_checkpoint('x')", Status.FAIL),
        (FSDP + """ --fsdp_config '{"version": 2}'""", SAVE, Status.WARN),
        (FSDP + """ --fsdp_config '{"state_dict_type": "SHARDED_STATE_DICT"}'""", "trainer.save_model()", Status.PASS),
    ],
)
def test_what_gathers_depends_on_the_strategy(project, line, call, expected):
    assert statuses(project.read(TRAINER, FIRST + call, line=line)) == [expected]


@pytest.mark.parametrize(("config", "bare"), [("", True), (", fsdp.FullStateDictConfig(offload_to_cpu=True)", False)])
def test_a_state_dict_that_stays_on_the_gpu(project, config, bare):
    scope = f"with fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT{config}):\n "
    project.read(TRAINER, "from torch.distributed import fsdp\n" + scope + SAVE, line=FSDP)
    assert [save.bare for save in project.script.saves] == [bare]


def test_an_unread_script_is_unknown(project):
    assert statuses(project.read("def (", line=FSDP)) == [Status.UNKNOWN]


def test_a_bare_state_dict_must_fit_on_every_gpu():
    work, bare = workload("llama-13b", ranks=4, strategy="fsdp"), Save("state_dict", "train.py:9", certain=True)
    assert saving(work, ram(500), bare).status is Status.FAIL
    assert saving(work, ram(500), bare._replace(certain=False)).status is Status.WARN
    assert saving(work, ram(500), bare._replace(offloaded=True)).status is Status.PASS


@pytest.mark.parametrize(
    ("size", "state_dict", "status"),
    [(128, "full", Status.PASS), (48, "full", Status.WARN), (20, "full", Status.FAIL), (20, "sharded", Status.PASS)],
)
def test_a_gathered_save_must_fit_on_the_host(size, state_dict, status):
    work = workload(ranks=4, strategy="fsdp", fsdp=Fsdp(state_dict_type=state_dict), transformers=(4, 46, 3))
    assert saving(work, ram(size)).status is status


def test_the_fix_for_a_gathered_save_is_sharded_state_dicts():
    work = workload(
        ranks=4, strategy="fsdp", transformers=(4, 46, 3), arguments={"fsdp": "full_shard"}, dialect=TRAINER_FLAGS
    )
    assert saving(work, ram(20)).fix.endswith("\n  export FSDP_STATE_DICT_TYPE=SHARDED_STATE_DICT")


def test_the_variable_for_sharded_state_dicts_is_read_under_any_launcher(project):
    project.read(TRAINER, FIRST + "trainer.save_model()", line=FSDP, env={"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"})
    assert statuses(project) == [Status.PASS]


def test_partial_weights_matter_only_where_no_gather_follows(project):
    gather = "import deepspeed\nfor p in model.parameters():\n with deepspeed.zero.GatheredParameters([p]):\n  pass\n"
    assert statuses(project.read(TRAINER, FIRST + SAVE, gather, line=ZERO3)) == [Status.PASS]
    assert statuses(project.read(TRAINER, gather, FIRST + SAVE, line=ZERO3)) == [Status.WARN]
