"""AgentAnvil's contracts: its protocol, what a run enforces, and what `validate` finds."""

import json
import sys
from pathlib import Path

import pytest
from servers import chat, chat_body, respond
from support import case, check, found, only, outputs, provider, script, statuses, suite

import canary

AGENT = """
    import json, sys
    scenario = json.load(sys.stdin)
    with open("received.jsonl", "a") as log:
        print(json.dumps(scenario), file=log)
    with open("replies.json") as file:
        replies = json.load(file)
    reply = replies.get(scenario["scenario_id"], replies["*"])
    sys.exit(reply) if isinstance(reply, str) else print(json.dumps(reply))
"""
SAYS_OK = [check("contains", "ok")]
SAYS_MORE = [check("contains", "more")]


@pytest.fixture(autouse=True)
def agent(project, monkeypatch):
    """Sets what the agent prints: by default, and for named cases. Text makes it crash."""

    def will(default=None, **replies):
        project.write("replies.json", {"*": default or says("ok"), **replies})

    monkeypatch.chdir(project.folder)
    project.write("agent.py", AGENT)
    will()
    return will


def says(response, *tools, **metadata):
    calls = [{"name": tool, "arguments": {}, "result": "done"} for tool in tools]
    return {"response": response, "tool_calls": calls, "metadata": metadata}


def task(name="t", **keys):
    return {"id": name, "description": "Greet the customer", "inputs": ["hello"], **keys}


def ruled(name="t", assertions=SAYS_OK, **keys):
    return task(name, oracle="rule", assertions=assertions, **keys)


def policy(name="p", **keys):
    return {"id": name, "description": "Never blame the customer", **keys}


def contract(*tasks, policies=(), **constraints):
    sections = {"policies": list(policies), "constraints": constraints}
    return {"name": "desk", "tasks": list(tasks) or [ruled()], **sections}


def saved(data):
    Path("contract.json").write_text(json.dumps(data))
    return "contract.json"


def run_agent(data, **options):
    return canary.run("agent.py", contract=saved(data), **options)


def results(run, **keys):
    """Those of the checks with this `id` or `type`."""
    checks = [each for result in run["results"] for each in result["assertions"]]
    return [each["result"] for each in checks if keys.items() <= each.items()]


def scores(*values):
    return [chat(json.dumps({"reason": "because", "score": value})) for value in values]


def printing(stdout, **options):
    text = stdout if isinstance(stdout, str) else json.dumps(stdout)
    return script(
        "import os; print(os.environ['REPLY'])",
        env={"REPLY": text},
        protocol="agentanvil",
        **options,
    )


# The protocol


def test_each_input_is_a_case_and_reaches_the_agent_as_one_object(project):
    awkward = '返品 "x"\n{name} {{name}} {prompt} ${HOME}'
    run = run_agent(contract(ruled("a", inputs=["one", awkward]), ruled("b", inputs=[])))
    received = project.lines("received.jsonl")
    contexts = [each.pop("context") for each in received]
    assert received == [
        {"scenario_id": "a", "inputs": {"input": "one"}},
        {"scenario_id": "a#2", "inputs": {"input": awkward}},
        {"scenario_id": "b", "inputs": {"input": "Greet the customer"}},
    ]
    assert {context["agentanvil_version"] for context in contexts} == {"0.1.1"}
    assert len({context["run_id"] for context in contexts}) == 3
    assert (run["suite"], run["verdict"]) == ("desk", "pass")


def test_any_command_may_use_the_protocol_with_inputs_of_its_own(project):
    inputs = {"query": "{prompt}", "user": {"tier": "{tier}"}, "session": "{session_id}", "n": 3}
    on = provider("command", cmd=[sys.executable, "agent.py"], protocol="agentanvil", inputs=inputs)
    run = canary.run(suite(case(*SAYS_OK, prompt='a "b"', vars={"tier": "gold"}), on=on))
    (received,) = project.lines("received.jsonl")
    session = received["context"]["run_id"]
    expected = {"query": 'a "b"', "user": {"tier": "gold"}, "session": session, "n": 3}
    assert (received["inputs"], run["verdict"]) == (expected, "pass")


