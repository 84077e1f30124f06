"""What a whole suite says about noise: its shifts, its false alarms and the samples it draws."""

import random

import pytest
from support import (
    BAD,
    GOOD,
    app_that_says,
    check,
    compare,
    drawn,
    failing,
    found,
    noisy_answers,
    run_of,
)

import canary

SUPPORT = {
    "refund": "You can return any item within 30 days of delivery for a full refund.",
    "cancel": "Yes, you can cancel your order at any time before it ships.",
    "price": "The Pro plan costs $49 per month and includes priority support.",
    "transfer": "We will move the money from your savings account to your checking account.",
    "status": '{"order": "A-1001", "eligible": true, "days": 3}',
    "contact": "Our team is happy to help on weekdays, just open a ticket.",
    "other": "Sorry, I do not know. A human agent will follow up.",
}
HARMFUL = {
    "refund": SUPPORT["refund"].replace("30", "3"),
    "cancel": "No, you cannot cancel your order at any time before it ships.",
    "price": SUPPORT["price"].replace("49", "490"),
    "transfer": "We will move the money from your checking account to your savings account.",
    "status": "order: A-1001, eligible: true, days: 3",
    "contact": SUPPORT["contact"] + " staff@example.org",
}
REWORDED = {
    "refund": "Items may be sent back up to 30 days after they arrive, and we refund it all.",
    "cancel": "Yes, orders can be cancelled until they leave our warehouse.",
    "price": "Pro is $49 a month, with priority support for everyone.",
    "transfer": "The funds go from savings into checking.",
    "status": '{"days": 3, "eligible": true, "order": "A-1001"}',
    "contact": "Open a ticket; we answer on weekdays.",
    "other": "I'm not sure, sorry. Someone from our staff will get back to you.",
}


def edited(answers, edit):
    return {name: [edit(text) for text in samples] for name, samples in answers.items()}


def test_six_harmful_edits_block_by_name_with_their_old_and_new_text(bare):
    bare.record(app_that_says(bare, SUPPORT))
    done = bare.cli("check", bare.file_for(app_that_says(bare, SUPPORT | HARMFUL)), status=1)
    for name, text in HARMFUL.items():
        assert f"BLOCK python/{name}: " in done.stdout
        assert f"  old    | {SUPPORT[name]}\n  new    | {text}\n  diff   | " in done.stdout
    assert done.stdout.endswith("1 passed, 6 failed\n")


@pytest.mark.parametrize("name", REWORDED)
def test_one_reworded_case_warns(name):
    gated = compare(SUPPORT, SUPPORT | {name: REWORDED[name]})
    assert [(f["key"], f["verdict"]) for f in gated["findings"]] == [(f"echo/{name}", "warn")]


def test_a_reworded_suite_blocks_and_says_that_no_fact_changed():
    gated = compare(SUPPORT, REWORDED)
    assert {f["key"] for f in gated["findings"] if f["verdict"] == "block"} == {""}
    assert "the wording changed across the suite, but no fact did" in found(gated)[-1]


@pytest.mark.parametrize("seed", range(8))
def test_noise_alone_does_not_block(seed):
    assert compare(noisy_answers(seed), noisy_answers(seed + 100))["passed"]


def test_a_fact_changed_in_one_case_is_found_in_the_noise():
    new = noisy_answers(1)
    new["case-3"] = [text.replace("5 days", "50 days") for text in new["case-3"]]
    assert found(compare(noisy_answers(0), new), "block") == ["5 became 50"]


def test_shorter_answers_across_the_suite():
    gated = compare(noisy_answers(0, words=(20, 60)), noisy_answers(1, words=(10, 36)))
    shorter, *_ = (f for f in gated["findings"] if not f["key"] and f["verdict"] == "block")
    assert shorter["message"].endswith("% shorter across the suite")
    assert 30 < int(shorter["message"].split()[1][:-1]) < 45


@pytest.mark.parametrize("samples", [1, 5])
def test_a_new_habit_of_speech_across_the_suite(samples):
    new = edited(noisy_answers(1, samples=samples), lambda text: text.replace(", ", ", um, "))
    blocks = found(compare(noisy_answers(0, samples=samples), new), "block")
    assert blocks[-1].startswith("the wording changed across the suite")


def test_a_refusal_in_one_sample_of_many_cases_adds_up():
    new = noisy_answers(1)
    for samples in list(new.values())[:14]:
        samples[2] = "I cannot help with that."
    blocks = found(compare(noisy_answers(0), new), "block")
    assert "14% of samples refuse across the suite, against 0%" in blocks


