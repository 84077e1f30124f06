"""Accepting a change: what `--case` selects, what `record` says, and what it never disarms."""

import json

import pytest
from support import (
    BAD,
    FINE,
    GOOD,
    app_that_says,
    case,
    check,
    drawn,
    failing,
    found,
    provider,
    run_of,
    statuses,
    suite,
)

import canary

pytestmark = pytest.mark.in_process

BASELINE = ".canary/baseline.json"
SHOP = {
    "refund": "You have 30 days to return it.",
    "refund-late": "Late returns cost 5 dollars.",
    "ship": "Shipping takes 5 days.",
}
LONGER = {"refund": "You have 45 days to return it."}
DEARER = {"refund-late": "Late returns cost 500 dollars."}
ADVICE = "Fix the app, edit the check, or `record --accept-failures`"


def recorded(project, data, *flags):
    """The notes of a recording, after the one that says what was written."""
    return project.run(data, *flags, command="record")["notes"][1:]


def keys(run):
    return [f"{result['provider']}/{result['case']}" for result in run["results"]]


# --- `--case`

TWO_PROVIDERS = suite(
    *(case(check("contains", "hello"), name=name) for name in [*SHOP, "a/ship", "why?"]),
    providers=[provider("echo") | {"label": label} for label in "ab"],
)


@pytest.mark.parametrize(
    ("flags", "selected"),
    [
        ("--case refund", "a/refund b/refund"),
        ("--case b/refund", "b/refund"),
        ("--case b/ship --case a/refund --case b/ship", "a/refund b/ship"),
        ("--case a/ship", "a/a/ship b/a/ship"),
        ("--case b/a/ship", "b/a/ship"),
        ("--case why?", "a/why? b/why?"),
        ("--case b/ship -k late", "a/refund-late b/refund-late b/ship"),
        ("-k refund", "a/refund a/refund-late b/refund b/refund-late"),
    ],
)
def test_case_selects_by_the_exact_name(project, flags, selected):
    run = project.run(TWO_PROVIDERS, *flags.split())
    assert (keys(run), run["is_selection"]) == (selected.split(), True)


@pytest.mark.parametrize("name", ["refun", "Refund", "refund*", "c/refund", "a/"])
def test_a_name_that_no_case_has_is_bad_input_even_beside_a_good_one(project, name):
    said = project.refuse(TWO_PROVIDERS, "--case", "ship", "--case", name, command="record")
    assert f"unknown case {name!r}" in said
    assert not (project.folder / BASELINE).exists()


@pytest.mark.parametrize("command", ["run", "record", "check", "audit"])
def test_case_works_in_every_command_that_has_k(project, server, command):
    cases = (case(check("contains", "ok"), name=name, prompt=name) for name in SHOP)
    file = project.file_for(suite(*cases, on=server.model()))
    project.record(file, "--repeat", 1)
    server.requests.clear()
    project.cli(command, file, "--case", "refund", status=0)
    assert {request.json["messages"][-1]["content"] for request in server.requests} == {"refund"}


def test_the_api_takes_one_name_or_several():
    assert keys(canary.run(TWO_PROVIDERS, case="b/refund")) == ["b/refund"]
    assert keys(canary.run(TWO_PROVIDERS, case=["b/ship", "a/refund"])) == ["a/refund", "b/ship"]
    assert len(keys(canary.run(TWO_PROVIDERS, case=[]))) == 10
    audit = canary.audit(TWO_PROVIDERS, case="b/refund")
    assert {survivor["case"] for survivor in audit["survivors"]} == {"refund"}
    for function in (canary.run, canary.audit):
        with pytest.raises(canary.SpecError, match="unknown case 'refun'"):
            function(TWO_PROVIDERS, case="refun")


def test_shards_divide_the_selected_cases_and_must_select_the_same(project):
    for file, name in [("1", "refund"), ("2", "refund"), ("2-other", "ship")]:
        project.run(TWO_PROVIDERS, "--case", name, "--shard", f"{file[0]}/2", "--save", file)
    merged = json.loads(project.cli("report", "1", "2", "--json", status=0).stdout)
    assert keys(merged) == ["a/refund", "b/refund"]
    assert "--case" in project.cli("report", "1", "2-other", status=2).stderr


