"""LoRA as PEFT names it: which modules and rows its keys mean, and the settings of an adapter to start from."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from flax import nnx
from pydantic import ValidationError

from jaxcp.config.schema import LoraConfig
from jaxcp.errors import UserError, brief, did_you_mean
from jaxcp.hf.config.description import whole_layout
from jaxcp.hf.families.base import EXPERT_NAMES
from jaxcp.hf.hub import ADAPTER_CONFIG, IN_NF4, locate, read_json
from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.adapter_files import THEIR_NAMES, VISION_MODULES, rank_and_scale, token_ids
from jaxcp.hf.weights.expert_adapters import names_of_halves
from jaxcp.hf.weights.frozen import pack_frozen
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.hf.weights.names import HEAD, adapter_name, embedding_name, token_rows_name
from jaxcp.hf.weights.target_parameters import choose_parameters, parameters_of
from jaxcp.models.adapters.lora import Adapter, ExpertAdapter, freeze, projections
from jaxcp.models.decoder import Decoder
from jaxcp.models.embedding import TokenRows
from jaxcp.models.layers import Linear
from jaxcp.models.moe.experts import Router
from jaxcp.models.spec import ExpertsSpec
from jaxcp.models.weights import named_weights

# An adapter with any of these computes something else.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias"),
    *("layers_to_transform", "layer_replication", "exclude_modules", "alora_invocation_tokens"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin change the base weights too
_SEVEN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

Roles = dict[str, list[str]]  # for the name of each projection's weight, with {} for the layer, its modules' names


def settle_lora(asked: LoraConfig, source: ModelSource) -> tuple[LoraConfig, ModelSource]:
    """With the settings of `model.lora.path`. As in PEFT, saving a tied embedding or head unties the two."""
    config = asked if asked.path is None else _of_adapter(asked.path, asked)
    tables = embedding_name(source.family.names), HEAD
    if source.spec.tied and not config.ensure_weight_tying and any(_is_saved(name, config) for name in tables):
        source = replace(source.overridden(tie_word_embeddings=False), untied=True)
    return config, source


def attach_lora(model: Decoder, config: LoraConfig, source: ModelSource, dtype: str, frozen: set[str]) -> LoraConfig:
    """Add adapters to `model`, but not to its `frozen` tensors. Returns the config with its targets and token rows."""
    saved = _saved_weights(model, config)
    for spec in (weight.spec for weight in named_weights(model).values() if weight.spec.name in saved):
        if both := frozen.intersection(spec.names):
            raise UserError(
                f"model.lora.modules_to_save names {min(both)}, which is frozen: it is in model.freeze, or in a vision "
                "encoder with no images to learn from. Give more of the module's name, or leave it out."
            )
    roles: Roles = {}
    whole = whole_layout(source.fields)
    config, of_parameters = choose_parameters(model, config, source)
    routers = [node for _, node in nnx.iter_graph(model) if isinstance(node, Router) and node.spec.norm_eps]
    linears: list[Linear | Router] = [*projections(model), *routers]
    for linear in linears:
        if (role := linear.weight.spec.name).split(".")[-2] not in source.family.lora_refused:
            roles.setdefault(role, []).extend(name.removesuffix(".weight") for name in linear.weight.spec.names)
    experts = any(isinstance(layer.feed_forward, ExpertsSpec) for layer in source.spec.layers)
    constant = {linear.weight.spec.name for linear in projections(model) if linear.weight.spec.constant}
    if config.target_modules == "all-linear":
        chosen = [role for role in roles if role not in constant]
    else:
        takes_default = config.target_modules is None and (
            source.family.lora_has_default or not config.target_parameters
        )
        asked = _default_targets(roles, source) if takes_default else config.target_modules or []
        # PEFT passes over a name that matches nothing. People paste some whatever the model, and an adapter's tensors
        # say what its names meant.
        pasted = asked if config.path and isinstance(asked, list) else _SEVEN * set(asked).issuperset(_SEVEN)
        chosen = _choose(roles, asked, experts, whole, {*of_parameters, *EXPERT_NAMES * experts, *pasted})
    if not chosen and not config.target_parameters:
        raise UserError(
            f"model.lora.target_modules is {brief(config.target_modules)}, which names nothing that can be adapted."
        )
    chosen = _without_frozen(chosen, roles, frozen)
    if chosen and constant.issuperset(chosen):
        raise UserError("model.lora.target_modules names only the indexer, which no gradient reaches. Name others.")
    targets = [linear for linear in linears if linear.weight.spec.name in set(chosen) - saved]
    others = (weight for weight in named_weights(model).values() if weight.spec.name not in saved)
    freeze(others, dtype if config.frozen_dtype in ("auto", "nf4") else config.frozen_dtype)
    pack_frozen(model, source, config.frozen_dtype)
    for linear in targets:
        spec = linear.weight.spec
        linear.adapter = nnx.data(
            Adapter(spec, *_sizes(config, source, spec.names[0].removesuffix(".weight")), config.dropout, adapter_name)
        )
    resolved = {
        "target_parameters": _adapt_parameters(model, config, source, frozen),
        "target_modules": _as_targets(chosen, roles, experts, whole),
        "trainable_token_indices": _attach_token_rows(model, config, source),
    }
    return config.model_copy(update=resolved)


def differing_adapters(model: Decoder, config: LoraConfig, source: ModelSource) -> dict[str, tuple[int, float]]:
    """The rank and scale for each tensor in which the patterns tell some layers from others."""
    specs = (
        [weight.spec for weight in named_weights(model).values()] if config.rank_pattern or config.alpha_pattern else []
    )
    parameters = {each.spec.name for each in parameters_of(model)}
    stacks = (
        {x: _sizes(config, source, x if spec.name in parameters else x.removesuffix(".weight")) for x in spec.names}
        for spec in specs
    )
    by_role: dict[str, dict[str, tuple[int, float]]] = {}
    for spec, sizes in zip(specs, stacks, strict=True):
        by_role.setdefault(spec.name, {}).update(sizes)
    return {name: x for sizes in by_role.values() if len(set(sizes.values())) > 1 for name, x in sizes.items()}


def _sizes(config: LoraConfig, source: ModelSource, name: str) -> tuple[int, float]:
    wrapper = source.family.wrapper
    if wrapper and (wrapper.loads_whole or wrapper.inseparable or source.spec.vision):
        name = whole_layout(source.fields).rename(name)
    return rank_and_scale(name, config.r, config.alpha, config.rank_pattern, config.alpha_pattern, config.use_rslora)


def _adapt_parameters(model: Decoder, config: LoraConfig, source: ModelSource, frozen: set[str]) -> list[str]:
    """Returns `target_parameters`, without those that are frozen or trained whole."""
    asked = [
        each for each in parameters_of(model) if each.target in (config.target_parameters or ()) and each.spec.frozen
    ]
    if mixed := [
        each
        for each in asked
        if len({name in frozen for x in asked if x.target == each.target for name in x.spec.names}) > 1
    ]:
        raise UserError(f"model.freeze names {mixed[0].target} in only some layers. LoRA adapts it in all or none.")
    chosen = [each for each in asked if each.spec.names[0] not in frozen]
    for module, attribute, spec in chosen:
        sizes = _sizes(config, source, spec.names[0])
        if isinstance(module, Router):
            module.adapter = nnx.data(Adapter(spec, *sizes, 0.0, adapter_name))
        else:
            is_inner = attribute == "ups" and any(each.attribute == "downs" for each in chosen)
            module.adapter[attribute] = ExpertAdapter(spec, *sizes, names_of_halves(spec.name, is_inner))
    return sorted({each.target for each in chosen})


def _is_saved(weight: str, config: LoraConfig) -> bool:
    return any(f".{module}." in f".{weight}" for module in config.modules_to_save)


def _saved_weights(model: Decoder, config: LoraConfig) -> set[str]:
    """The names, with {} for the layer, of the weights that are trained whole."""
    specs = [weight.spec for weight in named_weights(model).values()]
    everything = [HEAD, *(spec.name for spec in specs)]
    for module in config.modules_to_save:
        found = [name for name in everything if f".{module}." in f".{name}"]
        if found and set(found) <= {spec.name for spec in specs if spec.constant}:
            raise UserError(f"model.lora.modules_to_save has {brief(module)}, but no gradient reaches an indexer.")
        if not found or any(".experts." in name for name in found):
            known = {name.split(".")[-2] for name in everything} - {"experts"}
            why = "holds routed experts, which stay frozen" if found else "names no module, or names a single layer's"
            raise UserError(
                f"model.lora.modules_to_save has {brief(module)}, which {why}.{did_you_mean(module, known)}"
            )
    tied = {model.embedding.spec.name} if model.spec.tied and _is_saved(HEAD, config) else set()
    return tied | {spec.name for spec in specs if _is_saved(spec.name, config)}


def _attach_token_rows(model: Decoder, config: LoraConfig, source: ModelSource) -> Any:
    """Returns `trainable_token_indices`, as PEFT must be given it."""
    tables, vocab = [model.embedding] if model.spec.tied else [model.embedding, model.head], model.spec.vocab
    modules, indices = [table.spec.name.split(".")[-2] for table in tables], config.trainable_token_indices
    if indices is None:  # PEFT would tie the rows of a table that it has untied, so that one gets none
        wanted = sorted({*source.untrained_tokens, *range(source.stored_vocab, vocab)}) if not source.untied else []
        indices = {
            module: wanted for module, table in zip(modules, tables, strict=True) if table.spec.frozen and wanted
        }
    of_embedding, of_head = token_ids(indices, modules[0])
    if model.spec.tied and of_head not in ([], of_embedding):
        raise UserError(
            "model.lora.trainable_token_indices gives a tied head other rows than the embedding. Give a list."
        )
    found = {}
    for module, table, ids in zip(modules, tables, (of_embedding, of_head), strict=False):
        if ids and (not table.spec.frozen or source.untied):
            raise UserError(
                f"model.lora.trainable_token_indices has rows of {module}, and modules_to_save trains that, or the "
                "table tied to it, whole. Keep one."
            )
        if len(set(ids)) < len(ids) or max(ids, default=0) >= vocab:
            raise UserError(f"model.lora.trainable_token_indices is {brief(ids)}. Give distinct ids below {vocab}.")
        if table.spec.frozen and (left := sorted(set(range(source.stored_vocab, vocab)) - set(ids))):
            raise UserError(
                f"The new tokens {brief(left)} would have no rows of {module} in the adapter. Leave "
                f"model.lora.trainable_token_indices and model.lora.path out, or add {module} to modules_to_save."
            )
        if ids:
            found[module] = ids
            model.train_rows(table, TokenRows(table.spec, tuple(ids), token_rows_name(table.spec.name)))
    return found if modules[1:] and modules[1] in found else found.get(modules[0], [])


def _without_frozen(chosen: list[str], names: Roles, frozen: set[str]) -> list[str]:
    states = {role: {f"{module}.weight" in frozen for module in names[role]} for role in chosen}
    if mixed := [role for role in chosen if len(states[role]) > 1]:
        raise UserError(
            f"model.freeze names {mixed[0].format('N')} in only some layers. LoRA adapts it in all or none."
        )
    if chosen and all(state == {True} for state in states.values()):
        raise UserError(
            "model.lora.target_modules names only frozen projections, or a vision encoder's where no data has images."
        )
    return [role for role in chosen if states[role] == {False}]


def _as_targets(chosen: list[str], names: Roles, experts: bool, whole: CheckpointLayout) -> list[str] | str:
    """A vision encoder's names may end as the language model's do. Only a pattern for whole names tells them apart."""
    if any(role.startswith(whole.pass_through) for role in chosen):
        modules = sorted(whole.rename(role).removesuffix(".weight") for role in chosen)
        return "|".join(re.escape(module).replace(r"\{\}", r"\d+") for module in modules)
    others = [role for role in names.keys() - chosen if not role.startswith(whole.pass_through)]
    return sorted({_as_target(role, experts, others) for role in chosen})


def _default_targets(names: Roles, source: ModelSource) -> list[str]:
    targets = list(source.family.lora_targets)
    return [target for target in targets if any(role.endswith(f".{target}.weight") for role in names)] or targets


def _choose(
    names: Roles, targets: str | list[str], experts: bool, whole: CheckpointLayout, optional: set[str]
) -> list[str]:
    known = sorted({_as_target(role, experts) for role in names})
    patterns = {targets: targets} if isinstance(targets, str) else {t: rf"(.*\.)?{re.escape(t)}" for t in targets}
    matched = set()
    for target, pattern in patterns.items():
        try:
            modules = (name for layers in names.values() for name in layers)
            found = {
                name for name in modules if re.fullmatch(pattern, name) or re.fullmatch(pattern, whole.rename(name))
            }
            beside = [name for name in ("lm_head", "model.embed_tokens") if re.fullmatch(pattern, name)]
        except re.error as error:
            raise UserError(f"model.lora.target_modules is {brief(target)}, a broken pattern: {error}.") from None
        if beside or not (found or target in optional):
            hint = " A single string is a pattern for the whole name: write a list." if target is targets else ""
            what = beside[0] if beside else "nothing that can be adapted"
            frozen = " Routed experts and routers are named by model.lora.target_parameters." if experts else ""
            raise UserError(
                f"model.lora.target_modules has {brief(target)}, which names {what}. "
                f"These can: {', '.join(known)}.{did_you_mean(target, known) or hint}{frozen}"
            )
        matched |= found
    for layers in names.values():
        if matched & set(layers) and (left := [name for name in layers if name not in matched]):
            raise UserError(f"model.lora.target_modules leaves out {left[0]}. It must name a projection in all layers.")
    return [role for role, layers in names.items() if layers[0] in matched]


def _as_target(role: str, experts: bool, others: Collection[str] = ()) -> str:
    """The last part of the name, as people write it, unless PEFT could take that for the experts' or the `others`."""
    in_layer = role.removesuffix(".weight").rpartition("{}.")[2]
    last = in_layer.rpartition(".")[2]
    of_experts = experts and last in ("gate_proj", "up_proj", "down_proj")
    return in_layer if of_experts or any(other.endswith(f".{last}.weight") for other in others) else last