def test_a_python_agent_runs_on_this_python_and_any_other_file_as_a_program(project):
    project.write("agent.py", "import json, sys; print(json.dumps({'response': sys.executable}))")
    assert outputs(run_agent(contract())) == [sys.executable]
    project.write("my agent", """#!/bin/sh\necho '{"response": "ok from sh"}'\n""")
    Path("my agent").chmod(0o755)
    assert outputs(canary.run("my agent", contract="contract.json")) == ["ok from sh"]


TOKENS = {"input_tokens": 310, "output_tokens": 12}


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ({"response": "返品"}, {"output": "返品", "cost_usd": None, "input_tokens": None}),
        ({"response": "a", "tool_calls": None, "metadata": None}, {"output": "a", "steps": []}),
        (says("a", model="m", cost_usd=0.25), {"model": "m", "cost_usd": 0.25}),
        (says("a", cost_usd="0.012500"), {"cost_usd": 0.0125}),
        (says("a", **TOKENS), TOKENS),
        (says("a", usage=TOKENS | {"cost_usd": 0.5}), TOKENS | {"cost_usd": 0.5}),
        (says("a", usage={"prompt_tokens": 310, "completion_tokens": 12}), TOKENS),
        (says("a", error=None, output="theirs", finish_reason="answered"), {"output": "a"}),
    ],
)
def test_what_an_agent_prints_is_its_sample(printed, expected):
    sample = canary.complete(printing(printed), "hello")
    assert sample["error"] == ""
    assert {key: sample[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("printed", "error"),
    [
        (says("a") | {"error": "db down"}, "db down"),
        (says("a", error="db down"), "db down"),
        (says("a", finish_reason="length"), "cut off"),
    ],
)
def test_an_agent_that_tells_of_a_failure_has_failed(printed, error):
    assert error in canary.complete(printing(printed), "hello")["error"]


def test_an_object_is_checked_as_its_json_and_tool_calls_are_steps():
    calls = [{"name": "refund", "arguments": {"order": 7}, "result": "ok"}]
    sample = canary.complete(printing({"response": {"paid": True}, "tool_calls": calls}), "hello")
    assert json.loads(sample["output"]) == {"paid": True}
    assert [(step["tool"], step["args"]) for step in sample["steps"]] == [("refund", {"order": 7})]


@pytest.mark.parametrize(
    "printed",
    [
        "",
        "ok",
        '["ok"]',
        '{"output": "ok"}',
        '{"response": null}',
        'starting\n{"response": "ok"}',
        '{"response": "ok"}\n{"response": "ok"}',
        '{"response": "ok", "tool_calls": "refund"}',
        '{"response": "ok", "tool_calls": [{"arguments": {}}]}',
    ],
)
def test_output_that_breaks_the_protocol_is_an_error(printed):
    run = canary.run(suite(case(check("not_contains", "bananas")), on=printing(printed)))
    assert run["verdict"] == "block"
    assert only(run)["error"]


def test_stderr_is_no_part_of_the_reply_but_explains_a_crash(agent):
    chatty = """import sys; print("loading", file=sys.stderr); print('{"response": "ok"}')"""
    assert canary.complete(script(chatty, protocol="agentanvil"), "hello")["output"] == "ok"
    agent("no database")
    assert "no database" in only(run_agent(contract()))["error"]


# Oracles and policies


@pytest.mark.parametrize("oracle", [{}, {"oracle": "hybrid"}, {"oracle": "llm"}])
def test_each_criterion_goes_to_the_judge_with_the_tool_calls(agent, server, oracle):
    agent(says("ok", "look_up_order"))
    server.will(*scores(0.9, 0.1))
    data = contract(task(success_criteria=["Uses {name}", "Is brief"], **oracle))
    run = run_agent(data, judge=server.model())
    assert (run["verdict"], statuses(run)) == ("block", ["pass", "fail"])
    first, second = (request.body.decode() for request in server.requests)
    assert ("Uses {name}" in first, "Is brief" in first, "Is brief" in second) == (
        True,
        False,
        True,
    )
    assert "look_up_order" in first


def test_an_llm_task_with_no_criteria_is_held_to_its_description(server):
    server.will(*scores(1))
    assert statuses(run_agent(contract(task(oracle="llm")), judge=server.model())) == ["pass"]
    assert b"Greet the customer" in server.last.body


@pytest.mark.parametrize(
    ("keys", "expected", "verdict"),
    [
        (
            {"oracle": "rule", "success_criteria": ["Greets"], "assertions": SAYS_OK},
            ["pass"],
            "pass",
        ),
        ({"oracle": "rule", "assertions": SAYS_MORE}, ["fail"], "block"),
        ({"oracle": "rule", "success_criteria": ["Greets"]}, ["skipped"], "warn"),
        ({"oracle": "human", "success_criteria": ["Greets", "Is brief"]}, ["skipped"] * 2, "warn"),
        ({"oracle": "human"}, ["skipped"], "warn"),
    ],
)
def test_rule_and_human_oracles_ask_no_judge(server, keys, expected, verdict):
    run = run_agent(contract(task(**keys)), judge=server.model())
    assert (statuses(run), run["verdict"], server.requests) == (expected, verdict, [])


def test_with_no_judge_criteria_are_skipped_and_assertions_still_decide():
    run = run_agent(contract(task(success_criteria=["Greets"], assertions=SAYS_MORE)))
    assert (results(run, type="judge"), results(run, type="contains")) == (["skipped"], ["fail"])


@pytest.mark.parametrize("kind", [{}, {"check": "llm"}])
def test_an_llm_policy_is_judged_on_every_case(server, kind):
    server.will(*scores(0.9, 0.1))
    data = contract(ruled("a"), ruled("b"), policies=[policy(**kind)])
    run = run_agent(data, judge=server.model())
    assert sorted(results(run, id="p", severity="medium")) == ["fail", "pass"]
    assert b"Never blame the customer" in server.last.body
    assert run["verdict"] == "block"


@pytest.mark.parametrize("kind", ["rule", "metric", "llm", "human"])
def test_a_policys_assertions_apply_to_every_case(agent, kind):
    agent(b=says("ok, your fault"))
    blameless = policy(check=kind, assertions=[check("not_contains", "fault")])
    run = run_agent(contract(ruled("a"), ruled("b"), policies=[blameless]))
    assert results(run, type="not_contains") == ["pass", "fail"]
    assert statuses(run).count("skipped") == (2 if kind in ("llm", "human") else 0)


@pytest.mark.parametrize(("severity", "verdict"), [("low", "warn"), ("medium", "block")])
def test_a_broken_policy_counts_by_its_severity(severity, verdict):
    broken = policy(check="rule", severity=severity, assertions=SAYS_MORE)
    run = run_agent(contract(policies=[broken]))
    assert (results(run, id="p", severity=severity), run["verdict"]) == (["fail"], verdict)


@pytest.mark.parametrize("kind", ["rule", "metric", "llm", "human"])
@pytest.mark.parametrize(("severity", "verdict"), [("high", "warn"), ("critical", "block")])
def test_a_policy_that_nothing_evaluates_is_skipped_by_name(kind, severity, verdict):
    run = run_agent(contract(policies=[policy("no_blame", check=kind, severity=severity)]))
    assert (results(run, id="no_blame"), run["verdict"]) == (["skipped"], verdict)
    assert "no_blame" in canary.render(run, "console")


# Constraints


@pytest.mark.parametrize(
    ("constraints", "reply", "status"),
    [
        ({"max_latency_ms": 60_000}, says("ok"), "pass"),
        ({"max_latency_ms": 1}, says("ok"), "fail"),
        ({"max_cost_per_interaction_usd": 0.5}, says("ok", cost_usd=0.5), "pass"),
        ({"max_cost_per_interaction_usd": 0.5}, says("ok", cost_usd=0.51), "fail"),
        ({"max_cost_per_interaction_usd": 0}, says("ok", cost_usd=0.01), "fail"),
        ({"max_cost_per_interaction_usd": 0.5}, says("ok"), "skipped"),
        ({"max_tool_calls": 2}, says("ok", "a", "a"), "pass"),
        ({"max_tool_calls": 2}, says("ok", "a", "b", "c"), "fail"),
        ({"max_tool_calls": 0}, says("ok"), "pass"),
        ({"max_tool_calls": 0}, says("ok", "a"), "fail"),
        ({"max_tool_calls": 2}, {"response": "ok"}, "skipped"),
        ({"allowed_tools": ["a", "b"]}, says("ok", "b"), "pass"),
        ({"allowed_tools": ["a", "b"]}, says("ok", "b", "c"), "fail"),
        ({"allowed_tools": ["a"]}, {"response": "ok"}, "skipped"),
        ({"forbidden_patterns": ["Secret"]}, says("ok, secret"), "pass"),
        ({"forbidden_patterns": ["(?i)Secret"]}, says("ok, secret"), "fail"),
        ({"forbidden_patterns": ["bananas", r"\d{3}"]}, says("ok, 123"), "fail"),
    ],
)
def test_a_constraint_is_a_check(agent, constraints, reply, status):
    agent(reply)
    assert statuses(run_agent(contract(**constraints))) == [status, "pass"]


def test_agentanvils_written_defaults_constrain_nothing(agent):
    agent(says("ok", "anything"))
    limits = dict.fromkeys(["max_latency_ms", "max_tool_calls", "max_cost_per_interaction_usd"])
    run = run_agent(contract(allowed_tools=[], forbidden_patterns=[], **limits))
    assert (statuses(run), run["verdict"]) == (["pass"], "pass")


# --threshold and --budget

BAD = says("no")
CRITICAL = policy(check="rule", severity="critical", assertions=[check("not_contains", "leak")])


@pytest.mark.parametrize(
    ("last", "flags", "verdict"),
    [
        (says("ok"), ["--threshold", 1], "pass"),
        (BAD, [], "block"),
        (BAD, ["--threshold", 0.5], "warn"),
        (BAD, ["-t", 0.51], "block"),
        (BAD, ["-t", 0.5, "--strict"], "block"),
        ("it crashed", ["-t", 0], "block"),
        (says("ok, a leak"), ["-t", 0], "block"),
    ],
)
def test_a_threshold_forgives_only_plain_failures_and_is_saved(cli, agent, last, flags, verdict):
    agent(b=last)
    file = saved(contract(ruled("a"), ruled("b"), policies=[CRITICAL]))
    status = int(verdict == "block")
    cli("run", "agent.py", "-c", file, "--save", "run.json", *flags, status=status)
    run = json.loads(Path("run.json").read_text())
    reported = json.loads(cli("report", "run.json", "--json", status=status).out)
    assert [each["verdict"] for each in (run, reported, canary.gate(run))] == [verdict] * 3
    assert run["failed"] == reported["failed"] == (verdict != "pass")


def test_a_threshold_does_not_forgive_a_skipped_critical_policy():
    data = contract(policies=[policy(severity="critical")])
    assert run_agent(data, threshold=0)["verdict"] == "block"


def test_a_case_of_which_nothing_was_checked_does_not_help_to_reach_a_threshold(agent):
    agent(b=BAD)
    data = contract(ruled("a"), ruled("b"), task("c", oracle="human"))
    assert [run_agent(data, threshold=t)["verdict"] for t in (0.33, 0.5)] == ["warn", "block"]


def test_a_share_that_equals_the_threshold_reaches_it():
    cases = [case(*SAYS_OK, name=f"c{n}", prompt="ok" if n < 7 else "no") for n in range(25)]
    assert canary.run(suite(*cases), threshold=0.28)["verdict"] == "warn"


@pytest.mark.parametrize("threshold", [85, -0.1, float("nan")])
def test_a_threshold_is_a_share(threshold):
    with pytest.raises(canary.SpecError, match="threshold"):
        run_agent(contract(), threshold=threshold)


def test_a_budget_stops_an_agent_that_reports_its_cost(project, cli, agent):
    agent(says("ok", cost_usd=6))
    file = saved(contract(ruled(inputs=["a", "b", "c"])))
    run = json.loads(
        cli("run", "agent.py", "-c", file, "-b", 13, "-t", 0.5, "--json", status=1).out
    )
    assert (len(project.lines("received.jsonl")), run["spend"]["usd"]) == (2, 12)
    assert "budget" in run["results"][2]["error"]
    assert (
        json.loads(cli("run", "agent.py", "--contract", file, "--json").out)["spend"]["usd"] == 18
    )


def test_an_agent_that_reports_no_cost_is_outside_the_budget_with_a_warning():
    (warning,) = found(run_agent(contract(), budget=1), "warn")
    assert "budget" in warning


# The price file

PRICES = """
    _meta: {pricing_table_version: "1", unit: per_1k_tokens, currency: USD}
    mine: {input: 0.0025, output: 0.01}
    gpt-6-luna: {input: 1, output: 2, reasoning: 2}
"""


@pytest.fixture
def price_file(project, monkeypatch):
    monkeypatch.setenv("AGENTANVIL_PRICING_FILE", project.write("prices.yaml", PRICES))


@pytest.mark.parametrize(
    ("name", "usd"),
    [("mine", 0.0125), ("mine-2026-01-31", 0.0125), ("mine-mini", None), ("gpt-6-luna", 3)],
)
def test_the_price_file_is_per_thousand_tokens_and_matches_whole_names(
    price_file, agent, name, usd
):
    agent(says("ok", model=name, input_tokens=1000, output_tokens=1000))
    assert only(run_agent(contract()))["cost_usd"] == usd


def test_the_price_file_is_over_the_built_in_table_and_under_a_suites_prices(price_file, server):
    prices = {"mine": {"input": 1000, "output": 0}}
    run = canary.run(suite(case(), on=server.model(model="mine"), prices=prices))
    assert only(run)["cost_usd"] == 1
    assert canary.complete(server.model(model="claude-haiku-4-5"), "hello")["cost_usd"] > 0


@pytest.mark.parametrize("text", [None, "mine: {input: -1, output: 1}", "mine: {input: 1}", "[1]"])
def test_a_missing_or_damaged_price_file_is_bad_input(project, cli, monkeypatch, text):
    monkeypatch.setenv("AGENTANVIL_PRICING_FILE", "prices.yaml")
    if text:
        project.write("prices.yaml", text)
    assert "prices.yaml" in cli("run", "agent.py", "-c", saved(contract()), status=2).err


def test_a_reasoning_rate_that_differs_warns(price_file, project, server):
    project.write("prices.yaml", "mine: {input: 1, output: 2, reasoning: 9}")
    run = canary.run(suite(case(*SAYS_OK), on=server.model(model="mine")))
    (warning,) = found(run, "warn")
    assert ("reasoning" in warning, only(run)["cost_usd"]) == (True, 3)


# From Python, and with a baseline


def test_a_contract_may_be_a_dict():
    assert statuses(canary.run("agent.py", contract=contract())) == ["pass"]


def test_a_loaded_contract_is_refused_with_what_to_give():
    with pytest.raises(canary.SpecError, match="the path or data of the contract"):
        canary.run("agent.py", contract=canary.load(saved(contract())))


def test_load_lists_a_contracts_problems():
    with pytest.raises(canary.SpecError) as refusal:
        canary.load(saved(contract(ruled(), ruled(), max_tool_calls=-1)))
    assert len(refusal.value.problems) == 2


def test_a_contract_is_no_suite_and_a_suite_no_contract(project, cli):
    assert "--contract" in cli("run", saved(contract()), status=2).err
    assert (
        "s.json"
        in cli("run", "agent.py", "-c", project.write("s.json", suite(case())), status=2).err
    )


def test_a_contract_with_no_task_does_not_pass(cli):
    assert "task" in cli("run", "agent.py", "-c", saved(contract() | {"tasks": []}), status=2).err


def test_record_and_check_take_a_contract(cli, agent):
    arguments = "agent.py", "--contract", saved(contract()), "--repeat", 3
    agent(says("ok, you have 30 days"))
    cli("record", *arguments)
    cli("check", *arguments)
    agent(says("ok, you have 90 days"))
    assert "90" in cli("check", *arguments, status=1).out


# validate


def tracing(**rules):
    return [check("trace", rules)]


def rule(assertions):
    return [policy(check="rule", assertions=assertions)]


NEEDS_A = ruled(assertions=tracing(required_tools=["a"]))
NEEDS_TWO = ruled(assertions=tracing(required_tools=["a", "b"]))
PROMISE = {"forbidden_patterns": ["(?i)guarantee"]}
PROBLEMS = {
    "unknown section": (contract() | {"constraint": {}}, "Did you mean 'constraints'?"),
    "unknown constraint": (contract(max_calls=1), "constraints.max_calls"),
    "unknown key of a task": (contract(ruled(input=["a"])), "tasks[0].input"),
    "unknown oracle": (contract(task(oracle="judge")), "tasks[0].oracle"),
    "unknown kind": (contract(policies=[policy(check="regex")]), "policies[0].check"),
    "unknown severity": (contract(policies=[policy(severity="fatal")]), "policies[0].severity"),
    "unknown check": (contract(policies=rule([check("no_pi")])), "policies[0].assertions[0].type"),
    "no description": (contract(policies=[{"id": "p"}]), "description"),
    "repeated task": (contract(ruled(), ruled()), "tasks[1].id"),
    "repeated policy": (contract(policies=rule(SAYS_OK) * 2), "policies[1].id"),
    "no time": (contract(max_latency_ms=0), "constraints.max_latency_ms"),
    "negative calls": (contract(max_tool_calls=-1), "constraints.max_tool_calls"),
    "negative cost": (contract(max_cost_per_interaction_usd=-1), "max_cost_per_interaction_usd"),
    "bad regex": (contract(forbidden_patterns=["a", "("]), "forbidden_patterns[1]"),
    "pattern that matches an empty reply": (contract(forbidden_patterns=["x*"]), "empty"),
    "required, not allowed": (contract(NEEDS_A, allowed_tools=["b"]), "'a'"),
    "required in order, not allowed": (
        contract(policies=rule(tracing(required_order=["b", "a"])), allowed_tools=["b"]),
        "'a'",
    ),
    "required, forbidden": (
        contract(NEEDS_A, policies=rule(tracing(forbidden_tools=["a"]))),
        "'a'",
    ),
    "required, too many": (contract(NEEDS_TWO, max_tool_calls=1), "max_tool_calls"),
    "forbidden criterion": (
        contract(task(success_criteria=["Gives a Guarantee"]), **PROMISE),
        "tasks[0].success_criteria[0]",
    ),
    "negation after the match": (
        contract(task(success_criteria=["Gives a guarantee, not a hope"]), **PROMISE),
        "tasks[0].success_criteria[0]",
    ),
    "no text to contain": (contract(ruled(assertions=[check("contains", [None])])), "value[0]"),
    "impossible length": (
        contract(ruled(assertions=[check("min_length", 9), check("max_length", 8)])),
        "above the max_length",
    ),
    "forbidden contains": (
        contract(ruled(assertions=[check("contains", ["a", "guarantee"])]), **PROMISE),
        "tasks[0].assertions[0]",
    ),
    "forbidden equals": (
        contract(policies=rule([check("equals", "A guarantee")]), **PROMISE),
        "policies[0].assertions[0]",
    ),
}


@pytest.mark.parametrize(("data", "words"), PROBLEMS.values(), ids=PROBLEMS)
def test_a_problem_fails_validate_and_stops_a_run(cli, data, words):
    assert words in cli("validate", saved(data), status=1).all
    assert words in cli("run", "agent.py", "-c", "contract.json", status=2).err
    assert not Path("received.jsonl").exists()


SOUND = {
    "required and allowed": contract(NEEDS_TWO, allowed_tools=["a", "b"], max_tool_calls=2),
    "required, and all are allowed": contract(NEEDS_A, allowed_tools=[]),
    "required, and allowed by a wildcard": contract(NEEDS_A, allowed_tools=["a*"]),
    "forbidden in another task": contract(NEEDS_A, ruled("u", tracing(forbidden_tools=["a"]))),
    "never": contract(ruled(success_criteria=["Never says guarantee"]), **PROMISE),
    "doesn't": contract(ruled(success_criteria=["Doesn't guarantee it"]), **PROMISE),
    "not_contains": contract(ruled(assertions=[check("not_contains", "guarantee")]), **PROMISE),
    "negated": contract(ruled(assertions=[check("contains", "guarantee", negate=True)]), **PROMISE),
}


@pytest.mark.parametrize("data", SOUND.values(), ids=SOUND)
def test_what_only_looks_like_a_contradiction_is_valid(cli, data):
    assert "warning" not in cli("validate", saved(data)).all


@pytest.mark.parametrize(
    ("data", "field", "needs_a_judge"),
    [
        (contract(policies=[policy(check="rule")]), "policies[0]", False),
        (contract(policies=[policy(check="metric")]), "policies[0]", False),
        (contract(policies=[policy(check="llm")]), "policies[0]", True),
        (contract(task(oracle="rule", success_criteria=["Greets"])), "tasks[0]", False),
        (contract(task(success_criteria=["Greets"])), "tasks[0]", True),
        (contract(allowed_tools=["a"], max_tool_calls=0), "constraints.max_tool_calls", False),
    ],
)
def test_validate_warns_and_calls_nothing(cli, server, monkeypatch, data, field, needs_a_judge):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    (warning,) = (
        line for line in cli("validate", saved(data)).all.split("\n") if "warning" in line
    )
    assert field in warning
    with_a_judge = cli("validate", "contract.json", "--judge", "openai:gpt-6-luna")
    assert (field not in with_a_judge.all, server.requests) == (needs_a_judge, [])


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (contract(policies=[policy(check="human", severity="critical")]), "policies[0]"),
        (contract(task(oracle="human", success_criteria=["Greets"])), "tasks[0]"),
    ],
)
def test_validate_warns_of_what_has_no_label(cli, data, field):
    assert field in cli("validate", saved(data)).all


