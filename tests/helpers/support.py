"""A scratch folder in which tests run canary.py as a user would."""

import atexit
import contextlib
import functools
import http.client
import json
import os
import random
import re
import shutil
import sqlite3
import string
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest

import canary

ROOT = Path(__file__).parents[2]
CANARY = ROOT / "canary.py"
# The bare file is tested on a second Python too, if one is named.
PYTHONS = [sys.executable, *filter(None, [os.getenv("CANARY_TEST_PYTHON")])]

# Whatever could send a test's traffic, or a developer's key, somewhere else.
FOREIGN_VARIABLE = re.compile(
    r"(?i)OPENAI|ANTHROPIC|AZURE|GOOGLE|GEMINI|_PROXY$|^NO_COLOR$|^BOT_|^CANARY_(SERVER|TOKEN|ALLOW)"
    r"|^(AGENTANVIL|OLLAMA|GITHUB|CI_COMMIT|CIRCLE|BUILDKITE|GIT|BRANCH)_"
)


def cleared_environment():
    """For a fixture that outlives a test, and so starts before the environment is cleaned."""
    clean = {name: value for name, value in os.environ.items() if not FOREIGN_VARIABLE.search(name)}
    return mock.patch.dict(os.environ, clean, clear=True)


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


def found(gated, verdict=None):
    """The messages of a run's findings, or of those with one verdict."""
    return [each["message"] for each in gated["findings"] if verdict in (None, each["verdict"])]


def drawn(run):
    """How many samples each case has."""
    return {result["case"]: len(result["samples"]) for result in run["results"]}


def scored(output, contract, **keys):
    """What one contract makes of an output, in a case with these keys."""
    (result,) = canary.score_case({"case_id": "c", **keys}, output, [contract])["results"]
    return result


def finds(output, contract, **keys):
    """The kind and text of each find, as its span cuts it from the output."""
    found = scored(output, contract, **keys)["evidence"]["found"]
    return [(each["kind"], output[slice(*each["span"])]) for each in found]


def fake(length, alphabet=string.ascii_letters + string.digits):
    """Random text, from which tests build credentials, so that no scanner finds one in the repo."""
    return "".join(random.Random(length).choices(alphabet, k=length))


def as_samples(answers):
    """One answer stands for five equal samples."""
    return answers if isinstance(answers, list) else [answers] * 5


def run_of(answers, *checks, **keys):
    """A run in which each named case gave these answers: texts, or what an app can report."""
    rows = rows_of({name: tuple(as_samples(samples)) for name, samples in answers.items()})
    return canary.run(suite(*(case(*checks, name=name, **keys) for name in answers)), outputs=rows)


def compare(old, new, *checks, **rules):
    return canary.gate(run_of(new, *checks), run_of(old, *checks), **rules)


OOPS = check("not_contains", "oops")
FINE = check("contains", "fine")
GOOD, BAD = "It is fine.", "It is poor."


def failing(count, of=5):
    """Answers of which the first `count` fail the check FINE."""
    return [BAD] * count + [GOOD] * (of - count)


def rows_of(answers):
    """Rows for `outputs`. An answer is a text or what an app can report, and a tuple is several."""
    return [
        {"case_id": name, **(each if isinstance(each, dict) else {"output": each})}
        for name, given in answers.items()
        for each in (given if isinstance(given, tuple) else [given])
    ]


def audit_of(answers, *checks, keys=None, **options):
    """An audit of a suite with these checks, in which each named case gave these answers."""
    cases = (case(name=name, prompt=name) for name in answers)
    data = suite(*cases, assertions=list(checks), **keys or {})
    return canary.audit(data, outputs=rows_of(answers), **options)


def left(audit, mutation, key="output", among="survivors"):
    return [each[key] for each in audit[among] if each["mutation"] == mutation]


def caught(audit):
    """The mutations of which any mutant was caught."""
    return {count["mutation"] for count in audit["mutations"] if count["caught"]}


SCRIPTED_APP = """
    import itertools, json, pathlib
    answers = json.loads(pathlib.Path("answers.json").read_text())
    turns = {prompt: itertools.cycle(samples) for prompt, samples in answers.items()}
    def reply(prompt):
        return next(turns[prompt])
"""


def app_that_says(project, answers, *checks, **keys):
    """A suite whose app gives each case's answers in turn."""
    project.write("app.py", SCRIPTED_APP)
    project.write("answers.json", {name: as_samples(each) for name, each in answers.items()})
    cases = (case(*checks, name=name, prompt=name) for name in answers)
    return suite(*cases, on=provider("python", function="app.py:reply"), **keys)


def noisy_answers(seed, cases=20, samples=5, words=(12, 30)):
    """Answers that are worded anew each time, on a topic that stays the same for each case."""
    generator = random.Random(seed)
    common = ["the", "a", "we", "you", "it", "and", "or", "with", "for", "can", "will", "may"]

    def answer(number):
        topic = [
            f"{letter}{'aeiou'[number % 5]}{chr(98 + number // 5 % 24)}ing" for letter in "bdfgklmp"
        ]
        said = generator.choices(common + topic, k=generator.randint(*words))
        return f"It takes {number + 2} days, " + " ".join(said) + "."

    return {f"case-{n}": [answer(n) for _ in range(samples)] for n in range(cases)}


def call(tool, args=None, **keys):
    """A tool call as a step of our own format."""
    return {"type": "tool_call", "tool": tool, **({} if args is None else {"args": args}), **keys}


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def faults(gated):
    """The rule and step of each violation."""
    return [(each["rule"], each["step"]) for each in gated["violations"]]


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


