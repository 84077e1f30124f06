"""The Python API, and plugins."""

import doctest
import os
import subprocess

import pytest
from support import CANARY, call, case, check, only, outputs, provider, statuses, suite

import canary

PLUGIN = """
    from __future__ import annotations
    import canary

    @canary.register_check("max_words")
    def max_words(reply: OnlyForTheTypeChecker, value: int, *, unit: str | None = None):
        count = len(reply.text.split())
        return count <= value, f"{count} {unit}", {"asked": reply.request.prompt}

    @canary.register_check("returns")
    def returns(reply, value: str):
        return eval(value)

    @canary.register_provider("shout")
    def shout(prompt, model, messages, ending: str = "!"):
        return f"{model} {len(messages)} {prompt.upper()}{ending}"
"""


def with_plugin(project, *checks, **keys):
    return suite(case(*checks), plugins=[project.write("plugin.py", PLUGIN)], **keys)


def test_plugins_add_checks_and_providers(bare):
    checks = check("max_words", 3), check("max_words", 2, unit="words")
    run = bare.run(with_plugin(bare, *checks, on=provider("shout", "v2", ending="?")))
    assert (outputs(run), statuses(run)) == (["v2 1 HELLO?"], ["pass", "fail"])
    failure = only(run)["assertions"][1]
    assert (failure["message"], failure["evidence"]) == ("3 words", {"asked": "hello"})


def test_a_plugins_options_are_validated(bare):
    checks = check("max_words", "many"), check("max_words", unti="a")
    said = bare.refuse(with_plugin(bare, *checks, on=provider("shout", "v2", endin="?")))
    for cause in ("whole number, got 'many'", "mean 'unit'?", "missing 'value'", "mean 'ending'?"):
        assert cause in said


def test_only_a_plain_true_from_a_plugin_is_a_pass(bare):
    returned = {
        "True": "pass",
        "False": "fail",
        "None, 'no context'": "skipped",
        "None": "error",
        "'looks fine'": "error",
        "0.2": "error",
        "1, 'one'": "error",
        "()": "error",
        "1 / 0": "error",
        "__import__('sys').exit(0)": "error",
    }
    run = bare.run(with_plugin(bare, *(check("returns", source) for source in returned)))
    assert statuses(run) == list(returned.values())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (plugin.py:1)"),
        ("import canary; canary.register_check('contains')", "'contains' is built in"),
        ("import canary; canary.register_provider('http')", "'http' is built in"),
        ("import canary; canary.register_check('n')(len)", "only a plain function"),
        ("import canary; canary.register_check(len)", "give the decorator a name"),
    ],
)
def test_a_broken_plugin_is_bad_input(bare, source, message):
    said = bare.refuse(suite(case(), plugins=[bare.write("plugin.py", source)]))
    assert "plugins[0]: cannot import plugin.py: " in said
    assert message in said


def test_the_example_that_opens_the_file():
    failed, attempted = doctest.testmod(canary)
    assert (failed, attempted > 0) == (0, True)


def test_a_loaded_suite_can_be_run_many_times():
    loaded = canary.load(suite(case(prompt="{a}"), case(name="other")))
    assert len(canary.run(loaded, k="other")["results"]) == 1
    assert len(canary.run(loaded)["warnings"]) == len(canary.run(loaded)["warnings"]) == 1


def test_bad_arguments_raise_spec_error_with_every_problem():
    with pytest.raises(canary.SpecError) as raised:
        canary.run(suite(case()), repeat=0, max_workers="many")
    assert len(raised.value.problems) == 2
    assert isinstance(raised.value, canary.CanaryError)
    with pytest.raises(canary.SpecError, match="unknown provider 'opnai'"):
        canary.complete({"name": "opnai"}, "a")
    with pytest.raises(canary.SpecError, match="missing 'content'"):
        canary.complete({"name": "echo"}, [{"role": "user"}])
    with pytest.raises(canary.SpecError, match="unknown format 'pdf'"):
        canary.render(canary.run(suite(case())), "pdf")


def test_main_can_be_called_many_times(project, capsys):
    project.write(".env", "BOT_WORD=hello")
    project.write(
        "s.json", suite(case(check("equals", "hello")), on=provider("echo", template="${BOT_WORD}"))
    )
    command = ["run", str(project.folder / "s.json")]
    dotenv = ["--dotenv", str(project.folder / ".env")]
    exits = [canary.main(argv) for argv in (command + dotenv, command, ["--version"], ["nope"])]
    assert exits == [0, 2, 0, 2]
    assert "BOT_WORD" not in os.environ
    assert capsys.readouterr().out.endswith(f"1 passed, 0 failed\ncanary.py {canary.__version__}\n")


def python_says(project, source):
    done = subprocess.run(
        [*project.python, "-B", "-c", source], cwd=project.folder, capture_output=True, text=True
    )
    assert done.stderr == ""
    return done.stdout.strip()


BY_PATH = f"""
import importlib.util, sys, threading
spec = importlib.util.spec_from_file_location("vendored", {str(CANARY)!r})
vendored = importlib.util.module_from_spec(spec)
spec.loader.exec_module(vendored)
"""


def test_a_small_run_imports_nothing_heavy_and_starts_nothing(project):
    heavy = {"yaml", "jsonschema", "httpx", "subprocess", "urllib.request", "asyncio", "inspect"}
    source = f"{BY_PATH}\nvendored.run({suite(case(check('contains', 'h')))!r})\n"
    source += f"print({heavy!r} & set(sys.modules), threading.active_count())"
    assert python_says(project, source) == "set() 1"
    assert list(project.folder.iterdir()) == []


PATTERN = check("regex", "h.*o")
SCHEMA = check("json_schema", {"type": "object", "required": ["a"]})


def gate_with_ignore(**options):
    old, new = (canary.run(suite(case(prompt=f"id {n}", ignore=[r"\d"]))) for n in (1, 2))
    return canary.gate(new, old, **options)


CALLS_WITH_A_PATTERN = {
    "run": lambda **options: canary.run(suite(case(PATTERN)), repeat=4, max_workers=4, **options),
    "schema": lambda **options: canary.run(suite(case(SCHEMA, prompt='{"a": 1}')), **options),
    "audit": lambda **options: canary.audit(suite(case(PATTERN)), **options),
    "gate": gate_with_ignore,
    "score_case": lambda **options: canary.score_case(
        {"case_id": "c"}, "hello", [PATTERN], **options
    ),
    "check_trace": lambda **options: canary.check_trace(
        [call("get", {"id": "7"})], {"arguments": [{"path": "id", "matches": r"\d"}]}, **options
    ),
}


@pytest.mark.parametrize("name", CALLS_WITH_A_PATTERN)
def test_with_no_child_process_only_a_call_that_opts_in_runs_a_pattern(name, monkeypatch):
    canary.WORKER.stop()
    monkeypatch.setattr("sys.executable", "")
    make_call = CALLS_WITH_A_PATTERN[name]
    assert make_call(in_process_patterns=True)["passed"]
    refused = make_call()
    assert not refused["passed"] and "the worker process could not run" in str(refused)


def test_no_suite_can_opt_in():
    with pytest.raises(canary.SpecError, match="unknown key 'in_process_patterns'"):
        canary.run(suite(case(PATTERN), in_process_patterns=True))
