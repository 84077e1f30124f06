"""Several judges decide one check."""

import json

import pytest
from servers import Server, chat, failure
from support import case, check, fake, found, only, provider, statuses, suite

import canary

KIND = check("judge", "Is kind")
DOWN, RAMBLES = "down", "rambles"


def judge(score, label=None):
    answers = {DOWN: {}, RAMBLES: {"default": "Hm."}}
    verdict = json.dumps({"score": score, "reason": f"I say {score}"})
    return provider("fixture", **answers.get(score, {"default": verdict})) | {"label": label}


def judged(*scores, by=KIND, **options):
    panel = [judge(score, label) for score, label in zip(scores, "abcde", strict=False)]
    return canary.run(suite(case(by), judge=panel), **options)


def evidence_of(run):
    return only(run)["assertions"][0]["evidence"]


@pytest.mark.parametrize(
    ("scores", "status", "median"),
    [
        ((0.7, 0.75, 0), "pass", 0.7),
        ((1, 0.6, 0.65), "fail", 0.65),
        ((0.9, 0.5), "pass", 0.7),
        ((0.1, 0.6, 0.7, 1), "fail", 0.65),
        ((0.9, DOWN, 0.6), "pass", 0.75),
        ((RAMBLES, 0.2, 0.4), "fail", 0.3),
        ((1, 7, 1), "pass", 1),
        ((1, DOWN, RAMBLES), "error", None),
        ((1, DOWN), "error", None),
        ((1, 1, DOWN, DOWN), "error", None),
    ],
)
def test_the_median_decides_if_most_judges_vote(scores, status, median):
    run = judged(*scores)
    assert (statuses(run), evidence_of(run).get("score")) == ([status], median)
    assert len(evidence_of(run)["votes"]) == len(scores)
    negated = judged(*scores, by=KIND | {"negate": True})
    assert statuses(negated) == [{"pass": "fail", "fail": "pass", "error": "error"}[status]]


def test_a_failure_tells_every_vote_with_its_reason():
    run = judged(0.9, DOWN, 0.1)
    first, second, _ = evidence_of(run)["votes"]
    assert first == {"judge": "a", "score": 0.9, "reason": "I say 0.9"}
    assert second.keys() == {"judge", "error"}
    assert found(run) == [
        "judge: the median score for 'Is kind' is 0.5, below 0.7: a gave 0.9 (I say 0.9); "
        f"b gave no vote ({second['error']}); c gave 0.1 (I say 0.1)"
    ]


@pytest.mark.parametrize("report", ["console", "md", "html", "junit"])
def test_dissent_from_a_pass_is_shown_and_changes_no_verdict(report):
    split, absent, agreed = (judged(0.9, 0.8, last, strict=True) for last in (0.2, DOWN, 1))
    assert {run["verdict"] for run in (split, absent, agreed)} == {"pass"}
    assert "c gave 0.2 (I say 0.2)" in canary.render(split, report)
    assert "c gave no vote" in canary.render(absent, report)
    assert "disagree" not in canary.render(agreed, report)


def test_judges_of_one_label_are_numbered():
    run = canary.run(suite(case(KIND), judge=[judge(1), judge(0), judge(1)]))
    labels = [vote["judge"] for vote in evidence_of(run)["votes"]]
    assert labels == ["fixture", "fixture#2", "fixture#3"]


def test_an_empty_panel_is_bad_input():
    with pytest.raises(canary.SpecError, match="judge: the list is empty"):
        judged()


def test_judge_none_skips_what_no_judge_at_all_refuses():
    assert statuses(canary.run(suite(case(KIND), judge="none"))) == ["skipped"]
    assert statuses(canary.run(suite(case(KIND), judge=judge(1)), judge="none")) == ["skipped"]
    assert statuses(canary.run(suite(case(check("tone", "warm"))))) == ["skipped"]
    with pytest.raises(canary.SpecError, match="--judge"):
        canary.run(suite(case(KIND)))