@functools.cache
def compiled_script(python=sys.executable):
    """canary.py as bytecode, beside its packs. Compiling it for each run would double the tests'
    time. test_vendored.py runs it from source."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    shutil.copytree(ROOT / "packs", folder / "packs")
    source = "import py_compile, sys; py_compile.compile(*sys.argv[1:], doraise=True)"
    subprocess.run([python, "-W", "error", "-c", source, CANARY, folder / "canary.pyc"], check=True)
    return str(folder / "canary.pyc")


def need(what, found):
    """Skip a test that lacks a tool. In CI it fails, or it could quietly never run."""
    if not found:
        (pytest.fail if os.getenv("CANARY_TEST_ALL") else pytest.skip)(f"it needs {what}")
    return found


def tool(name):
    return need(f"{name} on PATH", shutil.which(name))


def query(db, statement):
    with contextlib.closing(sqlite3.connect(db)) as database:
        return database.execute(statement).fetchall()


def restored(db, script):
    with contextlib.closing(sqlite3.connect(db)) as database:
        database.executescript(script)
    return db


class Client:
    """Of a server on loopback. `headers` go with every request."""

    def __init__(self, url, **headers):
        self.url = url
        self.headers = {"content-type": "application/json", **headers}

    def send(self, method, path, body=None, **headers):
        """The response, still to be read. Bytes go as they are, an iterator in chunks, and
        anything else as JSON."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        content = body if isinstance(body, bytes | Iterator | None) else json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, content, self.headers | named)
        return connection.getresponse()

    def call(self, method, path, body=None, **headers):
        """The status, and the body as JSON."""
        with self.send(method, path, body, **headers) as response:
            return response.status, json.load(response)

    def ok(self, method, path, body=None):
        """The body as JSON, of a request that must succeed."""
        status, reply = self.call(method, path, body)
        assert status == 200, reply
        return reply

    def page(self, path):
        """The HTML of a page that must open."""
        with self.send("GET", path, accept="text/html") as response:
            text = response.read().decode()
        assert response.status == 200, text
        return text


class Service(Client):
    """A running `proxy` or `serve` command."""

    def __init__(self, process, **headers):
        self.process = process
        line = process.stdout.readline()
        assert line.startswith("listening on "), process.communicate()
        super().__init__(line.split()[-1], **headers)

    def stop(self):
        """The exit status, and all that was printed."""
        self.process.terminate()
        printed = "".join(self.process.communicate(timeout=30))
        assert "Traceback" not in printed, printed
        return self.process.returncode, printed


class Project:
    def __init__(self, folder, bare=False, python=sys.executable):
        self.folder = folder
        self.python = [python, "-S"] if bare else [python]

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
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        streams = {"stdin": subprocess.DEVNULL} | piped | streams
        return subprocess.Popen(
            [*self.python, compiled_script(self.python[0]), *map(str, arguments)],
            cwd=self.folder / cwd,
            env=os.environ | (env or {}),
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

    @contextlib.contextmanager
    def listening(self, command, *flags, headers=None, **options):
        with self.start(command, "--port", 0, *flags, **options) as process:
            try:
                yield Service(process, **(headers or {}))
            finally:
                process.kill()

    def proxy(self, *flags, **options):
        return self.listening("proxy", *flags, **options)

    def serve(self, *flags, token=None, **options):
        """With a token, the server requires it and every request has it."""
        headers = {"authorization": f"Bearer {token}"} if token else {}
        flags += ("--token", token) if token else ()
        return self.listening("serve", *flags, headers=headers, **options)

    def lines(self, name):
        return [json.loads(line) for line in self.read(name).split("\n") if line]

    def file_for(self, suite):
        """A suite as a file: a dict is JSON, and text is YAML unless it is a file's name."""
        if isinstance(suite, str) and "\n" not in suite:
            return str(suite)
        return self.write("suite.yaml" if isinstance(suite, str) else "suite.json", suite)

    def run(self, suite, *flags, command="run", **options):
        """The run as `--json` prints it. The exit status must agree with it."""
        done = self.cli(command, self.file_for(suite), "--json", *flags, **options)
        assert done.returncode in (0, 1), done.stderr
        run = json.loads(done.stdout)
        assert done.returncode == (run["verdict"] == "block") == (not run["passed"])
        return run

    def record(self, suite, *flags, status=0, **options):
        return self.cli("record", self.file_for(suite), *flags, status=status, **options)

    def check(self, suite, *flags, **options):
        return self.run(suite, *flags, command="check", **options)

    def refuse(self, suite, *flags, command="run", **options):
        """What is said of a suite that is bad input."""
        done = self.cli(command, self.file_for(suite), *flags, status=2, **options)
        assert done.stdout == ""
        return done.stderr


class InProcessProject(Project):
    """A project whose commands are calls of `canary.main`, which saves the start of a process.
    `serve` and `proxy` are still processes."""

    def __init__(self, folder, capsys):
        super().__init__(folder)
        self.capsys = capsys

    def cli(self, *arguments, status=None, env=None, cwd="."):
        with contextlib.chdir(self.folder / cwd), mock.patch.dict(os.environ, env or {}):
            code = canary.main([str(argument) for argument in arguments])
        stdout, stderr = self.capsys.readouterr()
        assert "Traceback" not in stderr, stderr
        assert status in (None, code), stdout + stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)
