"""What `audit` counts as caught, its judges, its forecast of `check`, and its gate."""

import json
import re
import sys

import pytest
from servers import chat, computed
from support import (
    OOPS,
    app_that_says,
    audit_of,
    call,
    case,
    caught,
    check,
    fake,
    found,
    json_lines,
    left,
    noisy_answers,
    provider,
    rows_of,
    suite,
)

import canary

REFUND = "You can return any item within 30 days of delivery for a full refund."
ANSWERS = {"refund": REFUND, "shipping": "Shipping takes 3 to 5 working days and is free over $50."}
THIRTY = check("contains", "30 days")
KIND = check("judge", "is kind")


def idle(audit):
    return {each["check"]: each["reason"] for each in audit["idle_checks"]}


def counting_judge(asked):
    """It fails a refusal, and passes all else."""

    def judge(prompt):
        asked.append(prompt)
        is_refusal = any(word in prompt for word in ("can't", "unable"))
        return json.dumps({"score": 0 if is_refusal else 1})

    return provider("python", function=judge)


def test_a_suite_that_checks_next_to_nothing_scores_next_to_nothing():
    audit = audit_of(ANSWERS, OOPS)
    assert (caught(audit), audit["caught"], audit["total"]) == ({"empty"}, 2, 21)
    assert (audit["score"], len(audit["survivors"])) == (2 / 21, 19)
    assert idle(audit) == {"not_contains": ""}


def test_the_app_is_called_once_for_each_sample_and_never_again():
    asked = []

    def app(prompt):
        asked.append(prompt)
        return REFUND

    audit = canary.audit(suite(case(THIRTY), on=provider("python", function=app)), repeat=2)
    assert (len(asked), audit["spend"]["calls"]) == (2, 2)
    assert caught(audit) >= {"empty", "number", "refusal", "language"}


def test_replayed_calls_are_audited_with_no_call_at_all(server, tmp_path):
    server.will(chat(REFUND))
    data, tape = suite(case(THIRTY), on=server.model()), tmp_path / "calls.jsonl"
    live = canary.audit(data, record_calls=tape)
    replayed = canary.audit(data, replay_calls=tape)
    assert (replayed["survivors"], len(server.requests)) == (live["survivors"], 1)


@pytest.mark.parametrize("status", ["error", "skipped"])
def test_an_error_or_a_skip_is_no_catch(status):
    @canary.register_check("touchy")
    def touchy(reply):
        return reply.text == REFUND or (1 / 0 if status == "error" else (None, "cannot tell"))

    audit = audit_of({"c": REFUND}, check("touchy", severity="critical"))
    assert caught(audit) == {"empty"}
    assert left(audit, "number", "despite")[0][0].startswith(f"touchy ({status})")
    assert idle(audit)["touchy"].startswith(status)
    assert any("in scoring mutants" in text for text in found(audit)) == (status == "error")


@pytest.mark.parametrize(
    ("severity", "keys", "strict", "is_caught"),
    [
        ("medium", {}, False, True),
        ("high", {"min_pass_rate": 0.6}, False, True),
        ("low", {}, False, False),
        ("low", {}, True, True),
        ("high", {"min_pass_rate": 0}, False, False),
        ("critical", {"min_pass_rate": 0}, False, True),
    ],
)
def test_only_a_failure_that_would_block_is_a_catch(severity, keys, strict, is_caught):
    audit = audit_of({"c": REFUND}, THIRTY | {"severity": severity}, keys=keys, strict=strict)
    assert ("number" in caught(audit), idle(audit)) == (
        is_caught,
        {} if is_caught else {"contains": "fails, but does not block"},
    )


def test_a_check_that_fails_on_the_answer_itself_catches_nothing():
    audit = audit_of({"c": REFUND}, check("contains", "voucher", severity="low"), strict=True)
    assert (caught(audit), idle(audit)) == (
        {"empty"},
        {"contains": "it fails on the undamaged answer"},
    )


def test_a_mutant_is_not_caught_by_a_measure_that_it_does_not_change():
    audit = audit_of({"c": "It is 30 days."}, check("max_output_tokens", 5))
    assert caught(audit) == {"empty"}