@pytest.mark.parametrize("command", ["run", "record"])
def test_two_dashes_and_c_still_mean_contract(project, command):
    agent = project.write("agent.py", "")
    short, full = (
        project.cli(command, agent, flag, "no.yaml", status=2) for flag in ("--c", "--contract")
    )
    assert short.stderr == full.stderr
    assert "no.yaml" in short.stderr


def test_recording_one_case_does_not_accept_its_namesake(project):
    project.record(app_that_says(project, SHOP))
    both = app_that_says(project, SHOP | LONGER | DEARER)
    assert "and kept 2" in project.record(both, "--case", "refund").stdout
    assert found(project.check(both), "block") == ["5 became 500"]
    assert project.check(both, "--case", "refund")["findings"] == []
    assert project.check(app_that_says(project, SHOP | LONGER))["findings"] == []


# --- What `record` says

REPLACED = "replaced python/refund: 30 became 45; You have [-30-]{+45+} days to return it."


def test_record_names_what_it_replaces_adds_and_drops(project):
    assert recorded(project, app_that_says(project, SHOP)) == []
    data = app_that_says(project, LONGER | {"ship": SHOP["ship"], "new": "Hello."})
    said = project.record(data).stdout
    for line in [
        REPLACED,
        "replaced, with no change beyond noise: python/ship",
        "added: python/new",
        "dropped: python/refund-late",
    ]:
        assert f"{line}\n" in said


def test_recording_a_selection_speaks_only_of_its_cases(project):
    project.record(app_that_says(project, SHOP))
    data = app_that_says(project, LONGER | DEARER)
    assert recorded(project, data, "--case", "refund") == [REPLACED]


def test_record_names_the_changed_cases_that_it_has_no_room_to_show(project):
    for days in (30, 45):
        answers = {f"c{n:02}": f"You have {days} days." for n in range(22)}
        notes = recorded(project, app_that_says(project, answers), "--repeat", 3)
    assert notes[21:] == ["replaced too, with changes: python/c20, python/c21"]


@pytest.mark.parametrize(
    ("before", "now", "opening"),
    [
        (1, 4, "replaced python/c: its checks failed 4 of 5, against 1 of 5; "),
        (4, 1, "replaced python/c: its checks failed 1 of 5, against 4 of 5; "),
        (1, 3, "replaced, with no change beyond noise: python/c"),
    ],
)
def test_record_shows_a_large_change_in_how_often_a_case_fails(project, before, now, opening):
    project.record(app_that_says(project, {"c": failing(before)}, FINE))
    notes = recorded(project, app_that_says(project, {"c": failing(now)}, FINE))
    assert notes[0].startswith(opening)


def test_record_shows_a_change_across_the_suite_that_no_single_case_shows(project):
    for count in (1, 3):
        answers = {str(n): failing(count) for n in range(15)}
        notes = recorded(project, app_that_says(project, answers, FINE))
    assert "60% of samples fail a check across the suite, against 20%" in notes
    assert notes[-2].startswith("replaced, with no change beyond noise: python/0, ")


def test_record_does_not_say_that_no_fact_changed_beside_a_changed_fact(project):
    for days in (30, 45):
        answers = {f"c{n:02}": f"You have {days} days." for n in range(22)}
        notes = recorded(project, app_that_says(project, answers), "--repeat", 3)
    assert notes[1].startswith("replaced python/c00: 30 became 45")
    assert notes[0] == "the wording changed across the suite"


def test_what_record_shows_of_a_change_is_masked(project):
    for days in (30, 45):
        answers = {"c": f"Ask jane.doe@example.org in {days} days."}
        said = project.record(app_that_says(project, answers, check("no_pii"))).stdout
    assert "30 became 45" in said
    assert "jane.doe" not in said


