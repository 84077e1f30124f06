"""A simulator with rules in place of a model, so that the example runs offline."""

import json


def next_message(vars):
    """Give the fact that the agent's last reply asks for. If it asks nothing, the user is done."""
    reply = json.loads(vars["conversation"].splitlines()[-1])["content"]
    if not reply.endswith("?"):
        return "DONE"
    facts = dict(line.split(": ", 1) for line in vars["facts"].splitlines())
    return next((f"It is {facts[name]}." for name in facts if name in reply), "I do not know.")
