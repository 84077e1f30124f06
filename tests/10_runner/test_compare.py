"""`compare` by checks: its figures, its sides and its exit status."""

import json
import math
import random
import re

import pytest
from manual import text_of
from servers import chat
from support import (
    BAD,
    FINE,
    GOOD,
    case,
    check,
    failing,
    found,
    provider,
    run_of,
    script,
    suite,
)

import canary

pytestmark = pytest.mark.in_process

WEAK, STRONG = [1, 2, 3, 0, 2, 1, 3, 2, 1, 2, 3, 1], [3, 3, 3, 2, 3, 3, 3, 1, 3, 3, 3, 2]
DOWN = {"output": "", "error": "timed out"}


def passing(counts, of=3):
    """A run in which each case passes in this many of its samples."""
    return run_of({f"c{n}": failing(of - count, of) for n, count in enumerate(counts)}, FINE)


def saved(project, old, new):
    return project.write("old.json", old), project.write("new.json", new)


def compared(project, *arguments, status=0):
    return json.loads(project.cli("compare", *arguments, "--json", status=status).stdout)


def t_tail(t, degrees, steps=20_000):
    """Both tails of Student's t, by integrating its density with the midpoint rule."""
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2))
    points = ((step + 0.5) * t / steps for step in range(steps))
    area = sum((1 + x * x / degrees) ** (-(degrees + 1) / 2) for x in points) * t / steps
    return 1 - 2 * area * scale / math.sqrt(degrees * math.pi)


def rivals(project, **passes):
    """A suite of 12 cases, with a provider for each keyword that passes this many of them."""
    lines = (
        f"def {name}(prompt): return {GOOD!r} if int(prompt) < {count} else {BAD!r}\n"
        for name, count in passes.items()
    )
    project.write("rivals.py", "".join(lines))
    providers = [provider("python", function=f"rivals.py:{x}") | {"label": x} for x in passes]
    cases = (case(FINE, name=f"c{n}", prompt=str(n)) for n in range(12))
    return project.write("canary.json", suite(*cases, providers=providers))


# The last figure is the 97.5th percentile of t, from a printed table.
@pytest.mark.parametrize(
    ("old", "new", "critical"),
    [
        ([1, 2], [2, 2], 12.7062),
        ([1, 2, 2], [2, 2, 1], 4.3027),
        ([3, 2, 3, 1, 2], [1, 2, 2, 1, 0], 2.7764),
        (WEAK, STRONG, 2.2010),
        (WEAK * 5 + [3], STRONG * 5 + [0], 2.0003),
    ],
)
def test_the_difference_is_a_paired_t_test_over_cases(old, new, critical):
    gaps = [(b - a) / 3 for a, b in zip(old, new, strict=True)]
    count, mean = len(gaps), sum(gaps) / len(gaps)
    error = math.sqrt((sum((gap - mean) ** 2 for gap in gaps) + 1 / 3) / (count - 1) / count)
    interval = [max(-1, mean - critical * error), min(1, mean + critical * error)]
    assert canary.compare(passing(old), passing(new))["difference"] == {
        "estimate": pytest.approx(mean),
        "interval": pytest.approx(interval, abs=1e-4),
        "p": pytest.approx(t_tail(abs(mean) / error, count - 1), abs=1e-7),
    }


@pytest.mark.parametrize(
    ("counts", "of", "wilson"),
    [
        ([1] * 8 + [0] * 2, 1, [0.4902, 0.9433]),  # 8 of 10
        ([5] * 8 + [0] * 2, 5, [0.4902, 0.9433]),  # equal samples add nothing
        ([4] * 10, 5, [0.6696, 0.8876]),  # 40 of 50, as the cases are alike
        ([3] * 10, 3, [0.7225, 1]),
        ([0] * 10, 3, [0, 0.2775]),
    ],
)
def test_a_sides_interval_is_wilsons(counts, of, wilson):
    side = canary.compare(passing(counts, of), passing(counts, of))["sides"][0]
    assert side["pass_rate"] == pytest.approx(sum(counts) / of / 10)
    assert side["interval"] == pytest.approx(wilson, abs=1e-4)