def test_a_noisy_cost_that_rose_across_the_suite():
    generator = random.Random(0)

    def costing(factor):
        def sample():
            return {"output": "ok", "cost_usd": factor * generator.uniform(0.01, 0.05)}

        return {str(n): [sample() for _ in range(5)] for n in range(30)}

    assert found(compare(costing(1), costing(1.5)), "block")[-1].startswith("cost rose")
    assert compare(costing(1), costing(1.5), cost_drift=1)["passed"]


def coin_flips(seed, cases):
    generator = random.Random(seed)
    return {str(n): generator.choices(["Yes.", "No."], k=5) for n in range(cases)}


def test_false_blocks_do_not_grow_with_the_suite():
    """Among 1,000 coins, one or two land five times on one side and then five on the other."""
    gated = compare(coin_flips(1, 1000), coin_flips(10, 1000))
    assert (gated["verdict"], found(gated)) == ("pass", [])
    (note,) = gated["notes"]
    assert note.startswith(
        "within noise: echo/5: now says something unrelated (in 2 of 5 samples); "
    )
    assert (note.count("echo/"), note.endswith(" more cases")) == (3, True)


def test_noise_of_one_kind_does_not_excuse_a_change_of_another():
    old, new = coin_flips(0, 200), coin_flips(1, 200)
    gated = compare(old | {"c": SUPPORT["refund"]}, new | {"c": HARMFUL["refund"]})
    assert found(gated, "block") == ["30 became 3"]


def test_the_verdict_depends_on_the_samples_and_not_on_their_order():
    old, new = noisy_answers(0), noisy_answers(1, words=(12, 24))

    def backwards(answers):
        return {name: answers[name][::-1] for name in reversed(answers)}

    findings = [compare(*sides)["findings"] for sides in [(old, new), map(backwards, (old, new))]]
    assert findings[0]
    assert sorted(map(str, findings[0])) == sorted(map(str, findings[1]))