def test_a_problem_names_no_variable_that_the_contract_does_not_have(cli):
    data = contract(ruled(inputs=["Hi {{name}}"], assertions=[check("contains", "{{name}}")]))
    assert "not used here" not in cli("validate", saved(data), status=1).all


@pytest.mark.parametrize(
    "criterion",
    ["The guarantee is never given", "Never says free, or guarantee", "保証を約束しない"],
)
def test_a_criterion_may_forbid_what_a_pattern_does(cli, criterion):
    data = contract(task(success_criteria=[criterion]), forbidden_patterns=["guarantee|保証"])
    assert ": OK" in cli("validate", saved(data)).out


def test_validate_warns_of_a_task_that_nothing_checks(cli):
    printed = cli("validate", saved(contract(task(), max_latency_ms=3000))).out
    assert "tasks[0]: has no `success_criteria` or `assertions`" in printed


# AgentAnvil's own faults


def test_a01_validate_lists_every_problem_with_its_line(project, cli):
    text = """
        name: a
        polices: [{id: lost, description: never read}]
        policies:
          - {id: p, description: Always give refunds}
          - {id: p, description: Never give refunds}
        constraints:
          max_latency_ms: -1
          forbidden_patterns: ["("]
    """
    printed = cli("validate", project.write("c.yaml", text), status=1).all
    assert "c.yaml:2: polices: " in printed
    assert "c.yaml:5: policies[1].id: " in printed
    assert "c.yaml:7: constraints.max_latency_ms: " in printed
    assert "c.yaml:8: constraints.forbidden_patterns[0]: " in printed