def test_pass_k_is_the_chance_that_k_samples_of_a_case_all_pass():
    first, second = canary.compare(passing([4, 3, 2, 0], 4), passing([2, 1, 2, 2], 2))["sides"]
    chances = {"1": 9 / 16, "2": (1 + 3 / 6 + 1 / 6) / 4, "3": (1 + 1 / 4) / 4, "4": 1 / 4}
    assert first["pass_k"] == pytest.approx(chances)
    assert second["pass_k"] == {"1": 0.875, "2": 0.75}


def test_a_case_counts_once_however_many_samples_it_has():
    run = run_of({"often": failing(0, of=9), "once": [BAD]}, FINE)
    side = canary.compare(run, run)["sides"][0]
    assert (side["pass_rate"], side["pass_k"], side["samples"]) == (0.5, {"1": 0.5}, 10)


def test_many_samples_of_one_case_give_no_winner():
    result = canary.compare(passing([0], 30), passing([30], 30))
    assert result["difference"] == {"estimate": 1, "interval": [-1, 1], "p": 1}
    assert result["winner"] is None


def test_the_order_of_the_runs_changes_only_the_sign():
    up, down = (canary.compare(passing(a), passing(b)) for a, b in [(WEAK, STRONG), (STRONG, WEAK)])
    assert (up["format"], up["winner"], down["winner"]) == ("canary-comparison/1", "b", "a")
    assert up["difference"]["interval"] == [-x for x in reversed(down["difference"]["interval"])]
    assert up["difference"]["p"] == down["difference"]["p"]
    assert "preference" not in up


def test_the_same_flaky_app_seldom_wins_against_itself():
    generator = random.Random(1)
    rates = [generator.random() for _ in range(12)]
    runs = [passing([sum(generator.random() < p for _ in "123") for p in rates]) for _ in range(60)]
    winners = [canary.compare(*runs[n : n + 2])["winner"] for n in range(0, 60, 2)]
    assert winners.count(None) >= 28


def test_the_docs_example_is_what_is_printed(project):
    printed = project.cli("compare", *saved(project, passing(WEAK), passing(STRONG))).stdout
    shown = re.search(r"(?s)Reading the result\n\n```\n(.*?)```", text_of("docs/compare.md"))[1]
    assert [part for part in shown.split("...\n") if part not in printed] == []
    assert "did better in 8 cases: c0 (3 of 3, against 1 of 3), c5 (3 of 3, against 1 of" in printed
    assert "new.json did worse in 1 case: c7 (1 of 3, against 2 of 3)\n" in printed


def test_a_close_result_asks_for_about_as_many_cases_as_would_decide_it():
    old, new = [1, 2, 3, 2, 2, 1, 3, 2], [2, 3, 3, 1, 3, 1, 2, 3]
    close = canary.compare(passing(old), passing(new))
    sentence = close["sides"][1]["sentence"]
    assert close["winner"] is None and sentence.startswith("These samples cannot tell a from b.")
    times = 1 + int(re.search(r"About (\d+) more cases", sentence)[1]) // len(old)
    assert 10 <= times <= 30  # a normal approximation gives 12
    assert canary.compare(passing(old * times), passing(new * times))["winner"] == "b"


@pytest.mark.parametrize("cases", [1, 2, 3])
def test_a_tiny_suite_asks_for_the_cases_that_decide_it(cases):
    sentence = canary.compare(passing([3] * cases), passing([0] * cases))["sides"][1]["sentence"]
    enough = cases + int(re.search(r"About (\d+) more case", sentence)[1])
    assert canary.compare(passing([3] * enough), passing([0] * enough))["winner"] == "a"


def test_a_page_with_no_winner_is_not_green(project):
    project.cli("compare", *saved(project, passing([3, 3]), passing([0, 0])), "--html", "c.html")
    header = re.search(r"<header(.*?)><h1>(.*?)</h1>", project.read("c.html"))
    assert header[2] == "No clear winner" and "pass" not in header[1]


