"""Small stand-ins for the source of axolotl, OpenRLHF, LitGPT, torchtune and ms-swift, each in its release's shape."""

SOURCES = {
    "axolotl/utils/schemas/enums.py": """
from enum import Enum
class RLType(str, Enum):
    DPO = "dpo"
    GRPO = "grpo"
class ChatTemplate(str, Enum):
    llama3 = "llama3"
    chatml = "chatml"
class OwnOptimizers(str, Enum):
    muon = "muon"
KERNELS = frozenset({"sdpa", "flash_attention_2"})
""",
    "axolotl/utils/schemas/config.py": """
from pydantic import BaseModel, field_validator
from axolotl.utils.schemas.enums import KERNELS, ChatTemplate, OwnOptimizers, RLType
class Trl(BaseModel):
    num_generations: int | None = None
class Fsdp(BaseModel):
    state_dict_type: Literal["FULL", "SHARDED"] | None = None
class Old(BaseModel):
    rope_scaling: Any | None = None
    @field_validator("rope_scaling")
    @classmethod
    def no_rope(cls, given):
        if given:
            raise DeprecationWarning("rope_scaling has moved")
        return given
class AxolotlInputConfig(Old, BaseModel):
    base_model: str
    plugins: list[str] | None = None
    lora_alpha: int | None = None
    adapter: str | None = None
    sample_packing: bool | None = None
    rl: RLType | None = None
    trl: Trl | None = None
    fsdp_config: Fsdp | None = None
    optimizer: (str | OwnOptimizers) | None = None
    lr_scheduler: str | None = None
    bf16: Literal["auto"] | bool | None = None
    chat_template: (
        ChatTemplate | Annotated[str, StringConstraints(pattern="^fallback_")]
    ) | None = None
    attn_implementation: str | None = None
    @field_validator("attn_implementation", mode="before")
    @classmethod
    def known_kernel(cls, value):
        if value is None or value in KERNELS:
            return value
        if "/" in value:
            return value
        raise ValueError(f"no {value}")
""",
    "axolotl/core/builders/base.py": """
class Builder:
    def build(self, keywords):
        if self.cfg.lr_scheduler in ["one_cycle", "rex"]:
            keywords["lr_scheduler_type"] = "cosine"
        else:
            keywords["lr_scheduler_type"] = self.cfg.lr_scheduler
""",
    "axolotl/loaders/adapter.py": """
def load_adapter(model, adapter):
    if adapter in ["lora", "qlora"]:
        return model
    raise NotImplementedError(adapter)
""",
    "axolotl/integrations/extra/__init__.py": """
class Extra(BasePlugin):
    def get_adapter_capabilities(self):
        pass
    def get_input_args(self):
        return "axolotl.integrations.extra.Arguments"
class Plain(BasePlugin):
    pass
class Arguments(BaseModel):
    lora_alphas: list | None = None
""",
    "openrlhf/cli/train_sft.py": """
import argparse
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int)
    parser.add_argument("--model.model_name_or_path")
    parser.add_argument("--data.max_len", type=int)
    parser.add_argument("--data.max_samples", type=int)
    parser.add_argument("--ds.zero_stage", type=int, choices=[1, 2, 3])
    parser.add_argument("--ds.param_dtype", type=str, choices=["bf16", "fp16"])
    parser.add_argument("--ds.packing_samples", action="store_true")
    parser.add_argument("--ds.lora.target_modules", nargs="*")
    for role in ("actor", "critic"):
        parser.add_argument(f"--{role}.optim", choices=["adam", "muon"])
    args = parser.parse_args()
""",
    "litgpt/__main__.py": """
from jsonargparse import CLI
from litgpt.finetune import setup as finetune_fn
COMMANDS = {
    "finetune": finetune_fn,
}
CLI(COMMANDS)
""",
    "litgpt/types.py": 'Logger = Literal["csv", "wandb"]\n',
    "litgpt/finetune.py": """
from litgpt.data import DataModule
from litgpt.types import Logger
@dataclass
class TrainArgs:
    micro_batch_size: int = 4
    max_steps: int | None = None
    max_norm: float | None = None
def setup(
    checkpoint_dir: Path,
    lora_r: int = 8,
    quantize: Literal["bnb.nf4", "bnb.fp4"] | None = None,
    data: DataModule | None = None,
    train: TrainArgs = TrainArgs(max_steps=None),
    optimizer: str | dict = "AdamW",
    logger_name: Logger = "csv",
) -> None:
    pass
""",
    "litgpt/data/__init__.py": "from litgpt.data.base import JSON, Alpaca, DataModule\n",
    "litgpt/data/base.py": """
class DataModule:
    pass
@dataclass
class Alpaca(DataModule):
    mask_prompt: bool = False
@dataclass
class JSON(DataModule):
    json_path: Path
""",
    "torchtune/models/__init__.py": "from ._builders import lora_llama, qlora_llama\n",
    "torchtune/models/_builders.py": """
def lora_llama(lora_rank: int = 8, quantize_base: bool = False):
    pass
qlora_llama = partial(lora_llama, quantize_base=True)
""",
    "torchtune/training/__init__.py": """
class Adam:
    def __init__(self, params, lr=1, fused=False):
        pass
class Paged:
    def __init__(self, params, lr=1):
        pass
def rows(tokenizer, **others):
    pass
__all__ = ["Adam", "Paged",]
""",
    "recipes/lora_finetune_single_device.py": """
class Recipe:
    def setup(self, cfg):
        self._model = self._setup_model(cfg_model=cfg.model)
        self._optimizer = self._setup_optimizer(cfg.get("optimizer", None))
        self._rows = config.instantiate(cfg.dataset, None)
        if cfg.distil:
            self._teacher = config.instantiate(cfg.teacher)
    def _setup_model(self, cfg_model):
        with on_device():
            return config.instantiate(cfg_model)
    def _setup_optimizer(self, cfg_optimizer):
        if cfg_optimizer is None:
            return None
        return config.instantiate(cfg_optimizer, [])
@config.parse
def recipe_main(cfg):
    recipe = Recipe()
    recipe.setup(cfg=cfg)
""",
    "recipes/configs/small.yaml": """
model: {_component_: torchtune.models.qlora_llama, lora_rank: 8}
optimizer: {_component_: torchtune.training.Adam, lr: 0.1, fused: true}
dataset: {_component_: torchtune.training.rows}
""",
    "swift/template/constant.py": """
class Text:
    qwen = 'qwen'
    llama3 = 'llama3'
class TemplateType(Text):
    @classmethod
    def names(cls):
        pass
""",
    "swift/template/more.py": "register_template(TemplateMeta(\n    'by_hand', prefix=[]))\n",
}


def install(site):
    for name, text in SOURCES.items():
        path = site / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        for folder in path.relative_to(site).parents[:-1]:
            (site / folder / "__init__.py").touch()
