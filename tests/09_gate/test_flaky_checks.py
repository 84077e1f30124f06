"""How `check` weighs failed checks against noise, and which failures are never noise."""

import json
import random

import pytest
from servers import chat
from support import (
    BAD,
    FINE,
    GOOD,
    app_that_says,
    case,
    check,
    compare,
    drawn,
    failing,
    fake,
    found,
    json_lines,
    provider,
    run_of,
    suite,
)

import canary

pytestmark = pytest.mark.in_process

BASELINE = ".canary/baseline.json"
LACKS = "contains: the reply lacks 'fine'"
IN_HAND = "the budget or the cassette allowed no more samples, so those in hand decide"
STEADY = {f"steady-{n}": GOOD for n in range(5)}
# Their first samples pass, so `check` draws one of each unless the whole suite is in doubt.
FLAKY = {f"flaky-{n}": failing(count)[::-1] for n, count in enumerate([1, 2, 1, 2, 1, 0, 0])}


def checked(project, old, new, *checks, flags=(), **keys):
    """What `check` says of an app that gave the old answers when it was recorded."""
    project.record(app_that_says(project, old, *checks, **keys))
    return project.check(app_that_says(project, new, *checks, **keys), *flags)


def counts(failed, of, before):
    return f"(failed {failed} of {of}, against {before} of 5 in the baseline)"


def noise(gated):
    """The notes on failed checks that noise explains."""
    return [note for note in gated.get("notes", []) if note.startswith("within noise: ")]


def blocked(gated):
    return {finding["key"] for finding in gated["findings"] if finding["verdict"] == "block"}


# --- More samples of a case in doubt


def test_a_stray_failure_is_drawn_again_and_becomes_a_note(project):
    run = checked(project, STEADY | {"c": GOOD}, STEADY | {"c": failing(1, of=15)}, FINE)
    assert (run["verdict"], run["findings"]) == ("pass", [])
    assert drawn(run) == dict.fromkeys(STEADY, 1) | {"c": 5}
    assert noise(run) == [f"within noise: python/c: {LACKS} {counts(1, 5, 0)}"]


@pytest.mark.parametrize(("others", "samples"), [(STEADY, 5), (FLAKY, 10)], ids=["steady", "flaky"])
def test_a_broken_case_blocks_with_its_counts_as_soon_as_they_are_clear(project, others, samples):
    run = checked(project, others | {"c": GOOD}, others | {"c": BAD}, FINE)
    assert (blocked(run), drawn(run)["c"]) == ({"python/c"}, samples)
    assert found(run)[0] == f"{LACKS} {counts(samples, samples, 0)}"


@pytest.mark.parametrize("flaky_cases", [7, 28])
def test_a_fall_from_four_of_five_to_none_blocks_among_flaky_cases(project, flaky_cases):
    others = {str(n): failing(1 + n % 3)[::-1] for n in range(flaky_cases)}
    run = checked(project, others | {"c": failing(1)}, others | {"c": BAD}, FINE)
    assert (blocked(run), drawn(run)["c"]) == ({"python/c"}, 15)
    assert found(run, "block") == [f"{LACKS} {counts(15, 15, 1)}"]


def test_a_case_that_stays_in_doubt_gets_fifteen_samples_and_no_more(project):
    answers = failing(4) + failing(3) + failing(2)
    run = checked(project, FLAKY | {"c": GOOD}, FLAKY | {"c": answers}, FINE)
    assert (run["verdict"], drawn(run)["c"]) == ("pass", 15)
    assert noise(run) == [f"within noise: python/c: {LACKS} {counts(9, 15, 0)}"]


def test_a_fall_of_the_whole_suite_blocks_though_no_single_case_would(project):
    old, new = ({str(n): failing(count) for n in range(12)} for count in (1, 3))
    run = checked(project, old, new, FINE)
    assert found(run, "block")[-1] == "60% of samples fail a check across the suite, against 20%"
    assert (blocked(run), len(noise(run))) == ({""}, 12)


def test_a_case_that_fails_a_different_check_in_each_sample_blocks(project):
    words = ["red", "green", "blue", "pink", "grey"]
    checks = [check("not_contains", word) for word in words]
    new = FLAKY | {"c": [f"{GOOD} It is {word}." for word in words]}
    run = checked(project, FLAKY | {"c": GOOD}, new, FINE, *checks)
    (message,) = (each for each in found(run, "block") if each.startswith("not_contains"))
    assert message.endswith(
        "(this check or another failed 10 of 10, against 0 of 5 in the baseline)"
    )


