"""Adding an adapter to its base model's files, a tensor at a time and with no devices."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcp.errors import UserError
from jaxcp.hf.config.description import describe_saved, family_of, whole_layout
from jaxcp.hf.weights.adapter_files import has_vision_in_peft, rank_and_scale, token_ids
from jaxcp.hf.weights.expert_adapters import by_expert, is_of_experts, names_of_halves
from jaxcp.hf.weights.layout import CheckpointLayout, own_name
from jaxcp.hf.weights.names import HEAD, PEFT_PREFIX, adapter_name, embedding_name, name_weights, token_rows_name
from jaxcp.hf.weights.nf4 import rounded_to_nf4
from jaxcp.hf.weights.tensor_files import Files, Tensors, to_save
from jaxcp.hf.weights.token_tables import with_token_tables
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import named_weights
from jaxcp.runtime.sharding import Placement


@dataclass(frozen=True)
class Merge:
    """What an adapter changes is float32, in any run: an update is often too small to move a coarser value."""

    config: dict[str, Any]  # the adapter's
    fields: dict[str, Any]  # the model's config.json
    in_nf4: Collection[str]  # the tensors that the run rounded. They are rounded first here too

    def tensors(self, base: Files, adapter: Tensors) -> Tensors:
        """The base model's, as its files have them, with all that the adapter changes."""
        family, spec = family_of(self.fields), describe_saved(self.fields)
        layout = family.checkpoint_layout.as_in(base)
        embedding, head = layout.rename(embedding_name(family.names)), layout.rename(HEAD)
        base = with_token_tables(base, embedding, head, spec.vocab, spec.tied)
        base = {name: tensor for name, tensor in base.items() if not (spec.tied and name == head and embedding in base)}
        trained = {own_name(name): values.astype(np.float32) for name, values in adapter}
        if any(map(is_of_experts, trained)) or self.in_nf4:
            yield from self._experts(base, trained, layout)
        left = {PEFT_PREFIX + layout.rename(name): (name, values) for name, values in trained.items()}
        ids = token_ids(self.config.get("trainable_token_indices"), embedding_name(family.names).split(".")[-2])
        rows, rounded = dict(zip((embedding, head), ids, strict=True)), set(map(layout.rename, self.in_nf4))
        for name, tensor in base.items():
            a, b, whole, tokens = (
                left.pop(key, None)
                for key in (adapter_name(name, "A"), adapter_name(name, "B"), PEFT_PREFIX + name, token_rows_name(name))
            )
            values = whole[1] if whole else tensor.read() if a or name in rounded else to_save(tensor)
            if values.shape != tensor.shape or (a and b and tensor.shape != (len(b[1]), a[1].shape[1])):
                raise UserError(f"The base model's {name} has the shape {tensor.shape}, which the adapter doesn't fit.")
            values = rounded_to_nf4(values) if name in rounded else values
            if a and b:
                values = values.astype(np.float32) + self._scale(a[0].removesuffix(".lora_A.weight")) * b[1] @ a[1]
            if tokens:
                values = values.astype(np.float32)
                values[rows[name]] = tokens[1]
            yield name, values
        for name in left.keys() - {PEFT_PREFIX + head}:  # a tied head is the embedding again
            raise UserError(f"The base model has no place for {name}.")

    def _experts(self, base: Files, trained: dict[str, np.ndarray], layout: CheckpointLayout) -> Tensors:
        """Those that change. It takes what it has dealt with out of `base` and `trained`."""
        for name, shape in self._expert_matrices():
            halves = self._halves(name, trained)
            if not halves and name not in self.in_nf4:
                continue
            if layout.experts == "transposed" and layout.parts(name, shape) != {
                layout.rename(name): base[layout.rename(name)].shape
            }:
                layout = replace(layout, experts="fused")
            values = layout.read(name, shape, slice(None), lambda part, rows: base[part].read(rows))
            values = rounded_to_nf4(values) if name in self.in_nf4 else values.astype(np.float32)
            if halves:
                shapes = (shape[0], -1, shape[-1]), (*shape[:-1], -1)
                a, b = (by_expert(x, trained.pop(x), its, layout) for x, its in zip(halves, shapes, strict=True))
                for number, expert in enumerate(values):
                    expert += self._scale(name) * b[number] @ a[number]
            for part, own in layout.write([(name, values)]):
                del base[part]
                yield part, own

    def _expert_matrices(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        name_weights(model := Decoder(describe_saved(self.fields), Placement.nowhere()), family_of(self.fields).names)
        specs = (weight.spec for path, weight in named_weights(model).items() if path.endswith((".ups", ".downs")))
        return ((name, spec.shape) for spec in specs for name in spec.names)

    def _halves(self, name: str, trained: Collection[str]) -> list[str]:
        inner, outer = (list(map(own_name, names_of_halves(name, is_inner))) for is_inner in (True, False))
        if not self._is_parameter(name):
            return []
        found = inner if inner[0] in trained and not name.endswith("down_proj") else outer
        return found if found[0] in trained else []

    def _is_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.config.get("target_parameters") or ())

    def _scale(self, name: str) -> float:
        config, name = self.config, f"{name}.weight" if self._is_parameter(f"{name}.weight") else name
        name = whole_layout(self.fields).rename(name) if has_vision_in_peft(self.fields, config) else name
        patterns = config.get("rank_pattern"), config.get("alpha_pattern")
        return rank_and_scale(name, config["r"], config["lora_alpha"], *patterns, bool(config.get("use_rslora")))[1]
