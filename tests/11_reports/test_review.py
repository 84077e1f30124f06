"""`review`, and the labels that it saves."""

import io
import json
import os
import pty
import re
import termios

import pytest
from support import ROOT, case, check, eventually, found, only, provider, statuses, suite

import canary

LABELS = ".canary/labels.json"
KIND, SOUND = check("judge", "Is kind"), check("human", "Is sound")
FROZEN = ROOT / "tests" / "formats" / "labels-1.json"


def reads_score(position, label):
    """A judge whose score is written in the reply: `0.9 0.2` has one for each of two."""

    def judge(prompt):
        scores = re.search(r"<text-\w+>\n(.*)", prompt)[1].split()
        return json.dumps({"score": float(scores[position]), "reason": "so I say"})

    return provider("python", function=judge) | {"label": label}


def answers(*replies, by=KIND, judges=1):
    cases = (case(by, name=f"c{n}", prompt=reply) for n, reply in enumerate(replies))
    return suite(*cases, judge=[reads_score(n, label) for n, label in enumerate("abc"[:judges])])


@pytest.fixture
def review(project, monkeypatch, cli):
    """Review a run with these keys, and give what was printed."""
    monkeypatch.chdir(project.folder)

    def reviewed(run, keys, *flags, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(keys))
        return cli("review", project.write("run.json", run), *flags, status=status).all

    return reviewed


def asked(printed):
    return re.findall(r"(?m)^\[\d+/\d+\] echo/(\w+)", printed)


def saved(project):
    return list(json.loads(project.read(LABELS))["labels"].values())


def test_the_least_certain_come_first(review):
    data = answers("1 1 1", "0.5 0.5 0.5", "0.75 0.75 0.75", "1 1 0", "x", judges=3)
    data["cases"].append(case(SOUND, name="mine"))
    assert asked(review(canary.run(data), "s" * 6)) == ["c3", "mine", "c4", "c2", "c1", "c0"]


def test_a_label_overrules_the_judge_on_that_criterion_and_output_alone(review):
    review(canary.run(answers("0.6", "0.9")), "yn")
    run = canary.run(answers("0.6", "0.9", "0.60", "0.90"))
    assert statuses(run) == ["pass", "fail", "fail", "pass"]
    assert run["spend"]["calls"] == 4 + 2
    assert found(run)[0] == "judge: by a person's label, the reply does not meet 'Is kind'"
    assert "labels decided 2 checks" in canary.render(run, "console")
    assert statuses(canary.run(answers("0.6", by=check("judge", "Is brief")))) == ["fail"]
    assert statuses(canary.run(answers("0.6", by=KIND | {"negate": True}))) == ["fail"]
    assert statuses(canary.run(answers("0.6"), labels="none")) == ["fail"]


@pytest.mark.parametrize(("key", "status"), [("y", "pass"), ("n", "fail"), ("s", "skipped")])
def test_a_human_check_waits_for_its_label(review, key, status):
    data = suite(case(SOUND | {"severity": "critical"}))
    run = canary.run(data)
    assert (statuses(run), run["verdict"]) == (["skipped"], "block")
    review(run, key)
    assert statuses(canary.run(data)) == [status]


def test_other_tool_calls_are_another_output(review):
    def run_with(tool):
        row = {"case_id": "c", "output": "Done.", "tool_calls": [{"name": tool}]}
        return canary.run(suite(case(SOUND)), outputs=[row])

    assert "look_up()" in review(run_with("look_up"), "y")
    assert statuses(run_with("look_up")) + statuses(run_with("wipe")) == ["pass", "skipped"]


def test_a_person_sees_what_a_judge_would_and_the_label_covers_the_results(review):
    def run_with(result):
        row = {"case_id": "c", "output": "Paid.", "tool_calls": [{"name": "pay", "result": result}]}
        checks = SOUND | {"tool_calls": True}, check("no_pii")
        return canary.run(suite(case(*checks, context="Bill jo@corp.example $5")), outputs=[row])

    printed = review(run_with("sent to al@corp.example"), "y")
    assert "Bill j*@****.******* $5" in printed and "pay() -> sent to a*@" in printed
    assert statuses(run_with("sent to al@corp.example")) == ["pass", "pass"]
    assert statuses(run_with("declined")) == ["skipped", "pass"]


def test_a_turn_is_shown_with_those_before_it(review):
    turns = [{"prompt": "one"}, {"prompt": "two", "assertions": [SOUND]}, {"prompt": "three"}]
    data = suite({"name": "c", "turns": turns})
    assert re.findall(r"reply +\| (\w+)", review(canary.run(data), "y")) == ["one", "two"]
    assert statuses(canary.run(data)) == ["pass"]


def test_one_reply_is_asked_about_once_and_never_again(review):
    cases = (case(SOUND, name=name, prompt=name) for name in ("first", "second"))
    run = canary.run(suite(*cases, on=provider("echo", template="No."), repeat=2))
    printed = review(run, "y")
    assert asked(printed) == ["first"]
    assert "the same reply was given to 'second'" in printed
    assert asked(review(run, "n")) == []