def _of_adapter(name: str, asked: LoraConfig) -> LoraConfig:
    folder = locate("model.lora.path", name, (ADAPTER_CONFIG, IN_NF4))
    theirs = read_json(folder / ADAPTER_CONFIG)
    if theirs.get("exclude_modules") in VISION_MODULES:
        del theirs["exclude_modules"]
    odd = [key for key in _UNSUPPORTED if theirs.get(key) or (theirs.get(key) == 0 and theirs[key] is not False)]
    odd += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if theirs.get(key, plain) != plain]
    if theirs.get("init_lora_weights", True) not in _PLAIN_STARTS:
        odd.append("init_lora_weights")
    if odd:
        raise UserError(f"The adapter {name} has {odd[0]}={brief(theirs[odd[0]])}. jaxcp takes only plain LoRA.")
    settings = {ours: theirs.get(their) for ours, their in THEIR_NAMES.items()}
    settings |= {key: settings[key] or [] for key in ("modules_to_save", "trainable_token_indices", "target_modules")}
    settings |= {key: settings[key] or {} for key in ("rank_pattern", "alpha_pattern")}
    settings["target_parameters"] = settings["target_parameters"] or []  # PEFT has saved all that its names mean
    settings |= {key: settings[key] or False for key in ("use_rslora", "ensure_weight_tying")}
    for key in sorted((settings.keys() - {"target_modules", "target_parameters"}) & asked.model_fields_set):
        if getattr(asked, key) != settings[key]:
            raise UserError(f"model.lora.{key} is {getattr(asked, key)}, but {name} has {settings[key]}. Leave it out.")
    if asked.target_modules is not None:  # if they are not the adapter's, its tensors won't fit, and that is reported
        settings["target_modules"] = asked.target_modules
    if asked.frozen_dtype == "auto" and (folder / IN_NF4).exists():
        settings["frozen_dtype"] = "nf4"
    try:
        return LoraConfig.model_validate(asked.model_dump() | settings)
    except ValidationError as error:
        raise UserError(f"The {ADAPTER_CONFIG} of {name} has no usable {error.errors()[0]['loc'][0]}.") from None
