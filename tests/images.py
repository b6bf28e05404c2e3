"""Tiny models that see, pictures for them, and what `transformers` makes of both."""

import json

import numpy as np
import tokenizers
from PIL import Image

from tests.support import reference_libraries, tiny

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SPECIAL = ["<eot>", "<image>", "<video>", "<start>", "<stop>", "<fake_token_around_image>", "<global-img>", *_TILES]
END, IMAGE_TOKEN, VIDEO_TOKEN = 256, 257, 258

# As SmolVLM's: it takes only lists of parts, and leaves out the space before an image.
TEMPLATE = """{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}
{%- for part in m.content %}{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}<eot>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""

_STRING_OR_PARTS = "in ([{'text': m.content}] if m.content is string else m.content)"

_QWEN_VISION = {"depth": 3, "hidden_size": 16, "intermediate_size": 21, "num_heads": 2, "out_hidden_size": 24}
_QWEN_VISION |= {
    "patch_size": 2,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [1],
    "initializer_range": 0.2,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}, "head_dim": 8}
_QWEN = {"vision_config": _QWEN_VISION, "image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 21, "num_attention_heads": 3}
_SIGLIP |= {"image_size": 12, "patch_size": 2, "initializer_range": 0.2}  # float32 finds sixths inexactly
_DELTA_NET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def _text(family, **options):
    return {key: value for key, value in tiny(family, vocab_size=280, **options).items() if key != "model_type"}


MODELS = {
    "qwen3_vl": _QWEN | {"text_config": _text("qwen3", **_MROPE)},
    "qwen3_vl_moe": _QWEN | {"text_config": _text("qwen3_moe", **_MROPE)},
    "qwen3_5": _QWEN | {"text_config": _text("qwen3_5_text", **_DELTA_NET)},
    "idefics3": {"vision_config": _SIGLIP, "text_config": _text("llama") | {"model_type": "llama"}}
    | {"image_token_id": IMAGE_TOKEN, "scale_factor": 3},
}


def save_description(folder, family):
    """All of a model's folder but its weights."""
    _, transformers = reference_libraries()
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(MODELS[family])))
    config.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())  # `AutoTokenizer` assumes these for Qwen3.5
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eot>")
    tokenizer.chat_template = TEMPLATE.replace(
        "IMAGE", "'<image>'" if family == "idefics3" else "'<start><image><stop>'"
    )
    if family == "qwen3_5":  # its own takes plain strings too
        tokenizer.chat_template = tokenizer.chat_template.replace("in m.content", _STRING_OR_PARTS)
    tokenizer.save_pretrained(folder)
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
        transformers.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    else:
        size = {"shortest_edge": 32, "longest_edge": 600}
        transformers.Qwen2VLImageProcessorPil(size=size, patch_size=2).save_pretrained(folder)
    return config


def save_seeing_model(folder, family):
    torch, transformers = reference_libraries()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(save_description(folder, family))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def load_seeing_model(folder):
    torch, transformers = reference_libraries()
    options = {"dtype": torch.float32, "output_loading_info": True, "experts_implementation": "eager"}
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    assert not any(info.values()), info
    return model


def picture(path, width, height, mode="RGB", **options):
    noise = np.random.default_rng(width * height).integers(256, size=(height, width, 4), dtype=np.uint8)
    image = Image.fromarray(noise)
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(path, **options)
    return str(path)


def chat(folder, *sizes, reply="Fine."):
    """A record with a picture of each size, of which all but the last stand before the question."""
    parts = [
        *({"type": "image"} for _ in sizes[1:]),
        {"type": "text", "text": "So?"},
        *[{"type": "image"}][: len(sizes)],
    ]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": reply}]}]
    return {"messages": messages, "images": [picture(folder / f"{w}x{h}.png", w, h) for w, h in sizes]}


def reference_inputs(folder, record):
    """By the model's processor. Qwen's needs torchvision for video, so its two steps are taken here."""
    torch, transformers = reference_libraries()
    tokenizer, images = transformers.PreTrainedTokenizerFast.from_pretrained(folder), record["images"]
    resizer = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    text = tokenizer.apply_chat_template(record["messages"], tokenize=False)
    if "Idefics3" in type(resizer).__name__:
        processor = transformers.Idefics3Processor(resizer, tokenizer, image_seq_len=4)
        inputs = dict(processor(images=[images] if images else None, text=text, return_tensors="pt"))
    else:
        inputs = dict(resizer(images, return_tensors="pt")) if images else {}
        counts = [grid.prod() // 4 for grid in inputs.get("image_grid_thw", [])]
        first, *rest = text.split("<image>")
        text = first + "".join("<image>" * count + after for count, after in zip(counts, rest, strict=True))
        inputs["input_ids"] = torch.tensor([tokenizer.encode(text)])
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    reply = len(record["messages"][-1]["content"][0]["text"]) + 2  # with the space before it, and the end token
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -reply - 1 : -1] = inputs["input_ids"][0, -reply - 1 : -1]
    return inputs, labels[0]


def reference_logprobs(model, folder, record):
    inputs, labels = reference_inputs(folder, record)
    logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)[labels[1:] != -100]
    return logprobs.gather(1, labels[labels != -100][:, None])[:, 0]


def reference_image_loss(model, folder, records):
    torch, _ = reference_libraries()
    return -torch.cat([reference_logprobs(model, folder, record) for record in records]).mean()
