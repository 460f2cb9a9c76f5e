"""Hugging Face's Trainer on a tiny GPT-2. The loop, DDP and every collective are theirs."""

import json
import sys

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (48, 16))]
arguments = TrainingArguments(
    "trained",
    max_steps=6,
    logging_steps=1,
    per_device_train_batch_size=4,
    use_cpu=True,
    ddp_backend="gloo",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    weights = sum(parameter.double().sum().item() for parameter in model.parameters())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    with open(sys.argv[1], "w") as file:
        json.dump({"losses": losses, "weights": weights.hex()}, file)
