"""The keys of the frameworks that have parsers of their own, against the installed source."""

import shlex

import pytest

from preflight.core.findings import Status
from preflight.facts.declarations import KeyReview
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import PythonEnv
from preflight.facts.request import Options
from preflight.inspection import prepare
from preflight.job.declarations.choices import registered
from preflight.job.declarations.instantiated import surely_instantiated
from preflight.job.declarations.source import Installed
from tests.support import declared, framework_sources

FAIL, WARN = Status.FAIL, Status.WARN
OPENRLHF = "deepspeed --module openrlhf.cli.train_sft"
TUNE = "tune run lora_finetune_single_device --config"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-packages")
    declared.install(folder)
    framework_sources.install(folder)
    return folder


@pytest.fixture
def alarms(site, tmp_path):
    """Give the status and the pasted lines of each finding about keys. The declarations must have been found."""

    def judge(line, config=""):
        (tmp_path / "c.yaml").write_text(config)
        python = PythonEnv(executable=tmp_path, prefix=tmp_path, python=(3, 11), paths=(site,), packages={})
        given = {PythonEnv: python, Gpus: Gpus(devices=(Gpu(index=0, name="A100"),))}
        inspection = prepare(shlex.split(line), Options(only=("launch",)), env={}, cwd=tmp_path, given=given)
        findings = inspection.report().findings
        review = inspection.engine.known(KeyReview)
        assert review.checked
        summaries = [problem.summary for problem in review.problems]
        return [(each.status, pasted(each)) for each in findings if each.summary in summaries]

    return judge


def pasted(finding):
    return [line.strip() for line in finding.fix.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize(
    ("config", "status", "last_line"),
    [
        ("rl: gpro", FAIL, "rl: grpo  # in c.yaml"),
        ("chat_template: llama-3", FAIL, "chat_template: llama3  # in c.yaml"),
        ("bf16: atuo", FAIL, "bf16: auto  # in c.yaml"),
        ("attn_implementation: flash_attention2", FAIL, "attn_implementation: flash_attention_2  # in c.yaml"),
        ("lr_scheduler: onecycle", FAIL, "lr_scheduler: one_cycle  # in c.yaml"),
        ("lr_scheduler: cosin", FAIL, "lr_scheduler: cosine  # in c.yaml"),
        ("adapter: QLoRA", FAIL, "adapter: qlora  # in c.yaml"),
        ("adapter: lor\nplugins: [axolotl.integrations.extra.Plain]", FAIL, "adapter: lora  # in c.yaml"),
        (
            "fsdp_config: {fsdp_state_dict_type: FUL}",
            FAIL,
            "fsdp_state_dict_type: FULL  # in c.yaml, under fsdp_config",
        ),
        ("rope_scaling: {factor: 2}", FAIL, "# remove rope_scaling from c.yaml"),
        ("lora_alpah: 32", WARN, "lora_alpha: 32  # in c.yaml"),
        ("trl: {num_generation: 4}", WARN, "num_generations: 4  # in c.yaml, under trl"),
        ("rl: gpro\nplugins: [mine.Plugin]", WARN, "rl: grpo  # in c.yaml"),
    ],
)
def test_axolotl_refuses_values_and_drops_keys(alarms, config, status, last_line):
    ((found, lines),) = alarms("axolotl train c.yaml", f"base_model: m\n{config}")
    assert (found, lines[-1]) == (status, last_line)


@pytest.mark.parametrize(
    "config",
    [
        "rl: dpo\nbf16: 'true'\nlr_scheduler: rex\noptimizer: muon\nadapter: lora",
        "chat_template: fallback_chatml\nattn_implementation: kernels/flash",
        "rope_scaling:\nlora_alpah:\nadapter:",
        "my_own_anchor: 3\nfsdp_config: {fsdp_state_dict_type: FULL}",
        "lora_alpha: 8\nlora_alphb: 8",
        "plugins: [axolotl.integrations.extra.Extra]\nlora_alphas: [1]\nadapter: mora",
    ],
)
def test_axolotl_takes(alarms, config):
    assert alarms("axolotl train c.yaml", f"base_model: m\n{config}") == []


def test_axolotls_command_takes_flags_only_with_hyphens(alarms):
    assert alarms("axolotl train c.yaml --lora_alpha 4", "rl: dpo") == [
        (WARN, ["# remove --lora_alpha", "--lora-alpha 4"])
    ]
    assert alarms("axolotl train c.yaml --sample_packing false", "rl: dpo")[0][1][-1] == "--no-sample-packing"
    assert alarms("axolotl train c.yaml --lora-alpha 4 --no-bf16 --num-processes 1", "rl: dpo") == []
    assert alarms("python -m axolotl.cli.train c.yaml --lora_alpha 4", "rl: dpo") == []


def test_axolotl_judges_the_flag_that_overrules_its_file(alarms):
    assert alarms("axolotl train c.yaml --rl dpo", "rl: gpro") == []
    assert alarms("axolotl train c.yaml --rl gpro", "rl: dpo") == [(FAIL, ["--rl grpo"])]


@pytest.mark.parametrize(
    ("flags", "last_line"),
    [
        ("--pretrain m", "--model.model_name_or_path m"),
        ("--zero_stage 3", "--ds.zero_stage 3"),
        ("--data.max-len 8", "--data.max_len 8"),
        ("--packing_samples", "--ds.packing_samples"),
        ("--target_modules q v", "--ds.lora.target_modules q v"),
        ("--data.max 8", "--data.max_len 8"),  # a prefix of two flags
        ("--ds.param bfloat16", "--ds.param bf16"),
        ("--critic.optim=adamw", "--critic.optim adam"),
    ],
)
def test_openrlhf_refuses(alarms, flags, last_line):
    ((status, lines),) = alarms(f"{OPENRLHF} {flags}")
    assert (status, lines[-1]) == (FAIL, last_line)


def test_openrlhf_takes_abbreviations_and_converted_choices(alarms):
    assert alarms(f"{OPENRLHF} --data.max_l 8 --ds.zero_stage 3 --actor.optim muon --model '--a b'") == []


@pytest.mark.parametrize(
    ("flags", "config", "last_line"),
    [
        ("m --micro_batch_size 2", "", "--train.micro_batch_size 2"),
        ("m --train.micro-batch-size 2", "", "--train.micro_batch_size 2"),
        ("m --quantize nf4", "", "--quantize bnb.nf4"),
        ("m --logger wanbd", "", "--logger wandb"),
        ("m --data Alpacca", "", "--data Alpaca"),
        ("m --data JSON --data.json x", "", "# remove --data.json"),
        ("m --data JSON --data.json_paht x", "", "--data.json_path x"),
        ("--checkpoint_dir m", "", "litgpt finetune m ..."),
        ("m --config c.yaml", "train: {max_step: 5}", "max_steps: 5  # in c.yaml, under train"),
        ("m --config c.yaml", "trian: {max_steps: 5}", 'train: {"max_steps": 5}  # in c.yaml'),
        (
            "m --config c.yaml",
            "data: {class_path: litgpt.data.Alpaca, init_args: {mask_promt: true}}",
            "mask_prompt: true  # in c.yaml, under data.init_args",
        ),
    ],
)
def test_litgpt_refuses(alarms, flags, config, last_line):
    ((status, lines),) = alarms(f"litgpt finetune {flags}", config)
    assert (status, lines[-1]) == (FAIL, last_line)


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("m --train.micro 2 --optimizer.anything 1 --quantize null --data mine.Rows --data.any 1", ""),
        ("--config c.yaml", "checkpoint_dir: m\ntrain.max_steps: 3\nempty: {}\noptimizer: {class_path: a.B}"),
        ("m --config c.yaml --data JSON --data.json_path x", "data: {class_path: Alpaca, init_args: {mask_prompt: 1}}"),
        ("m --data c.yaml", "class_path: JSON"),
    ],
)
def test_litgpt_takes(alarms, flags, config):
    assert alarms(f"litgpt finetune {flags}", config) == []


