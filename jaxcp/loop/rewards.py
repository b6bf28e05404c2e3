"""Reward functions, called as TRL calls them, and the advantages that follow from them."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.errors import UserError, brief, one_line
from jaxcp.loop.functions import Function, load_function, start_call


class Scored(NamedTuple):
    """One completion, with the record that it answers."""

    place: str  # of the record, for messages
    columns: dict[str, Any]  # with `prompts`, `completions` and `completion_ids`


class Rewards:
    def __init__(self, config: ObjectiveConfig) -> None:
        given: list[Function | str] = [*config.reward_funcs, *config.reward_callables]
        self.functions = [load_function("objective.reward_funcs", each) for each in given]
        self._weights = config.reward_weights or [1.0] * len(self.functions)
        if len(self._weights) != len(self.functions):
            raise UserError(f"objective.reward_weights has {len(self._weights)} for {len(self.functions)} functions.")
        names = [getattr(getattr(each, "func", each), "__name__", type(each).__name__) for each in self.functions]
        names = [re.sub(r"[^A-Za-z0-9_]", "", name) or "reward" for name in names]  # a lambda's has brackets
        self.names = [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]

    def __call__(self, items: Sequence[Scored], state: object) -> tuple[np.ndarray, dict[str, float]]:
        """Each completion's weighted sum, which is NaN if every function gave None; and what there is to log."""
        logged: dict[str, list[float]] = {}
        more = {
            "trainer_state": state,
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda *_, **__: None,  # it adds a column to a table that only TRL prints
        }
        started = [self._start(number, items, more) for number in range(len(self.functions))]
        each = np.array([self._checked(n, items, more, result) for n, result in enumerate(started)])
        metrics = {name: float(np.mean(values)) for name, values in logged.items()}
        for name, values in zip(self.names, each, strict=True):
            if len(known := values[~np.isnan(values)]):
                metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = float(known.mean()), deviation(known)
        total = np.nansum(each * np.array(self._weights)[:, None], axis=0)
        return np.where(np.isnan(each).all(0), np.nan, total), metrics

    def _start(self, number: int, items: Sequence[Scored], more: dict[str, Any]) -> Callable[[], Any]:
        """Returns what waits for the result. Async functions run side by side."""
        names = dict.fromkeys(name for item in items for name in item.columns)
        columns: dict[str, Any] = {name: [item.columns.get(name) for item in items] for name in names}
        columns |= {name: None for name in ("prompts", "completions") if all(x is None for x in columns[name])}
        return start_call(self.functions[number], columns | more)

    def _checked(
        self, number: int, items: Sequence[Scored], more: dict[str, Any], wait: Callable[[], Any]
    ) -> list[float]:
        name = f"The reward function {self.names[number]}"
        try:
            values = wait()
        except Exception as error:
            where = self._at_fault(number, items, more)
            raise UserError(f"{name} raised {type(error).__name__} on {where}: {one_line(error)}") from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(items):
            raise UserError(f"{name} returned {brief(values)}. It must give one reward for each of {len(items)}.")
        found = []
        for item, value in zip(items, values, strict=True):
            reward = math.nan
            with suppress(TypeError, ValueError, OverflowError):
                reward = math.nan if isinstance(value, str) else float(value)
            if value is not None and not abs(reward) < 1e30:
                raise UserError(f"{name} gave {brief(value)} on {item.place}. It must give a finite number, or None.")
            found.append(reward)
        return found

    def _at_fault(self, number: int, items: Sequence[Scored], more: dict[str, Any]) -> str:
        """The function is called again on each record's completions alone, until it raises."""
        places = list(dict.fromkeys(item.place for item in items))
        for place in places:
            try:
                self._start(number, [item for item in items if item.place == place], more)()
            except Exception:
                return place
        return f"{places[0]} and the {len(places) - 1} records beside it"


def advantages(groups: Sequence[np.ndarray], scale: str) -> list[np.ndarray]:
    """As in TRL. A completion with no reward has none, and is no part of its group's mean."""
    everything, found = np.concatenate(groups), []
    for rewards in groups:
        known = rewards[~np.isnan(rewards)]
        spread = deviation(everything[~np.isnan(everything)] if scale == "batch" else known)
        gains = rewards - known.mean() if len(known) and np.ptp(known) else 0 * rewards
        found.append(np.nan_to_num(gains / (1 if scale == "none" else spread + 1e-4)))
    return found


def deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0