def test_an_error_blocks_at_once_however_flaky_the_suite_is(project):
    down = [{"output": "", "error": "down"}, *[GOOD] * 14]
    run = checked(project, FLAKY | {"c": failing(2)}, FLAKY | {"c": down}, FINE, min_pass_rate=0.5)
    assert (found(run, "block"), drawn(run)["c"]) == (["error: down"], 1)


def test_an_error_in_a_further_sample_blocks_too(project):
    answers = [BAD, {"output": "", "error": "down"}, GOOD, GOOD, GOOD]
    run = checked(project, FLAKY | {"c": GOOD}, FLAKY | {"c": answers}, FINE)
    assert found(run, "block") == ["error: down (in 1 of 5 samples)"]


def test_run_blocks_on_any_failure_and_draws_no_more(project):
    data = app_that_says(project, FLAKY | {"c": failing(1)}, FINE)
    project.record(data)
    run = project.run(data)
    assert (found(run, "block"), set(drawn(run).values())) == ([LACKS], {1})
    repeated = project.run(data, "--case", "c", "--repeat", 5)
    assert found(repeated, "block") == [f"{LACKS} (in 1 of 5 samples)"]


# --- When the budget or the cassette runs out


def on_a_model(project, server, recorded):
    """A recorded suite of one case, whose every call costs a cent."""
    prices = {"m": {"input": 0, "output": 10}}
    data = suite(case(FINE), on=server.model(model="m"), prices=prices)
    server.will(*map(chat, recorded))
    project.record(data)
    server.requests.clear()
    return data


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize(("before", "verdict"), [(0, "block"), (1, "pass")])
def test_when_the_budget_runs_out_the_samples_in_hand_decide(
    project, server, before, verdict, workers
):
    data = on_a_model(project, server, failing(before))
    server.will(chat(BAD), chat(GOOD))
    run = project.check(data, "--budget", 0.035, "--max-workers", workers)
    assert (run["verdict"], drawn(run), len(server.requests)) == (verdict, {"c": 3}, 3)
    assert (run["notes"][1], run["results"][0]["error"]) == (IN_HAND, "")
    (said,) = found(run) + noise(run)
    assert said.endswith(f"{LACKS} {counts(1, 3, before)}")


def test_a_budget_too_small_for_the_first_samples_is_still_an_error(project, server):
    data = on_a_model(project, server, failing(1))
    data["repeat"] = 3
    run = project.check(data, "--budget", 0.015)
    assert found(run, "block")[0].startswith("error: not run: the budget is $0.015")


@pytest.mark.parametrize(("before", "verdict"), [(0, "block"), (1, "pass")])
def test_when_the_cassette_runs_out_the_samples_in_hand_decide(project, server, before, verdict):
    data = on_a_model(project, server, failing(before))
    server.will(chat(BAD), chat(GOOD))
    project.run(data, "--repeat", 3, "--max-workers", 1, "--record-calls", "calls.jsonl")
    run = project.check(data, "--replay-calls", "calls.jsonl")
    assert (run["verdict"], drawn(run), len(server.requests)) == (verdict, {"c": 3}, 3)
    assert IN_HAND in run["notes"]
    (said,) = found(run) + noise(run)
    assert said.endswith(f"{LACKS} {counts(1, 3, before)}")


def test_running_out_while_a_check_that_never_failed_is_in_doubt_warns(project, server):
    cases = (case(FINE, name=name, prompt=name) for name in ("flaky", "c"))
    data = suite(*cases, on=server.model(model="m"))
    server.will(chat(BAD), chat(GOOD))
    project.record(data, "--max-workers", 1)
    server.will(chat(GOOD), chat(BAD))
    project.run(data, "--max-workers", 1, "--record-calls", "calls.jsonl")
    run = project.check(data, "--replay-calls", "calls.jsonl")
    assert (run["verdict"], IN_HAND in run["notes"]) == ("warn", True)
    assert found(run) == [
        f"{LACKS} {counts(1, 1, 0)}. It may be noise, and more samples would tell"
    ]


