"""The model that a run leaves."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jaxcp.hf.names import tensor_names
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.hf.weights_in import Pretrained
from jaxcp.hf.weights_out import save_model
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import named_weights
from jaxcp.training.setup import Setup


def save_trained(
    folder: Path,
    model: Decoder,
    setup: Setup,
    pretrained: Pretrained | None,
    tokenizer: Tokenizer | None,
    warn: Callable[[str], None],
) -> None:
    asked, source = setup.config.model.save_dtype, setup.source
    if asked == "auto" and pretrained:
        dtypes = pretrained.dtypes
    else:
        names = (name for path, weight in named_weights(model).items() for name in tensor_names(path, weight.slot))
        dtypes = dict.fromkeys(names, "float32" if asked == "auto" else asked)
    if tokenizer and not pretrained:  # or generation would stop at the family's usual EOS, not the one that was learned
        source = replace(source, fields=tokenizer.special_ids() | source.fields)
    save_model(folder, model, source, dtypes)
    if tokenizer:
        tokenizer.save(folder)
        if setup.config.model.tokenizer and not tokenizer.reads_like(Tokenizer("the saved model", folder)):
            warn(
                f"transformers gives a {source.fields['model_type']} model a tokenizer class that reads text "
                "unlike model.tokenizer. Load the saved one with PreTrainedTokenizerFast, not AutoTokenizer."
            )
