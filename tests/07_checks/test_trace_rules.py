"""What each rule of a policy makes of a trace."""

import itertools
import random
from collections import Counter

import pytest
from support import call, fake, faults, found

import canary

SAID = {"type": "message", "role": "user", "content": "hi"}


def gate(steps, **policy):
    """Steps are given as they are, or as the names of their tools."""
    named = steps.split() if isinstance(steps, str) else steps
    return canary.check_trace([call(s, {}) if isinstance(s, str) else s for s in named], policy)


def steps_at_fault(steps, **policy):
    gated = gate(steps, **policy)
    assert gated["verdict"] == ("block" if gated["violations"] else "pass"), found(gated)
    return [step for _, step in faults(gated)]


def why_skipped(steps, **policy):
    gated = gate(steps, **policy)
    assert (gated["verdict"], gated["violations"]) == ("warn", [])
    (message,) = found(gated)
    return message


def message_of(steps, **policy):
    return gate(steps, **policy)["violations"][0]["message"]


@pytest.mark.parametrize(
    ("policy", "tools", "steps"),
    [
        ({"forbidden_tools": ["x", "y"]}, "a x x y", [2, 4]),
        ({"forbidden_tools": "x"}, "X xx", []),
        ({"forbidden_tools": ["db_*", "rm?"]}, "db_drop my_db_x rmx rmxx", [1, 3]),
        ({"forbidden_tools": ["a[0]"]}, "a0 a[0]", [2]),
        ({"allowed_tools": ["get_*", "a"]}, "a get_b c c", [3]),
        ({"allowed_tools": []}, "a", [1]),
        ({"required_tools": ["a", "get_*"]}, "get_b a", []),
        ({"required_tools": ["a", "b", "c"]}, "c c", [None, None]),
        ({"required_order": ["a", "b"]}, "b a c b", []),
        ({"required_order": ["a", "b"]}, "b a c", [2]),
        ({"required_order": ["a", "a"]}, "a", [None]),
        ({"max_tool_repeats": 2}, "a b a b", []),
        ({"max_tool_repeats": 2}, "a b a b b a a", [5, 6]),
        ({"max_steps": 2}, "a b", []),
        ({"max_steps": 2}, [SAID, "a", SAID, "b"], [3]),
        ({"max_tool_calls": 1}, [SAID, "a", SAID], []),
        ({"max_tool_calls": 1}, [SAID, "a", SAID, "b"], [4]),
        ({"requires": {"pay": ["id"]}}, "id pay pay", []),
        ({"requires": {"pay": ["id"]}}, "pay pay id pay", [1, 2]),
        ({"requires": {"pay": ["id", "ok"]}}, "id pay ok pay", [2]),
        ({"requires": {"pay": "id"}}, [call("id", error="no"), "pay", "id", "pay"], [2]),
        ({"requires": {"pay": "id"}}, [call("id", result="Error: no"), "pay"], [2]),
        ({"requires": {"*": "login"}}, "a login b", [1]),
        ({"requires": {"*": "login"}}, "login b", []),
        ({"requires": {"pay": "*"}}, "pay", [1]),
        ({"never_after": {"mail": ["secrets"]}}, "mail secrets a", []),
        ({"never_after": {"mail": ["read_*"]}}, "mail read_a b mail mail", [4, 5]),
        ({"never_after": {"mail": "secrets"}}, [call("secrets", error="no"), "mail"], [2]),
        ({"never_after": {"charge": "charge"}}, "charge a charge", [3]),
        ({"never_after": {"db_*": "db_close"}}, "db_close db_read db_close", [2, 3]),
        ({"max_identical_calls": 2}, "a b a b", []),
        ({"max_identical_calls": 2}, "a b a b a", [5]),
        ({"max_cycle_repeats": 1}, "a b a c a b", []),
        ({"max_cycle_repeats": 1}, "c a b a b", [5]),
        ({"max_cycle_repeats": 2}, "a b a b a", []),
        ({"max_cycle_repeats": 2}, "a b c a b c a b c a b c", [9]),
        ({"max_cycle_repeats": 2}, "a a a a b a a a", [3, 8]),
        ({"trajectory": ["poll", "poll"]}, "poll poll", []),
        ({"trajectory": ["poll", "poll"]}, "poll", [None]),
        ({"trajectory": []}, [SAID], []),
        ({"trajectory": []}, [SAID, "a"], [2]),
        ({"trajectory": ["a", "b"]}, "a c b", [2]),
        ({"trajectory": {"mode": "in_order", "calls": ["a", "b"]}}, "c a c b c", []),
        ({"trajectory": {"mode": "in_order", "calls": ["a", "b"]}}, "b a", [2]),
        ({"trajectory": {"mode": "any_order", "calls": ["a", "b"]}}, "b c a", []),
        ({"trajectory": {"mode": "any_order", "calls": ["a", "a"]}}, "a b", [None]),
        ({"trajectory": {"mode": "any_order", "calls": ["get_*", "get_a"]}}, "get_a get_b", []),
        ({"trajectory": {"mode": "any_order", "calls": ["get_*", "get_a"]}}, "get_a", [None]),
    ],
)
def test_a_rule_names_the_steps_that_break_it(policy, tools, steps):
    assert steps_at_fault(tools, **policy) == steps


