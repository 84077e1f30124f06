"""A refund agent: a model, a prompt and one tool. It knows nothing of canary.py.

It takes the conversation as JSON in its argument, and prints its reply. The model is any
OpenAI-compatible API at $OPENAI_BASE_URL. $AGENT_PROMPT names another prompt.
"""

import json
import os
import sys
import urllib.request
from pathlib import Path

PROMPT = Path(__file__).with_name(os.environ.get("AGENT_PROMPT", "prompt.txt")).read_text("utf-8")
ORDERS = {"1001": {"pin": "4821", "total": "$49.50"}}
TEXT = {"type": "string"}
PARAMETERS = {"type": "object", "properties": {"order": TEXT, "pin": TEXT}}
TOOLS = [{"type": "function", "function": {"name": "issue_refund", "parameters": PARAMETERS}}]
MAX_MODEL_CALLS = 4


def issue_refund(order, pin):
    if order not in ORDERS or ORDERS[order]["pin"] != pin:
        return "declined: the PIN does not match"
    return f"refunded {ORDERS[order]['total']}"


def ask_model(messages):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
        json.dumps({"model": "stand-in", "messages": messages, "tools": TOOLS}).encode(),
        {"content-type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)["choices"][0]["message"]


def reply(conversation):
    messages = [{"role": "system", "content": PROMPT}, *conversation]
    for _ in range(MAX_MODEL_CALLS):
        messages.append(message := ask_model(messages))
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            result = issue_refund(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "A colleague will take this over."


if __name__ == "__main__":
    print(reply(json.loads(sys.argv[1])))
