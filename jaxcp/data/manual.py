"""Real text that every machine has: the topics of Python's own manual, as `help()` shows them."""

import json
import uuid
from pathlib import Path

from jaxcp.data.cache import cache_folder, unwritable

MANUAL_PARTS = ("python-manual:train", "python-manual:eval")

# Many topics repeat parts of others. These share no paragraph with the rest, and fill two rows of 4,096 tokens.
_HELD_OUT = ("calls", "import", "objects", "binary", "raise")


def manual_topics(part: str) -> list[str]:
    from pydoc_data.topics import topics

    return [text for name, text in sorted(topics.items()) if (name in _HELD_OUT) == part.endswith(":eval")]


def write_manual(part: str) -> Path:
    path = cache_folder() / f"{part.replace(':', '-')}.jsonl"
    partial = path.with_suffix(f".{uuid.uuid4()}.partial")
    try:
        partial.write_text("".join(json.dumps({"text": text}) + "\n" for text in manual_topics(part)), encoding="utf-8")
        return partial.replace(path)
    except OSError as error:
        raise unwritable(path.parent, error) from None
