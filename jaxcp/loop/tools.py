"""Functions that the model may call. As in TRL, a rollout is one sequence that only grows:

    prompt │ ⟦reply with calls⟧ │ the results, and the generation prompt │ ⟦reply⟧

So nothing that was sampled is rendered or tokenized again, and the sampler's cache stays good.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxcp.config.schema import Config
from jaxcp.data.chat.syntax import Syntax
from jaxcp.engine.sampler import Sample
from jaxcp.errors import UserError, one_line
from jaxcp.hf.imports import from_transformers
from jaxcp.hf.tokenizer.tokenizer import PROMPT_END, Tokenizer
from jaxcp.loop.functions import load_function, start_call

Message = dict[str, Any]


class Answered(NamedTuple):
    """What a sample's last turn adds to it."""

    messages: list[Message]  # the reply, and then any results
    calls: list[bool]  # whether each has failed
    ids: list[int]  # none if the sample is over

    def add_to(self, sample: Sample) -> None:
        sample.messages += self.messages
        sample.calls += self.calls
        if self.ids:
            sample.add(self.ids, None)


class Tools:
    def __init__(self, config: Config, tokenizer: Tokenizer | None, model_type: str, in_parts: bool) -> None:
        if tokenizer is None:
            raise UserError("objective.tools needs a tokenizer with a chat template. Set model.tokenizer.")
        functions = [load_function("objective.tools", each) for each in config.objective.all_tools]
        self._schemas = list(map(_schema, functions))
        self._functions = dict(zip((each["function"]["name"] for each in self._schemas), functions, strict=True))
        if len(self._functions) < len(functions):
            raise UserError("Two of objective.tools have the same name. Rename one.")
        self._template = config.generation.response_template or tokenizer.response_template(model_type)
        if self._template is None:
            raise UserError(
                f"transformers has no response template for {tokenizer.name}, so its tool calls can't be read. "
                "Give one as generation.response_template."
            )
        try:
            from_transformers("ResponseParser", "transformers.utils.chat_parsing")(self._template, prefix="")
        except (ValueError, TypeError) as error:
            raise UserError(f"The response template can't be used: {one_line(error)}") from None
        self._tokenizer, self._syntax = tokenizer, Syntax(tokenizer, in_parts)
        self._most_turns = config.objective.max_tool_calling_iterations
        self._syntax.after_results([{"role": "tool", "name": "f", "content": "."}], "")

    @property
    def as_json(self) -> tuple[str, ...]:
        return tuple(map(json.dumps, self._schemas))

    def answer(self, samples: list[Sample], prompts: list[np.ndarray], ends: set[int]) -> list[Answered]:
        """A sample goes on only if it has ended with one of `ends`, and the results leave it room for a token."""
        tokenizer, started, found = self._tokenizer, [], []
        tails = [prompt[-PROMPT_END:].tolist() for prompt in prompts]
        for sample, prompt in zip(samples, tails, strict=True):
            before, said = prompt + sample.ids[: sample.last_turn], sample.ids[sample.last_turn :]
            reply = tokenizer.read_reply(said, before, self._template, self._schemas)
            turns = sum(message["role"] != "tool" for message in sample.messages)
            calls = reply.get("tool_calls", []) if said[-1] in ends and turns != self._most_turns else []
            started.append((reply, [(each["function"]["name"], self._start(each["function"])) for each in calls]))
        for sample, prompt, (reply, calls) in zip(samples, tails, started, strict=True):
            outcomes = [_outcome(wait) for _, wait in calls]
            pairs = zip(calls, outcomes, strict=True)
            results = [{"role": "tool", "name": name, "content": text} for (name, _), (text, _) in pairs]
            ids = self._tokens(results, prompt) if results else []
            if len(sample.ids) + len(ids) >= sample.prompt.most_tokens:
                results, ids = [], []
            found.append(Answered([reply, *results], [failed for _, failed in outcomes], ids))
        return found

    def _start(self, call: Message) -> Callable[[], Any]:
        def unknown(**_: Any) -> None:
            raise ValueError(f"Tool {call['name']} not found.")

        return start_call(self._functions.get(call["name"], unknown), call["arguments"])

    def _tokens(self, results: list[Message], prompt: list[int]) -> list[int]:
        text = self._syntax.after_results(results, self._tokenizer.decode(prompt))
        return self._tokenizer.locate([text], follow=True)[0][0].tolist()


def _outcome(wait: Callable[[], Any]) -> tuple[str, bool]:
    """An error is the model's to read, in TRL's words."""
    try:
        text, failed = str(wait()), False
    except Exception as error:
        text, failed = str({"error": str(error)}), True
    return text.encode(errors="replace").decode(), failed  # a tokenizer takes no lone surrogate


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return from_transformers("get_json_schema", "transformers.utils")(function)
    except Exception as error:  # its own kinds derive from Exception alone
        raise UserError(
            f"A tool needs type hints, and a docstring whose Args describe each argument: {one_line(error)}"
        ) from None
