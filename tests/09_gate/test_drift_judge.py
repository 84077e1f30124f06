"""`drift_judge`: a model's opinion on whether a changed answer means the same."""

import json
import re

import pytest
from servers import chat, failure
from support import (
    case,
    check,
    found,
    json_lines,
    noisy_answers,
    provider,
    rows_of,
    suite,
)

pytestmark = pytest.mark.in_process

JUDGES = """
    import json, pathlib, re

    def colours(prompt, vars):
        with open(pathlib.Path(__file__).with_name("asked.jsonl"), "a") as log:
            print(json.dumps([vars["old"], vars["new"]]), file=log)
        old, new = (re.findall("red|blue", vars[key]) for key in ("old", "new"))
        return json.dumps({"reason": f"{' '.join(old)} is not {' '.join(new)}", "same": old == new})

    def agrees(prompt):
        return '{"reason": "Alike.", "same": true}'

    def down(prompt):
        raise RuntimeError("down")

    def rambles(prompt):
        return '{"reason": "Hm.", "same": "perhaps"}'
"""
RED, BLUE = "Press the red button to start.", "Press the blue button to start."
REWORDED = "Push the red button to start."
STEADY = {"door": "The door opens inward.", "lamp": "The lamp is on the desk."}
SAME_MEANING = "but the drift judge finds the same meaning"


def judge(name):
    return provider("python", function=f"judges.py:{name}")


def answers_file(project, answers):
    """One answer stands for five equal samples."""
    samples = {name: tuple(x if isinstance(x, list) else [x] * 5) for name, x in answers.items()}
    return "--outputs", project.write("answers.jsonl", json_lines(rows_of(samples)))


def checked(project, old, new, *flags, by="colours", **keys):
    """Record the old answers, and check the new ones. `by` names a judge, or is the key's value."""
    project.write("judges.py", JUDGES)
    project.write("asked.jsonl", "")
    keys |= {"drift_judge": judge(by) if isinstance(by, str) else by} if by else {}
    data = suite(*(case(name=name) for name in old), **keys)
    project.record(data, *answers_file(project, old))
    assert project.lines("asked.jsonl") == []
    return project.check(data, *answers_file(project, new), *flags)


def changed(project, old, new, *flags, **options):
    """Check a steady suite, of which the case `c` changes."""
    return checked(project, STEADY | {"c": old}, STEADY | {"c": new}, *flags, **options)


def kinds(run):
    return [(each["kind"], each["verdict"]) for each in run["findings"]]


def says(same, reason="It is another colour."):
    return chat(json.dumps({"reason": reason, "same": same}))


def test_an_unchanged_steady_suite_makes_no_call(project):
    assert changed(project, RED, RED)["verdict"] == "pass"
    assert project.lines("asked.jsonl") == []


def test_answers_that_the_baseline_has_make_no_call(project):
    run = changed(project, [RED] * 3 + [REWORDED] * 2, [REWORDED] * 4 + [RED])
    assert (run["verdict"], project.lines("asked.jsonl")) == ("pass", [])


def test_a_changed_meaning_blocks_with_the_judges_reason(project):
    assert kinds(changed(project, RED, BLUE, by=None)) == [("wording", "warn")]
    run = changed(project, RED, BLUE, "--md", "r.md", "--html", "r.html", "--junit", "r.xml")
    assert kinds(run) == [("meaning", "block")]
    assert "the meaning changed: red is not blue" in found(run)[0]
    assert all("red is not blue" in project.read(name) for name in ("r.md", "r.html", "r.xml"))
    assert project.lines("asked.jsonl") == [[RED, BLUE]]


def test_a_pair_is_asked_once_whichever_case_has_it(project):
    run = checked(project, STEADY | {"a": RED, "b": RED}, STEADY | {"a": BLUE, "b": BLUE})
    assert kinds(run) == [("meaning", "block")] * 2
    assert project.lines("asked.jsonl") == [[RED, BLUE]]


@pytest.mark.parametrize(("count", "blocks"), [(1, False), (2, False), (3, True)])
def test_most_samples_must_change_their_meaning(project, count, blocks):
    run = changed(project, RED, [BLUE] * count + [RED] * (5 - count))
    assert run["verdict"] == ("block" if blocks else "warn")


def test_a_first_sample_that_differs_draws_more(project):
    project.write("judges.py", JUDGES)

    def saying(text):
        return suite(case(), on=provider("fixture", default=text), drift_judge=judge("colours"))

    project.record(saying(RED))
    assert kinds(project.check(saying(BLUE))) == [("meaning", "block")]
    assert project.lines("asked.jsonl") == [[RED, BLUE]]


def test_a_meaning_that_varied_in_the_baseline_is_noise(project):
    run = changed(project, [RED] * 3 + [BLUE] * 2, "Push the blue button to start.")
    assert run["verdict"] == "pass"
    assert [RED, BLUE] in project.lines("asked.jsonl")


