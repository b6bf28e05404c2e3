"""Idefics3, which SmolVLM is: Llama with a SigLIP tower."""

from typing import Literal

from jaxcp.hf.checkpoint_layout import TEXT_MODEL, CheckpointLayout
from jaxcp.hf.families.base import Wrapper, Zero
from jaxcp.hf.families.llama import Llama
from jaxcp.hf.towers import Idefics3Tower


class Idefics3(Llama):
    wrapper = Wrapper(
        "idefics3", "Idefics3ForConditionalGeneration", TEXT_MODEL, tower=Idefics3Tower, inseparable="llama"
    )
    inert = ("perceiver_config", "pixel_shuffle_factor")  # left over from the code that trained it, as the next are
    checkpoint_layout = CheckpointLayout(pass_through=("model.vision_model.", "model.connector."))

    neftune_noise_alpha: Zero = 0.0
    qk_layer_norms: Literal[False] = False
    use_resampler: Literal[False] = False
