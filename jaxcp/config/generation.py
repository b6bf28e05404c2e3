"""The keys under `generation`."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from jaxcp.config.fields import Count, Names, Section, Whole

# Pasted keys that jaxcp's sampler lacks, and the value with which each changes nothing.
OF_OTHER_SAMPLERS: dict[str, Any] = {"min_p": 0, "repetition_penalty": 1, "generation_kwargs": {}}
OF_OTHER_SAMPLERS |= {"generation_batch_size": None, "num_generations_eval": None}


def _address(text: str) -> str:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in text or parts.query:
        raise ValueError("generation.server must be like http://HOST:8000. A key goes in JAXCP_SERVER_API_KEY.")
    return parts.geturl().rstrip("/").removesuffix("/v1")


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
    response_template: dict[str, Any] | None = None
    """How `transformers` finds a reply's tool calls. Defaults to the tokenizer's, or to its own for the family."""
    server: Annotated[str, AfterValidator(_address)] | None = None
    """The address of a vLLM or SGLang server that samples instead."""
    server_timeout: float = Field(1200, gt=0, le=86400)
    """Seconds to wait for one of its answers."""
