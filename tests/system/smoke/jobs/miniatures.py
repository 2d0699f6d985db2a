"""Loads models in the ways that scripts do, under the hook. Prints the name of each way and what came of it."""

import json
import os
import traceback
from pathlib import Path

import peft
import torch
import torch.distributed.checkpoint as shards
import transformers as hf
from safetensors.torch import save_file

SHAPE = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_hidden_layers": 3}
LLAMA = {"model_type": "llama", "vocab_size": 300, "num_key_value_heads": 4, **SHAPE}
TOKENS = torch.arange(3, 19).reshape(2, 8)
REMOTE_CODE = """
import torch, transformers
class Config(transformers.PretrainedConfig):
    model_type = "remote"
    def __init__(self, hidden_size=8, vocab_size=8, **kwargs):
        self.hidden_size, self.vocab_size = hidden_size, vocab_size
        super().__init__(**kwargs)
class Model(transformers.PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.name_while_built = config._name_or_path
        self.table = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.post_init()
"""


def folder(name, **config):
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def step(model, **inputs):
    model.train()(**{"input_ids": TOKENS, "labels": TOKENS, **inputs}).loss.backward()


def decoder():
    model = hf.AutoModelForCausalLM.from_pretrained(folder("llama", **LLAMA), use_cache=False)
    step(model)
    assert type(model) is hf.LlamaForCausalLM
    assert model.name_or_path == model.config._name_or_path == "llama"
    assert (len(model.model.layers), model.lm_head.weight.shape) == (3, (300, 32))
    assert model.config.use_cache is False
    assert hf.AutoConfig.from_pretrained("llama").hidden_size == 32


def encoder_with_keywords():
    name = folder("bert", model_type="bert", vocab_size=300, **SHAPE)
    for kind in (hf.AutoModelForSequenceClassification, hf.BertForSequenceClassification):
        assert kind.from_pretrained(name, num_labels=5).classifier.weight.shape == (5, 32)
    assert hf.BertModel.from_pretrained(name, add_pooling_layer=False).pooler is None


def encoder_decoder():
    name = folder("t5", model_type="t5", d_model=1024, num_layers=2, vocab_size=300, decoder_start_token_id=0)
    step(hf.AutoModelForSeq2SeqLM.from_pretrained(name))


def experts():
    name = folder("mixtral", **LLAMA | {"model_type": "mixtral"})
    step(hf.AutoModelForCausalLM.from_pretrained(name, output_router_logits=True))


def vision_and_language():
    vision = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **SHAPE, "hidden_size": 256}
    sizes = {"image_token_index": 299, "image_seq_length": 4}
    name = folder("llava", model_type="llava", text_config=LLAMA, vision_config=vision, **sizes)
    tokens = TOKENS.clone()
    tokens[:, :4] = 299
    model = hf.LlavaForConditionalGeneration.from_pretrained(name)
    step(model, input_ids=tokens, pixel_values=torch.rand(2, 3, 28, 28))


def remote_code():
    classes = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    name = folder("remote", model_type="remote", auto_map=classes, hidden_size=4096, vocab_size=300)
    Path(name, "code.py").write_text(REMOTE_CODE)
    model = hf.AutoModel.from_pretrained(name, trust_remote_code=True)
    assert (model.table.weight.shape, model.name_while_built) == ((300, 32), "remote")


def built_by_the_script():
    assert hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=300, **SHAPE)).lm_head.in_features == 32
    config = hf.AutoConfig.from_pretrained(folder("edited", **LLAMA))
    config.hidden_size = 1024
    model = hf.AutoModelForCausalLM.from_config(config)
    step(model)
    assert model.lm_head.in_features == 32


def small_model_is_real():
    model = hf.GPT2Model(hf.GPT2Config(n_embd=48, n_head=2, n_layer=1, vocab_size=300))
    model.save_pretrained("small")
    assert torch.equal(hf.AutoModel.from_pretrained("small").wte.weight, model.wte.weight)
    assert model.wte.embedding_dim == 48


def stored_in_16_bits():
    model = hf.GPT2Model(hf.GPT2Config(n_embd=48, n_head=2, n_layer=1, vocab_size=300))
    model.config.save_pretrained("half")
    weights = {name: torch.ones_like(weight) for name, weight in model.state_dict().items()}
    with torch._C.DisableTorchFunction():
        weights = {name: weight.bfloat16() for name, weight in weights.items()}
    save_file(weights, "half/model.safetensors", metadata={"format": "pt"})
    torch.save(weights, "half.pt")
    assert hf.AutoModel.from_pretrained("half").wte.weight.eq(1).all()
    assert torch.load("half.pt")["wte.weight"].eq(1).all()


