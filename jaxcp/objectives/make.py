"""The objective that a config asks for."""

import math
from functools import partial

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.data.batch import OLD, batch_columns
from jaxcp.errors import UserError
from jaxcp.objectives.dpo import dpo_loss
from jaxcp.objectives.function import FunctionObjective, LossFunction, OnPolicy
from jaxcp.objectives.grpo import Correction, grpo_loss
from jaxcp.objectives.labels import Labels, Mean
from jaxcp.objectives.objective import Objective
from jaxcp.objectives.sft import SFT


def make_objective(config: ObjectiveConfig, average_across_devices: bool, max_new_tokens: int = 256) -> Objective:
    if (columns := batch_columns(config)) is None:
        return SFT(average_across_devices)
    function = _function(config.resolved(), max_new_tokens)
    if config.samples:
        all_count = config.uses_reference or bool(config.vllm_importance_sampling_correction)
        return OnPolicy(function, columns, config.temperature, all_count)
    return FunctionObjective(function, columns, config.temperature)


def negative_logprobs(labels: Labels) -> Mean:
    """It stands in for a user's own loss where only the step's size matters."""
    return Mean(-labels.logprobs)


def _function(config: ObjectiveConfig, max_new_tokens: int) -> LossFunction:
    beta, types = config.beta or 0.0, config.loss_type or []
    if config.type == "dpo":
        return partial(
            dpo_loss, beta=beta, terms=tuple(zip(types, config.loss_weights or [1.0] * len(types), strict=True))
        )
    if config.type == "grpo":
        is_corrected = config.vllm_importance_sampling_correction
        bounds = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
        return partial(
            grpo_loss,
            loss_type=types[0],
            epsilon=config.epsilon,
            epsilon_high=config.epsilon if config.epsilon_high is None else config.epsilon_high,
            delta=config.delta or math.inf,
            beta=beta,
            by_sequence=config.importance_sampling_level == "sequence",
            old_column=OLD if config.num_iterations > 1 else None if config.samples or is_corrected else "logprobs",
            correction=Correction(config.vllm_importance_sampling_mode, *bounds) if is_corrected else None,
            max_new_tokens=max_new_tokens,
        )
    if config.function is None:
        raise UserError("objective.type is custom, which needs a function. Run it as jaxcp.Trainer(config, loss=…).")
    return config.function
