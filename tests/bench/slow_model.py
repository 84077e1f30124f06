"""A loopback model that repeats the prompt after a delay. It prints its base URL.

    python slow_model.py SECONDS [CAPACITY]

While CAPACITY calls are in progress, it answers any other with 429.
"""

import asyncio
import contextlib
import json
import re
import sys

SECONDS = float(sys.argv[1])
CAPACITY = asyncio.Semaphore(int(sys.argv[2]) if sys.argv[2:] else sys.maxsize)
REFUSAL = {"error": {"message": "Too many calls at once", "code": "rate_limit_exceeded"}}


def response(status, reply):
    body = json.dumps(reply).encode()
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


async def answer(reader, writer):
    with (
        contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        contextlib.closing(writer),
    ):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            size = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
            request = json.loads(await reader.readexactly(size))
            if CAPACITY.locked():
                writer.write(response("429 Too Many Requests", REFUSAL))
                continue
            async with CAPACITY:
                await asyncio.sleep(SECONDS)
            message = {"role": "assistant", "content": request["messages"][-1]["content"]}
            usage = {"prompt_tokens": 100, "completion_tokens": 100}
            reply = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
            writer.write(response("200 OK", reply))


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


asyncio.run(main())
