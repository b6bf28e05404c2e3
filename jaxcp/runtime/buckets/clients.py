"""The two libraries that reach a bucket: fsspec for files, and TensorStore for arrays and conditional writes.

Both find credentials as the cloud's own tools do. jaxcp never holds any, and takes them out of the libraries' messages.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from jaxcp.errors import BucketError, UserError, brief, without_locations

DEFAULT_SECONDS = 60
_TRIES = 5
_SETTINGS = ("AWS_", "GOOGLE_", "JAXCP_BUCKET_")
_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
# Where botocore found them, by TensorStore's name. Its own search logs an error for each place that has none.
_CREDENTIALS = {"env": "environment", "iam-role": "imds", "container-role": "ecs"}
_LOG_IN = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gs": "Run `gcloud auth application-default login`, or check GOOGLE_APPLICATION_CREDENTIALS.",
}


class Clients(NamedTuple):
    files: Any  # an fsspec file system
    store: dict[str, Any]  # a TensorStore key-value store's spec, without its bucket and path
    context: Any  # TensorStore's


def clients(address: str) -> Clients:
    settings = tuple(pair for pair in os.environ.items() if pair[0].startswith(_SETTINGS))
    return _clients(address.partition(":")[0], settings)


def store_spec(address: str) -> dict[str, Any]:
    """Of the folder at `address`."""
    bucket, _, path = address.partition("://")[2].partition("/")
    return clients(address).store | {"bucket": bucket, "path": path and f"{path}/"}


@lru_cache(2)
def _clients(scheme: str, _settings: object) -> Clients:
    """They are made again when the settings change, as when a notebook is given credentials."""
    import fsspec.asyn
    import tensorstore

    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ImportError:
        extra = "s3" if scheme == "s3" else "gcs"
        raise UserError(f"An address in {scheme}:// needs {extra}fs: install jaxcp's extra {extra}.") from None
    seconds, fresh = math.ceil(patience() / _TRIES), {"use_listings_cache": False, "skip_instance_cache": True}
    for name in ("LOW_SPEED_TIME", "CONNECT_TIMEOUT"):  # without these, TensorStore waits for ever
        os.environ.setdefault(f"TENSORSTORE_CURL_{name}_SECONDS", str(seconds))
    retries = {"max_retries": _TRIES - 1, "initial_delay": f"{seconds / 12}s"}
    if scheme == "gs":
        import aiohttp

        files = kind(requests_timeout=aiohttp.ClientTimeout(sock_connect=seconds, sock_read=patience()), **fresh)
        return Clients(files, {"driver": "gcs"}, tensorstore.Context({"gcs_request_retries": retries}))
    limits = {"connect_timeout": seconds, "read_timeout": seconds}
    files = kind(config_kwargs=limits | {"retries": {"mode": "standard", "total_max_attempts": _TRIES}}, **fresh)
    files.retries = 1  # its own come on top of botocore's
    store: dict[str, Any] = {"driver": "s3", "use_conditional_write": True}
    server = files.s3.meta  # wherever that was set, since both libraries must reach the same one
    if not server.endpoint_url.endswith(".amazonaws.com"):
        region = server.region_name if server.region_name != "aws-global" else None
        store |= {"endpoint": server.endpoint_url.rstrip("/"), "aws_region": region or "us-east-1"}
    found = fsspec.asyn.sync(files.loop, files.session.get_credentials)
    source = {"type": _CREDENTIALS.get(found.method, "default") if found else "anonymous"}
    return Clients(files, store, tensorstore.Context({"s3_request_retries": retries, "aws_credentials": source}))


def patience() -> float:
    """The seconds for which a silent server is waited for."""
    given = os.environ.get("JAXCP_BUCKET_TIMEOUT") or DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise UserError(f"JAXCP_BUCKET_TIMEOUT is {brief(given)}. It must be a number of seconds, above 0.")


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Whatever goes wrong becomes one sentence."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the libraries' errors have no common base
        raise unreachable(address, error) from None


def unreachable(address: str, error: BaseException) -> BucketError:
    said = without_locations(" ".join(str(error).split())) or type(error).__name__
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        said = said.replace(secret, "…")
    said = re.sub(r"(?<=://)[^/\s]*@", "", said)[:400].rstrip(".")
    return BucketError(f"Can't use {address}: {said}." + f" {_LOG_IN[address[:2]]}" * is_refusal(error))


def is_refusal(error: BaseException) -> bool:
    words = "credential|PERMISSION_DENIED|Anonymous|Forbidden"
    return isinstance(error, PermissionError) or re.search(words, str(error), re.I) is not None