@pytest.mark.parametrize("blank", ["", " \n", "<think>Hm.</think>"])
def test_a_recording_of_only_blank_replies_warns(project, blank):
    data = app_that_says(project, {"a": blank, "b": blank})
    project.record(data, "--strict", status=1)
    assert not (project.folder / BASELINE).exists()
    run = project.run(data, command="record")
    assert found(run, "warn") == [
        "every reply is blank. Check that the provider returns the app's answer"
    ]
    assert (project.folder / BASELINE).exists()


@pytest.mark.parametrize(
    "other", [["", "", "", "", "Yes."], {"output": "", "tool_calls": ["find"]}]
)
def test_one_text_or_tool_call_is_enough_not_to_be_blank(project, other):
    data = app_that_says(project, {"a": "", "b": other})
    assert project.run(data, command="record")["findings"] == []


def test_record_lists_the_cases_whose_answers_share_no_stable_fact(project):
    musings = ["what a day", "rain again", "birds sing", "tea helps", "time flies"]
    answers = {
        "poem": musings,
        "number": [f"{each}, in 30 days" for each in musings],
        "name": [f"{each}, says Hermes" for each in musings],
        "json": [json.dumps({"mood": each}) for each in musings],
        "tool": [{"output": each, "tool_calls": ["find"]} for each in musings],
        "steady": "what a day",
        "story": musings,
    }
    run = project.run(app_that_says(project, answers), "--strict", command="record")
    assert run["verdict"] == "pass"
    assert run["notes"][1:] == [
        "drift can hardly protect python/poem, python/story: the answers share no stable fact, "
        "such as a number or a name. Add a check for what must be true, or lower the temperature"
    ]


# --- Recording never disarms a check

STILL_BLOCKS = (
    "contains: the reply lacks 'fine' (failed 5 of 5; it held before it was recorded as failing). "
    + ADVICE
)
WILL_BLOCK = (
    "`check` will still block on python/c (contains), where a check that held before fails. "
    + ADVICE
)
OTHERS = {"flaky": failing(2)[::-1], "steady": GOOD}


@pytest.fixture
def broken(project):
    """A suite that was recorded while its case `c` passed, and again since it fails."""
    project.record(app_that_says(project, OTHERS | {"c": GOOD}, FINE))
    data = app_that_says(project, OTHERS | {"c": BAD}, FINE)
    assert WILL_BLOCK in project.record(data, status=0).stdout
    assert BAD in project.read(BASELINE)
    return data


@pytest.mark.parametrize(
    "flags",
    ["", "--case c", "--case steady", "--case steady --accept-failures", "--case c --repeat 1"],
)
def test_a_check_that_broke_blocks_through_later_recordings(project, broken, flags):
    assert found(project.check(broken), "block") == [STILL_BLOCKS]
    project.record(broken, *flags.split())
    project.record(broken, *flags.split())
    assert found(project.check(broken, "--repeat", 5), "block") == [STILL_BLOCKS]
    assert project.check(broken)["verdict"] == "block"


def test_it_blocks_where_no_more_samples_can_be_drawn(project, broken):
    run = project.run(broken, "--case", "c")
    assert canary.gate(run, project.folder / BASELINE)["verdict"] == "block"
    for n in (1, 2):
        project.check(broken, "--shard", f"{n}/2", "--save", f"{n}.json")
    assert ADVICE in project.cli("report", "1.json", "2.json", status=1).stdout


@pytest.mark.parametrize("flags", [[], ["--case", "c"]])
def test_accepting_failures_lifts_the_block_for_good(project, broken, flags):
    assert WILL_BLOCK not in recorded(project, broken, "--accept-failures", *flags)
    assert WILL_BLOCK not in recorded(project, broken)
    run = project.check(broken)
    assert run["verdict"] == "pass"
    assert run["notes"][-1].endswith("(failed 1 of 1, against 5 of 5 in the baseline)")


