"""A server as the run's sampler. Process 0 talks to it, and hands it the weights as a folder that both can read."""

import math
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxcp.checkpoints.atomic import remove
from jaxcp.checkpoints.location import local_path
from jaxcp.checkpoints.sampler_folder import write_for_sampler
from jaxcp.config.schema import Config
from jaxcp.engine.sampler import Answer, Sample
from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.saved_model import SavedModel
from jaxcp.hf.weights.tensor_files import Tensors
from jaxcp.loop.servers.routes import Reply, Routes, UnavailableError, find_routes

T = TypeVar("T")
PAUSES = (1.0, 5.0, 25.0)  # seconds before each further try
_AT_A_TIME = 256  # requests


class Server:
    def __init__(self, config: Config) -> None:
        remedy = "generation.server reads new weights from there, so give a folder that it shares."
        self._root = local_path("output_dir", config.output_dir, remedy).absolute() / ".jaxcp-server"
        self._routes: Routes = _patiently(partial(find_routes, config))
        self._folder, self._is_adapter = self._root, False
        self._loaded: Path | None = None
        self.step: int | None = None  # whose weights it has

    def hand_over(self, model: SavedModel, tensors: Tensors, step: int) -> None:
        """Under a new name each time, since a server may keep what it has computed under an old one."""
        lora, before = model.config.lora, self._folder
        self._is_adapter = lora is not None and lora.is_plain
        self._folder = self._root / f"jaxcp-{step}-{uuid.uuid4().hex[:8]}"
        write_for_sampler(self._folder, model, tensors, merge=not self._is_adapter, step=step)
        _patiently(self._load)
        self.step = step
        if self._is_adapter and before != self._root:
            with suppress(UserError):  # a server that has restarted has forgotten it
                self._routes.unload_adapter(before.name)
        for old in [each for each in self._root.iterdir() if each != self._folder]:
            remove(old)

    def sample(
        self, samples: list[Sample], prompts: dict[int, list[int]], seeds: tuple[int, int], ends: list[int],
        answer: Answer,
    ) -> None:  # fmt: skip
        """Fill `samples`, a turn at a time. `prompts` are by their records."""
        while running := [sample for sample in samples if not sample.finish_reason]:
            replies = _patiently(partial(self._turn, partial(self._complete, prompts, seeds, ends), running))
            for sample, reply in zip(running, replies, strict=True):
                sample.add(reply.ids, reply.logprobs)
                sample.finish_reason = reply.finish_reason
            answer(running)

    def _load(self) -> None:
        if self._loaded == self._folder:
            return
        if self._is_adapter:
            with suppress(UserError):  # an earlier try may have loaded it
                self._routes.unload_adapter(self._folder.name)
            self._routes.load_adapter(self._folder.name, self._folder)
        else:
            self._routes.load_weights(self._folder)
        self._loaded = self._folder

    def _turn(self, complete: Callable[[Sample], Reply], samples: list[Sample]) -> list[Reply]:
        """A server that fails to answer may have restarted with other weights. So it gets ours, and begins anew."""
        self._load()
        pool = ThreadPoolExecutor(_AT_A_TIME)
        try:
            return list(pool.map(complete, samples))
        except UnavailableError:
            self._loaded = None
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(
        self, prompts: dict[int, list[int]], seeds: tuple[int, int], ends: list[int], sample: Sample
    ) -> Reply:
        record, most = sample.prompt.record, sample.prompt.most_tokens - len(sample.ids)
        seed = int(np.random.SeedSequence([*seeds, record, sample.number, len(sample.ids)]).generate_state(1)[0] >> 1)
        adapter, address = self._folder.name if self._is_adapter else None, self._routes.call.address
        try:
            reply = self._routes.complete(prompts[record] + sample.ids, most, ends, seed, adapter)
            is_sound = 0 < len(reply.ids) == len(reply.logprobs) <= most and all(map(math.isfinite, reply.logprobs))
        except (LookupError, TypeError) as error:
            raise UserError(f"The answer of {address} has no tokens or no logprobs ({one_line(error)}).") from None
        if reply.finish_reason not in ("stop", "length"):
            raise UnavailableError(f"{address} gave up a sample, with the reason {brief(reply.finish_reason)}.")
        if not is_sound:
            raise UserError(f"{address} must give 1 to {most} tokens, each with a finite logprob: {brief(reply)}.")
        return reply


def _patiently(work: Callable[[], T]) -> T:
    for pause in PAUSES:
        with suppress(UnavailableError):
            return work()
        time.sleep(pause)
    return work()