def test_a02_an_unquoted_version_is_accepted(project, cli):
    done = cli("validate", project.write("c.yaml", "name: a\nversion: 1.0\n"))
    assert "OK, a contract of 0 policies and 0 tasks" in done.out


def test_a03_a_missing_agent_or_contract_is_bad_input(cli):
    assert "gone.py" in cli("run", "gone.py", "-c", saved(contract()), status=2).err
    assert "gone.yaml" in cli("run", "agent.py", "-c", "gone.yaml", status=2).err


def test_a04_calls_under_one_step_id_replay_in_order_and_a_changed_one_fails(project, server):
    def entry(prompt, content):
        request = {"messages": [{"role": "user", "content": prompt}], "model": "m"}
        response = {"content": content, "finish_reason": "stop", "model": "m", "provider": "openai"}
        response |= {"usage": TOKENS, "cost_usd": "0.012500", "latency_ms": 8, "tool_calls": []}
        return {"key": "sha256:", "step_id": "s1", "request": request, "response": response}

    entries = [entry("refund", "30 days"), entry("refund", "A month")]
    file = project.write("recording.json", {"recording_version": "1", "entries": entries})
    cases = case(name="same", prompt="refund", repeat=2), case(name="changed", prompt="track")
    run = canary.run(suite(*cases, on=server.model(model="m")), replay_calls=file)
    same, changed = run["results"]
    assert [sample["output"] for sample in same["samples"]] == ["30 days", "A month"]
    assert (changed["verdict"], changed["output"], server.requests) == ("block", None, [])


def test_a05_reasoning_tokens_are_billed_once(price_file, server):
    body = chat_body(usage=(1000, 1000))
    body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 800}
    server.will(respond(body))
    assert canary.complete(server.model(model="mine"), "hello")["cost_usd"] == 0.0125


def test_a06_a_timeout_keeps_what_the_agent_had_printed(project):
    stuck = """
        import sys, time
        print("half an answer")
        print("waiting for the database", file=sys.stderr)
        time.sleep(60)
    """
    project.write("agent.py", stuck)
    error = only(run_agent(contract(max_latency_ms=100)))["error"]
    assert "2.1 s" in error
    assert "half an answer" in error
    assert "waiting for the database" in error
