"""A scratch folder in which tests run canary.py as a user would."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
CANARY = ROOT / "canary.py"

# Whatever could send a test's traffic, or a developer's key, somewhere else.
FOREIGN_VARIABLE = re.compile(r"(?i)OPENAI|ANTHROPIC|AZURE|GOOGLE|GEMINI|_PROXY$|^NO_COLOR$|^BOT_")


def case(*checks, name="c", prompt="hello", **keys):
    return {"name": name, "prompt": prompt, "assertions": list(checks), **keys}


def check(kind, value=None, **options):
    return {"type": kind, **({} if value is None else {"value": value}), **options}


def provider(name, model=None, **options):
    return {"name": name, "options": options, **({"model": model} if model else {})}


def suite(*cases, on=None, **keys):
    return {"cases": list(cases), **({"providers": [on]} if on else {}), **keys}


def script(source, *arguments, **options):
    """A `command` provider that runs a few lines of Python."""
    cmd = [sys.executable, "-S", "-c", textwrap.dedent(source), *arguments]
    return provider("command", cmd=cmd, **options)


def only(run):
    (result,) = run["results"]
    return result


def statuses(run):
    return [assertion["result"] for result in run["results"] for assertion in result["assertions"]]


def outputs(run):
    return [result["output"] for result in run["results"]]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_running(pid):
    """A killed orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        os.kill(int(pid), 0)
        return not Path("/proc").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


class Project:
    def __init__(self, folder, bare=False):
        self.folder = folder
        self.python = [sys.executable, "-S"] if bare else [sys.executable]

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).removeprefix("\n").encode()
        elif not isinstance(content, bytes):
            content = json.dumps(content, indent=1).encode()
        path.write_bytes(content)
        return name

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def start(self, *arguments, env=None, cwd=".", **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen(
            [*self.python, CANARY, *map(str, arguments)],
            cwd=self.folder / cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            **streams,
        )

    def cli(self, *arguments, status=None, **options):
        """Run a command. No input may ever give a traceback."""
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=90)
            finally:
                process.kill()
        assert "Traceback" not in stderr, stderr
        assert status in (None, process.returncode), stdout + stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def file_for(self, suite):
        """A suite as a file: a dict is JSON, and text is YAML unless it is a file's name."""
        if isinstance(suite, str) and "\n" not in suite:
            return str(suite)
        return self.write("suite.yaml" if isinstance(suite, str) else "suite.json", suite)

    def run(self, suite, *flags, **options):
        """The run as `--json` prints it. The exit status must agree with it."""
        done = self.cli("run", self.file_for(suite), "--json", *flags, **options)
        assert done.returncode in (0, 1), done.stderr
        run = json.loads(done.stdout)
        assert done.returncode == (run["verdict"] == "block") == (not run["passed"])
        return run

    def refuse(self, suite, *flags, **options):
        """What is said of a suite that is bad input."""
        done = self.cli("run", self.file_for(suite), *flags, status=2, **options)
        assert done.stdout == ""
        return done.stderr
