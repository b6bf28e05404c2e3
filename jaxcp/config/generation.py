"""The keys under `generation`."""

from pydantic import Field

from jaxcp.config.fields import Count, Names, Section, Whole

# Pasted keys that jaxcp's sampler lacks, and the value with which each changes nothing.
OF_OTHER_SAMPLERS = {"min_p": 0, "repetition_penalty": 1, "generation_kwargs": {}}


class GenerationConfig(Section):
    max_new_tokens: Count = 256
    """The longest completion. One also ends where it fills `data.seq_len` with its prompt."""
    num_generations: Count | None = None
    """Samples for each prompt. Defaults to 1, or under `grpo` to 8."""
    temperature: float | None = Field(None, ge=0)
    """Defaults to `objective.temperature`, which it sets under `grpo`. 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw among the fewest tokens that have this much of the probability."""
    top_k: Whole = Field(0, ge=0)
    """Draw among so many of the likeliest tokens. 0 is all."""
    stop: Names = []
    """Strings that end a completion, besides the model's end tokens."""
    batch_size: Count = 32
    """The most sequences that each `dp` group decodes at a time. It changes no sample."""
    eval_samples: Whole = Field(0, ge=0)
    """How many of the eval records' prompts are continued at each evaluation."""
