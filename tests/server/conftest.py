import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import openai
import pytest
import uvicorn

from redraft import LLM
from redraft.server.app import Service
from support import GOLDEN, wait_until


@pytest.fixture
def serve():
    """Starts a real server on a free loopback port."""

    def start(model=GOLDEN / "llada2_moe", api_key=None, max_queue=64):
        llm = LLM(model, block_size=None if model == "tiny" else 8)
        service = Service(llm, "served", api_key, max_queue)
        server = uvicorn.Server(
            uvicorn.Config(service.app(), log_level="critical", timeout_graceful_shutdown=5)
        )
        listener = stack.enter_context(socket.socket(proto=socket.IPPROTO_TCP))
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=service.run, args=[server, listener])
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
            llm=llm, service=service, url=url, client=client, http=http, on_exit=stack.callback
        )

    with ExitStack() as stack:
        yield start
