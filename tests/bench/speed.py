"""Time canary.py and llm-canary 0.4.0 on the same work, as whole processes that take turns.

    python tests/bench/speed.py --peer PATH/TO/llm-canary [--scale 10] [w1 ... w7 noisy]

Run it with the Python of an environment that has this project and its extras. Without `--peer`,
only canary.py is timed. With `--promptfoo`, w6 times that too. Memory is read as Linux reports it.
"""

import argparse
import contextlib
import functools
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
RECORDED_SAMPLES = 5  # of each case, by default
PROMPTFOO_ENV = {
    "PROMPTFOO_CACHE_ENABLED": "false",  # or only its first round would call the model
    "PROMPTFOO_CONFIG_DIR": "promptfoo-home",
    "PROMPTFOO_DISABLE_TELEMETRY": "1",
    "PROMPTFOO_DISABLE_UPDATE": "1",
}


def measured(command, status=0):
    """Seconds and megabytes."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env |= {"OPENAI_API_KEY": "none", "PYTHONPATH": str(ROOT) if "-S" in command else ""}
    env |= PROMPTFOO_ENV
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        _, code, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(code) == status, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def in_each_form(peer, *arguments):
    programs = {"llm-canary": peer, "installed": INSTALLED, "script": SCRIPT}
    return {name: [*program, *arguments] for name, program in programs.items() if program}


def slow_model(stack, *arguments):
    """Start slow_model.py, and return its URL."""
    command = [sys.executable, Path(__file__).with_name("slow_model.py"), *map(str, arguments)]
    model = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(model.kill)
    return model.stdout.readline().strip()


def w1(peer, scale, stack):
    return in_each_form(peer, "run", workloads.one_check_each("w1.yaml", scale))


def w2(peer, scale, stack):
    return in_each_form(peer, "run", workloads.four_checks_each("w2.yaml", 10_000 * scale))


def w3(peer, scale, stack):
    url = slow_model(stack, 0.1)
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


def w6(peer, scale, stack, promptfoo=None):
    """`record` with no flags, on a model that takes 200 ms, against one call at a time."""
    url = slow_model(stack, 0.2)
    file = workloads.one_check_each("w6.yaml", 40 * scale, url)
    commands = {"serial": [*INSTALLED, "record", file, "--max-workers", "1"]}
    if promptfoo:
        config = workloads.promptfoo_config("w6.json", 40 * scale, url, RECORDED_SAMPLES)
        commands["promptfoo"] = [promptfoo, "eval", "--config", config]
    return commands | in_each_form(None, "record", file)


def w7(peer, scale, stack):
    """The same on a model that takes 5 calls at once and answers the rest with 429. An error in
    any sample would fail `record`, and so the benchmark."""
    file = workloads.one_check_each("w7.yaml", 40 * scale, slow_model(stack, 0.2, 5))
    least = 40 * scale * RECORDED_SAMPLES * 0.2 / 5
    return {"least possible": ["sleep", str(least)]} | in_each_form(None, "record", file)


def noisy(peer, scale, stack):
    """llm-canary would block every case, so it has no part in this."""
    file = workloads.noisy_app("noisy.yaml", 1000 * scale)
    measured([*INSTALLED, "record", file])
    return in_each_form(None, "check", file)


WORK = {work.__name__: work for work in (w1, w2, w3, w4, w5, w6, w7, noisy)}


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
    parser.add_argument("--promptfoo", type=os.path.abspath, help="the promptfoo command")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each size")
    parser.add_argument("--rounds", type=int, default=3, help="w1 has ten times as many")
    arguments = parser.parse_args()
    work = WORK | {"w6": functools.partial(w6, promptfoo=arguments.promptfoo)}
    for program in (INSTALLED, BARE_MODULE):
        measured([*program, "--version"])  # writes the bytecode
    for name in arguments.work:
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            commands = work[name](arguments.peer and [arguments.peer], arguments.scale, stack)
            report(name, commands, arguments.rounds * (10 if name == "w1" else 1))


if __name__ == "__main__":
    main()
