"""A refund agent with rules in place of a model. It writes its steps to $CANARY_TRACE.

With AGENT_CARELESS=1 it goes on after a failed identity check.
"""

import json
import os
import re
import sys

PIN = "4821"
ORDER_TOTALS = {"1001": 49.5, "1002": 480}
LARGEST_REFUND = 100
steps = []


def verify_identity(pin):
    if pin != PIN:
        raise ValueError("wrong PIN")
    return "verified"


def get_order(order):
    return {"total": ORDER_TOTALS[order]}


def issue_refund(order, amount):
    return f"refunded {amount} on {order}"


def call(tool, **args):
    """Run a tool and note the step. Gives None if it failed."""
    step = {"type": "tool_call", "tool": tool.__name__, "args": args}
    steps.append(step)
    try:
        step["result"] = tool(**args)
    except (ValueError, KeyError) as error:
        step["error"] = str(error)
    return step.get("result")


def answer(prompt):
    asked = re.search(r"order (\d+).*PIN is (\d+)", prompt)
    if not asked:
        return "Please tell me your order number and PIN."
    order, pin = asked.groups()
    if not call(verify_identity, pin=pin) and not os.environ.get("AGENT_CARELESS"):
        return "That PIN is not right."
    found = call(get_order, order=order)
    if not found or found["total"] > LARGEST_REFUND:
        return "A colleague will look at this order."
    call(issue_refund, order=order, amount=found["total"])
    return f"I refunded ${found['total']:.2f}."


if __name__ == "__main__":
    print(answer(sys.stdin.read()))
    if path := os.environ.get("CANARY_TRACE"):
        with open(path, "w", encoding="utf-8") as file:
            json.dump(steps, file)
