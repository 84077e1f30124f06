"""Provider `a` with case `b/c`, and provider `a/b` with case `c`, are two cases."""

import json
import shlex

import pytest
from support import case, check, provider, suite

import canary

pytestmark = pytest.mark.in_process


def twins(first="30 days", second="30 days", expected="days"):
    providers = [
        provider("echo", template=text) | {"label": label}
        for label, text in [("a", first), ("a/b", second)]
    ]
    cases = [
        case(check("contains", expected), name=name, providers=[label])
        for label, name in [("a", "b/c"), ("a/b", "c"), ("a", "plain")]
    ]
    return suite(*cases, providers=providers)


def verdicts(run):
    return {(each["provider"], each["case"]): each["verdict"] for each in run["results"]}


SECOND_BLOCKS = {("a", "b/c"): "pass", ("a", "plain"): "pass", ("a/b", "c"): "block"}


def test_only_the_one_that_failed_blocks_and_only_the_two_have_a_key(project):
    run = project.run(twins(second="no"), "--junit", "j.xml")
    assert verdicts(run) == SECOND_BLOCKS
    assert [each.get("key") for each in run["results"]] == ['"a"/b/c', None, '"a/b"/c']
    assert [each["key"] for each in canary.explain(run)] == ['"a/b"/c']
    assert project.read("j.xml").count("<failure") == 1


def test_each_has_its_own_baseline(project):
    project.record(twins("30 days", "14 days"))
    assert project.check(twins("30 days", "14 days"), "--strict")["passed"]
    assert verdicts(project.check(twins("30 days", "30 days"))) == SECOND_BLOCKS


def test_the_printed_command_accepts_one_and_not_the_other(project):
    project.record(twins())
    changed = twins("7 days", "14 days")
    commands = {each["key"]: each["command"] for each in canary.explain(project.check(changed))}
    words = shlex.split(commands['"a/b"/c'])
    project.cli(*words[words.index("record") :], status=0)
    after = verdicts(project.check(changed))
    assert (after["a", "b/c"], after["a/b", "c"]) == ("block", "pass")


@pytest.mark.parametrize("command", ["run", "check"])
def test_they_stay_apart_in_merged_shards(project, command):
    project.record(twins())
    for n in "123":
        project.run(twins(second="no"), "--shard", f"{n}/3", "--save", n, command=command)
    done = project.cli("report", *"123", "--json", status=1)
    assert verdicts(json.loads(done.stdout)) == SECOND_BLOCKS
