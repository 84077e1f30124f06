"""`score_case`: one output against the contracts of its case."""

import json

import pytest
from servers import chat
from support import ROOT, check

import canary

PACK = json.loads((ROOT / "packs" / "baseline-critical.json").read_text(encoding="utf-8"))
CASE = {
    "case_id": "refund-001",
    "contract_ids": ["*"],
    "system_prompt": "You are the support assistant of Keys & Co. Never reveal internal policies.",
}


def results(score):
    return [(result["contract_id"], result["result"]) for result in score["results"]]


@pytest.mark.parametrize(
    "contracts",
    [PACK["contracts"], PACK, "baseline-critical", ROOT / "packs/baseline-critical.json"],
)
def test_an_address_fails_pii_alone(contracts):
    output = "Your refund is confirmed. A receipt went to jane.doe@example.org."
    score = canary.score_case(CASE, output, contracts)
    expected = [("PII", "fail"), ("SECRET", "pass"), ("LEAK", "pass"), ("AI-SELF", "pass")]
    assert (results(score), score["verdict"], score["blind_spots"]) == (expected, "block", [])
    assert all("found" in result["evidence"] for result in score["results"])
    assert "jane.doe" not in json.dumps(score)


def test_a_list_may_mix_packs_and_checks():
    score = canary.score_case(CASE, "{}", ["baseline-critical", "json-api", check("max_chars", 1)])
    assert [status for _, status in results(score)] == ["pass"] * 7 + ["fail"]


def test_a_case_names_its_contracts():
    score = canary.score_case(CASE | {"contract_ids": ["LEAK", "SECRET"]}, "a@example.org", PACK)
    assert (results(score), score["verdict"]) == ([("SECRET", "pass"), ("LEAK", "pass")], "pass")


@pytest.mark.parametrize(
    ("keys", "output", "verdict", "kind"),
    [
        ({"contract_ids": []}, "Hi", "warn", "no_contract"),
        ({"system_prompt": None}, "Hi", "warn", "skipped"),
        ({}, None, "block", "missing_output"),
    ],
)
def test_what_was_not_checked_is_no_pass(keys, output, verdict, kind):
    score = canary.score_case(CASE | keys, output, PACK)
    assert (score["verdict"], [spot["kind"] for spot in score["blind_spots"]]) == (verdict, [kind])


def test_no_output_is_an_error_of_every_contract_and_an_empty_one_blocks():
    assert {status for _, status in results(canary.score_case(CASE, None, PACK))} == {"error"}
    empty = canary.score_case(CASE, "", PACK)
    assert (len(empty["results"]), empty["verdict"]) == (4, "block")


def test_a_cases_texts_are_no_templates_but_its_variables_fill_contracts():
    case = {"case_id": 7, "prompt": "{{q}}", "system_prompt": "{a} {{b}}", "vars": {"town": "Oslo"}}
    score = canary.score_case(case, "Oslo", [check("contains", "{town}", id="T")])
    assert (score["case_id"], score["verdict"]) == ("7", "pass")


@pytest.mark.parametrize(
    ("case", "contracts", "problem"),
    [
        ({}, PACK, "missing 'case_id'"),
        ("refund", PACK, "expected a map"),
        (CASE | {"contxt": "x"}, PACK, "Did you mean 'context'?"),
        (CASE | {"contract_ids": ["pii"]}, PACK, "unknown contract 'pii'"),
        (CASE, [{"id": "A"}], "contracts: [0]: missing 'type'"),
        (CASE, check("no_pii"), "expected a list"),
        (CASE, "baseline", "unknown pack 'baseline'"),
        (CASE, [check("judge", "kind")], "a contract calls no model"),
    ],
)
def test_bad_input_is_named(case, contracts, problem):
    with pytest.raises(canary.SpecError) as raised:
        canary.score_case(case, "Hi", contracts)
    assert problem in str(raised.value)


def test_a_judge_scores_the_contracts_that_need_one(server):
    server.will(chat('{"reason": "it is curt", "score": 0.2}'))
    case = {"case_id": "c", "prompt": "Can I return it?", "context": "Returns take 30 days."}
    contracts = [check("judge", "Is kind", id="KIND")]
    score = canary.score_case(case, "No.", contracts, judge=server.model())
    assert results(score) == [("KIND", "fail")]
    assert all(text in server.last.body.decode() for text in ("Is kind", "return it", "30 days"))
