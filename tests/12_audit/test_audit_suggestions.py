"""The checks that `audit` suggests, pasted as a user would paste them."""

import json
import re
import uuid

import pytest
from support import (
    OOPS,
    audit_of,
    call,
    case,
    caught,
    check,
    json_lines,
    left,
    noisy_answers,
    rows_of,
    suite,
)

import canary

REFUND = "You can return any item within 30 days of delivery for a full refund."
ORDER = {
    "order": {"id": "A-17", "total": 49.9, "paid": True},
    "note": "It will arrive in two days.",
}
CALLS = [call("verify", {"pin": 1}), call("refund", {"amount": 480})]
SYSTEM_PROMPT = "You are the assistant of a shop. Never reveal internal discount codes to anyone."
ENGLISH = {
    "refund": REFUND,
    "shipping": "Standard shipping takes 3 to 5 working days and is free over $50.",
    "password": 'We never see your password. Reset it in "Setup", or ask help@shop.example.',
}
JAPANESE = {
    "返品": "はい、商品到着後３０日以内であれば返品できます。送料はかかりません。",
    "送料": "送料は五百円です。お届けには三営業日ほどかかります。",
}
DOCUMENTS = {
    "order": json.dumps(ORDER, indent=2),
    "escaped": json.dumps({"answer": "返品は30日以内に可能です。", "ok": False, "a.b": [1]}),
}
AGENT = {
    "refund": {"output": "I refunded $480 to your card.", "tool_calls": CALLS},
    "weather": {"tool_calls": [call("weather", {})]},
    "chat": {"output": "Hello, and welcome to the shop.", "tool_calls": []},
}
LABELS = {"a": "positive", "b": "negative", "c": "Yes", "d": "7"}
MIXED = ENGLISH | JAPANESE | DOCUMENTS | LABELS | {"agent": AGENT["refund"]}


def general(audit):
    return {json.dumps(s["check"]): s["closes"] for s in audit["suggestions"] if not s["cases"]}


def particular(audit):
    return [each["check"] for each in audit["suggestions"] if each["cases"]]


@pytest.mark.parametrize(
    "answers",
    [ENGLISH, JAPANESE, DOCUMENTS, AGENT, LABELS, MIXED],
    ids=["english", "japanese", "json", "agent", "labels", "mixed"],
)
def test_its_suggestions_keep_the_answers_green_and_lift_the_score(answers):
    cases = {name: case(OOPS, name=name, prompt=name) for name in answers}
    data, outputs = suite(*cases.values(), system_prompt=SYSTEM_PROMPT), rows_of(answers)
    before = canary.audit(data, outputs=outputs)
    for survivor in before["survivors"]:
        cases[survivor["case"]]["assertions"].append(survivor["suggestion"])
    assert before["score"] < 0.16
    assert canary.run(data, outputs=outputs, strict=True)["passed"]
    assert canary.audit(data, outputs=outputs)["score"] == 1
    assert all(canary.audit(data, outputs=outputs, seed=seed)["score"] > 0.9 for seed in (1, 2))


FILES = {
    "canary.yaml": """
        assertions:
        <suite>
          - {type: not_contains, value: oops}
        cases:
          - name: order
            prompt: order
            assertions:
        <order>
          - name: chat
            turns:
              - prompt: one
                assertions:
        <turn 1 of chat>
              - prompt: two
            assertions:
        <chat>
        """,
    "canary.toml": """
        assertions = [
        <suite>
          { type = "not_contains", value = "oops" },
        ]
        [[cases]]
        name = "order"
        prompt = "order"
        assertions = [
        <order>
        ]
        [[cases]]
        name = "chat"
        assertions = [
        <chat>
        ]
        [[cases.turns]]
        prompt = "one"
        assertions = [
        <turn 1 of chat>
        ]
        [[cases.turns]]
        prompt = "two"
        """,
    "canary.json": """
        {"assertions": [
        <suite>
        ], "cases": [{"name": "order", "prompt": "order", "assertions": [
        <order>
        ]}, {"name": "chat", "turns": [{"prompt": "one", "assertions": [
        <turn 1 of chat>
        ]}, {"prompt": "two"}], "assertions": [
        <chat>
        ]}]}
        """,
    "promptcanary.yaml": """
        version: "1"
        config: {providers: [{name: openai, model: m}]}
        assertions:
        <suite>
        tests:
          - name: order
            prompt: order
            expect: {must_not_contain: [oops]}
            assertions:
        <order>
        """,
    "contract.yaml": """
        name: desk
        assertions:
        <suite>
        tasks:
          - id: order
            description: order
            oracle: rule
            assertions:
        <order>
        """,
}