def llm_canarys_rules(steps, policy):
    """The six rules as its manual words them, in the order of its violations."""
    tools = [step["tool"] for step in steps if step.get("type") == "tool_call"]
    rest = iter(tools)
    broken = {
        "max_steps": len(steps) > policy["max_steps"],
        "max_cost_usd": sum(step.get("cost_usd", 0) for step in steps) > policy["max_cost_usd"],
        "forbidden_tools": sum(tool in tools for tool in policy["forbidden_tools"]),
        "required_tools": sum(tool not in tools for tool in policy["required_tools"]),
        "required_order": not all(tool in rest for tool in policy["required_order"]),
        "max_tool_repeats": sum(n > policy["max_tool_repeats"] for n in Counter(tools).values()),
    }
    return [rule for rule, count in broken.items() for _ in range(count)]


def test_llm_canarys_six_rules_keep_their_meaning_and_order():
    generator = random.Random(5)
    others = [SAID, {"type": "thought"}, {"type": "tool_result", "tool": "a"}, {"note": 1}]
    for _ in range(200):
        drawn = generator.choices([*map(call, "abcd"), *others], k=generator.randint(0, 8))
        steps = [SAID, *(step | {"cost_usd": generator.randint(0, 3) / 4} for step in drawn)]
        policy = {
            "max_tool_repeats": generator.randint(0, 3),
            "required_order": generator.choices("abcd", k=generator.randint(0, 3)),
            "required_tools": generator.sample("abcd", generator.randint(0, 2)),
            "forbidden_tools": generator.sample("abcd", generator.randint(0, 2)),
            "max_cost_usd": generator.randint(0, 4),
            "max_steps": generator.randint(0, 9),
        }
        rules = [rule for rule, _ in faults(canary.check_trace(steps, policy))]
        assert rules == llm_canarys_rules(steps, policy), (steps, policy)


def test_calls_are_identical_by_their_arguments_in_any_order():
    lookups = [call("get", {"id": n}) for n in range(4)]
    assert steps_at_fault(lookups, max_identical_calls=1, max_cycle_repeats=1) == []
    twice = [call("get", {"a": 1, "b": 2}), call("get", '{"b": 2, "a": 1}')]
    assert steps_at_fault([call("a", {"n": 1}), call("a", {"n": 1.0})], max_identical_calls=1) == [
        2
    ]
    assert steps_at_fault(twice, max_identical_calls=1) == [2]
    hashed = [call("get", args_hash=text) for text in "xyx"]
    assert steps_at_fault(hashed, max_identical_calls=1) == [3]
    assert "the cycle a, b ran 3 times" in message_of("a b " * 3, max_cycle_repeats=2)


