"""The peers' half of the races. The first argument names a function here, and the others are that function's."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

Row = dict[str, torch.Tensor]
SETTINGS = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "optim": "adamw_torch_fused", "use_cpu": True}
SETTINGS |= {"logging_steps": 1, "save_strategy": "no"}


class LossLog(transformers.TrainerCallback):
    """Writes each step's loss as jaxcp does."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(logs) + "\n")


class DocumentTrainer(transformers.Trainer):
    """Takes one optimizer step for each row, with each of its documents as a microbatch.

    That gives every document SDPA's causal fast path. A packed row would get a dense mask, which skips no work.
    """

    def get_batch_samples(self, rows: Iterator[Row], _: int, device: torch.device) -> tuple[list[Row], torch.Tensor]:
        row = next(rows)
        starts = (row["position_ids"][0] == 0).nonzero()[1:, 0]
        documents = [{"input_ids": ids, "labels": ids} for ids in row["input_ids"].tensor_split(starts, dim=1)]
        return [{"documents": documents}], self._get_num_items_in_batch(documents, device)

    def training_step(self, model: torch.nn.Module, row: dict[str, list[Row]], labels: torch.Tensor) -> torch.Tensor:
        microbatch = super().training_step
        return sum(microbatch(model, document, labels) for document in row["documents"])


def create(folder: str, config: str) -> None:
    torch.manual_seed(0)
    fields = json.loads(config)
    kind = transformers.AutoModelForImageTextToText if "vision_config" in fields else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(**fields))
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # a new one sends every token to expert 0
            table.copy_(torch.rand(len(table), model.config.n_routed_experts).argsort()[:, : table.shape[1]])
    model.save_pretrained(folder)


def arguments(out: str) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        out,
        train_sampling_strategy="sequential",
        **SETTINGS,
        remove_unused_columns=False,
    )


def train(folder: str, data: str, out: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)  # SDPA, if it has that
    DocumentTrainer(model, arguments(out), train_dataset=rows, callbacks=[LossLog(Path(out, "metrics.jsonl"))]).train()


def images(folder: str, data: str, out: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def collate(batch: list[dict[str, Any]]) -> Row:
        ids = torch.tensor([batch[0]["input_ids"]])
        is_image = ids == model.config.image_token_id
        text = {"input_ids": ids, "labels": ids.masked_fill(is_image, -100), "mm_token_type_ids": is_image.int()}
        return text | dict(processor(batch[0]["images"], return_tensors="pt"))

    transformers.Trainer(model, arguments(out), collate, rows, callbacks=[LossLog(Path(out, "metrics.jsonl"))]).train()


def score_only_labels() -> None:
    """On a CPU, TRL takes every position through the head. On a GPU it takes only the labels."""
    mock.patch("trl.trainer.utils._use_triton", return_value=True).start()


def dpo(folder: str, data: str, out: str, scored: str) -> None:
    import datasets
    import trl

    if scored == "labels":
        score_only_labels()

    class TokenizedTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: datasets.Dataset, *_: Any, **__: Any) -> datasets.Dataset:
            return dataset

    args = trl.DPOConfig(
        out,
        learning_rate=1e-6,
        train_sampling_strategy="sequential",
        **SETTINGS,
        bf16=False,
        gradient_checkpointing=False,
        max_length=None,
        precompute_ref_log_probs=True,
    )
    pairs = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    log = LossLog(Path(out, "metrics.jsonl"))
    TokenizedTrainer(model, args=args, train_dataset=pairs, processing_class=tokenizer, callbacks=[log]).train()


@torch.inference_mode()
def generate(folder: str, data: str, out: str, count: str, new: str, from_cache: bool = False) -> None:
    """Each step logs the number of tokens that it drew as its loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    Path(out).mkdir()
    for record in map(json.loads, Path(data).read_text().splitlines()):
        ids, cache = torch.tensor([record["prompt_ids"]]), None
        if from_cache:
            (cache := model.model(ids[:, :-1], use_cache=True).past_key_values).batch_repeat_interleave(int(count))
        ids, settings = ids.repeat(int(count), 1), {"do_sample": True, "top_k": 0, "max_new_tokens": int(new)}
        drawn = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **settings)
        LossLog(Path(out, "metrics.jsonl")).on_log(logs={"loss": drawn.numel() - ids.numel()})


def grpo(folder: str, data: str, out: str, count: str, new: str) -> None:
    import datasets
    import trl

    score_only_labels()
    prompts = [json.loads(line)["prompt_ids"] for line in Path(data).read_text().splitlines()]

    class TokenizedTrainer(trl.GRPOTrainer):
        def _tokenize_prompts(self, numbers: list[str]) -> tuple[Any, ...]:
            return [prompts[int(number)] for number in numbers], *super()._tokenize_prompts(numbers)[1:]

    args = trl.GRPOConfig(
        out,
        gradient_accumulation_steps=int(count),
        num_generations=int(count),
        max_completion_length=int(new),
        **SETTINGS,
        bf16=False,
        gradient_checkpointing=False,
    )
    TokenizedTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        lambda completion_ids, **_: [sum(x % 2 for x in ids) / len(ids) for ids in completion_ids],
        args,
        datasets.Dataset.from_list([{"prompt": str(number)} for number in range(len(prompts))]),
        processing_class=transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        callbacks=[LossLog(Path(out, "metrics.jsonl"))],
    ).train()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    jobs = {job.__name__: job for job in (create, train, dpo, images, generate, grpo)}
    (jobs | {"generate_from_cache": partial(generate, from_cache=True)})[sys.argv[1]](*sys.argv[2:])