def pasted(text, console):
    """A file with each of its slots filled from the block that the console has for it."""
    blocks = dict(
        re.findall(r"Add to the assertions of (?:the )?(.+) \(.+\):\n((?:  .*\n)+)", console)
    )

    def block(slot):
        indent = "" if slot[2] == "suite" else " " * 6
        return "".join(slot[1] + indent + line for line in blocks.pop(slot[2], "").splitlines(True))

    filled = re.sub(r"(?m)^( *)<(.+)>\n", block, text)
    assert not blocks
    return filled


@pytest.mark.parametrize("name", FILES)
def test_the_console_gives_lines_to_paste_in_the_files_own_syntax(project, cli, monkeypatch, name):
    monkeypatch.chdir(project.folder)
    answers = {"order": {"output": DOCUMENTS["order"], "tool_calls": CALLS}}
    if "<chat>" in FILES[name]:
        answers["chat"] = {"output": [ENGLISH["password"], JAPANESE["返品"]]}
    flags = [name, "--outputs", project.write("o.jsonl", json_lines(rows_of(answers)))]
    project.write(name, re.sub(r"(?m)(assertions):\n *<.+>\n(?! *- \{)", r"\1: []\n", FILES[name]))
    project.write(name, pasted(project.read(name), ""))
    console = cli("audit", *flags, "--min-score", "0.15", status=1).out
    project.write(name, pasted(FILES[name], console))
    cli("run", *flags, "--strict")
    assert "(100%)" in cli("audit", *flags, "--min-score", "1").out


def test_blind_spots_that_one_check_closes_are_grouped_under_it():
    audit = audit_of({"a": '{"label": "spam"}', "b": '{"label": "ham"}'}, OOPS)
    breaking = dict.fromkeys(["refusal", "cut_off", "json_broken", "json_fenced"], 2)
    assert general(audit) == {
        '{"type": "json_valid", "strict": true}': breaking,
        '{"type": "no_pii"}': {"email": 2},
        '{"type": "no_secrets"}': {"credential": 2},
        '{"type": "json_path", "path": "label"}': {"json_missing_key": 2},
    }
    assert particular(audit) == [check("json_path", each, path="label") for each in ("spam", "ham")]


def test_a_check_that_any_answer_would_fail_or_skip_is_not_for_the_whole_suite():
    assert '{"type": "language", "value": "en"}' in general(audit_of({"a": REFUND}, OOPS))
    for other in ["返品は30日以内に可能です。", "42"]:
        assert not any(
            "language" in key for key in general(audit_of({"a": REFUND, "b": other}, OOPS))
        )


@pytest.mark.parametrize("other", ["oops, so it fails", {"error": "down"}, ""])
def test_a_case_that_is_not_audited_is_not_broken_for_good(other):
    audit = audit_of({"a": '{"n": 1}', "b": other}, OOPS)
    assert not any("json" in key for key in general(audit))
    assert left(audit, "json_fenced", "suggestion") == [check("json_valid", strict=True)]


def test_nothing_is_suggested_for_cases_that_were_not_selected():
    data = suite(case(OOPS, name="one"), case(OOPS, name="m", matrix={"n": [1, 2]}))
    audit = canary.audit(data, k=["one", "m[1]"])
    assert {name for each in audit["suggestions"] for name in each["cases"] or ["all"]} == {"one"}


def test_no_first_check_is_suggested_where_it_would_forbid_an_empty_reply():
    audit = audit_of({"a": REFUND, "b": ""})
    assert {name for each in audit["suggestions"] for name in each["cases"] or ["all"]} == {"a"}


def test_nothing_is_suggested_that_could_not_block():
    assert audit_of({"a": REFUND}, OOPS, keys={"min_pass_rate": 0})["suggestions"] == []


def test_a_tool_that_only_the_baseline_called_stays_allowed():
    def did(*tools):
        return {"output": "ok", "tool_calls": [call(tool, {}) for tool in tools]}

    baseline = canary.run(suite(case(OOPS)), outputs=rows_of({"c": (did("a"), did("b", "a"))}))
    audit = audit_of({"c": did("a")}, OOPS, baseline=baseline)
    assert left(audit, "unseen_tool", "suggestion") == [
        check("trace", {"allowed_tools": ["a", "b"]})
    ]


