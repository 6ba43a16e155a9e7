import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pydantic
import pytest
import torch

from pages import hold_forwards
from redraft.cli.flags import ModelFlags
from redraft.cli.serve import serve as serve_command
from redraft.distributed.data_parallel import replica_devices
from redraft.errors import EngineLost, RedraftError
from redraft.server import connection
from redraft.server.apis.completions import ChatBody, CompletionBody
from redraft.server.errors import ApiError
from redraft.server.worker import Worker
from support import GOLDEN, golden_llm, wait_until

LONG = {"prompt": "hi", "max_tokens": 500, "decoder": "vanilla", "ignore_eos": True}


def test_an_api_key_guards_all_but_health_and_the_page(serve):
    server = serve(api_key="secret")
    assert server.client.models.list().data
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secreT").completions.create(model="served", prompt="hi")
    statuses = [
        server.http.get(path).status_code
        for path in ("/v1/models", "/metrics", "/playground.json", "/health", "/")
    ]
    assert statuses == [401, 401, 401, 200, 200]


@pytest.mark.parametrize("headers", [{"Origin": "http://elsewhere.test"}, {"Host": "rebound.test:8000"}])
def test_without_a_key_other_sites_pages_are_refused(headers, serve):
    assert serve().http.post("/v1/completions", json=LONG, headers=headers).status_code == 403


def test_every_error_has_openais_shape(serve):
    http, large = serve().http, b" " * (2**20 + 1)
    for status, response in [
        (400, http.post("/v1/completions", content=b"{oops")),
        (400, http.post("/v1/completions", content=b"[]")),
        (400, http.post("/v1/completions", content=rb'{"prompt": "\ud800"}')),
        (400, http.post("/v1/completions", json={"prompt": []})),
        (400, http.post("/v1/completions", json={"prompt": ["a"] * 33, "n": 2})),
        (404, http.get("/v1/embeddings")),
        (405, http.get("/v1/completions")),
        (413, http.post("/v1/completions", content=large)),
        (413, http.post("/v1/completions", content=iter([large]))),
    ]:
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


MANY = 20_000


@pytest.mark.parametrize(
    ("kind", "body", "named"),
    [
        (CompletionBody, {"prompt": [1.0] * MANY}, "integer token ids"),
        (CompletionBody, {"prompt": [[1.0] * MANY]}, "integer token ids"),
        (CompletionBody, {"prompt": "a", "stop": [1] * MANY}, "at most 16"),
        (CompletionBody, {"prompt": "a"} | dict.fromkeys(map(str, range(MANY)), 1), "0: unknown field"),
        (ChatBody, {"messages": [{}] * MANY}, "messages.0"),
        (ChatBody, {"messages": [{"role": "user", "content": [1] * MANY}]}, "messages.0.content.0"),
    ],
)
def test_a_body_of_many_mistakes_is_checked_only_up_to_the_first(kind, body, named):
    with pytest.raises(ApiError, match=named) as refusal:
        kind.parse(json.dumps(body).encode())
    assert refusal.value.status == 400
    assert isinstance(refusal.value.__context__, pydantic.ValidationError)
    assert refusal.value.__context__.error_count() <= 4  # one for each form of the field


def raw_client(server, sent):
    client = socket.socket()
    server.on_exit(client.close)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect(server.address)
    client.sendall(sent)
    return client


def raw_post(body):
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    return f"{head}\r\n\r\n{content}".encode()


def test_a_request_that_never_arrives_whole_gets_a_408(serve, monkeypatch):
    monkeypatch.setattr(connection, "DEADLINE_SECONDS", 0.5)
    server, request = serve(), raw_post(LONG)
    after_another = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" + request[:-9]
    for client in [raw_client(server, sent) for sent in (b"", request[:30], request[:-9], after_another)]:
        head, _, body = client.makefile("rb").read().rpartition(b"\r\n\r\n")
        assert b"HTTP/1.1 408" in head and "send it again" in json.loads(body)["error"]["message"]


def test_an_answer_may_take_longer_than_the_deadline(serve, monkeypatch):
    monkeypatch.setattr(connection, "DEADLINE_SECONDS", 0.5)
    server = serve()
    permits, patient = hold_forwards(server), raw_client(server, raw_post(LONG | {"max_tokens": 2}))
    assert b"408" in raw_client(server, b"").recv(100)  # so a deadline has passed
    permits.release(100)
    assert b"200 OK" in patient.recv(100)


WIDE = {"prompt": "hi", "max_tokens": 96, "n": 8, "decoder": "vanilla:steps=2", "ignore_eos": True}
DIFFUSING = WIDE | {"stream": True, "diffusing": True}