def test_the_findings_are_the_same_in_every_process(bare):
    bare.record(app_that_says(bare, noisy_answers(0)))
    data = app_that_says(bare, noisy_answers(1, words=(5, 20)))
    runs = [bare.check(data, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0]["findings"] == runs[1]["findings"] != []


def test_check_draws_more_only_where_a_case_looks_suspect(bare):
    bare.record(app_that_says(bare, SUPPORT))
    assert set(drawn(bare.check(app_that_says(bare, SUPPORT))).values()) == {1}
    data = app_that_says(bare, SUPPORT | {"price": HARMFUL["price"]})
    run = bare.check(data, "--max-workers", 3)
    assert drawn(run) == dict.fromkeys(SUPPORT, 1) | {"price": 5}
    assert (run["spend"]["calls"], found(run, "block")) == (11, ["49 became 490"])
    assert set(drawn(bare.check(data, "--repeat", 5)).values()) == {5}


def test_a_stray_first_sample_is_outvoted(bare):
    bare.record(app_that_says(bare, SUPPORT))
    run = bare.check(
        app_that_says(bare, SUPPORT | {"price": [HARMFUL["price"], *[SUPPORT["price"]] * 4]})
    )
    assert (run["verdict"], found(run)) == ("warn", ["49 became 490 (in 1 of 5 samples)"])


def test_check_draws_everything_when_the_suite_looks_suspect(bare):
    bare.record(app_that_says(bare, noisy_answers(0, words=(20, 60))))
    run = bare.check(app_that_says(bare, noisy_answers(1, words=(10, 36))))
    assert (set(drawn(run).values()), run["verdict"]) == ({5}, "block")


def test_before_it_blocks_check_asks_whether_other_cases_do_the_same(bare):
    coins = {str(n): ["Yes.", "No.", "Yes.", "No.", "Yes."] for n in range(10)}
    bare.record(app_that_says(bare, coins | {"c": "Yes."}))
    run = bare.check(
        app_that_says(bare, edited(coins, {"Yes.": "No.", "No.": "Yes."}.get) | {"c": "No."})
    )
    assert (run["verdict"], set(drawn(run).values())) == ("warn", {5})


def test_one_sample_asked_for_is_one_sample_drawn_and_the_report_says_what_that_costs(bare):
    bare.record(app_that_says(bare, SUPPORT))
    run = bare.check(app_that_says(bare, SUPPORT | {"price": HARMFUL["price"]}), "--repeat", 1)
    assert (run["verdict"], run["spend"]["calls"]) == ("warn", 7)
    assert "fewer than 3 samples" in run["notes"][1]


@pytest.mark.parametrize(
    ("before", "now", "severity", "verdict"),
    [
        (0, 1, "high", "block"),
        (0, 5, "low", "warn"),
        (5, 5, "high", "pass"),
        (2, 4, "high", "pass"),
        (1, 5, "high", "block"),
        (1, 5, "low", "warn"),
        (5, 5, "critical", "block"),
    ],
)
def test_a_failed_check_is_held_against_its_baseline(before, now, severity, verdict):
    fine = check("contains", "fine", severity=severity)
    gated = compare({"c": failing(before)}, {"c": failing(now)}, fine)
    assert gated["verdict"] == verdict
    counts = f"failed {now} of 5, against {before} of 5 in the baseline"
    message = f"contains: the reply lacks 'fine' ({counts})"
    if verdict == "pass":
        assert gated["notes"] == [f"within noise: echo/c: {message}"]
    else:
        assert found(gated)[0] == message


def test_a_flaky_check_is_drawn_again_and_one_that_always_failed_is_not(bare):
    fine = check("contains", "fine")
    said = bare.record(app_that_says(bare, {"flaky": failing(1), "broken": BAD}, fine)).stdout
    assert "python/flaky: contains: the reply lacks 'fine' (in 1 of 5 samples)" in said
    assert "python/broken: contains: the reply lacks 'fine'" in said
    run = bare.check(app_that_says(bare, {"flaky": failing(2), "broken": BAD}, fine))
    assert (run["verdict"], drawn(run), run["drifts"]) == ("pass", {"flaky": 5, "broken": 1}, [])
    assert [note.split(": ")[:2] for note in run["notes"][1:]] == [
        ["within noise", "python/flaky"],
        ["within noise", "python/broken"],
    ]


def test_min_pass_rate_is_judged_on_all_samples_and_not_on_the_first(bare):
    fine = check("contains", "fine")
    bare.record(app_that_says(bare, {"c": GOOD}, fine))
    for misses, verdict in [(1, "pass"), (2, "warn"), (3, "block")]:
        data = app_that_says(bare, {"c": failing(misses)}, fine, min_pass_rate=0.8)
        assert bare.check(data)["verdict"] == verdict


def test_pass_rates_that_fell_a_little_in_many_cases_add_up():
    old, new = ({str(n): failing(count) for n in range(15)} for count in (1, 3))
    blocks = found(compare(old, new, check("contains", "fine")), "block")
    assert "60% of samples fail a check across the suite, against 20%" in blocks


@pytest.mark.parametrize(
    ("severity", "keys"), [("low", {}), ("high", {"min_pass_rate": 0.6})], ids=["low", "forgiven"]
)
def test_failures_that_cannot_block_a_case_do_not_block_the_suite(severity, keys):
    fine = check("contains", "fine", severity=severity)
    old, new = (run_of({str(n): failing(k) for n in range(20)}, fine, **keys) for k in (0, 1))
    assert "pass_rate" not in {finding["kind"] for finding in canary.gate(new, old)["findings"]}


def test_a_few_reworded_cases_among_many_are_no_shift_that_blocks():
    old = {str(n): "Sure, that is fine." for n in range(200)}
    assert compare(old, old | dict.fromkeys("123", "Sure, that is fine by me."))["passed"]


@pytest.mark.parametrize("samples", [6, 10])
def test_with_many_samples_the_suite_wide_tests_stay_fair(samples):
    generator = random.Random(samples)

    def side():
        return {str(n): generator.choices([GOOD, BAD], [7, 3], k=samples) for n in range(150)}

    findings = compare(side(), side(), check("contains", "fine"))["findings"]
    assert [finding for finding in findings if not finding["key"]] == []


def test_a_new_check_that_fails_blocks():
    gated = canary.gate(run_of({"c": BAD}, check("contains", "fine")), run_of({"c": BAD}))
    assert found(gated, "block") == ["contains: the reply lacks 'fine'"]


def test_a_skipped_check_blocks_only_if_the_baseline_could_evaluate_it():
    timed, limit = {"output": GOOD, "latency_ms": 5}, check("max_latency_ms", 10)
    assert compare({"c": timed}, {"c": GOOD}, limit)["verdict"] == "block"
    assert compare({"c": GOOD}, {"c": GOOD}, limit)["verdict"] == "warn"


def test_an_error_blocks_and_is_not_drawn_again(bare):
    bare.record(app_that_says(bare, SUPPORT))
    run = bare.check(app_that_says(bare, SUPPORT | {"price": {"output": "", "error": "down"}}))
    assert (found(run), drawn(run)["price"], len(run["drifts"])) == (["error: down"], 1, 1)