def coloured(seed, blue=()):
    """Eight cases whose wording varies. Those named in `blue` have that colour."""
    return {
        name: [f"{text} It is {'blue' if name in blue else 'red'}." for text in samples]
        for name, samples in noisy_answers(seed, cases=8).items()
    }


def test_a_noisy_case_takes_a_call_for_each_new_answer_and_four_more_if_one_differs(project):
    assert checked(project, coloured(1), coloured(2))["verdict"] == "pass"
    assert len(project.lines("asked.jsonl")) == 8 * 5
    run = checked(project, coloured(1), coloured(2, blue=["case-3"]))
    assert [(each["key"], each["kind"]) for each in run["findings"]] == [("echo/case-3", "meaning")]
    assert (run["verdict"], len(project.lines("asked.jsonl"))) == ("block", 8 * 5 + 4)


def test_a_judge_that_tells_any_two_texts_apart_blocks_no_noisy_suite(project):
    picky = provider("fixture", default='{"reason": "They differ.", "same": false}')
    assert checked(project, coloured(1), coloured(2), by=picky)["verdict"] == "pass"


@pytest.mark.parametrize("new", [REWORDED, "Begin by pushing whichever control looks red."])
def test_a_rewording_becomes_a_note(project, new):
    assert changed(project, RED, new, by=None)["verdict"] != "pass"
    run = changed(project, RED, new, "--strict")
    assert (run["verdict"], run["findings"]) == ("pass", [])
    assert f"the wording changed in echo/c, {SAME_MEANING}" in run["notes"]


def wordier(answers):
    ending = " We hope that this helps, and we are always glad to hear from you again."
    return {name: [text + ending for text in samples] for name, samples in answers.items()}


def test_a_rewording_of_the_whole_suite_becomes_a_note(project):
    old, new = coloured(1), wordier(coloured(2))
    assert ("wording", "block") in kinds(checked(project, old, new, by=None))
    run = checked(project, old, new, "--strict")
    assert (run["verdict"], run["findings"]) == ("pass", [])
    assert re.search(f"the wording changed across the suite.*{SAME_MEANING}", str(run["notes"]))


def test_a_rewording_of_the_whole_suite_hides_no_changed_meaning(project):
    run = checked(project, coloured(1), wordier(coloured(2, blue=["case-3"])))
    assert kinds(run) == [("meaning", "block")]


def test_a_meaning_that_changed_in_some_samples_of_every_case_blocks_with_a_reason(project):
    new = {
        name: [text.replace("red.", "blue.") for text in samples[:3]] + samples[3:]
        for name, samples in coloured(2).items()
    }
    (message,) = found(checked(project, coloured(1), new), "block")
    assert "across the suite" in message and "the meaning changed: red is not blue" in message


def acting(text, tool, **args):
    return {"output": text, "tool_calls": [{"name": tool, "args": args}]}


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Return it within 30 days.", "Send it back within 3 days.", "number"),
        (acting(RED, "find"), acting(REWORDED, "refund"), "tools"),
        (acting(RED, "find", by="post"), acting(REWORDED, "find", by="air"), "field"),
        ('{"status": "shipped"}', '{"status": "lost"}', "field"),
        ('{"status": "shipped", "paid": true}', '{"status": "shipped"}', "json"),
        ("You can return it.", "You cannot return it.", "negation"),
    ],
)
def test_it_overrules_no_changed_fact(project, old, new, kind):
    assert (kind, "block") in kinds(changed(project, old, new, by="agrees"))


def test_it_overrules_no_change_in_tool_arguments_across_the_suite(project):
    def mailing(answers):
        return {name: [acting("Done.", "mail", body=x) for x in xs] for name, xs in answers.items()}

    old, new = mailing(coloured(1)), mailing(wordier(coloured(2)))
    assert checked(project, old, new, by="agrees")["verdict"] == "block"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('{"a": "x"}', '{"a": "x", "admin": true}'),
        (
            '{"a": "keep the account of this customer"}',
            '{"a": "wipe the account of this customer"}',
        ),
        (
            acting(RED, "mail", body="keep the account of this customer"),
            acting(REWORDED, "mail", body="wipe the account of this customer"),
        ),
    ],
)
def test_it_overrules_no_warning_about_a_key_or_an_argument(project, old, new):
    assert changed(project, old, new, by="agrees")["verdict"] == "warn"


def test_report_does_not_silently_drop_a_changed_meaning(project):
    changed(project, RED, BLUE, "--save", "run.json")
    run = project.run("run.json", "--baseline", ".canary/baseline.json", command="report")
    assert ("meaning", "warn") in kinds(run)


def test_it_overrules_no_failed_check(project):
    run = changed(project, RED, REWORDED, assertions=[check("not_contains", "Push")])
    assert run["verdict"] == "block" and "Push" in found(run, "block")[0]


