"""A small real finetune: a few steps of distilgpt2, on GPUs or on the CPU.

preflight run -- torchrun --nproc_per_node=2 examples/finetune.py --output_dir out
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model_name_or_path", default="distilbert/distilgpt2")
parser.add_argument("--output_dir", default="out")
parser.add_argument("--max_steps", type=int, default=5)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path)
tokenizer.pad_token = tokenizer.eos_token
sums = [f"{a} plus {b} is {a + b}." for a in range(8) for b in range(8)]
batch = tokenizer(sums, padding="max_length", max_length=16, truncation=True)
rows = [
    {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": [id if seen else -100 for id, seen in zip(ids, mask, strict=True)],
    }
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
]

model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path)
arguments = TrainingArguments(
    output_dir=options.output_dir,
    max_steps=options.max_steps,
    per_device_train_batch_size=2,
    save_strategy="no",
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model=model, args=arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()  # gloo may abort a rank that exits with its process group still open
