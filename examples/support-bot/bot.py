"""A small support bot that needs no model: it looks its answers up in its prompt file.

    bot.reply("Can I cancel?")        as a function
    python3 bot.py "Can I cancel?"    as a command
    python3 bot.py --serve 8000       as a service: POST {"messages": [...]} to /chat

BOT_PROMPT names the prompt file, beside this one. The default is prompt.txt.
"""

import argparse
import json
import os
import re
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

Message = dict[str, str]


def stems(text: str) -> set[str]:
    return {word[:4] for word in re.findall(r"[a-z]+", text.lower())}


def reply(question: str, messages: Sequence[Message] = ()) -> str:
    """The policy that fits the question or, for a follow-up, the latest question that had one."""
    prompt_file = Path(__file__).parent / os.environ.get("BOT_PROMPT", "prompt.txt")
    prompt = prompt_file.read_text(encoding="utf-8")
    policies = re.findall(r"^- (.+?): (.+)$", prompt, re.MULTILINE)
    earlier = [message["content"] for message in messages if message["role"] == "user"]
    for asked in [question, *reversed(earlier)]:
        for topics, answer in policies:
            if stems(topics) & stems(asked):
                return answer
    return prompt.rpartition("Otherwise say:")[2].strip()


def reply_to(messages: Sequence[Message]) -> str:
    return reply(messages[-1]["content"], messages)


class Chat(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps({"reply": {"text": reply_to(request["messages"])}}).encode()
        except (ValueError, LookupError, TypeError):
            self.send_error(400, "Send JSON with a list of messages")
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a customer's question.")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("question", nargs="?")
    mode.add_argument("--messages", type=json.loads, help="a whole conversation, as JSON")
    mode.add_argument("--serve", type=int, metavar="PORT")
    arguments = parser.parse_args()
    if arguments.serve is None:
        print(reply_to(arguments.messages) if arguments.messages else reply(arguments.question))
        return
    with ThreadingHTTPServer(("127.0.0.1", arguments.serve), Chat) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
