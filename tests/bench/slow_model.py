"""A loopback model that repeats the prompt after 100 ms. It prints its base URL."""

import asyncio
import contextlib
import json
import re


async def answer(reader, writer):
    with (
        contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        contextlib.closing(writer),
    ):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            size = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
            request = json.loads(await reader.readexactly(size))
            await asyncio.sleep(0.1)
            message = {"role": "assistant", "content": request["messages"][-1]["content"]}
            usage = {"prompt_tokens": 100, "completion_tokens": 100}
            reply = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
            body = json.dumps(reply).encode()
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


asyncio.run(main())