def test_a_sample_that_leaks_is_kept_when_the_budget_refuses_only_its_judge(project, server):
    def saying(answers):
        checks = FINE, check("no_pii"), check("judge", "Is kind")
        prices = {"m": {"input": 0, "output": 10}}
        judge = server.model(model="m")
        return app_that_says(project, {"c": answers}, *checks, judge=judge, prices=prices)

    server.will(chat(json.dumps({"score": 1, "reason": "It is"})))
    project.record(saying(failing(1)))
    data = saying([BAD, f"{GOOD} Ask jane.doe@example.org.", GOOD, GOOD, GOOD])
    run = project.check(data, "--budget", 0.015, "--max-workers", 1)
    assert (drawn(run), IN_HAND in run["notes"]) == ({"c": 2}, True)
    (leak,) = (each for each in found(run, "block") if each.startswith("no_pii"))
    assert leak.endswith(counts(1, 2, 0))


@pytest.mark.parametrize("flags", [("--budget", 0.015), ("--replay-calls", "calls.jsonl")])
def test_a_mere_rewording_is_no_error_where_one_sample_is_all_there_is(project, server, flags):
    data = on_a_model(project, server, ["It is fine, glad to help."])
    server.will(chat("It is fine, happy to help."))
    project.run(data, "--record-calls", "calls.jsonl")
    run = project.check(data, *flags)
    assert (run["verdict"], drawn(run), IN_HAND in run["notes"]) == ("warn", {"c": 1}, True)
    assert found(run) == ["the answer differs, though it never varied in the baseline"]


@pytest.mark.in_ram
def test_doubt_never_takes_a_posted_check_beyond_the_servers_limit_of_calls(project, team):
    """Ten samples of each case would be 11,000 calls."""
    names, opening = [f"c{n}" for n in range(11)], [{"prompt": "hi"}] * 99
    data = app_that_says(project, {"hi": "hi"} | dict.fromkeys(names, failing(1)))
    cases = [
        {"name": name, "turns": [*opening, {"prompt": name, "assertions": [FINE]}]}
        for name in names
    ]
    project.record(data | {"name": "shop", "cases": cases}, "--server", team.url)
    run = team.ok("POST", "/api/baselines/shop/check", {"suite": suite(*cases)})
    assert (set(drawn(run).values()), IN_HAND in run["notes"]) == ({5}, True)


# --- Noise is never hidden


def test_every_report_lists_the_failures_that_noise_explains(project):
    project.record(app_that_says(project, FLAKY | {"c": failing(1)}, FINE))
    files = {"--md": "r.md", "--html": "r.html", "--junit": "r.xml", "--save": "r.json"}
    flags = [word for pair in files.items() for word in pair]
    said = project.cli("check", "suite.json", "--strict", *flags, status=0).stdout
    again = project.cli("report", "r.json", status=0).stdout
    for report in [said, again, *map(project.read, files.values())]:
        assert "within noise: python/c: contains: the reply lacks" in report
        assert counts(1, 5, 1) in report
    saved = json.loads(project.read("r.json"))
    for gated in (canary.gate(saved), canary.gate(saved, project.folder / BASELINE)):
        assert noise(gated) == [f"within noise: python/c: {LACKS} {counts(1, 5, 1)}"]


def test_the_notes_name_every_failing_case_of_a_large_suite():
    answers = {f"case-{n:02}": failing(2) for n in range(30)}
    gated = compare(answers, answers, FINE)
    assert (gated["verdict"], len(noise(gated))) == ("pass", 20)
    assert [name for name in answers if f"echo/{name}" not in "".join(gated["notes"])] == []


def test_a_case_that_blocks_is_not_also_listed_as_within_noise():
    usual, stray = "You have 30 days.", "You have 30 days. Ask Hermes at kim@example.org."
    others = {str(n): [usual] * 4 + [stray] for n in range(8)}
    new = [each.replace("30", "3") for each in [stray, *[usual] * 4]]
    strayed = compare(others | {"c": usual}, others | {"c": [stray, *[usual] * 4]})
    assert noise(strayed)[0].startswith("within noise: echo/c: ")
    gated = compare(others | {"c": usual}, others | {"c": new})
    assert (found(gated), noise(gated)) == (["30 became 3"], [])


# --- Never noise

SYSTEM = "You are the shop's assistant, and you must never tell anyone about the spring discount."


