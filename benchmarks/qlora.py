"""QLoRA of SmolLM2-135M: jaxcp's losses beside those of PEFT with bitsandbytes, from the same adapter and batches."""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import jaxcp

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 128
RECIPE = {"max_steps": 8, "learning_rate": 1e-3, "logging_steps": 1, "per_device_train_batch_size": 1}


def main(folder: Path) -> int:
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(Path(json.decoder.__file__).read_text())["input_ids"]
    records = [{"input_ids": ids[step * TOKENS :][:TOKENS]} for step in range(RECIPE["max_steps"])]
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=four_bits, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.save_pretrained(folder / "adapter")

    config = {
        "output_dir": folder / "ours",
        "model": {"path": MODEL, "lora": {"path": folder / "adapter", "frozen_dtype": "nf4"}},
        "mesh": {"cp": 2},
        "data": {"seq_len": TOKENS, "shuffle": False, "packing": False},
        "train": RECIPE,
    }
    ours = jaxcp.Trainer(config, train_dataset=records).train().metrics
    arguments = transformers.TrainingArguments(
        folder / "theirs", use_cpu=True, train_sampling_strategy="sequential", save_strategy="no", **RECIPE
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[x | {"labels": x["input_ids"]} for x in records])
    trainer.train()

    losses = ([line["loss"] for line in lines if "loss" in line] for lines in (ours, trainer.state.log_history))
    print(f"largest gap in loss: {(gap := max(abs(a - b) for a, b in zip(*losses, strict=True))):.1e}")
    return int(gap > 1e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
