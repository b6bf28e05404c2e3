"""Pairs and groups of rollouts for tests, and what `transformers` and TRL make of them."""

import numpy as np
import pytest

from jaxcp.config.load import load_config
from jaxcp.data.splits import SplitReader
from jaxcp.data.trees.stored import Sharing
from jaxcp.loop.reporting.console import Console
from tests.chats import save_tokenizer
from tests.support import TINY, load_reference_model, reference_libraries, save_reference_model, write_jsonl

SIZES = [(21, 7, 4), (1, 3, 9), (9, 1, 2), (14, 8, 8)]


def random_pairs(sizes=SIZES, seed=0):
    random, names = np.random.default_rng(seed), ("prompt_ids", "chosen_ids", "rejected_ids")
    return [{name: random.integers(97, size=n).tolist() for name, n in zip(names, each, strict=True)} for each in sizes]


def random_groups(seed=0):
    """With a tool's output in some completions, and one that is masked throughout."""
    random, groups = np.random.default_rng(seed), []
    for prompt, *lengths in ((17, 5, 3, 6), (2, 4, 7, 1), (8, 2, 5, 4)):
        groups.append(
            {
                "prompt_ids": random.integers(97, size=prompt).tolist(),
                "completion_ids": [random.integers(97, size=n).tolist() for n in lengths],
                "completion_mask": [[int(n != 2 and at != 2) for at in range(n)] for n in lengths],
                "rewards": random.random(3).tolist(),
            }
        )
    return groups


def completions_of(record):
    return record.get("completion_ids") or [record["chosen_ids"], record["rejected_ids"]]


def rows_of(folder, records, overrides="", tokenizer=None, sharing=Sharing.ALL):
    raw = {"output_dir": "unused", "model": {"config": TINY}, "train": {"global_batch_size": 1}}
    raw["data"] = {"train": write_jsonl(folder / "records.jsonl", records), "seq_len": 64, "shuffle": False}
    config = load_config(raw, overrides.split())
    return SplitReader(config, tokenizer, 300, Console(), sharing).read(["train"])["train"]


def save_model_for_trl(folder, **fields):
    return save_tokenizer(save_reference_model(folder, TINY | {"vocab_size": 300} | fields))


def logprobs_alone(model, record, temperature=1.0):
    """Of each completion's tokens, with the prompt before it and nothing else."""
    torch, _ = reference_libraries()
    prompt, found = record["prompt_ids"], []
    for completion in completions_of(record):
        logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        found.append((logits / temperature).log_softmax(-1)[range(len(completion)), completion])
    return found


def trl_trainer(kind, folder, out, records, rewards=lambda **_: [], **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
    settings |= {"save_strategy": "no", "logging_steps": 1, "train_sampling_strategy": "sequential"}
    given = {
        "model": load_reference_model(folder),
        "processing_class": reference_libraries()[1].AutoTokenizer.from_pretrained(folder),
        "train_dataset": datasets.Dataset.from_list(records),
    }
    if kind == "grpo":
        return trl.GRPOTrainer(args=trl.GRPOConfig(out, **settings), reward_funcs=rewards, **given)

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    return Tokenized(args=trl.DPOConfig(out, **settings), ref_model=load_reference_model(folder), **given)
