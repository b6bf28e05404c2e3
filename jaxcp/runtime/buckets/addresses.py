"""A bucket's addresses, and the local paths that stand for them.

The rest of jaxcp works on paths. The copy of `s3://bucket/key` lies at `CACHE/jaxcp-buckets/OWNER/s3:/bucket/key`, so
either gives the other.
"""

import os
import re
from pathlib import Path

from jaxcp.errors import SHOWN_AS, UserError, brief
from jaxcp.runtime.cache import cache_folder

_COPIES = "jaxcp-buckets"
_SCHEMES = ("s3", "gs")
_ADDRESS = re.compile(r"(s3|gs):/+(.*)", re.I | re.S)  # `Path` makes one slash of the two
_WITH_CREDENTIALS = re.compile(r"[^/]*[:@]|.*\?.*=", re.S)


def as_address(key: str, name: str | os.PathLike[str]) -> str | None:
    """In its plain spelling; None if `name` is not in a bucket."""
    if not (found := _ADDRESS.fullmatch(os.fspath(name))):
        return None
    if _WITH_CREDENTIALS.match(found[2]):  # so the message must not repeat it
        raise UserError(
            f"{key} is an address with credentials or options in it, which logs and the saved config would show. Give "
            "only the bucket and the path, and put the rest in the environment."
        )
    if not is_plain(path := found[2].rstrip("/")):
        raise UserError(f"{key} is {brief(found[0])}. Give a bucket and a path with no empty part, '.' or '..'.")
    return f"{found[1].lower()}://{path}"


def is_plain(key: str) -> bool:
    """Whether a file can have this path below a folder."""
    return "\0" not in key and all(part not in ("", ".", "..") for part in key.split("/"))


def copies_folder() -> Path:
    return Path(os.path.realpath(cache_folder()), _COPIES)


def path_for(address: str, owner: Path) -> Path:
    """`owner` is a folder in `copies_folder`."""
    SHOWN_AS.update({f"{owner}/{scheme}:/": f"{scheme}://" for scheme in _SCHEMES})
    return owner / address


def address_of(path: Path) -> str | None:
    """What a copy stands for, whichever process or host it is of."""
    found = re.search(rf"/{_COPIES}/[^/]+/(s3|gs):/(.+)", str(path), re.S)
    return found and f"{found[1]}://{found[2]}"


def as_given(path: Path) -> Path | str:
    """For users: the address, if it stands for one."""
    return address_of(path) or path