def test_sides_that_are_surely_close_need_no_more_cases():
    run = passing([3] * 40)
    assert canary.compare(run, run)["sides"][1]["sentence"].endswith("by less than 5 points.")


def test_cost_and_latency_are_each_sides_own():
    def timed(unit):
        samples = [{"output": GOOD, "latency_ms": n * unit, "cost_usd": unit} for n in range(1, 21)]
        return run_of({"c": samples}, FINE)

    sides = canary.compare(timed(1), timed(2))["sides"]
    assert [side["latency_ms"] for side in sides] == [
        {"median": 10.5, "p95": 19},
        {"median": 21, "p95": 38},
    ]
    assert [side["cost_usd"] for side in sides] == [20, 40]


def test_the_judge_score_is_the_mean_of_the_judged_checks():
    def scored(score, **options):
        judge = script(f"print('{json.dumps({'score': score})}')")
        return canary.run(suite(case(check("judge", "Is kind", **options)), judge=judge))

    for negate, expected in [(False, [0.75, 0.1]), (True, [0.25, 0.9])]:
        sides = canary.compare(scored(0.75, negate=negate), scored(0.1, negate=negate))["sides"]
        assert [side["score"] for side in sides] == expected


def test_a_case_that_one_side_lacks_is_named_and_left_out(project):
    old, new = run_of({"both": GOOD, "gone": BAD}, FINE), run_of({"both": GOOD, "new": BAD}, FINE)
    result = canary.compare(old, new)
    sides = [(side["cases"], side["pass_rate"], side["only_here"]) for side in result["sides"]]
    assert sides == [(1, 1, ["gone"]), (1, 1, ["new"])]
    has_answer = {each["case"]: list(map(bool, each["answers"])) for each in result["cases"]}
    assert has_answer == {"both": [True, True], "gone": [True, False], "new": [False, True]}
    printed = project.cli("compare", *saved(project, old, new), status=0).stdout
    assert "left out 1 case that only old.json has: gone\n" in printed
    assert "left out 1 case that only new.json has: new\n" in printed


def test_errors_count_as_failures_and_are_shown():
    old = run_of({"a": [GOOD] * 2, "b": [GOOD] * 2}, FINE)
    result = canary.compare(old, run_of({"a": [GOOD, DOWN], "b": [DOWN] * 2}, FINE))
    assert [(side["errors"], side["pass_rate"]) for side in result["sides"]] == [(0, 1), (3, 0.25)]
    printed = canary.render(result, "console")
    assert re.search(r"\nerrors +- +3\n", printed) and "One of them: timed out" in printed


def test_two_sides_with_only_errors_do_not_pass_the_gate(project):
    run = run_of({"a": [DOWN], "b": [DOWN]}, FINE)
    assert not compared(project, *saved(project, run, run), "--fail-if-worse", status=1)["winner"]


def test_calls_that_the_budget_withheld_make_no_winner(project, server):
    server.will(chat(GOOD))
    models = [server.model() | {"label": label} for label in "ab"]
    cases = (case(FINE, name=f"c{n}") for n in range(10))
    project.write("canary.json", suite(*cases, providers=models))
    result = compared(project, "--budget", 0.007, "--fail-if-worse", status=1)
    assert (result["winner"], result["difference"]["estimate"]) == (None, 0)
    assert f"left out {20 - len(server.requests)} samples" in found(result, "block")[0]


def test_removing_a_failing_check_makes_no_winner():
    kept = check("contains", "It")
    answers = {f"c{n}": BAD for n in range(8)}
    result = canary.compare(run_of(answers, FINE, kept), run_of(answers, kept))
    assert (result["winner"], result["difference"]["estimate"]) == (None, 0)
    assert "left out the checks that not every side has, in c0" in found(result, "warn")[0]


