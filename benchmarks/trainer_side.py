"""The `Trainer` half of race.py: `create MODEL_DIR CONFIG_JSON`, or `train MODEL_DIR DATA OUT_DIR`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers


class LossLog(transformers.TrainerCallback):
    """Writes each step's loss as jaxcp does."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(logs) + "\n")


def create(folder: str, config: str) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**json.loads(config)))
    model.save_pretrained(folder)


def example(line: str) -> dict[str, torch.Tensor]:
    """Restarting positions keep packed documents apart. One document gets none, and so SDPA's causal fast path."""
    row = {key: torch.tensor(values) for key, values in json.loads(line).items()}
    first = row["position_ids"] == 0
    row["labels"] = row["input_ids"].masked_fill(first, -100)
    if first.sum() == 1:
        del row["position_ids"]
    return row


def train(folder: str, data: str, out: str) -> None:
    rows = [example(line) for line in Path(data).read_text().splitlines()]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)  # SDPA, if it has that
    args = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[LossLog(Path(out, "metrics.jsonl"))]).train()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    {"create": create, "train": train}[sys.argv[1]](*sys.argv[2:])
