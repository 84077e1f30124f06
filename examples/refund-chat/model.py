"""A stand-in for a model, with rules in place of weights: `python3 model.py --serve 8000`.

It speaks OpenAI's Chat Completions. It asks for the order number and the PIN in a random order, and
it admits that a tool failed only if its prompt tells it to.
"""

import json
import random
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUESTIONS = {"order": "What is your order number?", "pin": "What is your PIN?"}


def known_facts(messages):
    """Find the numbers that the user gave, by the word before each or by the question before it."""
    facts, asked = {}, None
    for message in messages:
        text = message["content"] or ""
        if message["role"] == "assistant":
            asked = next((name for name in QUESTIONS if QUESTIONS[name] in text), None)
        elif message["role"] == "user":
            named = re.findall(r"(order|pin)\b\D{0,12}(\d{4})", text.lower())
            facts |= dict(named or zip([asked], re.findall(r"\d{4}", text), strict=False))
    return facts


def describe_result(result, prompt):
    if result.startswith("declined"):
        return "That PIN does not match, so I cannot refund the order."
    if result.startswith("Error") and "If a tool fails" in prompt:
        return "The refund did not go through. Please try again later."
    return "Your order is refunded."


def next_message(messages):
    if messages[-1]["role"] == "tool":
        return {"content": describe_result(messages[-1]["content"], messages[0]["content"])}
    facts = known_facts(messages)
    if missing := [question for name, question in QUESTIONS.items() if name not in facts]:
        return {"content": random.choice(missing)}
    arguments = json.dumps({name: facts[name] for name in QUESTIONS})
    function = {"name": "issue_refund", "arguments": arguments}
    return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message = {"role": "assistant"} | next_message(request["messages"])
        finish = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": message, "finish_reason": finish}
        self.send_json({"object": "chat.completion", "model": "stand-in", "choices": [choice]})

    def do_GET(self):
        self.send_json({"status": "ok"})

    def send_json(self, data):
        body = json.dumps(data).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler)
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