def test_back_changes_an_answer_and_the_end_of_input_loses_none(review, project):
    printed = review(canary.run(answers("0.7", "0.8", "0.9")), "yes\nback\nno\n")
    assert asked(printed) == ["c0", "c1", "c0", "c1"]
    assert [(each["output"], each["holds"]) for each in saved(project)] == [("0.7", False)]
    assert "1 new label, 1 in .canary/labels.json; 2 left to review" in printed


def test_a_word_that_is_no_answer_labels_nothing(review, project):
    assert "unknown answer 'maybe'" in review(canary.run(answers("1")), "maybe\n", status=2)
    assert not (project.folder / LABELS).exists()


def test_votes_are_shown_only_after_the_answer(review):
    before, after = review(canary.run(answers("0.9")), "y").split("> yes")
    assert "so I say" not in before and "a gave 0.9 (so I say)" in after


def test_kappa_is_that_of_the_textbook_table(review):
    """Both say yes 20 times and no 15 times, and they differ 5 and 10 times: 0.4."""
    table = [("1", "y")] * 20 + [("1", "n")] * 5 + [("0", "y")] * 10 + [("0", "n")] * 15
    run = canary.run(answers(*(f"{vote} 1 {n}" for n, (vote, _) in enumerate(table)), judges=2))
    order = asked(review(run, "s" * 50))
    printed = review(run, "".join(table[int(name[1:])][1] for name in order))
    assert "a: Cohen's kappa 0.40; agrees on 35 of 50 labels" in printed
    assert "b: Cohen's kappa 0.00; agrees on 30 of 50 labels" in printed


def test_kappa_is_not_made_up_where_it_is_undefined(review):
    assert "a: Cohen's kappa undefined" in review(canary.run(answers("1", "0.9")), "yy")


def test_a_new_judge_is_measured_against_the_labels_in_hand(review):
    review(canary.run(answers("0.8 0", "0 1")), "yn")
    printed = review(canary.run(answers("0.8 0", "0 1", judges=2), labels="none"), "")
    assert "a: Cohen's kappa 1.00" in printed and "b: Cohen's kappa -1.00" in printed


def test_report_gates_a_saved_run_anew_with_the_labels(review, cli):
    review(canary.run(answers("0.6", "x")), "yy", "--labels", "mine.json")
    cli("report", "run.json", status=1)
    run = json.loads(cli("report", "run.json", "--labels", "mine.json", "--json").out)
    assert [case["pass_rate"] for case in run["results"]] == [1, 1]


def test_what_is_masked_stays_out_of_the_labels(review, project):
    data = suite(case(SOUND, check("no_pii"), prompt="Call +1 415 555 2671 \x1b[2J"))
    printed = review(canary.run(data), "y")
    assert "555" not in printed + saved(project)[0]["output"]
    assert "\x1b" not in printed + project.read(LABELS)
    assert statuses(canary.run(data)) == ["pass", "fail"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("<<<<<<< HEAD\n", "merge conflict markers"),
        ({"format": "canary-labels/2"}, "this version reads 'canary-labels/1'"),
        ({"format": "canary-labels/1", "labels": {"k": {"hold": True}}}, "Did you mean 'holds'?"),
        ({"cases": []}, "not a file of labels"),
    ],
)
def test_damaged_labels_are_bad_input_and_are_left_alone(review, project, content, words):
    run = canary.run(suite(case(SOUND)))
    before = project.read(project.write(LABELS, content))
    assert words in review(run, "y", status=2)
    assert project.read(LABELS) == before
    with pytest.raises(canary.SpecError, match=re.escape(words)):
        canary.run(suite(case(SOUND)))


def test_a_run_with_nothing_to_label_says_so(review, project):
    assert "nothing to review" in review(canary.run(suite(case(check("contains", "h")))), "y")
    assert not (project.folder / ".canary").exists()


def test_the_frozen_sample_of_the_format_opens_whole(bare):
    row = {
        "case_id": "c",
        "output": "返金しました。",
        "tool_calls": [{"name": "refund", "args": {"n": 7}}],
    }
    data = suite(case(KIND, SOUND, check("tone", "warm")), judge="none")
    assert statuses(canary.run(data, outputs=[row], labels=FROZEN)) == ["pass", "fail", "pass"]
    assert "OK, 3 labels" in bare.cli("validate", FROZEN).stdout


def test_a_terminal_takes_one_key_each_and_is_given_back(bare):
    data = suite(*(case(SOUND, name=name, prompt=name) for name in "abc"))
    bare.run(data, "--save", "run.json")
    keyboard, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)
    with bare.start("review", "run.json", stdin=terminal) as process:
        eventually(lambda: termios.tcgetattr(terminal) != before)
        os.write(keyboard, b"\x1b[Bx\x1bOQY")  # an arrow and F2 end in letters that are answers
        eventually((bare.folder / LABELS).exists)
        os.write(keyboard, b"nq")
        assert asked(process.communicate(timeout=30)[0]) == ["a", "b", "c"]
    assert (process.returncode, termios.tcgetattr(terminal)) == (0, before)
    os.close(keyboard), os.close(terminal)
    assert statuses(bare.run(data)) == ["pass", "fail", "skipped"]
    assert only(bare.run(data, "-k", "a", "--labels", "none"))["verdict"] == "warn"