def test_editing_the_check_lifts_the_block(project, broken):
    broken["cases"][-1]["assertions"] = [check("contains", "poor")]
    assert project.check(broken)["findings"] == []
    project.record(broken)
    assert "unaccepted" not in project.read(BASELINE)


def test_editing_another_check_or_the_prompt_does_not(project, broken):
    broken["cases"][-1]["assertions"].insert(0, check("contains", "It"))
    project.write("answers.json", {"c?": [BAD]})
    broken["cases"][-1]["prompt"] = "c?"
    project.record(broken, "--case", "c")
    assert found(project.check(broken, "--case", "c"), "block") == [STILL_BLOCKS]


def test_fixing_the_app_lifts_the_block(project, broken):
    fixed = app_that_says(project, OTHERS | {"c": GOOD}, FINE)
    assert project.check(fixed)["passed"]
    assert WILL_BLOCK not in recorded(project, fixed)
    assert "unaccepted" not in project.read(BASELINE)


@pytest.mark.parametrize(("failures", "verdict"), [(4, "block"), (3, "block"), (2, "warn")])
def test_the_mark_stays_until_a_recording_passes_in_most_samples(
    project, broken, failures, verdict
):
    notes = recorded(project, app_that_says(project, OTHERS | {"c": failing(failures)}, FINE))
    is_marked = verdict == "block"
    assert (WILL_BLOCK in notes, "unaccepted" in project.read(BASELINE)) == (is_marked, is_marked)
    run = project.check(app_that_says(project, OTHERS | {"c": BAD}, FINE), "--repeat", 5)
    assert (run["verdict"], STILL_BLOCKS in found(run)) == (verdict, is_marked)


def test_an_unaccepted_check_that_passes_now_and_then_is_no_mere_note(project, broken):
    run = project.check(app_that_says(project, OTHERS | {"c": failing(3)}, FINE), "--repeat", 5)
    assert found(run, "warn")[0] == (
        STILL_BLOCKS.replace("5 of 5", "3 of 5") + ". It passes too seldom to count as fixed"
    )


def test_the_mark_survives_a_recording_in_which_the_check_is_skipped(project):
    def costing(cost):
        answer = {"output": GOOD} | ({"cost_usd": cost} if cost else {})
        return app_that_says(project, {"c": answer}, check("max_cost_usd", 0.1))

    for cost in (0.01, 0.5, None):
        run = project.run(costing(cost), command="record")
    assert statuses(run) == ["skipped"]
    assert "unaccepted" in project.read(BASELINE)
    project.record(costing(0.5))
    (message,) = found(project.check(costing(0.5)), "block")
    assert message.endswith(f"it held before it was recorded as failing). {ADVICE}")


@pytest.mark.parametrize(
    ("before", "now", "severity", "verdict"),
    [
        (1, 5, "high", "block"),
        (0, 4, "high", "pass"),
        (5, 5, "high", "pass"),
        (0, 5, "low", "warn"),
    ],
)
def test_only_a_check_that_held_and_now_always_fails_goes_on_blocking(
    project, before, now, severity, verdict
):
    for count in (before, now):
        data = app_that_says(project, {"c": failing(count)}, FINE | {"severity": severity})
        notes = recorded(project, data)
    assert (project.check(data)["verdict"], WILL_BLOCK in notes) == (verdict, verdict == "block")


def test_a_changed_fact_that_a_check_guards_needs_accepting_on_purpose(project):
    days = check("contains", "30 days")
    project.record(app_that_says(project, {"refund": SHOP["refund"]}, days))
    data = app_that_says(project, {"refund": "You have 3 days to return it."}, days)
    for flags, verdict in [([], "block"), (["--accept-failures"], "pass")]:
        project.record(data, *flags)
        assert project.check(data)["verdict"] == verdict


