"""Time `trace` on a long trace as a whole process, beside a bare `json.loads` loop.

    python tests/bench/trace_speed.py [--peer PATH/TO/llm-canary]

The commands take turns, so that a busy moment slows them alike. Memory is read on Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CANARY = Path(__file__).parents[2] / "canary.py"
TOOLS = ["query_sales_db", "search_docs", "read_file", "post_slack"]
BARE_LOOP = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def write_work(folder, steps):
    trace, policy = Path(folder, "trace.jsonl"), Path(folder, "policy.yaml")
    with trace.open("w") as file:
        for index in range(steps):
            step = {"type": "tool_call", "tool": TOOLS[index % 4], "args": {"id": index}}
            print(json.dumps(step | {"cost_usd": 0.002}), file=file)
    limits = {"max_steps": 2 * steps, "max_cost_usd": steps, "max_tool_repeats": steps}
    tools = {"forbidden_tools": ["delete_records", "send_email"], "required_order": TOOLS[::3]}
    policy.write_text(json.dumps(limits | tools))
    return trace, policy


def seconds_and_megabytes(command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the llm-canary 0.4.0 command")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace, policy = write_work(folder, arguments.steps)
        gate = ["trace", trace, "--policy", policy]
        commands = {
            "json.loads loop": [sys.executable, "-c", BARE_LOOP, trace],
            "canary (installed)": [Path(sys.executable).with_name("canary"), *gate],
            "python canary.py": [sys.executable, CANARY, *gate],
        } | ({"llm-canary": [arguments.peer, *gate]} if arguments.peer else {})
        rounds = [
            list(map(seconds_and_megabytes, commands.values())) for _ in range(arguments.rounds)
        ]
    for index, name in enumerate(commands):
        seconds = statistics.median(each[index][0] for each in rounds)
        ratio = statistics.median(each[index][0] / each[0][0] for each in rounds)
        megabytes = statistics.median(each[index][1] for each in rounds)
        print(f"{name:20} {seconds:6.2f} s  {ratio:.2f}x  {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
