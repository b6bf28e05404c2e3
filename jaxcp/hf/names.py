"""The one table of tensor names, for loading, saving and weight decay."""

from jaxcp.models.weights import Slot

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PEFT_PREFIX = "base_model.model."

_TOP = {"embedding": EMBEDDING, "untied_head": HEAD, "norm.weight": "model.norm.weight"}
_IN_LAYER = {
    "mixer_norm": "input_layernorm",
    "mixer.q": "self_attn.q_proj",
    "mixer.k": "self_attn.k_proj",
    "mixer.v": "self_attn.v_proj",
    "mixer.out": "self_attn.o_proj",
    "mixer.q_norm": "self_attn.q_norm",
    "mixer.k_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


def module_names(path: str, layers: int) -> list[str]:
    """The Hugging Face names of the module at `path` in the stack of layers."""
    return [f"model.layers.{layer}.{_IN_LAYER[path.removeprefix('layers.')]}" for layer in range(layers)]


def tensor_names(path: str, slot: Slot) -> list[str]:
    """The Hugging Face names of the weight at `path`: one for each layer stacked in it. An adapter's are PEFT's."""
    if slot.layers is None:
        return [_TOP[path]]
    module, _, half = path.partition(".adapter.")
    if half:
        return [f"{PEFT_PREFIX}{name}.lora_{half[0].upper()}.weight" for name in module_names(module, slot.layers)]
    module, _, leaf = path.rpartition(".")
    return [f"{name}.{leaf}" for name in module_names(module, slot.layers)]