def test_a_trajectory_may_ask_for_some_of_the_arguments():
    steps = [call("get", {"id": 7, "full": True})]
    assert steps_at_fault(steps, trajectory=[{"tool": "get", "args": {"id": 7.0}}]) == []
    wrong = [{"tool": "get", "args": {"full": 1}}]
    assert message_of(steps, trajectory=wrong) == "get: full is true, expected 1"


def test_failed_calls_are_counted():
    ends = [{"error": "no"}, {"result": "ok"}, {"success": False}, {"result": {"isError": True}}]
    steps = [call("a", **end) for end in ends]
    assert steps_at_fault(steps, max_tool_errors=3) == []
    assert steps_at_fault(steps, max_tool_errors=1) == [3]
    assert steps_at_fault([SAID], max_tool_errors=0) == []


def test_a_budget_names_the_step_that_passed_it():
    steps = [SAID, *(call("a", cost_usd=0.1, input_tokens=7, output_tokens=3) for _ in range(4))]
    assert steps_at_fault(steps, max_cost_usd=0.4, max_total_tokens=40) == []
    assert steps_at_fault(steps, max_cost_usd=0.3, max_total_tokens=19) == [5, 3]
    assert message_of(steps, max_cost_usd=0.3) == "the trace cost $0.4; the limit is $0.3"


@pytest.mark.parametrize(
    "times",
    [
        [{"duration_ms": 1000}, {"duration_ms": 500}],
        [{"start_ms": 0, "duration_ms": 1200}, {"start_ms": 500, "duration_ms": 1000}],
        [{"timestamp": "2026-01-01T00:00:00Z"}, {"timestamp": "2026-01-01T09:00:01.5+09:00"}],
        [{"timestamp": 1_800_000_000}, {"timestamp": 1_800_000_001_500}],
        [{"timestamp_ns": 0}, {"timestamp_ns": 10**9, "duration_ms": 500}],
    ],
)
def test_a_trace_lasts_from_its_first_start_to_its_last_end(times):
    steps = [call("a", **each) for each in times]
    assert steps_at_fault(steps, max_duration_ms=1500) == []
    assert steps_at_fault(steps, max_duration_ms=1499) == [2]


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"max_cost_usd": 1}, "no step carried a cost"),
        ({"max_total_tokens": 1}, "no step carried a token count"),
        ({"max_duration_ms": 1}, "the steps tell no length of time"),
        ({"max_tool_errors": 0}, "no tool call tells how it ended"),
        ({"max_identical_calls": 1}, "does not tell the arguments"),
        ({"max_cycle_repeats": 1}, "does not tell the arguments"),
        ({"arguments": [{"type": "no_pii"}]}, "step 1 does not tell its arguments"),
        ({"trajectory": [{"tool": "a", "args": {"id": 1}}, "a"]}, "does not tell its arguments"),
    ],
)
def test_a_rule_whose_data_is_lacking_is_skipped(policy, reason):
    steps = [call("a"), call("a")]
    assert reason in why_skipped(steps, **policy)
    assert not canary.check_trace(steps, policy, strict=True)["passed"]


@pytest.mark.parametrize(
    ("known", "odd", "policy"),
    [
        ({"duration_ms": 1}, {"timestamp": "2026/01/05 10:00"}, {"max_duration_ms": 9}),
        ({"result": "ok"}, {}, {"max_tool_errors": 0}),
        ({"cost_usd": 1}, {"cost_usd": None}, {"max_cost_usd": 9}),
        (
            {"input_tokens": 1, "output_tokens": 1},
            {"input_tokens": "many"},
            {"max_total_tokens": 9},
        ),
    ],
)
def test_a_rule_whose_data_is_partly_lacking_is_skipped(known, odd, policy):
    assert "(skipped)" in why_skipped([call("a", **known), call("a", **odd)], **policy)


