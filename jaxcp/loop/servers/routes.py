"""The HTTP routes of vLLM 0.36 and SGLang 1.0, by which they sample and take new weights."""

import json
import os
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from jaxcp.config.schema import Config
from jaxcp.errors import UserError, brief, one_line

_BUSY = (429, 502, 503, 504)
_DEVELOPMENT = "Start vLLM with VLLM_SERVER_DEV_MODE=1."


class UnavailableError(UserError):
    """The server didn't answer, or asked to be tried later."""


class Reply(NamedTuple):
    ids: list[int]  # with the end token
    logprobs: list[float]
    finish_reason: str


@dataclass(frozen=True)
class Connection:
    address: str
    timeout: float

    def __call__(self, route: str, body: dict[str, Any] | None = None, advice: str = "") -> Any:
        """A GET, unless there is a `body`. Returns the answer's JSON, or None if it has none."""
        request = urllib.request.Request(self.address + route, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("JAXCP_SERVER_API_KEY", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as response:
                content = response.read()
        except urllib.error.HTTPError as error:
            advice = "Set JAXCP_SERVER_API_KEY to its key." if error.code in (401, 403) else advice
            said = " ".join(error.read(300).decode(errors="replace").split())
            kind = UnavailableError if error.code in _BUSY else UserError
            raise kind(f"{self.address} answered {route} with {error.code}: {said} {advice}".strip()) from None
        except (OSError, HTTPException) as error:
            raise UnavailableError(f"{self.address} did not answer {route}: {one_line(error)}.") from None
        with suppress(ValueError):
            return json.loads(content)
        return None


@dataclass(frozen=True)
class Routes(ABC):
    call: Connection
    model: str  # the server's name for its own
    config: Config

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """In place of its own, with nothing left in its cache from those."""

    @abstractmethod
    def load_adapter(self, name: str, folder: Path) -> None: ...

    @abstractmethod
    def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    def complete(self, prompt: list[int], most: int, ends: list[int], seed: int, adapter: str | None) -> Reply: ...

    def _settings(self, ends: list[int]) -> dict[str, Any]:
        """All are given, since a server takes any that is not from the model's generation_config.json."""
        settings = self.config.generation
        own = {"temperature": self.config.sampling_temperature, "top_p": settings.top_p, "top_k": settings.top_k or -1}
        return own | {"min_p": 0.0, "repetition_penalty": 1.0, "stop": settings.stop, "stop_token_ids": ends}


class Vllm(Routes):
    def load_weights(self, folder: Path) -> None:
        self.call(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}, _DEVELOPMENT
        )
        if (self.call("/reset_prefix_cache?reset_running_requests=true", {}, _DEVELOPMENT) or {}).get(
            "success"
        ) is False:
            raise UnavailableError(f"{self.call.address} can't empty its prefix cache. Let nothing else use it.")

    def load_adapter(self, name: str, folder: Path) -> None:
        advice = "Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a large enough --max-lora-rank."
        self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, advice)

    def unload_adapter(self, name: str) -> None:
        self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def complete(self, prompt: list[int], most: int, ends: list[int], seed: int, adapter: str | None) -> Reply:
        body = {"model": adapter or self.model, "prompt": prompt, "max_tokens": most, "seed": seed}
        body |= {"logprobs": 0, "return_token_ids": True}
        (choice,) = self.call("/v1/completions", body | self._settings(ends))["choices"]
        return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"])

    def require_our_logprobs(self) -> None:
        """Ours are after the temperature, and before `top_k` and `top_p`. vLLM's are before or after all three."""
        settings, is_scaled = self.config.generation, self.config.sampling_temperature not in (0, 1)
        is_cut = bool(settings.top_k) or settings.top_p < 1
        if is_scaled and is_cut:
            raise UserError(
                "vLLM can't give log-probabilities under a temperature and before top_p or top_k. Keep one."
            )
        if is_scaled or is_cut:
            found = self.call("/server_info?config_format=json", advice=_DEVELOPMENT)["vllm_config"]["model_config"]
            if found["logprobs_mode"] != (needed := "processed_logprobs" if is_scaled else "raw_logprobs"):
                raise UserError(f"With these settings, start vLLM with --logprobs-mode {needed}.")


class Sglang(Routes):
    def load_weights(self, folder: Path) -> None:
        self.call("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})

    def load_adapter(self, name: str, folder: Path) -> None:
        advice = "Start SGLang with --enable-lora, --max-lora-rank and --lora-target-modules."
        self.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, advice)

    def unload_adapter(self, name: str) -> None:
        self.call("/unload_lora_adapter", {"lora_name": name})

    def complete(self, prompt: list[int], most: int, ends: list[int], seed: int, adapter: str | None) -> Reply:
        settings = self._settings(ends) | {"max_new_tokens": most, "sampling_seed": seed, "no_stop_trim": True}
        body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True, "lora_path": adapter}
        found = self.call("/generate", body)["meta_info"]
        tokens = found["output_token_logprobs"]
        return Reply([each[1] for each in tokens], [each[0] for each in tokens], found["finish_reason"]["type"])


def find_routes(config: Config) -> Routes:
    """Each kind of server names itself as the owner of its models, and lists its own first."""
    call = Connection(str(config.generation.server), config.generation.server_timeout)
    models = call("/v1/models")
    with suppress(LookupError, TypeError):
        own = models["data"][0]
        routes = {"vllm": Vllm, "sglang": Sglang}[own["owned_by"]](call, own["id"], config)
        if isinstance(routes, Vllm):
            routes.require_our_logprobs()
        return routes
    raise UserError(f"generation.server is {call.address}, which is not vLLM or SGLang: it lists {brief(models)}.")
