"""How results, repeats and conversations become a verdict."""

import threading

import pytest
from support import call, case, check, only, outputs, provider, statuses, suite

import canary

FAILS, SKIPS = check("contains", "absent"), check("max_cost_usd", 1)
ERRS = check("judge", "kind")


def run_on(replies, *checks, strict=False, **keys):
    rows = [{"case_id": "c", **(r if isinstance(r, dict) else {"output": r})} for r in replies]
    data = suite(case(*checks, **keys), judge=provider("fixture", default="?"))
    return canary.run(data, outputs=rows, strict=strict)


@pytest.mark.parametrize(
    ("assertion", "verdicts"),
    [
        (check("contains", "a"), "pass pass pass pass"),
        (FAILS, "block block block warn"),
        (SKIPS, "block warn warn warn"),
        (ERRS, "block block block block"),
    ],
)
def test_severity(assertion, verdicts):
    for severity, verdict in zip(
        ["critical", "high", "medium", "low"], verdicts.split(), strict=True
    ):
        graded = assertion | {"severity": severity}
        run = run_on(["a"], graded)
        assert run["verdict"] == only(run)["verdict"] == verdict
        assert run["passed"] == only(run)["passed"] == (verdict != "block")
        assert run_on(["a"], graded, strict=True)["ok"] == (verdict == "pass")


def test_findings_come_gravest_first():
    checks = [
        FAILS | {"severity": name, "id": name} for name in ("low", "medium", "high", "critical")
    ]
    labels = [finding["message"].split()[0] for finding in run_on(["a"], *checks)["findings"]]
    assert labels == ["critical", "high", "medium", "low"]


def test_a_case_with_no_checks_warns_and_strict_blocks_it(bare):
    assert bare.run(suite(case()))["findings"][0]["kind"] == "unchecked"
    assert bare.run(suite(case()), "--strict")["verdict"] == "block"


@pytest.mark.parametrize("blank", ["", " \n", "<think>never finished"])
def test_an_empty_reply_fails_a_case_that_has_checks(blank):
    harmless = check("not_contains", "oops")
    assert only(run_on([blank], harmless))["assertions"][0]["type"] == "not_empty"
    assert run_on([blank], harmless)["verdict"] == "block"
    assert run_on([blank], harmless, allow_empty=True)["verdict"] == "pass"
    assert run_on([{"output": blank, "tool_calls": ["look_up"]}], harmless)["verdict"] == "pass"
    assert run_on([blank])["verdict"] == "warn"


def test_a_provider_can_allow_empty_replies():
    silent = provider("fixture", default="", allow_empty=True)
    assert canary.run(suite(case(check("not_contains", "a")), on=silent))["verdict"] == "pass"


@pytest.mark.parametrize(("least", "verdict"), [(0.8, "pass"), (0.81, "block"), (None, "block")])
def test_pass_rate(least, verdict):
    run = run_on("aabaa", check("contains", "a"), min_pass_rate=least)
    assert (only(run)["pass_rate"], run["verdict"], only(run)["output"]) == (0.8, verdict, "b")


def test_a_pass_rate_forgives_no_error_and_no_critical_failure():
    wants_a = check("contains", "a")
    assert not run_on([*"aaaa", {"error": "down"}], wants_a, min_pass_rate=0.5)["passed"]
    assert not run_on("aaaab", wants_a | {"severity": "critical"}, min_pass_rate=0.5)["passed"]


def test_errors_stay_in_the_count():
    run = run_on([*"aa", *[{"error": "timed out"}] * 3], check("contains", "a"), min_pass_rate=0.9)
    assert only(run)["pass_rate"] == 0.4
    assert run["findings"][0]["message"] == "error: timed out (in 3 of 5 samples)"
    assert "2 of 5 samples passed, 3 errors" in canary.render(run, "console")


def test_every_repeat_is_a_call_of_its_own():
    counter = iter(range(100))
    bot = provider("python", function=lambda prompt: str(next(counter)))
    run = canary.run(suite(case(repeat=2), on=bot), repeat=3)
    assert [sample["output"] for sample in only(run)["samples"]] == ["0", "1", "2"]


def test_workers_run_at_once_and_results_keep_their_order():
    everyone = threading.Barrier(4, timeout=30)

    def meet(prompt):
        everyone.wait()
        return prompt

    cases = case(prompt="{n}", matrix={"n": list(range(12))})
    run = canary.run(suite(cases, on=provider("python", function=meet)), max_workers=4)
    assert outputs(run) == [str(n) for n in range(12)]


def talk(*prompts, **keys):
    return {"name": "talk", "turns": [{"prompt": prompt} for prompt in prompts], **keys}


def test_a_conversation_sends_its_history_and_sums_its_costs():
    seen = []

    def bot(messages, session_id):
        seen.append((messages, session_id))
        return {"output": f"<think>hm</think>reply {len(messages)}", "cost_usd": 0.1}

    run = canary.run(suite(talk("a", "b", "c"), on=provider("python", function=bot)), repeat=2)
    assert [message["content"] for message in seen[2][0]] == ["a", "reply 1", "b", "reply 3", "c"]
    assert len(seen[3][0]) == 1
    assert seen[0][1] == seen[2][1] != seen[3][1]
    assert only(run)["samples"][0]["cost_usd"] == 0.3


def test_which_checks_see_which_turn():
    conversation = talk("secret", "last", assertions=[check("equals", "last")])
    conversation["turns"][0]["assertions"] = [check("equals", "secret")]
    run = canary.run(suite(conversation, assertions=[check("not_contains", "secret")]))
    assert statuses(run) == ["fail", "pass", "pass", "pass"]
    assert [result["turn"] for result in only(run)["assertions"]] == [1, 1, 2, 2]
    assert run["findings"][0]["message"] == "turn 1, not_contains: the reply has 'secret'"


def test_an_error_ends_a_conversation():
    bot = provider("python", function=lambda prompt, messages: str(1 // int(prompt)))
    result = only(canary.run(suite(talk("1", "0", "1"), on=bot)))
    assert result["error"].startswith("turn 2: ZeroDivisionError")
    assert len(result["samples"][0]["turns"]) == 2


def test_an_app_that_gets_no_history_is_warned_of():
    forgetful = provider("python", function=str.upper)
    assert "no earlier turn" in canary.run(suite(talk("a", "b"), on=forgetful))["warnings"][0]


def test_gate_decides_from_the_samples_alone():
    run = run_on(["a"], FAILS)
    expected = {key: run[key] for key in ("verdict", "passed", "findings")}
    assert canary.gate(run | {"verdict": "pass", "passed": True, "findings": []}) == expected
    with pytest.raises(canary.SpecError, match="nothing was checked"):
        canary.gate(run | {"results": []})


def test_a_run_says_which_command_made_it_and_an_older_one_is_read_alike(project, team):
    data = suite(case(check("contains", "absent")))
    runs = [project.run(data, command=command) for command in ("run", "record", "check")]
    runs.append(canary.check_trace([call("search")], {"max_steps": 5}))
    assert [run["command"] for run in runs] == ["run", "record", "check", "trace"]
    for run, kind in zip(runs, ["suite", "record", "baseline", "trace"], strict=True):
        older = {key: value for key, value in run.items() if key != "command"}
        assert canary.gate(older) == canary.gate(run)
        assert canary.render(older, "console") == canary.render(run, "console")
        assert team.ok("POST", "/api/runs/upload", older)["kind"] == kind
    with pytest.raises(canary.SpecError, match="unknown command 'dance'"):
        canary.gate(runs[0] | {"command": "dance"})