@pytest.mark.parametrize(
    "sent",
    [raw_post(LONG)[:-9], raw_post(DIFFUSING), raw_post(WIDE | {"logprobs": 1})],
    ids=["half a body", "an unread stream", "an unread answer"],
)
def test_a_client_that_stalls_cannot_keep_the_server_from_ending(sent, serve, monkeypatch):
    monkeypatch.setattr(connection, "DEADLINE_SECONDS", 0.5)
    server = serve()
    raw_client(server, sent)
    state = server.uvicorn.server_state
    wait_until(lambda: state.tasks or state.total_requests)
    server.uvicorn.should_exit = True
    wait_until(lambda: not server.thread.is_alive())


def test_answers_that_lie_unread_hold_no_place_in_the_queue(serve):
    server = serve(max_queue=8)
    raw_client(server, raw_post(DIFFUSING)).recv(1)
    wait_until(lambda: not server.service.worker.accepted)
    assert any(each.flow.write_paused for each in server.uvicorn.server_state.connections)
    assert server.http.post("/v1/completions", json=WIDE | {"max_tokens": 1}).status_code == 200


def test_a_lost_device_fails_health_and_later_requests_and_ends_the_server(serve, monkeypatch):
    def lost(step):
        raise EngineLost("the device is lost; restart")

    server = serve()
    server.llm.engine.runner.run = lost
    with monkeypatch.context() as patch:
        patch.setattr(server.uvicorn, "on_tick", lambda counter: asyncio.sleep(0))  # it keeps listening
        assert server.http.post("/v1/completions", json=LONG).status_code == 500
        assert server.http.get("/health").status_code == 503
        later = server.http.post("/v1/completions", json=LONG)
        assert (later.status_code, later.json()["error"]["message"]) == (503, "the device is lost; restart")
    wait_until(lambda: not server.thread.is_alive())


def test_warm_up_runs_the_models_own_decoder(monkeypatch):
    llm, added = golden_llm("sdar"), []
    add = llm.engine.add
    monkeypatch.setattr(llm.engine, "add", lambda request: (added.append(request), add(request)))
    Worker(llm, 1).warm_up()
    assert [request.decoder for request in added] == [llm.decoder] and added[0].steps > 1


def test_a_full_queue_answers_429_even_during_a_forward(serve):
    server = serve(max_queue=2)
    permits, short = hold_forwards(server), LONG | {"max_tokens": 2}
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.http.post, "/v1/completions", json=short | {"n": 2})
        wait_until(lambda: server.llm.engine.scheduler.running)
        refused = server.http.post("/v1/completions", json=short)
        permits.release(100)
    assert (refused.status_code, held.result().status_code) == (429, 200)
    assert server.http.post("/v1/completions", json=short).status_code == 200
    assert server.http.post("/v1/completions", json=short | {"n": 3}).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_memory_after_the_current_forward(stream, serve):
    server = serve()
    permits, scheduler = hold_forwards(server), server.llm.engine.scheduler
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post("/v1/completions", json=LONG | {"stream": stream}, timeout=0.5)
    wait_until(lambda: scheduler.running and not server.service.worker.accepted)
    permits.release()
    wait_until(lambda: scheduler.free_tokens == scheduler.kv_tokens)


def test_one_requests_failure_touches_no_other(serve):
    server = serve()
    expected, runner = server.http.post("/v1/completions", json=LONG).json(), server.llm.engine.runner
    run = runner.run

    def choke_on_long_prompts(step):
        if any(span.start == 0 and span.stop > 16 for span in step.spans):
            raise RuntimeError("a secret detail")
        return run(step)

    runner.run = choke_on_long_prompts
    permits = hold_forwards(server)
    with ThreadPoolExecutor() as pool:
        good = pool.submit(server.http.post, "/v1/completions", json=LONG)
        bad = [
            pool.submit(server.http.post, "/v1/completions", json={"prompt": [77] * 20, "stream": stream})
            for stream in (False, True)
        ]
        wait_until(lambda: server.service.worker.accepted == 3)
        permits.release(10_000)
    assert good.result().json()["choices"] == expected["choices"]
    assert bad[0].result().status_code == 500
    assert all("server_error" in each.result().text and "secret" not in each.result().text for each in bad)


def start(*arguments):
    command = [
        sys.executable,
        "-m",
        "redraft",
        "serve",
        "--model",
        GOLDEN / "sdar",
        "--block-size=4",
        *arguments,
    ]
    return subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"REDRAFT_API_KEY": ""}
    )


