"""Which experts and routers get adapters. `transformers` holds them as bare parameters, and not as modules.

In some families they once were modules, and PEFT still takes those names for them, in a list, a pattern or
`all-linear`. The gate and up projections are now one matrix, whose adapter then has twice the rank and alpha.
"""

import re
from typing import NamedTuple

from flax import nnx

from jaxcp.config.schema import LoraConfig
from jaxcp.errors import UserError, brief, did_you_mean
from jaxcp.hf.config.description import whole_layout
from jaxcp.hf.source import ModelSource
from jaxcp.models.decoder import Decoder
from jaxcp.models.moe.experts import Routed, Router
from jaxcp.models.weights import ParameterSpec

_FUSED = r".*\.gate_up_proj"


class Parameter(NamedTuple):
    module: Routed | Router
    attribute: str
    spec: ParameterSpec

    @property
    def target(self) -> str:
        return self.spec.name.rpartition("{}.")[2]


def parameters_of(model: Decoder) -> list[Parameter]:
    """A router that is a `Linear` in `transformers`, as Gemma 4's is, counts as a projection."""
    found = []
    for _, module in nnx.iter_graph(model):
        if isinstance(module, Routed):
            found += [Parameter(module, "ups", module.ups.spec), Parameter(module, "downs", module.downs.spec)]
        elif isinstance(module, Router) and not module.spec.norm_eps:
            found.append(Parameter(module, "weight", module.weight.spec))
    return found


def choose_parameters(model: Decoder, config: LoraConfig, source: ModelSource) -> tuple[LoraConfig, set[str]]:
    """The config with all its `target_parameters` and their ranks; and those of `target_modules` that named some."""
    parameters, rename = parameters_of(model), whole_layout(source.fields).rename
    chosen, used, halves = set[str](), set[str](), set[str]()
    for target in config.target_parameters or ():
        found = {
            x for each in parameters for x in each.spec.names if _naming([target], x) or _naming([target], rename(x))
        }
        if not found:
            known = sorted({each.target for each in parameters})
            raise UserError(
                f"model.lora.target_parameters has {brief(target)}, which names no experts or router. "
                f"The model has {', '.join(known) or 'none'}.{did_you_mean(target, known)}"
            )
        chosen |= found
    old, asked = source.family.lora_expert_names, config.target_modules
    for each in parameters if old and asked and config.target_parameters != [] else ():
        for name in each.spec.names:
            module = name.rpartition(".")[0]
            as_modules = {"weight": [module], "ups": old[:2], "downs": old[2:]}[each.attribute]
            for last in as_modules:
                if targets := _naming(asked, module if last == module else f"{module}.{last}"):
                    chosen, used, halves = chosen | {name}, used | targets, halves | ({last} & set(old[:2]))
    if len(halves) == 1:
        raise UserError(
            f"model.lora.target_modules names the experts' {halves.pop()}. As in PEFT, {old[0]} and {old[1]} are one "
            "matrix, so name both, or set model.lora.target_parameters=[] to leave the experts frozen."
        )
    targets = {each.target for each in parameters if chosen.intersection(each.spec.names)}
    if left := [
        name for each in parameters if each.target in targets for name in each.spec.names if name not in chosen
    ]:
        raise UserError(f"model.lora leaves out {left[0]}. It must name experts or a router in all layers.")
    ranks, alphas = ({_FUSED: 2 * config.r}, {_FUSED: 2 * config.alpha}) if halves else ({}, {})
    patterns = {"rank_pattern": config.rank_pattern | ranks, "alpha_pattern": config.alpha_pattern | alphas}
    return config.model_copy(update=patterns | {"target_parameters": sorted(targets)}), used


def _naming(targets: str | list[str], module: str) -> set[str]:
    if isinstance(targets, list):
        return {target for target in targets if f".{module}".endswith(f".{target}")}
    try:
        return {targets} if targets == "all-linear" or re.fullmatch(targets, module) else set()
    except re.error:  # it is reported with the modules
        return set()
