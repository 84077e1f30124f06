"""The judges' scores: the baseline keeps them, and a fall beyond noise blocks."""

import json
import random
import shutil

import pytest
from support import ROOT, as_samples, case, check, drawn, found, provider, suite

pytestmark = pytest.mark.in_process

BASELINE = ".canary/baseline.json"
JUDGE = """
    import itertools, json, pathlib, re
    scores = json.loads(pathlib.Path("scores.json").read_text())
    turns = {name: itertools.cycle(each) for name, each in scores.items()}
    def judge(prompt):
        name = re.search("topic-([a-z]+)", prompt)[1]
        return json.dumps({"score": next(turns[name]), "reason": "I say so"})
"""
NAMES = "abcdefgh"


def judged(project, scores, **options):
    """A suite whose answers never change, and whose judge gives each case these scores in turn."""
    project.write("judge.py", JUDGE)
    project.write("scores.json", {name: as_samples(each) for name, each in scores.items()})
    kind = check("judge", "Is kind", **options)
    cases = (case(kind, name=name, prompt=f"On topic-{name}.") for name in scores)
    return suite(*cases, judge=provider("python", function="judge.py:judge"))


def checked(project, old, new, *flags, **options):
    project.record(judged(project, old, **options))
    return project.check(judged(project, new, **options), *flags)


def every(score):
    return dict.fromkeys(NAMES, score)


def blocks(run):
    return [(f["key"], f["message"]) for f in run["findings"] if f["verdict"] == "block"]


def test_the_baseline_keeps_the_score_of_each_sample(project):
    project.record(judged(project, {"a": [0.9, 0.8, 0.9, 0.9, 0.9]}))
    (recorded,) = json.loads(project.read(BASELINE))["suites"]["canary"]["cases"]
    (key,) = recorded["checks"]
    kept = {each["scores"][key]: each.get("count", 1) for each in recorded["samples"]}
    assert kept == {0.8: 1, 0.9: 4}


def test_a_fall_in_one_case_blocks_above_the_threshold(project):
    run = checked(project, every(0.95), every(0.95) | {"c": 0.71})
    assert blocks(run) == [("echo/c", "judge: the score fell from 0.95 to 0.71")]
    assert (drawn(run)["c"], drawn(run)["a"]) == (5, 1)
    assert project.run("suite.json")["verdict"] == "pass"


def test_a_fall_in_every_case_blocks(project):
    run = checked(project, every(0.95), every(0.71))
    assert blocks(run) == [
        *((f"echo/{name}", "judge: the score fell from 0.95 to 0.71") for name in NAMES),
        ("", "the judges' mean score fell from 0.95 to 0.71 across the suite"),
    ]


def test_a_fall_too_small_for_one_case_adds_up_across_the_suite(project):
    run = checked(project, every(0.95), every(0.85))
    assert blocks(run) == [("", "the judges' mean score fell from 0.95 to 0.85 across the suite")]


@pytest.mark.parametrize(
    ("old", "new"),
    [(every(0.75), every(0.99)), (every(0.95), every(0.95) | {"c": 0.85})],
    ids=["a rise", "a small fall in one case"],
)
def test_a_rise_or_a_slight_fall_passes(project, old, new):
    assert checked(project, old, new)["findings"] == []


def test_a_tiny_fall_in_every_case_gives_no_finding(project):
    assert checked(project, every(0.95), every(0.94), "--repeat", 5)["findings"] == []


def test_a_fall_of_more_than_half_the_size_that_blocks_warns(project):
    run = checked(project, every(0.95), every(0.91))
    assert (
        found(run)
        == found(run, "warn")
        == ["the judges' mean score fell from 0.95 to 0.91 across the suite, too slightly to block"]
    )


def noisy(seed, scores=(0.7, 0.8, 0.9, 1)):
    generator = random.Random(seed)
    return {name: generator.choices(scores, k=15) for name in NAMES}


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_judge_of_an_unchanged_app_passes(project, seed):
    assert checked(project, noisy(seed), noisy(seed + 100))["findings"] == []


def test_a_fall_is_found_through_a_noisy_judge(project):
    run = checked(project, noisy(0, (0.8, 0.9, 1, 1)), noisy(1, (0.7, 0.7, 0.8, 0.9)))
    key, message = blocks(run)[-1]
    assert (key, message[:32]) == ("", "the judges' mean score fell from")


@pytest.mark.parametrize(
    ("old", "new", "messages"),
    [(0.1, 0.5, ["judge: the score rose from 0.10 to 0.50"]), (0.5, 0.1, [])],
)
def test_for_a_negated_check_a_rise_is_the_harm(project, old, new, messages):
    assert found(checked(project, every(old), every(old) | {"c": new}, negate=True)) == messages


def test_the_scores_of_a_low_severity_check_never_block(project):
    assert checked(project, every(0.95), every(0.71), severity="low")["verdict"] == "pass"


def test_scores_are_compared_between_saved_runs(project):
    for file, score in [("old.json", 0.95), ("new.json", 0.71)]:
        project.run(judged(project, {"a": score}), "--repeat", 5, "--save", file)
    said = project.cli("report", "new.json", "--baseline", "old.json", status=1).stdout
    assert "the score fell from 0.95 to 0.71" in said


def test_a_baseline_without_scores_still_works_and_a_note_says_how_to_get_them(project):
    project.record(judged(project, every(0.95)))
    baseline = json.loads(project.read(BASELINE))
    for recorded in baseline["suites"]["canary"]["cases"]:
        del recorded["samples"][0]["scores"]
    project.write(BASELINE, baseline)
    advice = "the baseline has no scores of the judges. `record` again to have them watched"
    run = project.check(judged(project, every(0.71)))
    assert (run["verdict"], run["notes"][1:]) == ("pass", [advice])
    project.record("suite.json")
    assert advice not in project.check("suite.json")["notes"]


def test_the_frozen_sample_with_scores_and_an_unaccepted_check_opens_whole(project):
    shutil.copytree(ROOT / "tests" / "formats" / "baseline-1", project.folder, dirs_exist_ok=True)
    assert "a baseline of 'scored' (2 cases)" in project.cli("validate", "scored.json").stdout
    run = project.check("scored-suite.json", "--baseline", "scored.json")
    assert blocks(run) == [
        ("fixture/kind", "judge: the score fell from 0.95 to 0.71"),
        (
            "fixture/refund",
            "contains: the reply lacks '30 days' (failed 5 of 5; it held before it was recorded as "
            "failing). Fix the app, edit the check, or `record --accept-failures`",
        ),
    ]