@pytest.mark.parametrize(
    ("overrides", "status", "last_line"),
    [
        ("model.lora_rnak=4", FAIL, "model.lora_rank=4"),
        ("model=torchtune.models.lora_lama", FAIL, "model._component_=torchtune.models.lora_llama"),
        ("model=torchtune.modles.lora_llama", FAIL, "model._component_=torchtune.models.lora_llama"),
        ("optimizer=torchtune.models.Adam", FAIL, "optimizer._component_=torchtune.training.Adam"),
        ("optimizer=torchtune.training.Paged", FAIL, "'~optimizer.fused'"),
        ("model=trochtune.models.lora_llama", WARN, "model._component_=torchtune.models.lora_llama"),
        ("teacher._component_=torchtune.models.lora_llama teacher.lora_ran=1", WARN, "teacher.lora_rank=1"),
    ],
)
def test_torchtune_refuses(alarms, overrides, status, last_line):
    ((found, lines),) = alarms(f"{TUNE} small {overrides}")
    assert (found, lines[-1]) == (status, last_line)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=torchtune.training.Paged ~optimizer.fused",
        "dataset.anything=1 my_own_key=1 optimizer=mine.Optimizer",
        "unused._component_=torchtune.models.nothing",
    ],
)
def test_torchtune_takes(alarms, overrides):
    assert alarms(f"{TUNE} small {overrides}") == []


def test_torchtune_corrects_the_users_own_file(alarms):
    config = "model: {_component_: torchtune.models.lora_llama, lora_rnk: 4}"
    lines = ["# remove model.lora_rnk from c.yaml", "lora_rank: 4  # in c.yaml, under model"]
    assert alarms(f"{TUNE} c.yaml", config) == [(FAIL, lines)]


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        ("config.instantiate(cfg.a); [config.instantiate(each) for each in cfg.b]", {"a", "b"}),
        ("if x:\n  config.instantiate(cfg.a)\n  config.instantiate(cfg.b)\n else:\n  config.instantiate(cfg.a)", {"a"}),
        ("config.instantiate(cfg.get(PROFILER_KEY, None))", {"profiler"}),
        ("if x: return\n config.instantiate(cfg.a)", set()),
        ("try:\n  config.instantiate(cfg.a)\n except Exception: pass", set()),
        ("y = config.instantiate(cfg.a) if x else None", set()),
        ("cfg = other\n config.instantiate(cfg.a)", set()),
    ],
)
def test_what_a_recipe_surely_instantiates(body, keys):
    assert surely_instantiated(f"@config.parse\ndef main(cfg):\n {body}\n") == keys


def test_a_class_of_names_is_a_registry_unless_code_beside_it_registers_the_value(site):
    registry = "swift.template.constant.TemplateType"
    assert registered(Installed([site]), registry, "qwne").values == ("qwen", "llama3")
    assert registered(Installed([site]), registry, "by_hand") is None
