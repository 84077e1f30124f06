"""Past a stated limit, the refusal is clear, and comes under a cap on memory and on CPU time."""

import functools
import json
import resource

import pytest
from support import case, check, only, script, suite

MEMORY_BYTES, CPU_SECONDS = 2**30, 10
DEEP = 100_000
LAUGHS = "x-a0: &a0 [a, a, a, a, a, a, a, a, a]\n" + "".join(
    f"x-a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
AXES = {name: list(range(100)) for name in "abcdef"}
PAST_A_LIMIT = {
    "deep.json": ('{"cases": ' + "[" * DEEP + "]" * DEEP + "}", "nested more than 100 levels"),
    "deep.toml": ("cases = " + "[" * DEEP + "]" * DEEP, "nested more than 100 levels"),
    "deep.yaml": ("cases: " + "[" * DEEP + "]" * DEEP, "nest"),
    "vars.json": (
        suite(case(vars={"a": functools.reduce(lambda inner, _: [inner], range(150), [])})),
        "nested more than 100 levels",
    ),
    "aliases.yaml": (LAUGHS + "cases: *a11", "aliases expand past 5,000,000 values"),
    "matrix.json": (suite(case(matrix=AXES)), "1,000,000,000,000 samples; the limit is 1,000,000"),
    "repeat.json": (suite(case(), case(name="d"), repeat=10**6), "the limit is 1,000,000"),
    "cell.json": ({"cases_file": "wide.csv"}, "field larger than field limit"),
    "text.json": (
        suite(case(prompt="{a}" * 20_000, vars={"a": "b" * 10**6})),
        "over 2,000,000,000 characters",
    ),
    "cells.json": (
        suite(case(prompt="{a}{b}" + "c" * 10**6, matrix={"a": AXES["a"], "b": AXES["b"]})),
        "over 2,000,000,000 characters",
    ),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_suite(project, name):
    content, message = PAST_A_LIMIT[name]
    project.write("wide.csv", "prompt\n" + "a" * 200_000)
    assert message in project.refuse(project.write(name, content), preexec_fn=capped)


@pytest.mark.parametrize("role", ["suite", "rows", "outputs", "pack", "policy", "trace", "dotenv"])
def test_a_file_of_any_kind_and_any_size(project, role):
    with open(project.folder / "huge.json", "wb") as file:
        file.truncate(2**34)  # sparse
    sound, policy = project.file_for(suite(case())), project.write("p.json", {"max_steps": 1})
    arguments = {
        "suite": ["run", "huge.json"],
        "rows": ["run", project.write("r.json", {"cases_file": "huge.json"})],
        "outputs": ["run", sound, "--outputs", "huge.json"],
        "pack": ["run", project.write("k.json", suite(case(), packs=["huge.json"]))],
        "policy": ["trace", sound, "--policy", "huge.json"],
        "trace": ["trace", "huge.json", "--policy", policy],
        "dotenv": ["run", sound, "--dotenv", "huge.json"],
    }[role]
    assert "limit of 256 MB" in project.cli(*arguments, status=2, preexec_fn=capped).stderr


def test_a_reply_that_never_ends(project):
    flood = script("while True: print('a' * 2**20)")
    run = project.run(suite(case(check("contains", "a")), on=flood), preexec_fn=capped)
    assert "the reply is larger than the limit of 32 MB" in only(run)["error"]
    assert len(json.dumps(run)) < 20_000