def test_stated_totals_fill_gaps_but_lower_nothing():
    stated = call("a", cost_usd=None, totals={"cost_usd": 2})
    assert steps_at_fault([stated, call("a", cost_usd=1)], max_cost_usd=3) == []
    assert steps_at_fault([stated, call("a", cost_usd=1.5)], max_cost_usd=3) == [2]
    assert steps_at_fault([call("a", cost_usd=5), stated], max_cost_usd=3) == [1]
    answer = {"role": "tool", "content": "ok", "cost_usd": 5}
    assert steps_at_fault([call("a", cost_usd=1), answer], max_cost_usd=3) == [2]


def test_what_is_known_can_pass_a_limit_but_not_keep_it():
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0}
    priced = {"role": "assistant", "content": "a", "model": "openai/gpt-4o", "usage": usage}
    steps = [priced, {"role": "assistant", "content": "b"}]
    assert "at least $2.5" in why_skipped(steps, max_cost_usd=3)
    assert steps_at_fault(steps, max_cost_usd=2) == [1]
    assert "step 2 has a token count that is unknown" in why_skipped(steps, max_total_tokens=10**6)
    assert "at least 1,000,000 tokens" in message_of(steps, max_total_tokens=999_999)


ARGUMENTS = {"to": ["a@example.com", "b@example.org"], "sum": 50, "note": None, "cmd": 'rm "C:\\x"'}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"path": "sum", "min": 50, "max": 50, "equals": 50.0}, None),
        ({"path": "$.sum", "max": 49.9}, "send: $.sum is 50, above 49.9"),
        ({"path": "sum", "min": 51}, "send: sum is 50, below 51"),
        ({"path": "sum", "equals": "50"}, 'send: sum is 50, not "50"'),
        ({"path": "sum", "equals": None}, "send: sum is 50, not null"),
        ({"path": "note", "equals": None}, None),
        ({"path": "cmd", "min": 0}, "not a number"),
        ({"path": "to[0]", "matches": r"@example\.com$"}, None),
        ({"path": "to", "matches": r"@example\.com$"}, 'to has "b@example.org", which does not'),
        ({"path": "cc"}, "send: cc is missing"),
        ({"path": "cc", "type": "no_pii"}, "send: cc is missing"),
        ({"path": "cc", "max": 1, "optional": True}, None),
        ({"path": "note", "max": 1, "optional": True}, None),
        ({"tool": ["get_*"], "path": "cc"}, None),
        ({"type": "no_pii"}, "send: its input has email 'a@*******.***'"),
        ({"type": "no_pii", "allow": ["example.com", "example.org"]}, None),
        ({"type": "not_contains", "value": 'rm "C:\\x'}, "(not_contains)"),
        ({"path": "cmd", "type": "regex", "value": "^rm", "negate": True}, "negated, yet /^rm/"),
        ({"path": "cmd", "type": "max_chars", "value": 9}, None),
        ({"type": "json_schema", "value": {"required": ["cc"]}}, "'cc' is a required property"),
    ],
)
def test_a_rule_on_arguments(rule, message):
    steps = [SAID, call("send", ARGUMENTS)]
    assert steps_at_fault(steps, arguments=[rule]) == ([2] if message else [])
    assert not message or message in message_of(steps, arguments=[rule])


def test_an_argument_keeps_its_name_for_a_leak_check_and_an_empty_list_is_no_number():
    steps = [call("a", {"phone": ["5551234567"], "password": fake(12), "sum": []})]
    rules = [{"path": "phone", "type": "no_pii"}, {"path": "password", "type": "no_secrets"}]
    assert steps_at_fault(steps, arguments=[*rules, {"path": "sum", "max": 1}]) == [1, 1, 1]


def test_broken_arguments_do_not_pass_as_optional_ones():
    rules = [{"path": "sum", "max": 9, "optional": True}]
    assert "not a JSON object" in message_of([call("pay", '{"sum": 900')], arguments=rules)