def test_sigterm_drains():
    with start("--port", "0") as process:
        url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        try:
            with httpx2.stream(
                "POST", f"{url}/v1/completions", json=LONG | {"stream": True}, timeout=60
            ) as response:
                process.send_signal(signal.SIGTERM)
                events = response.read().decode()
            assert '"finish_reason": "length"' in events and events.endswith("data: [DONE]\n\n")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_rank_that_dies_fails_the_request_and_ends_the_server():
    with start("--port", "0", "--tensor-parallel", "2", "--device", "cpu", "--no-access-log") as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGKILL)
            reply = httpx2.post(f"{url}/v1/completions", json=LONG, timeout=60)
            assert reply.status_code == 500 and "died" in reply.text
            assert process.wait(60) == 1
            assert re.fullmatch(r"redraft: rank \d died .*\n", process.stderr.read())
        finally:
            process.kill()


def test_replicas_share_the_work_and_one_that_dies_ends_the_server():
    flags = ["--data-parallel=2", "--device=cpu", "--served-model-name=mine", "--decoder=vanilla:steps=2"]
    with start("--port=0", *flags) as process:
        try:
            http = httpx2.Client(base_url=re.search(r"http://\S+", process.stderr.readline())[0], timeout=60)
            assert http.get("/v1/models").json()["data"][0]["id"] == "mine"
            short = {"model": str(GOLDEN / "sdar"), "prompt": "a secret", "max_tokens": 8, "ignore_eos": True}
            answer = http.post("/v1/completions", json=short).json()
            [expected] = golden_llm("sdar", block_size=4).generate(
                "a secret", max_tokens=8, ignore_eos=True, decoder="vanilla:steps=2"
            )
            assert (answer["choices"][0]["text"], answer["usage"]["forwards"]) == (
                expected.text,
                expected.forwards,
            )
            assert http.post("/v1/completions", json=short | {"max_tokens": 10**6}).status_code == 400

            # With the first replica frozen in mid-answer, only the second can take another call.
            children = psutil.Process(process.pid).children()
            first, second = sorted(
                (each for each in children if "spawn_main" in str(each.cmdline())), key=lambda each: each.pid
            )
            with http.stream("POST", "/v1/completions", json=LONG | {"stream": True, "n": 8}) as held:
                wait_until(lambda: "redraft_running 8.0" in http.get("/metrics").text)
                first.suspend()
                assert http.post("/v1/completions", json=short).json()["choices"] == answer["choices"]
                first.kill()
                assert "replica 0 died" in held.read().decode()
            http.close()
            assert process.wait(60) == 1 and not second.is_running()
            log = process.stderr.read()
            assert re.search(r"POST /v1/completions 200 \S+ prompt_tokens=\d+ completion_tokens=8\n", log)
            assert "secret" not in log and "Traceback" not in log and log.endswith("start again\n")
        finally:
            process.kill()


def test_a_decoder_that_does_not_suit_the_model_is_refused_before_it_loads(autoregressive_model, monkeypatch):
    monkeypatch.delattr(ModelFlags, "load")
    with pytest.raises(RedraftError, match="spd needs a diffusion model"):
        serve_command(ModelFlags(model=str(autoregressive_model)), decoder="spd", port=0)


def test_each_replica_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    assert replica_devices(2, "cuda:1", 2) == ["cuda:1", "cuda:3"]
    with pytest.raises(RedraftError, match="needs 6 GPUs"):
        replica_devices(3, "cuda", 2)


def test_others_are_answered_while_a_schema_compiles(serve, monkeypatch):
    server, compiling, finish = serve(), threading.Event(), threading.Event()
    request, short = server.llm.request, {"prompt": "hi", "max_tokens": 2}
    server.on_exit(finish.set)

    def slow_with_a_schema(prompt, options):
        if options.json_schema:
            compiling.set()
            finish.wait()
        return request(prompt, options)

    monkeypatch.setattr(server.llm, "request", slow_with_a_schema)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(
            server.http.post, "/v1/completions", json=short | {"json_schema": {"type": "null"}}
        )
        assert compiling.wait(60)
        others = [server.http.post("/v1/completions", json=short | more) for more in ({}, {"regex": "a"})]
        finish.set()
    assert [each.status_code for each in [*others, slow.result()]] == [200] * 3
    huge = server.http.post("/v1/completions", json=short | {"json_schema": {"enum": ["x" * 300_000]}})
    assert huge.status_code == 400 and "shorten" in huge.text


def test_refusals_at_start_up():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "needs --api-key": start("--host", "0.0.0.0"),
            "another --port": start("--port", str(taken.getsockname()[1])),
        }
        for message, process in cases.items():
            error = process.communicate()[1]
            assert process.returncode == 1 and message in error and error.count("\n") == 1
