"""Small stand-ins for the libraries' source, each with the forms of declaration that the real one has."""

import textwrap

SOURCES = {
    "transformers/__init__.py": """
        from typing import TYPE_CHECKING
        _import_structure = {"trainer": ["Trainer"], "training_args": ["TrainingArguments"]}
        if TYPE_CHECKING:
            from .hf_argparser import HfArgumentParser as HfArgumentParser
            from .models import *
            from .trainer import Seq2SeqTrainer, Trainer
            from .training_args import TrainingArguments as TrainingArguments
        else:
            structure = define_import_structure(Path(__file__).parent / "models")
        """,
    "transformers/models/__init__.py": "",
    "transformers/models/auto/__init__.py": "",
    "transformers/models/auto/modeling_auto.py": """
        class AutoModelForCausalLM: ...
        class AutoModelForImageTextToText: ...
        __all__ = ["AutoModelForCausalLM", "AutoModelForImageTextToText"]
        """,
    "transformers/trainer_utils.py": """
        class SchedulerType(ExplicitEnum):
            '''class Decoy:'''
            LINEAR = "linear"
            COSINE = "cosine"  # or "sine"
            PLATEAU = "reduce_lr_on_plateau"

        class IntervalStrategy(ExplicitEnum):
            NO = "no"
            STEPS = "steps"
            EPOCH = "epoch"
        """,
    "transformers/training_args.py": """
        from .trainer_utils import (
            IntervalStrategy,
            SchedulerType,
        )

        @dataclass
        class TrainingArguments:
            '''
            documented: but not declared
            '''
            output_dir: str = None
            learning_rate: float = 5e-5
            do_eval: bool = False
            report_to: str | list[str] = "none"
            deepspeed: str | None = None
            lr_scheduler_type: SchedulerType | str = field(
                default="linear",
                metadata={"help": "# no comment"},
            )
            lr_scheduler_kwargs: dict | None = None
            eval_strategy: Union[IntervalStrategy, str] = "no"
            save_strategy: IntervalStrategy | str = "steps"
            eval_steps: float | None = None
            save_steps: float = 500
            logging_steps: float = 500
            load_best_model_at_end: bool = False
            remove_unused_columns: bool = True
            ddp_backend: str = field(default=None, metadata={"choices": ["nccl", "gloo"], "aliases": ["--backend"]})
            _n_gpu: int = field(init=False, default=-1)

            def __post_init__(self):
                self.eval_strategy = IntervalStrategy(self.eval_strategy)
                self.save_strategy = IntervalStrategy(self.save_strategy)
                self.lr_scheduler_type = SchedulerType(self.lr_scheduler_type)
                errors = (
                    "requires the save and eval strategy to match",
                    "a round multiple of the evaluation steps",
                    "lr_scheduler_type reduce_lr_on_plateau requires an eval strategy",
                    "--save_steps must be an integer",
                )
        """,
    "transformers/trainer.py": """
        @requires(
            backends=("torch",)
        )
        class Trainer:
            @deprecate_kwarg("old_model", new_name="model", version="9.0")
            def __init__(self, model=None, args=None, train_dataset=None, eval_dataset=None, processing_class=None):
                errors = "you didn't pass an `eval_dataset`", "evaluation requires an eval_dataset"

        class Seq2SeqTrainer(Trainer):
            def __init__(self, *args, beams=1, **kwargs):
                kwargs.pop("legacy", None)
                super().__init__(*args, **kwargs)
        """,
    "transformers/integrations/__init__.py": "",
    "transformers/integrations/integration_utils.py": 'INTEGRATION_TO_CALLBACK = {"wandb": WandbCallback}',
    "trl/__init__.py": """
        from .scripts.utils import TrlParser
        from .trainer import SFTConfig, SFTTrainer, Lenient
        """,
    "trl/trainer.py": """
        import transformers
        from transformers import Trainer

        @dataclass
        class SFTConfig(transformers.TrainingArguments):
            max_length: int = 1024
            packing: bool = False
            mode: Literal["keep_start", "keep_end"] = "keep_start"

        class SFTTrainer(Trainer):
            def __init__(self, model, args=None, eval_dataset=None):
                pass

        class Lenient:
            def __init__(self, **kwargs):
                self.options = kwargs
        """,
    "trl/scripts/__init__.py": "",
    "trl/scripts/utils.py": """
        class TrlParser(HfArgumentParser):
            def parse_args_and_config(self, return_remaining_strings=False, fail_with_unknown_args=True):
                self.parse_args_into_dataclasses(return_remaining_strings=return_remaining_strings)
                raise ValueError("Unknown arguments from config file")
        """,
    "trl/scripts/sft.py": """
        def make_parser():
            from trl import SFTConfig
            dataclass_types = (SFTConfig,)
        make_parser().parse_args_and_config(fail_with_unknown_args=False)
        """,
    "trl/cli/commands/training.py": "import torch.distributed.run\nlaunch_args = config_remaining + cli_remaining",
    "llamafactory/__init__.py": "",
    "llamafactory/hparams/__init__.py": "",
    "llamafactory/hparams/parser.py": """
        from transformers import TrainingArguments

        @dataclass
        class DataArguments:
            template: str | None = None
            cutoff_len: int = 2048
            val_size: float = 0.0
            finetuning_type: Literal["lora", "full"] = "lora"

            def __post_init__(self):
                assert self.finetuning_type in ["lora", "full"], "Invalid"

        _TRAIN_ARGS = [
            DataArguments,
            TrainingArguments,
        ]
        """,
    "llamafactory/data/__init__.py": "",
    "llamafactory/data/template.py": """
        def register_template(name, **formats): ...
        register_template(
            name="llama3",
        )
        register_template(name="qwen", stop=1)
        """,
    "swift/__init__.py": "",
    "swift/arguments/__init__.py": """
        from transformers import TrainingArguments

        @dataclass
        class SftArguments(TrainingArguments):
            tuner_type: str = "lora"
            ignore_args_error: bool = False
            torch_dtype: Literal["bfloat16", "float16", None] = None
        """,
    "deepspeed/__init__.py": "",
    "deepspeed/runtime/__init__.py": "",
    "deepspeed/runtime/zero/__init__.py": "",
    "deepspeed/runtime/zero/config.py": """
        class DeepSpeedConfigModel(BaseModel):
            model_config = ConfigDict(extra="forbid")

        class Device(str, Enum):
            cpu = "cpu"
            nvme = "nvme"

        class Offload(DeepSpeedConfigModel):
            device: Device = "cpu"
            pin_memory: bool = False

        class DeepSpeedZeroConfig(DeepSpeedConfigModel):
            stage: int = 0
            overlap_comm: Optional[bool] = None
            offload_optimizer: Optional[Offload] = None
            max_live_parameters: int = Field(1, ge=0,
                                             alias="stage3_max_live_parameters")
        """,
}


def install(site):
    """Write the stand-ins into a site-packages folder."""
    for name, source in SOURCES.items():
        path = site / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
