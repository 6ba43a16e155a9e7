import json
import shutil
import socket
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx2
import openai
import pytest

from browser import browser, page  # noqa: F401 (fixtures)
from redraft import LLM
from redraft.checkpoint.checkpoint import ASSETS
from redraft.errors import EngineLost
from redraft.server.app import Service
from redraft.server.worker import Worker
from support import GOLDEN, wait_until


def run(service, server, listener):
    with suppress(EngineLost):  # a test finds it in `service.worker.lost`
        service.run(server, listener)


@pytest.fixture
def serve():
    """Starts a real server on a free loopback port."""

    def start(model=GOLDEN / "llada2_moe", api_key=None, max_queue=64):
        llm = model if isinstance(model, LLM) else LLM(model, block_size=None if model == "tiny" else 8)
        service = Service(Worker(llm, max_queue), ["served"], api_key)
        server = service.http_server(log_level="critical")
        listener = stack.enter_context(socket.socket(proto=socket.IPPROTO_TCP))
        listener.bind(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a short answer can fill it
        thread = threading.Thread(target=run, args=[service, server, listener])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = stack.enter_context(
            openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)
        )
        http = stack.enter_context(httpx2.Client(base_url=url, timeout=60))
        return SimpleNamespace(
            llm=llm, service=service, url=url, client=client, http=http, on_exit=stack.callback,
            address=listener.getsockname(), uvicorn=server, thread=thread,
        )  # fmt: skip

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def autoregressive_model(tmp_path_factory):
    """`tiny`'s weights and byte-level tokenizer, declared as a Qwen3."""
    folder = shutil.copytree(ASSETS / "tiny", tmp_path_factory.mktemp("models") / "causal")
    config = json.loads((folder / "config.json").read_text())
    del config["mask_token_id"], config["block_size"]
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "redraft.json").unlink()
    return folder