def reloads_its_own_save():
    model = hf.AutoModelForCausalLM.from_pretrained(folder("llama", **LLAMA))
    model.lm_head.weight.data.fill_(7)
    model.save_pretrained("saved")
    assert hf.AutoModelForCausalLM.from_pretrained("saved").lm_head.weight.eq(7).all()


def misspelt_keyword_still_fails():
    try:
        hf.AutoModelForCausalLM.from_pretrained(folder("llama", **LLAMA), use_cahce=False)
    except TypeError as error:
        assert "use_cahce" in str(error)
    else:
        raise AssertionError("it loaded")


def quantised_lora():
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder("qlora", **LLAMA),
        quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True),
        attn_implementation="flash_attention_2",
        torch_dtype=torch.bfloat16,
        device_map={"": 0},
    )
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    torch.optim.AdamW(model.parameters())
    step(model)


def stored_quantised():
    name = folder("gptq", **LLAMA, quantization_config={"quant_method": "gptq", "bits": 4})
    step(hf.AutoModelForCausalLM.from_pretrained(name))
    step(hf.LlamaForCausalLM.from_pretrained(name))


def only_its_config_is_cached():
    commit = "1" * 40
    repository = Path("hub/models--lab--large")
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots").mkdir()
    folder(repository / "snapshots" / commit, **LLAMA)
    for kind in (hf.AutoModelForCausalLM, hf.LlamaForCausalLM):
        assert kind.from_pretrained("lab/large", cache_dir="hub", revision="main").name_or_path == "lab/large"


def real_shards():
    shards.save({"weight": torch.ones(512, 512)}, checkpoint_id="shards")
    os.utime("shards/.metadata", (0, 0))
    state = {"weight": torch.zeros(32, 32)}
    shards.load(state, checkpoint_id="shards")
    assert not state["weight"].any()


def real_adapter():
    peft.LoraConfig(r=4, target_modules=["q_proj"], base_model_name_or_path="llama").save_pretrained("adapter")
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{layer}.lora_A.weight": torch.ones(4, 512), f"{layer}.lora_B.weight": torch.ones(512, 4)}
    save_file(weights, "adapter/adapter_model.safetensors")
    base = hf.AutoModelForCausalLM.from_pretrained(folder("llama", **LLAMA))
    step(peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True))
    assert "default" in hf.AutoModelForCausalLM.from_pretrained("adapter").peft_config


def real_checkpoint():
    model = hf.AutoModelForCausalLM.from_pretrained(folder("llama", **LLAMA))
    model.load_state_dict({"lm_head.weight": torch.ones(300, 512)}, strict=False)
    optimizer = torch.optim.AdamW([model.lm_head.weight])
    moments = {"step": torch.tensor(9.0), "exp_avg": torch.ones(300, 512), "exp_avg_sq": torch.ones(300, 512)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: moments}})
    step(model)
    optimizer.step()
    try:
        model.load_state_dict({"lm_head.weight": torch.ones(301, 512)}, strict=False)
    except RuntimeError as error:
        assert "size mismatch" in str(error)
    else:
        raise AssertionError("another model's checkpoint loaded")


def cuda_calls():
    assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.set_device(device)
    torch.cuda.manual_seed_all(0)
    layer = torch.nn.Linear(2, 2, device=0, dtype=torch.float16).cuda().half().to("cuda:0", torch.bfloat16)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    scaler = torch.cuda.amp.GradScaler()
    rows = torch.randn(4, 2, device="cuda", generator=torch.Generator("cuda"))
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for batch in torch.utils.data.DataLoader(rows, batch_size=2, pin_memory=True):
        batch = batch.pin_memory().cuda(0, non_blocking=True).to(device=torch.device(0)).requires_grad_()
        with torch.autocast("cuda", dtype=torch.float16), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):
            loss = torch.utils.checkpoint.checkpoint(
                lambda x: torch.compile(layer)(x.cuda()), batch, use_reentrant=True
            )
        scaler.scale(loss.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.save(layer.state_dict(), "layer.pt")
    layer.load_state_dict(torch.load("layer.pt", map_location="cuda:0"))
    assert torch.compile(layer)._orig_mod is layer
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) / torch.cuda.max_memory_allocated() > 0
    assert (layer.weight.device, layer.weight.dtype) == (device, torch.float32)


WAYS = [
    *(decoder, encoder_with_keywords, encoder_decoder, experts, vision_and_language, remote_code, built_by_the_script),
    *(small_model_is_real, reloads_its_own_save, misspelt_keyword_still_fails, quantised_lora, real_adapter),
    *(real_checkpoint, stored_in_16_bits, stored_quantised, only_its_config_is_cached, real_shards, cuda_calls),
]
errors = {}
for way in WAYS:
    try:
        way()
    except Exception:
        errors[way.__name__] = traceback.format_exc()
print(json.dumps({"tried": len(WAYS), "errors": errors}))
