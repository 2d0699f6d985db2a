"""Writes a change to the fields that `fields.py` reads."""

from typing import Any

from preflight.core.edits import Code, Line, Spelling, code
from preflight.job.training.writer import Writer

TORCH_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
ATTENTION_NAMES = {"flash": "flash_attention_2"}
# What a script with no setting for it can be given.
CODE = {
    ("gradient_checkpointing", True): "model.gradient_checkpointing_enable()",
    ("optimizer", "adamw_bnb_8bit"): "bitsandbytes.optim.AdamW8bit(...)",
    ("device_map", "device"): 'from_pretrained(..., device_map={"": int(os.environ.get("LOCAL_RANK", 0))})',
}
ADD_LORA = "model = peft.get_peft_model(model, peft.LoraConfig())"
LOAD_IN_4_BITS = "from_pretrained(..., quantization_config=BitsAndBytesConfig(load_in_4bit=True))"
DESCRIPTIONS = {
    "micro_batch": "the batch size per GPU",
    "gradient_accumulation": "the steps of gradient accumulation",
    "eval_batch": "the evaluation's batch size",
    "seq_len": "the limit on tokens",
    "loader_workers": "the loader's num_workers",
    "loader_prefetch": "the loader's prefetch_factor",
    "weights_dtype": "the weights' type",
    "output_dir": "the output folder",
}


def write(writer: Writer, field: str, value: Any) -> list[Line]:
    """The lines that give one field a value."""
    if preset := writer.preset(field, value):
        return preset
    if field == "precision":
        lines = _precision(writer, value)
    elif field == "weights_dtype":
        lines = _weights_dtype(writer, value)
    elif field == "attention":
        lines = _attention(writer, value)
    else:
        lines = _plain(writer, field, value)
    return lines or [writer.in_prose(DESCRIPTIONS.get(field, field), value)]


def write_tuning(writer: Writer, tuning: str) -> list[Line]:
    """The lines that turn a job to "lora" or "qlora"."""
    if preset := writer.preset("tuning", tuning):
        return preset
    if writer.framework or tuning == "full":
        return [writer.in_prose("the tuning", tuning)]
    lines = []
    if tuning == "qlora":
        lines.append(code(LOAD_IN_4_BITS))
    if writer.training.tuning == "full":
        lines.append(code(ADD_LORA))
    return lines


def _plain(writer: Writer, field: str, value: Any) -> list[Line]:
    spelling = writer.spelling(field)
    is_our_own_word = (field, value) == ("device_map", "device")
    if spelling and not is_our_own_word:
        return [spelling.line(value)]
    if (field, value) in CODE and not writer.framework:
        return [code(CODE[field, value])]
    return []


def _attention(writer: Writer, kind: str) -> list[Line]:
    name = ATTENTION_NAMES.get(kind, kind)
    if spelling := writer.spelling("attention"):
        return [spelling.line(kind if spelling.words else name)]
    if writer.framework:
        return []
    return [code(f'from_pretrained(..., attn_implementation="{name}")')]


def _weights_dtype(writer: Writer, dtype: str) -> list[Line]:
    dialect = writer.training.dialect
    if spelling := writer.spelling("weights_dtype"):
        line = _dtype_line(writer, spelling, dtype)
    elif writer.framework:
        return []
    else:
        line = code(f"from_pretrained(..., {dialect.dtype_keyword}=torch.{TORCH_DTYPES[dtype]})")
    names_torch = line.form == "code" or isinstance(line.value, Code)
    if names_torch and dialect.lacks_torch:
        return [line, code("import torch")]
    return [line]


def _dtype_line(writer: Writer, spelling: Spelling, dtype: str) -> Line:
    """A job that says bf16 now gets fp32; any other gets torch's name."""
    typed = [each.value for each in writer.training.given.values() if each.spelling == spelling]
    if spelling.words or any(str(word) in TORCH_DTYPES for word in typed):
        return spelling.line(dtype)
    if spelling.form == "keyword":
        return spelling.line(Code(f"torch.{TORCH_DTYPES[dtype]}"))
    return spelling.line(TORCH_DTYPES[dtype])


def _precision(writer: Writer, precision: str) -> list[Line]:
    """A precision is set by a word, as in --mixed_precision, or by one of two switches."""
    training = writer.training
    word = "no" if precision == "fp32" else precision
    if spelling := writer.spelling("precision"):
        return [spelling.line(word if "mixed" in spelling.name else precision)]
    lines = []
    old = training.argument(training.precision)
    if old and old.value:
        lines.append(writer.argument(training.precision, False))
    if precision != "fp32":
        lines.append(_precision_switch(writer, precision))
    accelerate = writer.job.accelerate if writer.job else None
    if accelerate and accelerate.mixed_precision in ("fp16", "bf16"):
        lines.append(writer.accelerate("mixed_precision", word))
    return [line for line in lines if line]


def _precision_switch(writer: Writer, precision: str) -> Line | None:
    """The line that turns this precision on. A script that we can't read, and that takes --bf16, takes --fp16."""
    if line := writer.argument(precision, True):
        return line
    old = writer.training.given.get(writer.training.precision)
    if old and old.spelling and not writer.training.dialect.script_read:
        return old.spelling.named(precision).line(True)
    if old and old.spelling:
        return writer.in_prose("the precision", precision)
    return None
