"""Which of a LoRA run's frozen matrices are held packed, and how."""

from fnmatch import fnmatchcase
from typing import Any

from flax import nnx

from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.quantized import MXFP4
from jaxcp.models.adapters.lora import IS_ADAPTER
from jaxcp.models.decoder import Decoder
from jaxcp.models.layers import GroupedLinear, Linear
from jaxcp.models.moe.experts import Routed
from jaxcp.models.packing import Packing
from jaxcp.models.weights import ParameterSpec, Weight


def pack_frozen(model: Decoder, source: ModelSource, frozen_dtype: str) -> None:
    """As in bitsandbytes, the embedding and the head never are. Under `nf4`, what has four bits already stays so."""
    for weight in _packable(model) if frozen_dtype in ("auto", "nf4") else ():
        spec = weight.spec
        if source.packings is None:
            stored = _likely_packing(source.quantization, spec)
        else:
            found = {source.packings.get(name) for name in spec.names}
            stored = found.pop() if len(found) == 1 else None
        is_rounded = frozen_dtype == "nf4" and (stored is None or stored.code == "fp8")
        weight.redescribe(packing=Packing.nf4(spec.shape[-1]) if is_rounded else stored)


def _packable(model: Decoder) -> list[Weight]:
    found = []
    for path, module in nnx.iter_graph(model):
        if isinstance(module, Linear | GroupedLinear) and not IS_ADAPTER(path, module):
            found.append(module.weight)
        elif isinstance(module, Routed):
            found += [module.ups, module.downs]
    return [weight for weight in found if weight.spec.frozen]


def _likely_packing(settings: dict[str, Any], spec: ParameterSpec) -> Packing | None:
    """By `quantization_config` alone, for `plan`. A run goes by the files."""
    is_of_experts, method = len(spec.shape) > 2, settings.get("quant_method")
    left = [
        name
        for key in ("modules_to_not_convert", "ignore")
        for name in settings.get(key) or ()
        if isinstance(name, str)
    ]
    if method is None or any(fnmatchcase(spec.names[0], f"*{name}.*") for name in left):
        return None
    if method == "mxfp4" or (is_of_experts and settings.get("expert_dtype") == "fp4"):
        return MXFP4 if is_of_experts else None
    if "nvfp4" in f"{settings.get('quant_algo')} {settings.get('format')}".lower():
        return Packing.nvfp4(spec.shape[-1])
    return Packing("fp8", 128, "e8m0" if settings.get("scale_fmt") == "ue8m0" else "float32")
