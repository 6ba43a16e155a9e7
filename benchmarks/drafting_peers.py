"""Greedy answers from each engine, one prompt at a time, with the first token timed apart."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from redraft import Options


class Timed(NamedTuple):
    tokens: list[int]  # with the end token
    forwards: int | None
    first_token_seconds: float
    decoding_seconds: float


def redraft(llm, decoder, prompt, max_tokens):
    request, start, first = (
        llm.request(prompt, Options(max_tokens, decoder, prefix_cache=False)),
        time.perf_counter(),
        None,
    )
    llm.engine.add(request)
    while not request.done:
        llm.engine.step()
        first = first or (request.steps and time.perf_counter())
    tokens = request.canvas.tokens[len(prompt) : request.canvas.final].tolist()
    return Timed(tokens, request.result().forwards, first - start, time.perf_counter() - first)


def transformers(model, settings, prompt, max_tokens):
    ends = []
    with model.register_forward_hook(lambda *_: ends.append(time.perf_counter())), torch.inference_mode():
        start, ids = time.perf_counter(), torch.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, **settings
        )
    return Timed(output[0, len(prompt) :].tolist(), len(ends), ends[0] - start, time.perf_counter() - ends[0])


@contextmanager
def llama_server(programs, model, *flags):
    """Yields a function like the two above. Its times are the server's own, which leave HTTP out."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = str(torch.get_num_threads())
    command = [
        Path(programs, "llama-server"),
        "-m",
        model,
        "-t",
        threads,
        "-c",
        "4096",
        "-np",
        "1",
        "--cache-ram",
        "0",
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answer(prompt, max_tokens):
        body = {
            "prompt": prompt,
            "n_predict": max_tokens,
            "temperature": 0,
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        with direct.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            reply = json.load(response)
        timings = reply["timings"]
        forwards = timings["predicted_n"] - timings.get("draft_n_accepted", 0)
        return Timed(reply["tokens"], forwards, timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000)

    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, f"llama-server ended: {command}"
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield answer
        finally:
            server.terminate()
