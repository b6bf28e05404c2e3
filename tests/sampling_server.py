"""A stand-in for vLLM and SGLang, with their routes and answers. `transformers` loads its weights and samples."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import load_reference_model, reference_libraries


class StandIn:
    def __init__(self, kind, folder):
        self.kind, self.folder, self.faults, self.calls = kind, folder, {}, []
        self.restart()

    def restart(self):
        self.models = {"base": load_reference_model(self.folder)}

    def answer(self, route, body):
        """`faults` has what to do at a route's call of some number."""
        self.calls.append(route := route.partition("?")[0])
        if fault := self.faults.get((route, self.calls.count(route))):
            return fault()
        if route == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": self.kind} for name in self.models]}
        prefix = "/v1" if self.kind == "vllm" else ""
        if route == f"{prefix}/load_lora_adapter" and body["lora_name"] not in self.models:
            base = load_reference_model(self.folder)
            self.models[body["lora_name"]] = pytest.importorskip("peft").PeftModel.from_pretrained(
                base, body["lora_path"]
            )
            return 200, "Success"
        if route == f"{prefix}/unload_lora_adapter" and self.models.pop(body["lora_name"], None):
            return 200, "Success"
        return getattr(self, self.kind)(route, body) or (404, {"detail": "Not Found"})

    def vllm(self, route, body):
        if route == "/collective_rpc" and body["method"] == "reload_weights":
            self.models["base"] = load_reference_model(body["kwargs"]["weights_path"])
            return 200, {"results": [None]}
        if route == "/reset_prefix_cache":
            return 200, {"success": True}
        if route == "/server_info":
            return 200, {"vllm_config": {"model_config": {"logprobs_mode": "raw_logprobs"}}}
        if route == "/v1/completions" and body["return_token_ids"] and body["logprobs"] is not None:
            ids, logprobs, why = self.sample(body["model"], body["prompt"], body["max_tokens"], body["seed"], body)
            return 200, {
                "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": why}]
            }
        return None

    def sglang(self, route, body):
        if route == "/update_weights_from_disk":
            self.models["base"] = load_reference_model(body["model_path"])
            return 200, {"success": True}
        if route == "/generate" and body["return_logprob"]:
            own, name = body["sampling_params"], body["lora_path"] or "base"
            ids, logprobs, why = self.sample(name, body["input_ids"], own["max_new_tokens"], own["sampling_seed"], own)
            tokens = [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=True)]
            return 200, {
                "output_ids": ids,
                "meta_info": {"output_token_logprobs": tokens, "finish_reason": {"type": why}},
            }
        return None

    def sample(self, name, prompt, most, seed, settings):
        torch, ids, logprobs = reference_libraries()[0], [], []
        random = torch.Generator().manual_seed(seed)
        while len(ids) < most:
            logits = self.models[name](torch.tensor([prompt + ids])).logits[0, -1].detach()
            scores = (logits / settings["temperature"]).log_softmax(-1)
            ids.append(torch.multinomial(scores.exp(), 1, generator=random).item())
            logprobs.append(scores[ids[-1]].item())
            if ids[-1] in settings["stop_token_ids"]:
                return ids, logprobs, "stop"
        return ids, logprobs, "length"


@contextmanager
def serving(kind, folder):
    stand_in = StandIn(kind, folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            if answer := stand_in.answer(self.path, body):  # or else it hangs up
                self.send_response(answer[0])
                self.end_headers()
                self.wfile.write((answer[1] if isinstance(answer[1], str) else json.dumps(answer[1])).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Patient(HTTPServer):
        request_queue_size = 64

    with Patient(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stand_in.address = f"127.0.0.1:{server.server_port}"
        try:
            yield stand_in
        finally:
            server.shutdown()