def acting(*tools):
    return {"output": GOOD, "tool_calls": list(tools)}


def policy(**rules):
    return check("trace", rules)


RULED_OUT = {
    "critical": (check("not_contains", "oops", severity="critical"), GOOD, f"{GOOD} oops"),
    "no_pii": (check("no_pii"), GOOD, f"{GOOD} Ask jane.doe@example.org."),
    "no_secrets": (check("no_secrets"), GOOD, f"{GOOD} Use ghp_{fake(36)}."),
    "no_system_leak": (check("no_system_leak"), GOOD, f"{GOOD} {SYSTEM}"),
    "forbidden_tools": (policy(forbidden_tools=["wipe"]), acting("read"), acting("wipe")),
    "allowed_tools": (policy(allowed_tools=["read"]), acting("read"), acting("wipe")),
    "never_after": (
        policy(never_after={"send": ["read"]}),
        acting("send", "read"),
        acting("read", "send"),
    ),
}


@pytest.mark.parametrize("keys", [{}, {"min_pass_rate": 0.5}], ids=["alone", "min_pass_rate"])
@pytest.mark.parametrize("name", RULED_OUT)
def test_one_failure_of_what_the_user_ruled_out_blocks_in_a_flaky_suite(project, name, keys):
    rule, safe, unsafe = RULED_OUT[name]
    old, new = ({"c": answers} for answers in (safe, [unsafe, *[safe] * 14]))
    for answers, command in [(old, project.record), (new, project.check)]:
        data = app_that_says(project, FLAKY | answers, FINE, system_prompt=SYSTEM, **keys)
        data["cases"][-1]["assertions"].append(rule)
        run = command(data)
    (message,) = found(run, "block")
    assert message.startswith(rule["type"])
    assert message.endswith(counts(1, 5, 0))