def test_the_flag_takes_the_place_of_the_suites_judge(bare, server):
    server.will(chat('{"score": 1}'))
    data = suite(case(KIND, check("tone", "warm")), judge=judge(0))
    flags = ["--judge", "openai:llama3:8b", "--judge", "openai"]
    run = bare.run(data, *flags, env={"OPENAI_BASE_URL": server.url})
    assert statuses(run) == ["pass", "pass"]
    asked = sorted(request.json["model"] for request in server.requests)
    assert asked == ["gpt-6-luna"] * 2 + ["llama3:8b"] * 2
    assert "Criteria: The tone is warm" in server.last.json["messages"][-1]["content"]
    assert "4 to the judges" in bare.cli("validate", "suite.json", *flags).stdout
    assert "--judge: name: unknown provider 'opnai'" in bare.refuse(data, "--judge", "opnai:x")


def test_a_loaded_suite_can_be_given_another_judge():
    loaded = canary.load(suite(case(KIND), judge=judge(0)))
    assert statuses(canary.run(loaded, judge=judge(1))) == ["pass"]
    assert statuses(canary.run(loaded)) == ["fail"]


@pytest.mark.parametrize("with_calls", [False, True])
def test_a_judge_sees_tool_results_but_the_calls_only_if_the_check_asks(server, with_calls):
    server.will(chat('{"score": 1}'))
    row = {"case_id": "c", "output": "Done.", "tool_calls": [{"name": "wipe", "result": "gone"}]}
    data = suite(case(KIND | {"tool_calls": with_calls}), judge=server.model())
    canary.run(data, outputs=[row])
    assert (b"wipe" in server.last.body, b"gone" in server.last.body) == (with_calls, True)


def test_each_judge_is_replayed_its_own_vote_though_all_were_asked_the_same(tmp_path, server):
    cassette = tmp_path / "calls.jsonl"
    with Server() as other:
        server.will(chat('{"score": 0.9}'))
        other.will(chat('{"score": 0.1}'))
        data = suite(case(KIND), judge=[server.model(), other.model(), server.model()])
        recorded = canary.run(data, record_calls=cassette)
    replayed = canary.run(data, replay_calls=cassette)
    assert [vote["score"] for vote in evidence_of(replayed)["votes"]] == [0.9, 0.1, 0.9]
    assert (evidence_of(replayed), len(server.requests)) == (evidence_of(recorded), 2)


def test_neither_a_budget_nor_a_replay_may_silence_a_judge(tmp_path, server):
    server.will(chat('{"score": 0}'))
    panel, cassette = [judge(0.9), judge(0.6)], tmp_path / "calls.jsonl"
    data = suite(case(KIND), judge=[*panel, server.model()])
    assert statuses(canary.run(suite(case(KIND), judge=panel))) == ["pass"]
    assert statuses(canary.run(data)) == ["fail"]
    cassette.touch()
    assert statuses(canary.run(data, replay_calls=cassette)) == ["error"]
    assert statuses(canary.run(data, budget=0)) == ["error"]


def test_a_vote_keeps_no_key_and_no_masked_value(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := fake(7))
    said = "Write to jane.doe@corp.example"
    server.will(failure(401, f"bad key {key}"), chat(json.dumps({"score": 1, "reason": said})))
    data = suite(
        case(
            KIND,
            check("no_pii"),
        ),
        judge=[server.model()] * 3,
    )
    stored = json.dumps(canary.run(data))
    assert "bad key ${OPENAI_API_KEY}" in stored
    assert key not in stored and "jane.doe" not in stored


def test_short_forms_from_before_these_flags_still_work(bare):
    data = suite(case())
    bare.record(data, "--ju", "j.xml")
    assert "<testsuite" in bare.read("j.xml")
    assert "--c/--co: expected a number" in bare.refuse(data, "--co", "x", command="check")
