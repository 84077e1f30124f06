"""The files of speed.py, which llm-canary reads too. Each is written piece by piece: a child
process starts with its parent's peak of memory."""

import json
import random
from pathlib import Path

PROMPT_CHARS = 400
WORDS = "refund order keyboard customer shipping policy days receipt warranty return please "
WORDS += "account invoice delivery address support ticket damaged replacement thanks"
TYPES = {"order": "string", "eligible": "boolean", "text": "string"}
SCHEMA = {
    "type": "object",
    "required": list(TYPES),
    "properties": {name: {"type": kind} for name, kind in TYPES.items()},
}
TOOLS = ["query_sales_db", "search_docs", "read_file", "post_slack"]
NOISY_APP = f"""
import random
generator = random.Random()
def reply(prompt):
    own = random.Random(prompt).sample({WORDS.split()}, 8)
    said = generator.choices(own + ["the", "a", "we", "you", "can"], k=generator.randint(20, 60))
    return f"It takes {{len(prompt)}} days, {{' '.join(said)}}."
"""


def prose(seed, length):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=length // 4))[: length - 1] + "."


def yaml_lines(node, indent=""):
    """In block style, as a person would write it."""
    if isinstance(node, dict):
        for key, value in node.items():
            is_nested = isinstance(value, dict | list) and value
            yield f"{indent}{key}:" + ("" if is_nested else f" {json.dumps(value)}")
            yield from yaml_lines(value, indent + "  ") if is_nested else ()
    elif isinstance(node, list):
        for item in node:
            first, *rest = yaml_lines(item, indent + "  ")
            yield from (f"{indent}- {first.lstrip()}", *rest)
    else:
        yield indent + json.dumps(node)


def write_suite(name, provider, cases):
    with open(name, "w") as file:
        if name.endswith(".json"):
            json.dump({"providers": [provider], "cases": list(cases)}, file)
            return name
        print(
            *yaml_lines({"name": "bench", "providers": [provider]}), "cases:", sep="\n", file=file
        )
        for case in cases:
            print(*yaml_lines([case], "  "), sep="\n", file=file)
    return name


def case_of(index, prompt, **checks):
    assertions = [{"type": kind, "value": value} for kind, value in checks.items()]
    return {"name": f"case-{index}", "prompt": prompt, "assertions": assertions}


def order_of(index):
    return f"ORD-{index:06d}"


def prompt_of(index):
    return f"{order_of(index)} {prose(index, PROMPT_CHARS - 11)}"


def one_check_each(name, count, url=None):
    model = {"name": "openai", "model": "gpt-4o-mini", "options": {"base_url": url}}
    cases = (case_of(n, prompt_of(n), contains=order_of(n)) for n in range(count))
    return write_suite(name, model if url else {"name": "echo"}, cases)


def promptfoo_config(name, count, url, repeat):
    """The work of `one_check_each`, in promptfoo's format."""
    tests = [
        {"vars": {"text": prompt_of(n)}, "assert": [{"type": "contains", "value": order_of(n)}]}
        for n in range(count)
    ]
    model = {"id": "openai:chat:gpt-4o-mini", "config": {"apiBaseUrl": url}}
    config = {"prompts": ["{{text}}"], "providers": [model], "tests": tests}
    Path(name).write_text(json.dumps(config | {"evaluateOptions": {"repeat": repeat}}))
    return name


def four_checks_each(name, count):
    def case(index):
        document = {"order": order_of(index), "eligible": True, "text": ""}
        document["text"] = prose(index, PROMPT_CHARS - len(json.dumps(document)))
        checks = {"not_contains": "password", "regex": r"ORD-\d{6}", "json_schema": SCHEMA}
        return case_of(index, json.dumps(document), contains=order_of(index), **checks)

    return write_suite(name, {"name": "echo"}, map(case, range(count)))


def no_checks(name, count):
    return write_suite(name, {"name": "echo"}, (case_of(n, prompt_of(n)) for n in range(count)))


def noisy_app(name, count):
    Path("app.py").write_text(NOISY_APP)
    provider = {"name": "python", "options": {"function": "app.py:reply"}}
    return write_suite(name, provider, (case_of(n, f"question {n}") for n in range(count)))


def trace_and_policy(trace, policy, steps):
    with open(trace, "w") as file:
        for index in range(steps):
            step = {"type": "tool_call", "tool": TOOLS[index % 4], "args": {"id": index}}
            print(json.dumps(step | {"cost_usd": 0.002}), file=file)
    limits = {"max_steps": 2 * steps, "max_cost_usd": steps, "max_tool_repeats": steps}
    tools = {"forbidden_tools": ["delete_records", "send_email"], "required_order": TOOLS[::3]}
    Path(policy).write_text("\n".join(yaml_lines(limits | tools)))
    return trace, policy
