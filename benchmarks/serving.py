"""Load on `redraft serve` over loopback, beside the library's own batched throughput.

serving.py [--model M] [--requests N]    tokens/s and latency at 1, 8 and 64 clients
serving.py --soak 5000                   with a tenth cancelled and a tenth malformed
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice

import numpy as np

from redraft import LLM
from redraft.evaluation.word_problems import problems

CHAT = "POST /v1/chat/completions"


class Client:
    """Just enough HTTP/1.1, since a full client would take much of the CPU that is being measured."""

    def __init__(self, port):
        self.port, self.writer = port, None

    async def send(self, route, body=b""):
        if not self.writer:
            self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writer.write(
            f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        return int(head.split()[1]), head

    async def call(self, route, body=b""):
        status, head = await self.send(route, body)
        if length := re.search(r"content-length: (\d+)", head):
            return status, await self.reader.readexactly(int(length[1]))
        return status, await self.reader.readuntil(b"\r\n0\r\n\r\n")

    def hang_up(self):
        if self.writer:
            self.writer.close()
        self.writer = None


@contextmanager
def server(*flags):
    command = [sys.executable, "-m", "redraft", "serve", "--port", "0", "--no-access-log", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(next(line for line in process.stderr if "Serving" in line).rpartition(":")[2])
        finally:
            process.terminate()


async def share_out(port, clients, jobs, work):
    queue = iter(jobs)

    async def one_client():
        client = Client(port)
        outcomes = [await work(client, job) for job in queue]
        client.hang_up()
        return outcomes

    return [
        each
        for outcomes in await asyncio.gather(*(one_client() for _ in range(clients)))
        for each in outcomes
    ]


def conversations(count, seed):
    return [[{"role": "user", "content": p.question}] for p in islice(problems("validation", seed), count)]


def throughput(model, requests, max_tokens):
    async def ask(client, body):
        start = time.perf_counter()
        status, content = await client.call(CHAT, json.dumps(body).encode())
        assert status == 200, content
        return int(re.search(rb'"completion_tokens": ?(\d+)', content)[1]), time.perf_counter() - start

    def over_http(clients, chats, stream):
        settings = {"max_tokens": max_tokens, "stream": stream, "stream_options": {"include_usage": True}}
        bodies = [{"messages": chat} | settings for chat in chats]
        start = time.perf_counter()
        tokens, latencies = np.array(asyncio.run(share_out(port, clients, bodies, ask))).T
        return tokens.sum() / (time.perf_counter() - start), *np.percentile(1000 * latencies, [50, 99])

    def in_process(llm, chats):
        start = time.perf_counter()
        return sum(len(r.token_ids) for r in llm.chat(chats, max_tokens=max_tokens)) / (
            time.perf_counter() - start
        )

    with server("--model", model) as port:
        for clients in (1, 8, 64):
            count = max(requests // (4 if clients == 1 else 1), clients)
            llm, warm_up = LLM(model, max_batch=clients), conversations(max(count // 2, clients), 0)
            in_process(llm, warm_up), over_http(clients, warm_up, False)
            for stream in (False, True):
                chats = conversations(count, 2 * clients + stream)  # new each time, or they would be cached
                library, (served, median, tail) = in_process(llm, chats), over_http(clients, chats, stream)
                print(
                    f"{clients:2} clients, {'streamed' if stream else 'whole':8} {served:7,.0f} tokens/s "
                    f"({served / library:.0%} of the library's {library:,.0f}), "
                    f"median {median:,.0f} ms, p99 {tail:,.0f} ms",
                    flush=True,
                )


def soak(model, requests, max_tokens):
    async def ask(client, job):
        index, chat = job
        body = json.dumps({"messages": chat, "max_tokens": max_tokens, "stream": index % 2 == 1}).encode()
        if index % 10 == 3:
            await client.send(CHAT, body)
            client.hang_up()
            return True
        if index % 10 == 6:
            return (await client.call(CHAT, body[:-5] if index % 20 == 6 else body.replace(b"max", b"mux")))[
                0
            ] == 400
        status, content = await client.call(CHAT, body)
        return (
            status == 200 and bool(re.search(rb'"finish_reason": ?"', content)) and b'"error"' not in content
        )

    async def gauges(client, _):
        text = (await client.call("GET /metrics"))[1].decode()
        return [
            float(re.search(rf"^\w+{name} (\S+)", text, re.M)[1])
            for name in ("resident_memory_bytes", "used")
        ]

    with server("--model", model) as port:
        for part in range(5):
            outcomes = asyncio.run(share_out(port, 8, enumerate(conversations(requests // 5, part)), ask))
            [[memory, kv]] = asyncio.run(share_out(port, 1, [None], gauges))
            done, failed = (part + 1) * len(outcomes), outcomes.count(False)
            print(
                f"{done} requests: {failed} failed, {memory / 1e6:.0f} MB resident, {kv:.0f} KV slots held",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--soak", type=int)
    args = parser.parse_args()
    (soak if args.soak else throughput)(args.model, args.soak or args.requests, args.max_tokens)