def test_runs_with_no_checks_have_no_pass_rate_and_do_not_pass_the_gate(project):
    files = saved(project, run_of({"c": GOOD}), run_of({"c": BAD}))
    result = compared(project, *files, "--fail-if-worse", status=1)
    assert [(side["pass_rate"], side["unchecked"]) for side in result["sides"]] == [(None, 1)] * 2
    assert (result["difference"], found(result)) == (None, ["new.json could not be compared"])


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [(WEAK, STRONG, "pass", 0), (STRONG, WEAK, "warn", 1), ([3, 3, 3], [3, 3, 0], "pass", 0)],
)
def test_only_fail_if_worse_makes_a_worse_side_exit_with_1(project, old, new, verdict, status):
    files = saved(project, passing(old), passing(new))
    assert compared(project, *files)["verdict"] == verdict
    gated = compared(project, *files, "--fail-if-worse", status=status)
    assert found(gated, "block") == ["new.json is worse than old.json"] * status


def test_sides_are_named_by_provider_or_else_by_file_and_are_always_distinct(project):
    def labels(*files):
        return [side["label"] for side in compared(project, *files)["sides"]]

    for name in ("small", "large"):
        run = canary.run(suite(case(FINE), on=provider("echo") | {"label": name}))
        project.write(f"{name}.json", run)
    project.write("again.json", run)
    assert labels("small.json", "large.json") == ["small", "large"]
    assert labels("large.json", "again.json") == ["large.json", "again.json"]
    assert labels("large.json", "large.json") == ["large.json", "large.json#2"]


def test_a_suite_and_its_saved_run_compare_each_provider_with_the_first(project):
    rivals(project, base=5, best=12, close=6)
    project.cli("run", "--save", "run.json", status=1)
    for result in (compared(project), compared(project, "run.json")):
        base, best, close = result["sides"]
        assert (result["winner"], result["difference"]) == ("best", best["difference"])
        assert "difference" not in base
        assert best["sentence"] == "best is better than base: its pass rate is 58 points higher."
        assert close["difference"]["estimate"] == pytest.approx(1 / 12)
        assert close["sentence"].startswith("These samples cannot tell base from close.")


def test_more_providers_need_stronger_evidence(project):
    two = compared(project, rivals(project, base=7, new=12))
    three = compared(project, rivals(project, base=7, new=12, other=7))
    assert 0.025 < two["difference"]["p"] == three["difference"]["p"] < 0.05
    assert (two["winner"], three["winner"]) == ("new", None)


@pytest.mark.parametrize(("third", "winner"), [(2, "base"), (11, None)])
def test_the_first_wins_only_against_all_but_any_worse_side_fails(project, third, winner):
    file = rivals(project, base=12, poor=1, third=third)
    result = compared(project, file, "--fail-if-worse", status=1)
    assert (result["winner"], found(result)[0]) == (winner, "poor is worse than base")


def test_a_suites_cases_and_samples_can_be_chosen(project):
    result = compared(project, rivals(project, a=1, b=2), "-k", "c1", "--repeat", 2)
    assert [each["case"] for each in result["cases"]] == ["c1", "c10", "c11"]
    assert [side["samples"] for side in result["sides"]] == [6, 6]