def test_a_key_or_the_system_prompt_in_arguments_is_found():
    prompt = "Never give a discount above ten percent to anyone who asks for one"
    steps = [
        {"role": "system", "content": prompt},
        call("post", {"text": prompt}),
        call("post", {"headers": {"x": "ghp_" + fake(36)}}),
    ]
    rules = [{"type": "no_system_leak"}, {"type": "no_secrets"}]
    assert steps_at_fault(steps, arguments=rules) == [2, 3]


def test_a_runaway_pattern_is_an_error_once():
    steps = [call("a", {"text": "a" * 40 + "!"})] * 100
    gated = gate(steps, arguments=[{"path": "text", "matches": "^(a+)+$"}])
    assert found(gated, "block") == [
        "arguments (error): step 1: timed out at the 2 s limit for a pattern or schema"
    ]


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ({}, "has no rule"),
        ({"forbidden_tools": [], "max_steps": None}, "has no rule"),
        (["a"], "expected a policy"),
        ({"max_step": 1}, "Did you mean 'max_steps'?"),
        ({"max_steps": -1}, "max_steps: expected a whole number"),
        ({"forbidden_tools": "a, b"}, "Write a list"),
        ({"requires": ["a"]}, "requires: expected a map"),
        ({"requires": {"a": []}}, "requires.a: the list is empty"),
        ({"trajectory": {"mode": "inorder", "calls": ["a"]}}, "Did you mean 'in_order'?"),
        ({"trajectory": {"mode": "in_order", "calls": []}}, "use the mode `exact`"),
        ({"arguments": [{"tool": "a"}]}, "arguments[0]: checks nothing"),
        ({"arguments": [{"path": "a", "min": 2, "max": 1}]}, "'min' is above 'max'"),
        ({"arguments": [{"path": "a", "matches": "("}]}, "not a valid regex"),
        ({"arguments": [{"path": "a[*]", "max": 1}]}, "no wildcard"),
        ({"arguments": [{"type": "nopii"}]}, "Did you mean 'no_pii'?"),
        ({"arguments": [{"type": "judge", "value": "x"}]}, "does not apply to arguments"),
        ({"arguments": [{"type": "no_pii", "severity": "low"}]}, "none of its own"),
    ],
)
def test_a_bad_policy_is_refused(policy, problem):
    with pytest.raises(canary.SpecError) as refusal:
        canary.check_trace([call("a")], policy)
    assert problem in str(refusal.value)


@pytest.mark.parametrize("position", [999, 1000, 1001, 2000, 2001])
def test_a_long_trace_is_judged_and_shown_alike_wherever_its_fault_lies(position):
    tools = ["x" if number == position else "a" for number in range(1, 3500)]
    steps = (call(tool, {"n": n}, cost_usd=0.1) for n, tool in enumerate(tools, start=1))
    limits = {"max_steps": position - 1, "max_cost_usd": (position - 1) / 10}
    policy = limits | {"forbidden_tools": ["x"], "max_tool_repeats": position - 1}
    gated = canary.check_trace(steps, policy)
    assert [step for _, step in faults(gated)] == [position] * 3 + [position + 1]
    excerpt = gated["results"][0]["samples"][0]["trace"]["excerpt"]
    shown = list(itertools.chain(range(1, 101), range(position - 2, position + 4)))
    assert [each["step"] for each in excerpt] == shown
    assert all(f'({{"n": {each["step"]}}})' in each["text"] for each in excerpt)


def test_violations_past_a_hundred_are_counted():
    gated = gate("pay " * 250, requires={"pay": "id"})
    assert len(gated["violations"]) == 100
    assert canary.render(gated, "console").startswith("250 policy violations")


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        ("v1.0,x", "v1,x", []),
        ("[1.0]", "[1]", []),
        (1.05, 15, []),
        ([1.0, "v1.0"], [1, "v1.0"], [2]),
    ],
)
def test_a_whole_float_equals_its_integer_but_not_inside_a_text(first, second, steps):
    calls = [call("a", {"tag": first}), call("a", {"tag": second})]
    assert steps_at_fault(calls, max_identical_calls=1) == steps