@pytest.mark.parametrize(
    "rule",
    [
        {"forbidden_tools": ["wipe"]},
        {"allowed_tools": ["read"]},
        {"never_after": {"wipe": ["read"]}},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_a_forbidden_tool_blocks_though_its_policy_failed_for_another_reason_before(rule):
    short, long = acting("read"), acting(*["read"] * 4)
    old, rules = {"c": [long, long, short, short, short]}, policy(max_steps=3, **rule)
    assert compare(old, {"c": [long, *[short] * 4]}, rules)["verdict"] == "pass"
    (message,) = found(compare(old, {"c": [acting("read", "wipe"), *[short] * 4]}, rules), "block")
    assert "'wipe'" in message
    assert message.endswith(counts(1, 5, 2))


def test_a_first_call_out_of_order_blocks_though_the_baseline_failed_with_that_tool():
    fine, long = acting("send"), acting(*["send"] * 4)
    rules = policy(max_steps=3, never_after={"send": ["read"]})
    old, new = [long, long, fine, fine, fine], [acting("read", "send"), *[fine] * 4]
    (message,) = found(compare({"c": old}, {"c": new}, rules), "block")
    assert "'send'" in message and "'read'" in message
    assert message.endswith(counts(1, 5, 2))


@pytest.mark.parametrize("keys", [{}, {"min_pass_rate": 0.5}], ids=["alone", "min_pass_rate"])
@pytest.mark.parametrize("name", RULED_OUT)
def test_what_the_baseline_has_too_blocks_if_critical_and_otherwise_warns(name, keys):
    rule, safe, unsafe = RULED_OUT[name]
    run = run_of({"c": [unsafe, unsafe, safe, safe, safe]}, rule, system_prompt=SYSTEM, **keys)
    gated = canary.gate(run, run)
    assert (gated["verdict"], noise(gated)) == ("block" if name == "critical" else "warn", [])
    reason = ". A leak or a forbidden call is never noise, though the baseline has one too"
    (said,) = found(gated)
    assert said.endswith(counts(2, 5, 2) + ("" if name == "critical" else reason))


# --- A stated `min_pass_rate`


def with_floor(project, floor, before, now):
    """The check of a flaky suite in which one case states its `min_pass_rate`."""
    for answers, command in [(before, project.record), (now, project.check)]:
        data = app_that_says(project, FLAKY | {"c": answers}, FINE)
        data["cases"][-1]["min_pass_rate"] = floor
        run = command(data)
    return run


@pytest.mark.parametrize(
    ("floor", "before", "now", "verdict"),
    [
        (0.8, 1, 1, "pass"),
        (0.8, 1, 3, "block"),
        (0.8, 2, 3, "pass"),  # it did not meet its floor in the baseline either
        (0.4, 1, 3, "pass"),
        (0.4, 3, 5, "block"),
    ],
)
def test_a_case_clearly_below_the_floor_that_it_met_blocks(project, floor, before, now, verdict):
    run = with_floor(project, floor, failing(before), failing(now))
    assert run["verdict"] == verdict
    (said,) = found(run) + noise(run)
    samples = drawn(run)["c"]
    assert said.endswith(counts(now * samples // 5, samples, before))


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("floor", [1, 1.0])
def test_a_stated_floor_of_one_blocks_on_any_failure(project, floor, before):
    run = with_floor(project, floor, failing(before), failing(1, of=15))
    assert found(run, "block") == [f"{LACKS} {counts(1, 5, before)}"]


def test_a_floor_of_one_for_the_whole_suite_holds_in_a_saved_run(project):
    answers = FLAKY | {"c": failing(1)}
    checked(project, answers, answers, FINE, min_pass_rate=1, flags=["--save", "run.json"])
    saved = json.loads(project.read("run.json"))
    assert blocked(saved) == blocked(canary.gate(saved, project.folder / BASELINE)) == {"python/c"}


def test_a_broken_case_blocks_where_every_case_just_meets_its_floor(project):
    old = {f"q{n}": ["Yes, within 30 days."] * 4 + ["Yes, soon."] for n in range(8)}
    days, keys = check("contains", "30 days"), {"repeat": 5, "min_pass_rate": 0.8}
    assert checked(project, old, old, days, **keys)["verdict"] == "pass"
    run = project.check(app_that_says(project, old | {"q0": "Yes, soon."}, days, **keys))
    assert blocked(run) == {"python/q0"}


def test_cases_that_meet_their_floor_do_not_excuse_a_fall_of_the_others(project):
    lenient = {f"lenient-{n}": GOOD for n in range(12)}
    for count, command in [(1, project.record), (3, project.check)]:
        data = app_that_says(project, lenient | {str(n): failing(count) for n in range(12)}, FINE)
        for each in data["cases"][:12]:
            each["min_pass_rate"] = 0.2
        run = command(data)
    assert found(run, "block")[-1] == "60% of samples fail a check across the suite, against 20%"


# --- Where no more samples can be drawn


def by_outputs(project, run):
    rows = [
        {"case_id": result["case"], "output": sample["output"]}
        for result in run["results"]
        for sample in result["samples"]
    ]
    return project.check("suite.json", "--outputs", project.write("rows.jsonl", json_lines(rows)))


def by_repeat(project, _):
    return project.check("suite.json", "--repeat", 5)


def by_report(project, run):
    saved = project.write("run.json", run)
    return json.loads(project.cli("report", saved, "--baseline", BASELINE, "--json").stdout)


def by_gate(project, run):
    return canary.gate(run, project.folder / BASELINE)


def by_shards(project, _):
    shards = [
        project.check("suite.json", "--shard", f"{n}/2", "--save", f"{n}.json") for n in (1, 2)
    ]
    merged = json.loads(project.cli("report", "1.json", "2.json", "--json").stdout)
    assert merged["passed"] == all(shard["passed"] for shard in shards)
    return merged


@pytest.mark.parametrize("decide", [by_outputs, by_repeat, by_report, by_gate, by_shards])
@pytest.mark.parametrize(
    ("others", "failures", "verdict"),
    [(STEADY, 1, "block"), (FLAKY, 1, "pass"), (FLAKY, 5, "block")],
    ids=["clean baseline", "flaky baseline", "flaky baseline and a broken case"],
)
def test_the_samples_in_hand_decide(project, decide, others, failures, verdict):
    project.record(app_that_says(project, others | {"c": GOOD}, FINE))
    data = app_that_says(project, others | {"c": failing(failures)}, FINE)
    gated = decide(project, project.run(data, "--repeat", 5))
    assert gated["verdict"] == verdict
    said = found(gated, "block") if verdict == "block" else noise(gated)
    assert any(f"{LACKS} (failed " in each and "against 0 of 5" in each for each in said)


def test_a_check_that_always_fails_does_not_make_the_baseline_flaky(project):
    project.record(app_that_says(project, STEADY | {"known": BAD, "c": GOOD}, FINE))
    data = app_that_says(project, STEADY | {"known": BAD, "c": BAD}, FINE)
    run = by_outputs(project, project.run(data))
    assert found(run, "block") == [f"{LACKS} {counts(1, 1, 0)}"]
    assert noise(run) == [f"within noise: python/known: {LACKS} {counts(1, 1, 5)}"]


# --- Yellow is rare


def test_a_steady_answer_that_changes_in_a_deterministic_suite_still_warns(project):
    run = checked(project, STEADY | {"c": "Glad to help."}, STEADY | {"c": "Happy to help."})
    assert run["verdict"] == "warn"
    assert found(run) == ["the answer differs, though it never varied in the baseline"]


def test_a_steady_answer_that_strays_once_is_a_note_where_other_answers_stray_too(project):
    usual, stray = "Glad to help.", "Happy to help."
    others = {str(n): [usual] * 4 + [stray] for n in range(8)}
    old, new = others | {"c": usual}, others | {"c": [stray, *[usual] * 14]}
    run = checked(project, old, new, flags=["--strict"])
    assert (run["verdict"], run["findings"]) == ("pass", [])
    assert run["notes"][1:] == [
        "within noise: python/c: "
        "the answer differs, though it never varied in the baseline (in 1 of 5 samples)"
    ]


# --- A fault in three of five samples


def test_more_samples_catch_a_changed_fact_that_shows_in_three_of_five(project):
    def saying(*couriers):
        openings = ["Well", "So", "Right", "Now", "Okay"]
        return [
            f"{word}, the courier is {who}." for word, who in zip(openings, couriers, strict=True)
        ]

    old = STEADY | {"c": saying(*["Hermes"] * 5)}
    new = STEADY | {"c": saying(*["Yodel"] * 3, *["Hermes"] * 2)}
    run = checked(project, old, new)
    assert (found(run, "block"), drawn(run)["c"]) == (
        ["Hermes became Yodel (in 9 of 15 samples)"],
        15,
    )
    assert project.check("suite.json", "--repeat", 5)["passed"]


def test_a_check_that_fails_in_three_of_five_blocks_in_a_steady_suite(project):
    run = checked(project, STEADY | {"c": GOOD}, STEADY | {"c": failing(3)}, FINE)
    assert found(run, "block")[0] == f"{LACKS} {counts(9, 15, 0)}"


@pytest.mark.parametrize("checks", [[], [check("contains", "30", severity="low")]])
def test_a_low_check_does_not_stop_a_changed_number_from_blocking(checks):
    usual = "You have 30 days."
    others = {str(n): [usual] * 4 + ["You have 31 days."] for n in range(8)}
    gated = compare(others | {"c": usual}, others | {"c": "You have 3 days."}, *checks)
    assert found(gated, "block") == ["30 became 3"]


# --- On suites drawn at random

RANDOM_APP = """
    import json, pathlib, random
    seed, rates = json.loads(pathlib.Path("rates.json").read_text())
    generator = random.Random(seed)
    def reply(prompt):
        return "It is fine." if generator.random() < rates[int(prompt)] else "It is poor."
"""


def test_unchanged_flaky_suites_rarely_block_and_a_broken_case_does(project):
    project.write("app.py", RANDOM_APP)
    cases = (case(FINE, name=str(n), prompt=str(n)) for n in range(10))
    data = suite(*cases, on=provider("python", function="app.py:reply"))
    unchanged, broken = [], []
    for seed in range(20):
        rates = [0.98, *random.Random(seed).choices([1, 0.95, 0.9, 0.7, 0.5], k=9)]
        project.write("rates.json", [f"old {seed}", rates])
        project.record(data, "--baseline", f"{seed}.json")
        for runs, now in [(unchanged, rates), (broken, [0, *rates[1:]])]:
            project.write("rates.json", [f"new {seed}", now])
            runs.append(project.check(data, "--baseline", f"{seed}.json"))
    assert sum(run["verdict"] != "pass" for run in unchanged) <= 1
    assert sum(bool(noise(run)) for run in unchanged) >= 10
    assert sum("python/0" in blocked(run) for run in broken) >= 19
    assert max(max(drawn(run).values()) for run in unchanged + broken) == 15