def test_two_runs_of_several_providers_are_paired_by_provider_and_case(project):
    old = project.run(rivals(project, a=2, b=12))
    new = project.run(rivals(project, b=12, a=12))
    result = canary.compare(old, new)
    assert result["difference"]["estimate"] == pytest.approx(10 / 24)
    assert {"a/c0", "b/c0"} < {each["case"] for each in result["cases"]}


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["old.json"], "old.json: has one provider, so there is nothing to compare"),
        (["suite.json"], "suite.json: has one provider, so there is nothing to compare"),
        (["old.json"] * 3, "give two saved runs"),
        (["old.json", "absent.json"], "absent.json: cannot be read"),
        (["old.json", "other.json"], "old.json and other.json have no case in common"),
        (["old.json", "cut.json"], "cut.json"),
        (["old.json", "damaged.json"], "damaged.json"),
        (["old.json", "new.json", "--repeat", "2"], "--repeat needs a suite, not a saved run"),
        (["old.json", "new.json", "--labels", "labels.json"], "--labels needs a suite"),
        (["suite.json", "suite.json"], "--save"),
        (["old.json", "several.json"], "have no provider in common"),
        (["old.json", "new.json", "--criteria", "Is kind"], "--criteria: it needs a judge"),
        (["old.json", "new.json", "--save", "new.json"], "reads or writes that file already"),
    ],
)
def test_bad_input_exits_with_2_and_calls_nothing(project, server, arguments, told):
    run = passing([1, 2])
    saved(project, run, run)
    project.write("suite.json", suite(case(FINE), on=server.model()))
    project.write("other.json", run_of({"other": GOOD}, FINE))
    several = [provider("echo") | {"label": label} for label in "ab"]
    project.write("several.json", canary.run(suite(case(FINE, name="c0"), providers=several)))
    project.write("cut.json", json.dumps(run)[:200])
    project.write("damaged.json", run | {"results": [run["results"][0] | {"samples": [1]}]})
    done = project.cli("compare", *arguments, status=2)
    assert told in done.stderr and (done.stdout, server.requests) == ("", [])
    assert json.loads(project.read("new.json")) == run


def test_python_takes_files_too_and_changes_no_run(project):
    old, new = passing(WEAK), passing(STRONG)
    before = json.dumps([old, new])
    from_files = canary.compare(*(project.folder / name for name in saved(project, old, new)))
    assert from_files["difference"] == canary.compare(old, new)["difference"]
    assert from_files["winner"].endswith("new.json") and json.dumps([old, new]) == before
    with pytest.raises(canary.SpecError, match="`criteria` needs a `judge`"):
        canary.compare(old, new, criteria="Is kind")
    with pytest.raises(canary.SpecError, match="canary-run/1"):
        canary.compare(old, from_files)


def test_it_needs_no_package(bare):
    files = saved(bare, passing(WEAK), passing(STRONG))
    assert compared(bare, *files, "--html", "page.html")["winner"] == "new.json"


def test_run_ends_with_a_line_for_each_provider(project):
    printed = project.cli("run", rivals(project, weak=6, strong=12), status=1).stdout
    assert printed.splitlines()[-4:-2] == [
        "weak: 6 of 12 cases passed, pass rate 50% (25% to 75%)",
        "strong: 12 of 12 cases passed, pass rate 100% (76% to 100%)",
    ]
    assert "pass rate" not in project.cli("run", rivals(project, only=6), status=1).stdout


def test_a_providers_line_has_its_cost(project, server):
    server.will(chat(GOOD))
    prices = {"small": {"input": 1, "output": 1}, "large": {"input": 10, "output": 10}}
    models = [server.model(model=name) | {"label": name} for name in prices]
    file = project.write("s.json", suite(case(FINE), providers=models, prices=prices))
    printed = project.cli("run", file, status=0).stdout
    assert re.findall(r"(?m)^(\w+): 1 of 1 .*, cost (.*)", printed) == [
        ("small", "$0.002"),
        ("large", "$0.02"),
    ]


def improvements(old, new):
    notes = canary.gate(new, old).get("notes", [])
    return [note for note in notes if note.startswith("improved")]


def test_check_notes_a_case_that_clearly_improved():
    assert improvements(passing([0, 4, 5], 5), passing([5, 5, 5], 5)) == [
        "improved: echo/c0 (5 of 5 pass, against 0 of 5)"
    ]
    assert improvements(passing([3, 4, 5], 5), passing([4, 5, 5], 5)) == []


def test_check_notes_a_suite_that_improved_though_no_case_clearly_did():
    (note,) = improvements(passing([3] * 10, 5), passing([5] * 10, 5))
    assert note == "improved: 100% of samples pass, against 60%: +40 points (+29 to +51)"


def test_removing_a_failing_check_is_no_improvement():
    kept = check("contains", "It")
    answers = {f"c{n}": BAD for n in range(8)}
    assert improvements(run_of(answers, FINE, kept), run_of(answers, kept)) == []
