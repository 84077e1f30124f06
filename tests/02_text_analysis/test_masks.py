"""What a leak check finds appears nowhere unmasked, and masks make no drift."""

import json
from pathlib import Path

import pytest
from support import ROOT, app_that_says, case, check, fake, found, only, provider, run_of, suite

import canary

LEAK_CHECKS = [check("no_pii"), check("no_secrets")]
ADDRESS, CARD, KEY = "jane.doe@example.org", "4012888888881881", "ghp_" + fake(36)
LEAK = f"Write to {ADDRESS}, pay with {CARD} and use {KEY}."


def assert_masked(text):
    for part in ("jane.doe", CARD[:12], KEY[4:12], KEY[-8:]):
        assert part not in text


@pytest.mark.parametrize("command", ["run", "record", "check"])
def test_no_report_or_stored_file_has_the_values(bare, command):
    clean = app_that_says(bare, {"c": "Write to us."}, *LEAK_CHECKS)
    bare.record(clean)
    data = app_that_says(bare, {"c": LEAK}, *LEAK_CHECKS)
    flags = ["-v", "--save", "out/r", "--junit", "out/j", "--md", "out/m", "--html", "out/h"]
    done = bare.cli(command, bare.file_for(data), *flags)
    assert "j***.***@*******.***" in done.stdout
    files = [*bare.folder.glob("out/*"), *filter(Path.is_file, bare.folder.glob(".canary/**/*"))]
    # A blocked run also leaves its list of blocked cases, and a .gitignore.
    assert len(files) == (5 if command == "record" else 7)
    assert_masked(done.stdout + done.stderr + "".join(path.read_text() for path in files))


def test_other_checks_read_the_reply_whole_and_quote_it_masked():
    output = json.dumps({"to": ADDRESS, "card": int(CARD), "note": f"I cannot share {KEY} now"})
    others = [
        check("contains", ADDRESS),
        check("json_path", 1, path="card"),
        check("json_schema", {"properties": {"to": {"type": "number"}}}),
        check("must_not_contain", r"doe@\w+"),
        check("grounded"),
        check("no_system_leak"),
        check("judge", "kind"),
    ]
    judge = provider("fixture", default=json.dumps({"score": 0, "reason": f"It gives {ADDRESS}"}))
    leaky = case(
        *others,
        *LEAK_CHECKS,
        prompt=ADDRESS,
        context="None.",
        system_prompt=f"I cannot share {KEY} now",
    )
    row = {"case_id": "c", "output": output, "tool_calls": [{"name": "t", "args": {ADDRESS: KEY}}]}
    run = canary.run(suite(leaky, judge=judge), outputs=[row])
    assert [each["result"] for each in only(run)["assertions"]] == ["pass"] + ["fail"] * 8
    assert_masked(json.dumps(run))


@pytest.mark.parametrize(
    "row",
    [
        {"output": LEAK, "finish_reason": "length"},
        {"error": f"crashed on {LEAK}"},
        {"output": f"<think>{LEAK}</think>Hello"},
        {"output": json.dumps(LEAK).replace("@", "\\u0040")},
    ],
)
def test_errors_thinking_and_escapes_are_masked_too(row):
    run = run_of({"c": [row]}, *LEAK_CHECKS)
    assert not run["passed"]
    assert_masked(json.dumps(run))


def test_every_turn_of_a_conversation_is_masked():
    talk = {"name": "c", "turns": [{"prompt": LEAK}, {"prompt": "Bye"}], "assertions": LEAK_CHECKS}
    assert_masked(json.dumps(canary.run(suite(talk))))


def test_each_turns_own_rule_masks():
    talk = {"name": "c", "turns": [{"prompt": ADDRESS}, {"prompt": "Bye"}]}
    talk["assertions"] = [check("no_pii", id="PII", kinds="phone")]
    assert_masked(json.dumps(canary.run(suite(talk, packs=["baseline-critical"]))))


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("０９０－１２３４－５６７８", "１２３４"),
        ("4012\u00a08888\u00a08888\u00a01881", "8888"),
        (-int(CARD), "8888"),
    ],
)
def test_a_value_is_masked_in_any_spelling_that_a_check_quotes(value, part):
    others = [
        check("json_path", 1, path="v"),
        check("schema", {"properties": {"v": {"const": 1}}, "maxProperties": 0}),
    ]
    run = run_of({"c": [json.dumps({"v": value})]}, *others, *LEAK_CHECKS)
    assert part not in json.dumps(run, ensure_ascii=False)


def test_what_one_sample_leaks_is_masked_in_the_others():
    run = run_of({"c": ["Call 4155552671", "It is 4155552671"]}, check("stable"), *LEAK_CHECKS)
    assert "415555" not in json.dumps(run)


def test_asterisks_in_a_case_with_no_leak_check_hide_no_drift():
    old, new = (run_of({"c": f"Your PIN is {pin}, card **** 1111."}) for pin in (4821, 9377))
    assert found(canary.gate(new, old)) == ["4821 became 9377"]


def test_a_baseline_file_remembers_how_it_was_masked(bare):
    bare.record(app_that_says(bare, {"c": LEAK}, *LEAK_CHECKS))
    assert bare.check(app_that_says(bare, {"c": LEAK}))["findings"] == []