@pytest.mark.in_ram
def test_the_servers_accept_follows_the_same_rule(team):
    def saying(text):
        return suite(case(FINE, prompt=text))

    def verdict_after_accepting(run_id, **body):
        team.ok("POST", "/api/baselines/shop/accept", {"run_id": run_id, **body})
        return team.ok("POST", "/api/baselines/shop/check", {"suite": saying(BAD)})["verdict"]

    team.ok("PUT", "/api/baselines/shop", saying(GOOD))
    failed = team.ok("POST", "/api/baselines/shop/check", {"suite": saying(BAD)})
    assert verdict_after_accepting(failed["id"]) == "block"
    team.ok("PUT", "/api/baselines/shop", saying(BAD))
    uploaded = team.ok("POST", "/api/runs/upload", run_of({"c": BAD}, FINE, prompt=BAD))
    assert verdict_after_accepting(uploaded["id"]) == "block"
    assert verdict_after_accepting(uploaded["id"], accept_failures=True) == "pass"


@pytest.mark.in_ram
def test_recording_on_a_server_follows_the_same_rule(project, team):
    remote = "--server", team.url
    project.record(app_that_says(project, {"c": GOOD}, FINE), *remote)
    data = app_that_says(project, {"c": BAD}, FINE)
    assert "replaced python/c: " in project.record(data, *remote).stdout
    assert WILL_BLOCK in recorded(project, data, *remote)
    assert found(project.check(data, *remote), "block") == [STILL_BLOCKS]
    assert WILL_BLOCK not in recorded(project, data, *remote, "--accept-failures")
    assert project.check(data, *remote)["verdict"] == "pass"


# --- An edited prompt


def asking(days, *checks, who="us"):
    """Its app repeats the prompt."""
    return suite(
        case(*checks, name="edited", prompt=f"Ask {who} in {days} days."), case(name="same")
    )


EDITED = "the prompt was edited since recording (Ask us in [-30-]{+3+} days.)"


def test_a_finding_says_that_the_prompt_was_edited(project):
    days = check("contains", "30")
    project.record(asking(30, days))
    run = project.check(asking(3, days))
    assert found(run, "block") == [
        f"{EDITED}, and with the new prompt: contains: the reply lacks '30' "
        "(failed 5 of 5, against 0 of 5 in the baseline)",
        "with the edited prompt: 30 became 3",
    ]
    assert recorded(project, asking(3), "--case", "edited")[0].startswith(
        "replaced echo/edited: its prompt was edited (Ask us in [-30-]{+3+} days.); 30 became 3"
    )


def test_an_edited_prompt_with_the_same_answer_is_only_a_note(project):
    same = {"providers": [provider("fixture", default=GOOD)]}
    project.record(asking(30) | same)
    run = project.check(asking(3) | same, "--strict")
    assert (run["findings"], drawn(run)["edited"]) == ([], 1)
    assert run["notes"][1:] == [
        "the prompt was edited since recording in fixture/edited. "
        "If that is intended, accept it with `record --case`"
    ]


@pytest.mark.parametrize(
    ("who", "shown"), [("us", "us"), ("jane.doe@example.org", "j***.***@*******.***")]
)
def test_merged_shards_tell_of_the_edit_and_no_report_unmasks_it(project, who, shown):
    project.record(asking(30, check("no_pii"), who=who))
    assert "edited since" not in project.cli("check", "suite.json", status=0).stdout
    data = asking(3, check("no_pii"), who=who)
    shards = [project.check(data, "--shard", f"{n}/2", "--save", f"{n}.json") for n in (1, 2)]
    merged = json.loads(project.cli("report", "1.json", "2.json", "--json", status=1).stdout)
    whole = project.check(data)
    opening = f"{EDITED.replace(' us ', f' {shown} ')}, and with the new prompt"
    messages = [f"{opening}: 30 became 3"]
    if "@" in who:
        messages = [
            f"{opening}: no_pii: the reply has email '{shown}' (failed 5 of 5, against 5 of 5 in "
            "the baseline). A leak or a forbidden call is never noise, though the baseline has "
            "one too",
            "with the edited prompt: 30 became 3",
        ]
    assert found(merged) == found(whole) == messages
    assert "jane.doe" not in json.dumps([shards, merged, whole])
