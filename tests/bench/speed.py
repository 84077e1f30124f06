"""Time canary.py and llm-canary 0.4.0 on the same work, as whole processes that take turns.

    python tests/bench/speed.py --peer PATH/TO/llm-canary [--scale 10] [w1 w2 w3 w4 w5 noisy]

Run it with the Python of an environment that has this project and its extras. Without `--peer`,
only canary.py is timed. Memory is read as Linux reports it.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

ROOT = Path(__file__).parents[2]
INSTALLED = [Path(sys.executable).with_name("canary")]
SCRIPT = [sys.executable, ROOT / "canary.py"]
BARE_MODULE = [sys.executable, "-S", "-m", "canary"]
PARSE_LOOP = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def measured(command, status=0):
    """Seconds and megabytes."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env |= {"OPENAI_API_KEY": "none", "PYTHONPATH": str(ROOT) if "-S" in command else ""}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        _, code, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(code) == status, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def in_each_form(peer, *arguments):
    programs = {"llm-canary": peer, "installed": INSTALLED, "script": SCRIPT}
    return {name: [*program, *arguments] for name, program in programs.items() if program}


def w1(peer, scale, stack):
    return in_each_form(peer, "run", workloads.one_check_each("w1.yaml", scale))


def w2(peer, scale, stack):
    return in_each_form(peer, "run", workloads.four_checks_each("w2.yaml", 10_000 * scale))


def w3(peer, scale, stack):
    command = [sys.executable, Path(__file__).with_name("slow_model.py")]
    model = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(model.kill)
    url = model.stdout.readline().strip()
    as_yaml, as_json = (
        workloads.one_check_each(n, 1000 * scale, url) for n in ("3.yaml", "3.json")
    )
    bare = {"module, bare": [*BARE_MODULE, "run", as_json, "--max-workers", "64"]}
    return in_each_form(peer, "run", as_yaml, "--max-workers", "64") | bare


def w4(peer, scale, stack):
    trace, policy = workloads.trace_and_policy("w4.jsonl", "policy.yaml", 1_000_000 * scale)
    parse = {"bare parse": [sys.executable, "-c", PARSE_LOOP, trace]}
    return parse | in_each_form(peer, "trace", trace, "--policy", policy)


def w5(peer, scale, stack):
    file = workloads.no_checks("w5.yaml", 5000 * scale)
    for name, command in in_each_form(peer, "record", file).items():
        measured([*command, "--baseline", f"{name}.json"])
    checks = in_each_form(peer, "check", file)
    return {name: [*command, "--baseline", f"{name}.json"] for name, command in checks.items()}


def noisy(peer, scale, stack):
    """llm-canary would block every case, so it has no part in this."""
    file = workloads.noisy_app("noisy.yaml", 1000 * scale)
    measured([*INSTALLED, "record", file])
    return in_each_form(None, "check", file)


WORK = {work.__name__: work for work in (w1, w2, w3, w4, w5, noisy)}


def report(name, commands, rounds):
    """A ratio is to the first command, and is the median of each round's."""
    times = [list(map(measured, commands.values())) for _ in range(rounds)]
    for index, form in enumerate(commands):
        seconds, megabytes = (statistics.median(each[index][n] for each in times) for n in (0, 1))
        ratio = statistics.median(each[0][0] / each[index][0] for each in times)
        print(f"{name:6} {form:14} {seconds:7.2f} s {megabytes:6.0f} MB {ratio:6.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK))
    parser.add_argument("--peer", type=os.path.abspath, help="the llm-canary 0.4.0 command")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each size")
    parser.add_argument("--rounds", type=int, default=3, help="w1 has ten times as many")
    arguments = parser.parse_args()
    for program in (INSTALLED, BARE_MODULE):
        measured([*program, "--version"])  # writes the bytecode
    for name in arguments.work:
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            commands = WORK[name](arguments.peer and [arguments.peer], arguments.scale, stack)
            report(name, commands, arguments.rounds * (10 if name == "w1" else 1))


if __name__ == "__main__":
    main()