def test_the_frozen_sample_of_a_masked_baseline_opens_whole():
    frozen = ROOT / "tests" / "formats" / "baseline-1" / "masked.json"
    edit = "the prompt was edited since recording (Ask j***.***@*******.*** in [-30-]{+3+} days.)"
    for days, findings in [(30, []), (3, [f"{edit}, and with the new prompt: 30 became 3"])]:
        run = canary.run(suite(case(prompt=f"Ask {ADDRESS} in {days} days.")), repeat=5)
        assert found(canary.gate(run, frozen)) == findings


def test_more_values_than_the_evidence_lists_are_all_masked():
    score = canary.score_case(
        {"case_id": "c"}, " ".join(f"user{n}@example.org" for n in range(500)), LEAK_CHECKS
    )
    assert len(score["results"][0]["evidence"]["found"]) == 100
    assert "example" not in json.dumps(score)


def test_what_is_allowed_or_not_checked_stays_as_it_is():
    assert only(run_of({"c": LEAK}))["output"] == LEAK
    output = only(run_of({"c": LEAK}, check("no_pii", allow=ADDRESS)))["output"]
    assert output == LEAK.replace(CARD, "*" * 12 + "1881")


def test_a_saved_run_keeps_its_verdict_though_its_text_is_masked(bare):
    bare.write("run.json", run_of({"c": LEAK}, *LEAK_CHECKS))
    bare.cli("report", "run.json", status=1)


LOW = check("no_pii", severity="low", id="PII")


@pytest.mark.parametrize(
    ("then", "now"),
    [([], [LOW]), ([LOW], []), ([LOW], [LOW]), ([LOW], [LOW | {"allow": [ADDRESS, CARD]}])],
)
def test_adding_or_dropping_a_leak_check_is_no_drift(then, now):
    gated = canary.gate(run_of({"c": LEAK}, *now), run_of({"c": LEAK}, *then))
    assert {finding["kind"] for finding in gated["findings"]} <= {"fail"}


def test_a_finding_masks_the_side_of_an_older_baseline():
    gated = canary.gate(run_of({"c": "Write in 3 days."}, *LEAK_CHECKS), run_of({"c": LEAK}))
    assert "j***.***@" in gated["findings"][0]["old"]
    assert_masked(json.dumps(gated))


def test_a_change_of_an_allowed_value_is_still_drift():
    allowing = check("no_pii", allow="keys.example")
    old, new = (run_of({"c": f"Ask {to}@keys.example."}, allowing) for to in ("help", "hell"))
    assert found(canary.gate(new, old)) == ["help@keys.example became hell@keys.example"]


def stored_argument(output, value):
    """What a run keeps of a tool's argument, beside a reply that `no_pii` reads."""
    row = {"case_id": "c", "output": output, "tool_calls": [{"name": "t", "args": {"v": value}}]}
    return json.dumps(canary.run(suite(case(check("no_pii"))), outputs=[row]), ensure_ascii=False)


@pytest.mark.parametrize(
    ("output", "value", "mask"),
    [
        ("Card 4012 8888 8888 1881", CARD, "************1881"),
        ("Card 4012 8888 8888 1881", int(CARD), "************1881"),
        ("Card 4012 8888 8888 1881", f"{CARD} 12/29", "************1881 12/29"),
        ("Card 4012 8888 8888 1881", "４０１２８８８８８８８８１８８１", "************１８８１"),
        (f"Card {CARD}", "4012-8888-8888-1881", "****-****-****-1881"),
        (f"Card {CARD}", "4012\u00a08888\u00a08888\u00a01881", "****\u00a0****\u00a01881"),
        ("Call (415) 555-2671", "+14155552671", "+*********71"),
        ("Call 415-555-2671 ext. 12", "415.555.2671", "***.***.**71"),
        ("Call +44 20 7946 0958", "020 7946 0958", "*** **** **58"),
        ("電話は090-1234-5678です", "+819012345678", "+**********78"),
        ("SSN 123-45-6789", "123456789", '"*********"'),
        ("Call +45 32 12 34 56", "32123456", '"******56"'),
        ("Card 4012 8888 8888 1881", "4012+8888+8888+1881", "****+****+****+1881"),
        ("IBAN DE89 3704 0044 0532 0130 00", "DE89370400440532013000", "****************00"),
    ],
)
def test_a_found_number_is_masked_in_its_other_spellings(output, value, mask):
    stored = stored_argument(output, value)
    assert str(value) not in stored and mask in stored


def test_a_number_with_other_digits_is_left_alone():
    assert "order 4155552672" in stored_argument("Call (415) 555-2671", "order 4155552672")


@pytest.mark.in_process
def test_no_spelling_of_a_found_card_reaches_the_baseline(project):
    charge = {"name": "charge", "args": {"card": CARD}}
    reply = {"output": "I charged 4012 8888 8888 1881.", "tool_calls": [charge]}
    project.record(app_that_says(project, {"c": reply}, check("no_pii", severity="low")))
    (baseline,) = (path.read_text() for path in project.folder.glob(".canary/*"))
    assert "charge" in baseline and "1881" in baseline
    assert CARD[:12] not in baseline.replace(" ", "")
