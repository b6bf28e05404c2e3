"""Keys that people paste from `TrainingArguments`, TRL and PEFT, under `train` or at the top of the file."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from jaxcp.config.generation import OF_OTHER_SAMPLERS
from jaxcp.config.objective import LOSS_TYPES, OF_THE_CORRECTION
from jaxcp.config.schema import FIELDS, SECTIONS
from jaxcp.config.training import TrainConfig
from jaxcp.errors import UserError, brief

# Keys that only have another name here.
RENAMED = {
    "output_dir": "output_dir",
    "model_name_or_path": "model.path",
    "model_revision": "model.revision",
    "dtype": "model.dtype",
    "torch_dtype": "model.dtype",
    "dataset_name": "data.train",
    "dataset_text_field": "data.text_column",
    "chat_template_path": "data.chat_template",
    "chat_template_kwargs": "data.chat_template_kwargs",
    "max_length": "data.seq_len",
    "max_seq_length": "data.seq_len",
    "packing": "data.packing",
    "warmup_ratio": "train.warmup_steps",
    "evaluation_strategy": "train.eval_strategy",
    "activation_checkpointing": "train.gradient_checkpointing",
    "activation_offloading": "train.offload_activations",
    "max_completion_length": "generation.max_new_tokens",
    "num_generations": "generation.num_generations",
    "top_p": "generation.top_p",
    "top_k": "generation.top_k",
} | {
    key: f"objective.{key}"
    for key in (
        *("beta", "loss_weights", "epsilon", "epsilon_high", "delta", "importance_sampling_level"),
        *("scale_rewards", "temperature", "disable_dropout", "reward_funcs", "reward_weights"),
        *("mask_truncated_completions", "num_iterations", "max_tool_calling_iterations", *OF_THE_CORRECTION),
    )
}
_IN_LORA = {"rank": "r", "lora_alpha": "alpha", "lora_dropout": "dropout"}
# With `use_peft`: each key's name under model.lora, and TRL's default.
WITH_USE_PEFT = {
    "lora_r": ("r", 16),
    "lora_alpha": ("alpha", 32),
    "lora_dropout": ("dropout", 0.05),
    "lora_target_modules": ("target_modules", None),
    "lora_target_parameters": ("target_parameters", None),
    "lora_modules_to_save": ("modules_to_save", None),
    "use_rslora": ("use_rslora", False),
}
_OF_DATASET = ("dataset_config", "dataset_train_split", "dataset_test_split")

# Keys that change no result. A star stands for any ending.
WITHOUT_EFFECT = (
    *("dataloader_*", "ddp_*", "hub_*", "trackio_*", "torch_compile*", "log_level*"),
    *("project", "disable_tqdm", "debug"),
    *("attn_implementation", "use_liger*", "liger_kernel_config", "use_cache", "tf32", "torch_empty_cache_steps"),
    *("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "trust_remote_code", "local_rank"),
    *("padding_free", "pad_to_multiple_of", "pad_token", "eval_packing", "dataset_num_proc", "remove_unused_columns"),
    *("label_names", "length_column_name", "do_eval", "do_predict", "bf16_full_eval", "prediction_loss_only"),
    *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "batch_eval_metrics"),
    *("logging_dir", "logging_strategy", "logging_first_step", "logging_nan_inf_filter", "log_on_each_node"),
    *("include_num_input_tokens_seen", "include_tokens_per_second", "include_for_metrics", "skip_memory_metrics"),
    *("save_only_model", "save_safetensors", "save_on_each_node", "enable_jit_checkpoint", "full_determinism"),
    *("restore_callback_states_from_checkpoint", "precompute_ref_*", "log_completions*", "num_completions_to_print"),
    *("log_multimodal", "log_unique_prompts", "cast_lm_head_to_fp32", "ds3_gather_for_generation"),
    # These steer another sampler, or a loss that is refused.
    *("use_vllm", "vllm_mode", "vllm_server_*", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"),
    *("vllm_model_impl", "vllm_enable_sleep_mode", "vllm_group_port", "vllm_max_model_length", "cache_implementation"),
    *("use_transformers_*", "transformers_continuous_*", "sapo_*", "vespo_*", "ref_model_*", "entropy_coef_*"),
    *("entropy_target", "bnb_4bit_quant_storage"),
)
_WITHOUT_EFFECT = re.compile("|".join((*WITHOUT_EFFECT, *OF_OTHER_SAMPLERS)).replace("*", ".*"))
_NULL_IS_NO_CAP = ("objective.delta", "objective.vllm_importance_sampling_clip_max")

_OWN_LOSS = "Write that loss as `jaxcp.Trainer(loss=…)`."
# Each key's values that say what jaxcp does anyway, and what to do about any other.
FOREIGN: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16": ((False,), "Write model.dtype=bfloat16."),
    "fp16_full_eval": ((False,), "Evaluation computes in model.dtype."),
    "fsdp": ((False, "", []), "Write mesh.fsdp=true."),
    "fsdp_config": (({},), "Write mesh.fsdp=true."),
    "deepspeed": ((), "Write mesh.fsdp=true, which shards what ZeRO-3 does."),
    "parallelism_config": ((), "Write mesh.dp, mesh.cp and mesh.tp."),
    "use_cpu": ((False,), "Set JAX_PLATFORMS=cpu in the environment."),
    "ignore_data_skip": ((False,), "A continued run goes straight to its next batch."),
    "dataloader_drop_last": ((False,), "The last batch is filled with empty rows, and never dropped."),
    "train_sampling_strategy": (("random",), "For the order of the files, write data.shuffle=false."),
    "group_by_length": ((False,), "Packing leaves little padding anyway."),
    "auto_find_batch_size": ((False,), "`jaxcp plan` says what fits."),
    "do_train": ((True,), "To evaluate alone, use `jaxcp predict`."),
    "push_to_hub": ((False,), "Upload output_dir/model with `hf upload`."),
    "assistant_only_loss": ((True,), "Only the assistant's tokens are trained."),
    "completion_only_loss": ((True,), "Only the completion is trained."),
    "packing_strategy": (("bfd", "ffd"), "Packing never splits a document that fits a row."),
    "eos_token": ((), "The saved model stops at its chat template's end-of-turn token anyway."),
    "model_init_kwargs": (({},), "Put fields of config.json under model.config."),
    "loss_type": (("nll", "chunked_nll"), "The loss of sft is the cross-entropy. See objective.loss_type."),
    "label_smoothing": ((0,), _OWN_LOSS),
    "f_divergence_type": (("reverse_kl",), _OWN_LOSS),
    "use_bias_correction_kl": ((True,), _OWN_LOSS),
    "ld_alpha": ((), ""),
    "top_entropy_quantile": ((1,), ""),
    "entropy_coef": ((0,), ""),
    "truncation_mode": (("keep_start",), "jaxcp never cuts a prompt: see data.overlong."),
    "max_prompt_length": ((), "jaxcp never cuts a prompt: see data.overlong."),
    "sync_ref_model": ((False,), "The reference is the model that the run started from."),
    "steps_per_generation": ((), "Each step samples its own batch: see objective.num_iterations."),
    "multi_objective_aggregation": (("sum_then_normalize",), "Rewards are added up, and then normalized."),
    "router_aux_loss_coef": ((0,), "Set it under model.config."),
    "vllm_importance_sampling_cap": ((), "Write vllm_importance_sampling_clip_max."),
    "bnb_4bit_quant_type": (("nf4",), ""),
    "lora_task_type": (("CAUSAL_LM",), ""),
    "label_smoothing_factor": ((0,), ""),
    "eval_delay": ((0,), ""),
} | dict.fromkeys(
    (
        *("neftune_noise_alpha", "optim_args", "optim_target_modules", "accelerator_config", "dataset_kwargs"),
        *("load_in_8bit", "use_dora", "use_bnb_nested_quant", "dataset_streaming", "shuffle_dataset"),
        *("use_weighting", "use_adaptive_entropy", "off_policy_mask_threshold", "vllm_structured_outputs_regex"),
    ),
    ((False,), ""),
)
_FOREIGN_IN_LORA = {"bias": "none", "task_type": "CAUSAL_LM", "use_dora": False, "init_lora_weights": True}
_KEPT_IN_TRAIN = {
    *TrainConfig.model_fields,
    *FOREIGN,
    *WITH_USE_PEFT,
    *_OF_DATASET,
    "use_peft",
    "load_in_4bit",
    "bf16",
    "data_seed",
}


def renamed(key: str, value: Any) -> tuple[str, Any]:
    """The dotted key, and its value, as jaxcp has them."""
    section, _, name = key.rpartition(".")
    if section == "model.lora":
        return f"{section}.{_IN_LORA.get(name, name)}", value
    if section == "objective" and RENAMED.get(name, "").startswith("generation."):
        return RENAMED[name], value
    if section not in ("", "train"):
        return key, value
    if name == "warmup_ratio" and type(value) in (int, float) and value >= 1:
        return f"train.{name}", value  # as warmup_steps it would count steps
    if name == "dataset_text_field" and value == "text":  # TRL's default, under which it trains conversations too
        value = None
    if name == "top_k" and value == -1:  # vLLM's word for all
        value = 0
    if name == "loss_type" and (isinstance(value, list) or any(value in names for names in LOSS_TYPES.values())):
        return "objective.loss_type", value
    if name in RENAMED:
        return RENAMED[name], value
    return f"train.{name}" if name in _KEPT_IN_TRAIN or _WITHOUT_EFFECT.fullmatch(name) else key, value


def put(raw: dict[str, Any], key: str, value: Any) -> Any:
    """Set a dotted key, and return what it was."""
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(raw.get(parent), dict | None):
            raise UserError(f"Can't set {key}: {parent} is {brief(raw[parent])}, and has no keys under it.")
        raw[parent] = dict(raw.get(parent) or {})  # a copy, since a YAML alias may share it
        raw = raw[parent]
    before, raw[last] = raw.get(last), value
    return before


def move_renamed_keys(raw: dict[str, Any]) -> Iterator[str]:
    """Yields a mistake for each setting that is given twice, with two values."""
    model = raw["model"] if isinstance(raw.get("model"), dict) else {}
    moves = []
    for prefix, keys in (
        ("", raw),
        ("train.", raw.get("train")),
        ("objective.", raw.get("objective")),
        ("model.lora.", model.get("lora")),
    ):
        for name in [name for name in keys if prefix or name not in SECTIONS] if isinstance(keys, dict) else ():
            assert keys is not None
            key, value = renamed(f"{prefix}{name}", keys[name])
            if key != f"{prefix}{name}":
                del keys[name]
                moves.append((f"{prefix}{name}", key, value))
    for written, key, value in moves:
        before = put(raw, key, value) if value is not None or key in _NULL_IS_NO_CAP else None
        if key == "train.warmup_steps" and not (before and value):  # a 0 gives way to the other, as in Trainer
            put(raw, key, before or value or 0)
        elif before not in (None, value):
            yield f"{written} is {brief(value)}, and {key}, which is the same setting, is {brief(before)}. Keep one."


def absorb_trainer_keys(raw: dict[str, Any], samples: bool) -> tuple[list[str], list[str]]:
    """Take out the keys that `Config` lacks. Returns the mistakes, and the keys that have no effect."""
    train, mistakes = raw["train"], []
    _absorb_sampling_keys(raw, samples)
    for section, (key, (exact, advice)) in itertools.product(("train", "objective"), FOREIGN.items()):
        if f"{section}.{key}" not in FIELDS and (value := raw[section].pop(key, None)) not in (None, *exact):
            mistakes.append(f"{section}.{key} is {brief(value)}, which is not supported. {advice or 'Leave it out.'}")
    for key in [key for key in raw["objective"] if _WITHOUT_EFFECT.fullmatch(str(key))]:
        train[key] = raw["objective"].pop(key)
    if "warmup_ratio" in train:
        mistakes.append(f"train.warmup_ratio is {train.pop('warmup_ratio')}. Give a fraction below 1.")
    if (seed := train.pop("data_seed", None)) is not None and train.setdefault("seed", seed) != seed:
        mistakes.append(f"train.data_seed is {brief(seed)}, but train.seed orders the rows too. Keep one.")
    if train.get("save_strategy", "steps") is None:
        del train["save_strategy"]
    passed = [key for key in train if _WITHOUT_EFFECT.fullmatch(str(key))] + _absorb_use_peft(raw)
    without_effect = [key for key in passed if train.pop(key) not in (None, OF_OTHER_SAMPLERS.get(key))]
    return [*mistakes, *_absorb_bf16(raw), *_absorb_no_evaluation(raw), *_absorb_peft_keys(raw)], without_effect


def _absorb_sampling_keys(raw: dict[str, Any], samples: bool) -> None:
    train, objective = raw["train"], raw["objective"]
    if train.get("steps_per_generation") == train.get("gradient_accumulation_steps", 1):  # as TRL works them out
        train |= {"steps_per_generation": None, "generation_batch_size": None}
    if train.get("num_generations_eval") == raw["generation"].get("num_generations", 8):
        train.pop("num_generations_eval", None)
    if samples and (shuffle := train.pop("shuffle_dataset", None)) is not None:  # under SFT, TRL shuffles in any case
        raw["data"].setdefault("shuffle", shuffle)
    if "use_vllm" in train and not raw["generation"].get("server"):  # that sampler is not the one which is used
        objective.pop("vllm_importance_sampling_correction", None)


def _absorb_use_peft(raw: dict[str, Any]) -> list[str]:
    """Returns the keys that are left without effect, since TRL reads them only with `use_peft`."""
    train, lora = raw["train"], raw["model"].get("lora")
    asked = train.pop("use_peft", None)
    if not (asked or lora is not None) or not isinstance(lora, dict | None):
        return [key for key in WITH_USE_PEFT if key in train]
    defaults = dict(WITH_USE_PEFT.values()) if asked else {}
    given = {name: train.pop(key) for key, (name, _) in WITH_USE_PEFT.items() if key in train}
    if given.get("target_modules") == ["all-linear"]:
        given["target_modules"] = "all-linear"
    raw["model"]["lora"] = defaults | given | (lora or {})
    return []


def absorb_dataset_keys(raw: dict[str, Any]) -> None:
    """As in TRL's scripts, a run that evaluates takes the test split, if one is named."""
    data, (subset, split, test_split) = raw["data"], (raw["train"].get(key) for key in _OF_DATASET)
    if isinstance(path := data.get("train"), str):
        for key in _OF_DATASET:
            raw["train"].pop(key, None)
        data["train"] = {"path": path, "subset": subset, "split": None if split == "train" else split}
        if test_split and raw["train"].get("eval_strategy") not in (None, "no", False):
            data.setdefault("eval", {"path": path, "subset": subset, "split": test_split})


