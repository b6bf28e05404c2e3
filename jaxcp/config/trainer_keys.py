"""`TrainingArguments` that jaxcp has no key for, and that people paste under `train` all the same."""

import re
from typing import Any

from jaxcp.errors import UserError, brief

# Each key's values that say exactly what jaxcp does anyway, and what to do about any other value.
FOREIGN: dict[str, tuple[tuple[Any, ...], str]] = {
    "optim": (("adamw_torch", "adamw_torch_fused"), "The optimizer is AdamW: write adamw_torch, or leave it out."),
    "fp16": ((False,), "There is no float16 training: write model.dtype=bfloat16."),
    "tf32": ((False,), "float32 never uses TF32. For speed, write model.dtype=bfloat16."),
    "fsdp": ((False, "", []), "Write mesh.fsdp=true."),
    "deepspeed": ((), "Write mesh.fsdp=true, which shards what ZeRO-3 does."),
    "save_only_model": ((False,), "A checkpoint has the optimizer's state too: `jaxcp export` takes the model out."),
    "save_safetensors": ((True,), "Models are always saved as safetensors: leave it out."),
    "save_on_each_node": ((False,), "Hosts write one checkpoint together, in a shared output_dir: leave it out."),
    "ignore_data_skip": ((False,), "A continued run goes straight to its next batch: leave it out."),
    "load_best_model_at_end": ((False,), "Give the best step's checkpoint to `jaxcp export`, and leave it out."),
    "logging_strategy": (("steps",), "Write train.logging_steps."),
    "evaluation_strategy": ((), "Write train.eval_strategy."),
    "warmup_ratio": ((0,), "Write the same fraction as train.warmup_steps."),
    "activation_checkpointing": ((False,), "Write train.gradient_checkpointing=true."),
    "label_smoothing_factor": ((0,), "There is no label smoothing: leave it out."),
    "dataloader_drop_last": ((False,), "The last batch is filled with empty rows, never dropped: leave it out."),
    "do_train": ((True,), "This command always trains: leave it out."),
    "do_eval": ((), "Setting data.eval turns evaluation on: leave it out."),
    "push_to_hub": ((False,), "Upload output_dir/model with `hf upload`, and leave it out."),
    "data_seed": ((), "Write train.seed."),
    "assistant_only_loss": ((True,), "Only the assistant's tokens are trained: leave it out."),
    "completion_only_loss": ((True,), "Only the completion is trained: leave it out."),
    "dataset_text_field": (("text",), "Write data.text_column."),
    "chat_template_path": ((), "Write data.chat_template."),
    "logging_dir": ((), "TensorBoard's files go to output_dir/tensorboard: leave it out."),
    "max_length": ((), "Write data.seq_len."),
    "max_seq_length": ((), "Write data.seq_len."),
}


# Keys whose nearest known one would mislead.
_WITHOUT_MEANING = re.compile(r"(dataloader|ddp|hub)_.*|remove_unused_columns")


def absorb_trainer_keys(config: dict[str, Any]) -> None:
    """Take these keys out of `config["train"]`, refusing any whose meaning can't be kept."""
    train = config["train"]
    for key, (exact, advice) in FOREIGN.items():
        if (value := train.pop(key, None)) is not None and value not in exact:
            raise UserError(f"train.{key} is {brief(value)}. {advice}")

    for key in filter(_WITHOUT_MEANING.fullmatch, map(str, train)):
        raise UserError(f"Unknown config key train.{key}: jaxcp has no such setting. Leave it out.")

    if isinstance(lora := config["model"].get("lora"), dict):
        _absorb_peft_keys(lora)

    if train.get("save_strategy", "steps") is None:
        del train["save_strategy"]

    if (bf16 := train.pop("bf16", None)) is not None:
        meant, found = "bfloat16" if bf16 else "float32", config["model"].get("dtype", "auto")
        if not isinstance(bf16, bool) or found not in ("auto", meant):
            raise UserError(f"train.bf16 is {brief(bf16)}, and model.dtype is {brief(found)}. Set model.dtype alone.")
        config["model"]["dtype"] = meant

    if train.get("eval_strategy") in ("no", False):  # YAML reads a bare no as false
        if config["data"].get("eval") is not None or config["data"].get("eval_fraction") is not None:
            raise UserError(
                "train.eval_strategy is 'no', but data.eval is set. To evaluate nothing, write data.eval=null."
            )
        del train["eval_strategy"]


def _absorb_peft_keys(lora: dict[str, Any]) -> None:
    if "lora_alpha" in lora and "alpha" not in lora:
        lora["alpha"] = lora.pop("lora_alpha")
    for key, exact in {"lora_dropout": 0, "dropout": 0, "bias": "none", "task_type": "CAUSAL_LM"}.items():
        if (value := lora.pop(key, exact)) != exact:
            raise UserError(f"model.lora.{key} is {brief(value)}. jaxcp has only {brief(exact)}: leave it out.")