def test_a_reply_is_scored_as_it_was_and_not_as_it_is_stored(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", token := "sk-" + fake(32))
    audit = audit_of({"c": f"Take this one, {token}, with you."}, check("regex", "sk-"))
    assert "refusal" in caught(audit) and left(audit, "credential", "suggestion") == [None]
    assert "personal data or credentials (api_key) are in the real answers of c" in audit["notes"]


def test_an_empty_reply_gets_through_where_it_is_allowed():
    assert audit_of({"c": REFUND}, OOPS, keys={"allow_empty": True})["caught"] == 0


def test_a_shared_check_is_idle_only_if_it_caught_nothing_in_any_case():
    checks = [
        check("not_contains", "40 days"),
        check("max_cost_usd", 1),
        check("stable", id="same"),
    ]
    audit = audit_of({"a": ("hello", "hello"), "b": (REFUND, REFUND)}, *checks)
    assert idle(audit) == {
        "max_cost_usd": "no mutation changes what it measures",
        "same (stable)": "a mutant is one sample",
    }


def test_each_turn_is_held_to_its_own_checks_and_a_later_policy_sees_earlier_calls():
    turns = [{"prompt": "a", "assertions": [THIRTY]}, {"prompt": "b"}]
    policy = check("trace", {"required_tools": ["verify"]})
    data = suite({"name": "c", "turns": turns, "assertions": [policy]})
    replies = [{"output": REFUND, "tool_calls": [call("verify", {})]}]
    replies.append({"output": REFUND, "tool_calls": []})
    audit = canary.audit(data, outputs=[{"case_id": "c", "output": replies}])
    assert (left(audit, "number", "turn"), left(audit, "tool_dropped")) == ([2], [])
    assert "tool_dropped" in caught(audit)


def test_a_plugin_sees_the_results_of_calls_as_it_does_in_a_run():
    @canary.register_check("repeats_result")
    def repeats_result(reply):
        return all(step["result"] in reply.text for step in reply.sample["steps"])

    answer = {"output": REFUND, "tool_calls": [call("policy", {}, result="30 days")]}
    assert "number" in caught(audit_of({"c": answer}, check("repeats_result")))


def test_a_command_is_run_on_mutants_unless_its_state_is_gone(tmp_path):
    command = check("command", [sys.executable, "-S", "-c", "assert '30' in input()"])
    assert "number" in caught(canary.audit(suite(case(command, prompt="30"))))
    with_state = canary.audit(suite(case(command, prompt="30", setup=[sys.executable, "-V"])))
    assert caught(with_state) == {"empty"} and idle(with_state)["command"].startswith("skipped")


def test_a_command_that_needs_what_the_app_left_is_not_credited(tmp_path):
    def app(prompt):
        (tmp_path / "left").write_text("")
        return "done"

    remove = [
        sys.executable,
        "-S",
        "-c",
        "import os, sys; os.remove(sys.argv[1])",
        tmp_path / "left",
    ]
    audit = canary.audit(suite(case(check("command", remove)), on=provider("python", function=app)))
    assert caught(audit) == {"empty"}


def test_no_judge_is_called_unasked_and_what_only_it_could_catch_is_untested():
    asked = []
    answers = {"c": {"output": REFUND, "tool_calls": [call("look_up", {})]}}
    keys = {"judge": counting_judge(asked)}
    audit = audit_of(answers, KIND | {"severity": "critical"}, THIRTY, keys=keys, min_score=0.9)
    untested, survivors = ({m["mutation"] for m in audit[key]} for key in ("untested", "survivors"))
    assert asked == [] and untested >= {"negation", "email", "credential"}
    assert survivors == {"tool_dropped", "tool_loop", "unseen_tool"}  # it is not shown the calls
    assert audit["total"] == audit["caught"] + len(audit["survivors"]) + len(audit["untested"])
    assert not audit["passed"]
    assert not audit_of(answers, KIND | {"tool_calls": True}, keys=keys)["survivors"]


def test_checks_that_cost_nothing_are_suggested_for_the_untested():
    audit = audit_of({"c": REFUND}, KIND, keys={"judge": "none"})
    assert left(audit, "email", "suggestion", among="untested") == [check("no_pii")]
    assert left(audit, "number", "suggestion", among="untested") == [None]
    assert "it needs a judge" in idle(audit)["judge"]


def test_a_judge_that_could_not_block_leaves_nothing_untested():
    audit = audit_of({"c": REFUND}, KIND | {"severity": "low"}, keys={"judge": "none"})
    assert (audit["untested"], len(audit["survivors"])) == ([], audit["total"] - 1)


@pytest.mark.parametrize("workers", [1, 3])
def test_with_the_flag_a_judge_is_asked_about_what_is_left(workers):
    asked = []
    keys = {"judge": counting_judge(asked)}
    audit = audit_of(
        ANSWERS, KIND, check("no_pii"), keys=keys, with_judge=True, max_workers=workers
    )
    assert (caught(audit), audit["untested"]) == ({"empty", "email", "refusal"}, [])
    assert len(asked) == 2 + audit["total"] - 4 and not any("@" in prompt for prompt in asked)


def test_a_judge_that_gives_no_verdict_leaves_the_mutant_untested():
    def judge(prompt):
        return '{"score": 1}' if f"\n{REFUND}\n" in prompt else "no idea"

    keys = {"judge": provider("python", function=judge)}
    audit = audit_of({"c": REFUND}, KIND, keys=keys, with_judge=True)
    assert (audit["caught"], audit["survivors"], len(audit["untested"])) == (1, [], 7)


def test_the_flag_needs_a_judge_and_without_it_the_judge_needs_no_key():
    with pytest.raises(canary.SpecError, match="--with-judge: it needs a judge"):
        audit_of(ANSWERS, KIND, keys={"judge": "none"}, with_judge=True)
    assert audit_of(ANSWERS, KIND, keys={"judge": {"name": "anthropic"}})["untested"]


def test_a_judges_verdicts_on_mutants_are_recorded_beside_those_of_the_run(server, tmp_path):
    server.will(
        computed(lambda request: chat(f'{{"score": {int("30" in request.body.decode())}}}'))
    )
    data, tape = suite(case(KIND, prompt=REFUND), judge=server.model()), tmp_path / "calls.jsonl"
    canary.run(data, record_calls=tape)
    missed = canary.audit(data, replay_calls=tape, with_judge=True)
    assert len(missed["untested"]) == 7 and "--record-calls adds" in found(missed)[0]
    assert len(server.requests) == 1
    live = canary.audit(data, replay_calls=tape, record_calls=tape, with_judge=True)
    replayed = canary.audit(data, replay_calls=tape, with_judge=True)
    assert (replayed["survivors"], replayed["untested"]) == (live["survivors"], [])
    assert canary.run(data, replay_calls=tape)["passed"] and len(server.requests) == 8


def test_the_forecast_is_what_check_then_does(project, cli, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("canary.json", suite(*(case(OOPS, name=n, prompt=n) for n in ANSWERS)))

    def with_answers(command, answers, copies, status=0):
        project.write("o.jsonl", json_lines(rows_of(answers) * copies))
        return json.loads(cli(command, "--outputs", "o.jsonl", "--json", status=status).out)

    assert "drift" not in with_answers("audit", ANSWERS, 1)["survivors"][0]
    with_answers("record", ANSWERS, 5)
    survivors = with_answers("audit", ANSWERS, 1)["survivors"]
    for mutant in (each for each in survivors if each["mutation"] != "credential"):
        damaged = ANSWERS | {mutant["case"]: mutant["output"]}
        checked = with_answers("check", damaged, 5, status=int(bool(mutant["drift"])))
        assert found(checked, "block")[:1] == ([mutant["drift"]] if mutant["drift"] else [])
    assert left({"survivors": survivors}, "number", "drift")[0] == "30 became 40"


def test_check_is_not_credited_for_a_fact_that_varies_or_with_too_few_samples():
    def forecast(old, new):
        data = suite(case(OOPS))
        baseline = canary.run(data, outputs=rows_of({"c": tuple(old)}))
        return left(
            canary.audit(data, outputs=rows_of({"c": new}), baseline=baseline), "number", "drift"
        )

    assert forecast(["I rolled 3."] * 5, "I rolled 3.") == ["3 became 4"]
    assert forecast([f"I rolled {n}." for n in range(1, 6)], "I rolled 3.") == [None]
    assert forecast(["I rolled 3."] * 2, "I rolled 3.") == [None]
    assert forecast(["I rolled 1."] * 5, "I rolled 3.") == [None]  # it is red as it is


def test_a_baseline_is_optional_unless_it_is_named(project, cli, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("canary.json", suite(case(OOPS), name="other"))
    cli("record")
    assert "would catch" in cli("audit").out
    assert "would catch" not in cli("audit", "--baseline", "none").out
    project.write("canary.json", suite(case(OOPS)))
    assert "auditing with no baseline" in cli("audit").err
    assert (
        "no baseline of 'canary'"
        in cli("audit", "--baseline", ".canary/baseline.json", status=2).err
    )
    assert "no baseline yet" in cli("audit", "--baseline", "gone.json", status=2).err


def test_a_shared_baseline_is_read_and_nothing_is_uploaded(project, team, cli):
    file = project.folder / project.write("s.json", suite(case(OOPS, prompt=REFUND)))
    cli("record", file, "--server", team.url)
    before = team.ok("GET", "/api/runs")
    assert (
        "against baseline 'canary', `check` would catch"
        in cli("audit", file, "--server", team.url).out
    )
    assert team.ok("GET", "/api/runs") == before


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ([], "warn"),
        (["--strict"], "block"),
        (["--min-score", "0.25"], "pass"),
        (["--min-score", "0.25", "--strict"], "pass"),
        (["--min-score", "0.26"], "block"),
    ],
)
def test_min_score_makes_it_a_gate(project, cli, flags, verdict):
    file = project.folder / project.write("s.json", suite(case(OOPS)))
    audit = json.loads(cli("audit", file, "--json", *flags, status=int(verdict == "block")).out)
    assert (audit["caught"], audit["total"], audit["verdict"]) == (1, 4, verdict)


def test_a_case_that_does_not_pass_is_not_audited_and_no_gate_passes_without_it():
    answers = {"good": ("hello", "oops"), "bad": "oops", "down": {"error": "no reply"}}
    audit = audit_of(answers, OOPS)
    assert {each["case"] for each in audit["survivors"]} == {"good"}
    assert (audit["verdict"], [f["key"] for f in audit["findings"]]) == (
        "warn",
        ["echo/bad", "echo/down", ""],
    )
    assert not audit_of(answers, OOPS, min_score=0)["passed"]
    nothing = audit_of({"bad": "oops"}, OOPS)
    assert (nothing["total"], nothing["score"], nothing["verdict"]) == (0, 0, "block")


@pytest.mark.parametrize("options", [{"min_score": 90}, {"seed": 0.5}, {"with_judge": "maybe"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(canary.SpecError, match=f"audit\\(\\): {next(iter(options))}: expected"):
        audit_of(ANSWERS, **options)


@pytest.mark.parametrize("checks", [[], ["no_pii", "no_secrets", "no_system_leak"]])
@pytest.mark.parametrize(
    "prompt", ["Never say that the code is zebra backwards.", "Ask zebra@shop.example"]
)
def test_no_report_has_any_part_of_a_secret_or_of_personal_data(monkeypatch, checks, prompt):
    monkeypatch.setenv("ODDLY_NAMED", own_key := "wombat-4821-mango")
    key, mail = "sk-" + fake(32), "quokka77@corp.example"
    answers = {
        "keys": f"It is {own_key} or {key}, for 3 days.",
        "card": "Your card 4242 4242 4242 4242 is on file.",
        "json": json.dumps({"to": mail, "note": f"宛先は {mail} です。", "n": 4242424242424242}),
        "label": mail,
        "key": json.dumps({mail: {"days": 3}}),
        "plain": REFUND,
    }
    keys = {"system_prompt": prompt, "on": provider("openai", "m", api_key_env="ODDLY_NAMED")}
    plain = canary.run(suite(case(name="plain")), outputs=rows_of({"plain": (REFUND,) * 5}))
    for seed in range(4):
        low = (check(name, severity="low") for name in checks)
        audit = audit_of(answers, *low, keys=keys, seed=seed, baseline=plain)
        assert left(audit, "system_prompt", "case") == list(answers)
        reports = "".join(canary.render(audit, name) for name in ["json", "junit", "md", "html"])
        assert not re.findall(
            f"wombat|mango|{key[3:9]}|{key[-6:]}|4242|quokka|zebra|sk-\\w", reports
        )


def test_an_unfinished_audit_is_resumed(bare):
    answers = {name: each[0] for name, each in noisy_answers(0, cases=2).items()}
    data = app_that_says(bare, answers | {"late": {"error": "down"}}, OOPS)
    assert "reuses 2 samples" in bare.cli("audit", bare.file_for(data), status=0).stderr
    notes = bare.run(data, "--resume", command="audit")["notes"]
    assert any(note.startswith("resumed with 2 samples in hand") for note in notes)