def _absorb_bf16(raw: dict[str, Any]) -> Iterator[str]:
    if (bf16 := raw["train"].pop("bf16", None)) is not None:
        meant, found = "bfloat16" if bf16 else "float32", raw["model"].get("dtype", "auto")
        if not isinstance(bf16, bool) or found not in ("auto", meant):
            yield f"train.bf16 is {brief(bf16)}, and model.dtype is {brief(found)}. Set model.dtype alone."
        raw["model"]["dtype"] = meant


def _absorb_no_evaluation(raw: dict[str, Any]) -> Iterator[str]:
    train, data = raw["train"], raw["data"]
    if train.get("eval_strategy") in ("no", False):  # YAML reads a bare no as false
        if data.get("eval") is not None or data.get("eval_fraction") is not None:
            yield "train.eval_strategy is 'no', but data.eval is set. To evaluate nothing, write data.eval=null."
        del train["eval_strategy"]
        train.pop("eval_steps", None)


def _absorb_peft_keys(raw: dict[str, Any]) -> Iterator[str]:
    lora = raw["model"].get("lora")
    if raw["train"].pop("load_in_4bit", None) and (
        not isinstance(lora, dict) or lora.setdefault("frozen_dtype", "nf4") != "nf4"
    ):
        yield "train.load_in_4bit means model.lora.frozen_dtype=nf4. It needs LoRA, and no other type."
    if isinstance(lora := raw["model"].get("lora"), dict):
        for key, exact in _FOREIGN_IN_LORA.items():
            if (value := lora.pop(key, exact)) != exact:
                yield f"model.lora.{key} is {brief(value)}, which is not supported. jaxcp has only {brief(exact)}."
