"""How much the proxy adds to a call: the same calls, in turn, straight to a mock and through it.

python tests/bench/proxy.py [--calls 500]
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))
sys.path.append(str(Path(__file__).parents[2]))

from model import model
from servers import Server
from support import Project

PATH = "/v1/chat/completions"


def serve_mock(urls):
    with Server() as server:
        server.will(model)
        urls.put(server.url)
        server.stopping.wait()


def caller(url, path, keeps_connection, **settings):
    """Makes call number n, with a prompt of 4 KB, and gives its milliseconds."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    headers = {"content-type": "application/json", "authorization": "Bearer bench-key"}

    def call(number):
        messages = [{"role": "user", "content": f"Question {number}: " + "why not? " * 455}]
        body = json.dumps({"model": "gpt-6-luna", "messages": messages, **settings}).encode()
        started = time.perf_counter()
        connection.request("POST", path, body, headers)
        response = connection.getresponse()
        response.read()
        elapsed = time.perf_counter() - started
        assert response.status == 200
        if not keeps_connection:
            connection.close()
        return elapsed * 1000

    return call


def added_ms(calls, mock, url, path=PATH, keeps_connection=True, **settings):
    """The median and the 95th percentile through the proxy, less those without it."""
    direct = caller(mock, PATH, keeps_connection, **settings)
    through = caller(url, path, keeps_connection, **settings)
    times = zip(*((direct(number), through(number)) for number in range(calls)), strict=True)
    before, after = (statistics.quantiles(each, n=20) for each in times)
    return f"{after[9] - before[9]:5.1f} ms, p95 {after[18] - before[18]:5.1f} ms"


def measure(project, mock, calls):
    upstream = ["--upstream", f"{mock}/v1"]
    with project.proxy(*upstream, "--record-calls", "calls.jsonl") as proxy:
        yield "recording", added_ms(calls, mock, proxy.url)
        yield "recording a stream", added_ms(calls, mock, proxy.url, stream=True)
        yield "recording, new connections", added_ms(calls, mock, proxy.url, PATH, False, seed=1)
        session = {"session_id": "s", "roles": {"agent": {"upstream": upstream[1], "seed": 1}}}
        proxy.call("POST", "/_anvil/sessions", session)
        yield "in a session", added_ms(calls, mock, proxy.url, f"/s/s/agent{PATH}")
    with project.proxy("--replay-calls", "calls.jsonl") as proxy:
        yield "replaying", added_ms(calls, mock, proxy.url)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500)
    calls = parser.parse_args().calls
    urls = multiprocessing.Queue()
    mock = multiprocessing.Process(target=serve_mock, args=[urls], daemon=True)
    mock.start()
    with contextlib.ExitStack() as stack:
        stack.callback(mock.kill)
        project = Project(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for name, added in measure(project, urls.get(), calls):
            print(f"{name:<28} {added}")


if __name__ == "__main__":
    main()