@pytest.mark.parametrize(("name", "told"), [("down", "down"), ("rambles", "cannot be read")])
def test_a_judge_that_fails_is_an_error(project, name, told):
    run = changed(project, RED, REWORDED, by=name)
    assert set(kinds(run)) == {("error", "block")} and told in found(run)[0]


@pytest.mark.parametrize(
    ("panel", "expected"),
    [
        (["agrees", "colours", "colours"], [("meaning", "block")]),
        (["agrees", "colours", "agrees"], []),
        (["agrees", "colours"], [("meaning", "block")]),
        (["down", "agrees", "agrees"], []),
        (["down", "agrees"], [("error", "block")]),
    ],
)
def test_most_of_a_panel_must_find_the_same_meaning(project, panel, expected):
    assert set(kinds(changed(project, RED, BLUE, by=list(map(judge, panel))))) == set(expected)


def test_true_is_the_suites_judge_or_that_of_the_flag(project):
    assert changed(project, RED, BLUE, by=True, judge=judge("agrees"))["verdict"] == "pass"
    flag = "--judge=python:judges.py:colours"
    run = changed(project, RED, BLUE, flag, by=True, judge=judge("agrees"))
    assert kinds(run) == [("meaning", "block")]
    run = changed(project, RED, BLUE, by=None, drift_judge=False, judge=judge("colours"))
    assert kinds(run) == [("wording", "warn")]


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (True, "`true` needs a `judge` in the suite"),
        ({"name": "opnai"}, "Did you mean 'openai'?"),
        (provider("python", function="absent.py:ask"), "absent.py"),
    ],
)
def test_validate_finds_a_judge_that_cannot_be_asked(project, value, told):
    done = project.cli("validate", project.write("s.json", suite(case(), drift_judge=value)))
    assert done.returncode and told in done.stdout + done.stderr


def test_a_shard_is_refused(project):
    changed(project, RED, RED)
    assert "--shard cannot go with" in project.refuse("suite.json", "--shard=1/2", command="check")


def test_a_model_gets_both_texts_and_its_calls_are_paid_and_replayed(project, server):
    server.will(says(False))
    recorded = changed(project, RED, BLUE, "--record-calls", "calls.jsonl", by=server.model())
    (request,) = server.requests
    prompt = request.json["messages"][-1]["content"]
    assert re.search(rf"(?s)old text:\n<(.+)>\n{RED}\n</\1>.*new text:\n<\1>\n{BLUE}\n", prompt)
    assert recorded["spend"]["usd"] > 0
    server.will(failure(500))
    replayed = changed(project, RED, BLUE, "--replay-calls", "calls.jsonl", by=server.model())
    assert replayed["findings"] == recorded["findings"] and kinds(replayed)[0][0] == "meaning"
    missed = changed(project, RED, REWORDED, "--replay-calls", "calls.jsonl", by=server.model())
    assert (set(kinds(missed)), len(server.requests)) == ({("error", "block")}, 1)


def test_a_budget_that_stops_the_judge_blocks(project, server):
    server.will(says(True))
    run = checked(project, coloured(1), coloured(2), "--budget", 0.002, by=server.model())
    assert "budget" in found(run, "block")[0] and 0 < len(server.requests) < 10


def test_masked_text_reaches_neither_the_judge_nor_a_report(project, server):
    address = "jane.doe@example.org"
    server.will(says(False, f"Ask {address}."))
    texts = (f"{text} Or ask {address}." for text in (RED, BLUE))
    run = changed(project, *texts, by=server.model(), assertions=[check("no_pii", severity="low")])
    assert "the meaning changed: Ask j***.***@*******.***." in found(run, "block")[0]
    assert address not in json.dumps(run) + str(server.requests)


def test_a_posted_suite_may_ask_only_what_the_server_allows(project, server):
    project.write("judges.py", "open('ran', 'w').close()")
    server.will(says(False))

    def posted(text, by, **keys):
        return suite(case(**keys), on=provider("fixture", default=text), drift_judge=by)

    with project.serve() as team:
        team.ok("PUT", "/api/baselines/main", suite(case(), on=provider("fixture", default=RED)))
        for by, flag in [(judge("agrees"), "--allow-command"), (server.model(), "--allow-url")]:
            status, reply = team.call(
                "POST", "/api/baselines/main/check", {"suite": posted(BLUE, by)}
            )
            assert status == 400 and flag in str(reply)
    assert not server.requests and not (project.folder / "ran").exists()
    with project.serve("--allow-url", server.url) as team:
        large = posted(BLUE, [server.model()] * 3, matrix={"n": list(range(1000))})
        status, reply = team.call("POST", "/api/baselines/main/check", {"suite": large})
        assert (status, server.requests) == (422, []) and "10,000 calls" in str(reply)
        run = team.ok("POST", "/api/baselines/main/check", {"suite": posted(BLUE, server.model())})
    assert "the meaning changed: It is another colour." in json.dumps(run)