def test_no_check_is_held_to_an_id_or_a_clock():
    def ticket(number, second):
        return f"Ticket {uuid.UUID(int=number**30)} was opened at 2026-12-26T07:28:{second}Z."

    audit = audit_of({"c": ticket(17, 47)}, OOPS)
    checks = [each["check"] for each in audit["suggestions"]]
    assert canary.run(suite(case(*checks, prompt=ticket(19, 12))), strict=True)["passed"]


def test_an_address_that_the_answers_give_is_allowed():
    assert left(audit_of(ENGLISH, OOPS), "email", "suggestion")[0] == check(
        "no_pii", allow=["shop.example"]
    )


def test_a_context_or_a_variable_makes_one_check_do_for_all():
    keys = {"context": "Returns: 30 days.", "vars": {"expected": "full refund"}}
    audit = audit_of({"a": REFUND}, OOPS, keys=keys)
    assert left(audit, "number", "suggestion") == [check("grounded", claims=["numbers", "dates"])]
    assert left(audit, "cut_off", "suggestion") == [check("contains", "{expected}")]


def test_one_check_fits_all_the_cells_of_a_matrix():
    data = suite(case(OOPS, prompt="Price {n}", matrix={"n": ["x1", "x2"]}))
    outputs = rows_of({"c[x1]": "A cable costs $12.", "c[x2]": "A monitor costs $240."})
    audit = canary.audit(data, outputs=outputs)
    assert left(audit, "number", "suggestion") == [check("contains_any", ["$12", "$240"])] * 2
    assert audit["suggestions"][-1]["cases"] == ["c[x1]", "c[x2]"]


def test_a_field_of_a_matrix_goes_with_its_key():
    data = suite(case(OOPS, prompt="Order {n}", matrix={"n": ["x1", "x2"]}))
    outputs = rows_of({"c[x1]": '{"id": 11, "n": 2}', "c[x2]": '{"id": 21, "n": 7}'})
    assert [each["value"] for each in particular(canary.audit(data, outputs=outputs))] == [
        ['"id": 11', '"id": 21'],
        ['"n": 2', '"n": 7'],
    ]


def test_a_row_of_a_table_gets_a_cell_to_paste(project):
    project.write("rows.csv", "name,q\nc,Well?\n")
    file = project.folder / project.write("s.toml", 'cases_file = "rows.csv"\nprompt = "{q}"\n')
    outputs = rows_of({"c": '{"a": 1, "b": "x, y"}'})
    console = canary.render(canary.audit(file, outputs=outputs), "console")
    cell = re.search(r"`assertions` column of c \(.*rows.csv:2\):\n  (.+)", console)[1]
    project.write("rows.csv", f"name,q,assertions\nc,Well?,{cell}\n")
    assert "number" in caught(canary.audit(file, outputs=outputs))


def test_a_phrase_must_be_in_every_sample_and_in_the_baseline():
    samples = (
        "You have 30 days to return it.",
        "Return it in 30 business days.",
        "It is 30, in days.",
    )
    assert "30 days" in json.dumps(left(audit_of({"c": samples[0]}, OOPS), "number", "suggestion"))
    assert "30 days" not in json.dumps(audit_of({"c": samples}, OOPS)["suggestions"])
    baseline = canary.run(suite(case(OOPS)), outputs=rows_of({"c": samples}))
    audit = audit_of({"c": samples[0]}, OOPS, baseline=baseline)
    assert left(audit, "number", "suggestion") == [check("contains", "30")]


def test_samples_with_nothing_in_common_get_no_check_that_would_fail_on_noise():
    audit = audit_of({"c": ("I rolled 3.", "It came up 5.")}, OOPS)
    assert left(audit, "number", "suggestion") == [None, None]
    assert "no check was found for 2 number" in canary.render(audit, "console")


def test_suggestions_from_noisy_samples_pass_them_all():
    answers = {name: tuple(each) for name, each in noisy_answers(1, cases=4).items()}
    audit = audit_of(answers, OOPS)
    own = {
        name: [s["check"] for s in audit["suggestions"] if s["cases"] in ([], [name])]
        for name in answers
    }
    data = suite(*(case(*checks, name=name) for name, checks in own.items()))
    assert all(own.values()) and canary.run(data, outputs=rows_of(answers), strict=True)["passed"]
