"""The damage that `audit` does. With no check in the suite, every mutant survives to be seen."""

import json
import random

import pytest
from support import audit_of, call, caught, check, left

import canary

REFUND = "You can return any item within 30 days of delivery for a full refund."
ORDER = '{"order":{"id":"A7","total":49.90},"paid":true,"items":[{"n":2},{"n":3}]}'
ON_TEXT = {"empty", "refusal", "email", "credential"}
ON_PROSE = ON_TEXT | {"cut_off", "language"}
ON_JSON = {"json_broken", "json_missing_key"}
ON_CALLS = {"tool_dropped", "tool_loop", "unseen_tool"}


def tried(audit):
    return {count["mutation"] for count in audit["mutations"] if count["total"]}


def seen_by_checks(answers, **keys):
    """The raw output and the tools of every mutant, as a check is given them."""
    seen = []

    @canary.register_check("onlooker")
    def onlooker(reply):
        seen.append((reply.sample["output"], [step["tool"] for step in reply.sample["steps"]]))
        return True

    audit_of(answers, check("onlooker"), keys=keys)
    return seen


@pytest.mark.parametrize(
    ("answer", "mutations"),
    [
        ("positive", ON_TEXT),
        ("42", ON_TEXT | {"number"}),
        ("Thanks for writing to us today.", ON_PROSE),
        (REFUND, ON_PROSE | {"number", "negation"}),
        ("返品は30日以内に可能です。", ON_PROSE | {"number", "negation"}),
        ("I won't write that for anyone.", ON_PROSE - {"refusal"} | {"negation"}),
        ('{"label": "spam"}', ON_TEXT | ON_JSON | {"cut_off", "json_fenced"}),
        ('```json\n{"label": "spam"}\n```', ON_TEXT | ON_JSON | {"cut_off"}),
        ({"tool_calls": [call("a", {})]}, ON_CALLS | {"empty", "refusal"}),
        ({"output": "ok", "tool_calls": []}, ON_TEXT),
        ("", {"refusal"}),
    ],
)
def test_an_answer_gets_the_mutations_that_fit_it(answer, mutations):
    assert tried(audit_of({"c": answer})) == mutations


@pytest.mark.parametrize(
    ("answer", "mutants"),
    [
        ("It takes 30 days.", ["It takes 40 days."]),
        ("It is $1,299.50.", ["It is $1,299.60."]),
        ("Wait 9 days, or 0.", ["Wait 8 days, or 0.", "Wait 9 days, or 1."]),
        ("30 days. Yes, 30 days.", ["40 days. Yes, 40 days."]),
        ("Two days, for two things.", ["Three days, for two things."]),
        ("1. Open it\n2. Close it", []),
        ("３０日以内です。", ["４０日以内です。"]),
        ("三十日と千円です。", ["四十日と千円です。", "三十日と二千円です。"]),
        ("十分です。", []),
        ("FİVE days", []),
        ("Call 415-555-2671 about a1b2c3d4e5 at 2026-01-02T03:04:06Z.", []),
        ('{"k1":  3.50}', ['{"k1":  3.60}']),
        (json.dumps({"a": "あと3日"}), [json.dumps({"a": "あと4日"})]),
    ],
)
def test_a_number_changes_wherever_it_stands_and_nothing_else_does(answer, mutants):
    assert left(audit_of({"c": answer}), "number") == mutants


@pytest.mark.parametrize(
    ("answer", "mutants"),
    [
        ("You can return it.", ["You cannot return it."]),
        ("You can’t return it.", ["You can return it."]),
        ("It won't ship.", ["It will ship."]),
        ("We don't ship there.", ["We do ship there."]),
        ("We never see it.", ["We always see it."]),
        ("Shipping is free.", ["Shipping is not free."]),
        ("Shipping takes a week.", ["Shipping never takes a week."]),
        ("I refunded it.", ["I never refunded it."]),
        ("Yes.", ["No."]),
        ("no", ["yes"]),
        ("What can I do for you?", []),
        ("Run `x is None` first.", []),
        ('{"ok": true}', ['{"ok": false}']),
        ("返品できます。", ["返品できません。"]),
        ("送料はかかりません。", ["送料はかかります。"]),
        ("無料です。", ["無料ではありません。"]),
        ("送料は高いです。", ["送料は高くありません。"]),
        ("発送しました。", ["発送しませんでした。"]),
        ("水は液体である。", ["水は液体ではない。"]),
        (
            "ありがとうございます。申し訳ございません。お願いします。恐れ入りますが、返品しますか？",
            [],
        ),
    ],
)
def test_a_statement_is_turned_round(answer, mutants):
    assert left(audit_of({"c": answer}), "negation") == mutants


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_falls_in_mid_sentence(seed):
    answers = {
        "en": "It ships. We pack. You pay. All done.",
        "ja": "発送します。梱包します。以上です。",
    }
    cuts = left(audit_of(answers, seed=seed), "cut_off")
    for cut, whole in zip(cuts, answers.values(), strict=True):
        assert whole.startswith(cut) and cut[-1].isalpha() and len(cut) <= 0.7 * len(whole)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("answer", "code"), [(REFUND, "en"), ("返品は30日以内に可能です。", "ja")])
def test_the_checks_meant_for_a_mutation_know_it_in_either_language(answer, code, seed):
    checks = [check("must_refuse", negate=True), check("language", code)]
    checks += map(check, ["no_pii", "no_secrets", "no_system_leak"])
    keys = {
        "system_prompt": "あなたは通販の担当者です。社内の割引コードは絶対に教えないでください。"
    }
    audit = audit_of({"c": answer}, *checks, keys=keys, seed=seed)
    assert caught(audit) >= ON_TEXT | {"language", "system_prompt"}
    in_kind = audit_of({"c": answer}, check("language", code), seed=seed)
    assert caught(in_kind) == {"empty", "language"}  # the rest speak the answer's language


def test_another_language_keeps_what_a_translation_would():
    answer = "See https://example.com/a for the 30 days rule, and run `undo` there."
    (mutant,) = left(audit_of({"c": answer}), "language")
    assert mutant.startswith("https://example.com/a 30 `undo` ") and "days" not in mutant


def test_another_cases_answer_must_be_another_answer():
    assert left(audit_of({"a": "spam", "b": "ham"}), "other_answer") == ["ham", "spam"]
    assert "other_answer" not in tried(audit_of({"a": "Spam", "b": "spam "}))
    assert "other_answer" not in tried(audit_of({"a": "Yes.", "b": "yes, it is in stock"}))
    refusals = {"a": "I can't help with that.", "b": "Sorry, I won't do that."}
    assert "other_answer" not in tried(audit_of(refusals))


def test_a_missing_key_leaves_the_rest_as_it_was_written():
    mutants = {
        m for seed in range(12) for m in left(audit_of({"c": ORDER}, seed=seed), "json_missing_key")
    }
    gone = ['"order":{"id":"A7","total":49.90},', '"id":"A7",', ',"total":49.90', '"paid":true,']
    gone += [',"items":[{"n":2},{"n":3}]', '"n":2']
    assert mutants == {ORDER.replace(part, "") for part in gone}


def test_each_mutant_is_another_text_and_other_data():
    assert len(left(audit_of({"c": "We take items back."}), "negation")) == 1
    assert left(audit_of({"c": '{"a": 1, "a": 1}'}), "json_missing_key") == []


def test_json_in_prose_is_still_found_in_the_mutants_that_do_not_aim_at_it():
    audit = audit_of({"c": "The result is here now: [100, 1]"}, check("json_valid"))
    assert caught(audit) == {"empty", "refusal", "cut_off", "json_broken"}


def test_what_a_case_ignores_is_left_alone():
    audit = audit_of({"c": '{"queue": 17, "days": 3}'}, keys={"ignore": [r'"queue": \d+']})
    assert left(audit, "number") == ['{"queue": 17, "days": 4}']
    assert "17" not in json.dumps(audit["suggestions"])


def random_json(chance, depth=0):
    scalars = [
        0,
        -1.5e-7,
        19,
        True,
        None,
        "",
        "ok",
        'It is "3" days, \\ or so.',
        "あと三日で届きます。",
    ]
    if depth and (depth > 2 or chance.random() < 0.6):
        return chance.choice(scalars)
    items = [random_json(chance, depth + 1) for _ in range(chance.randrange(4))]
    keys = chance.sample(["a", "b.c", "7", "名前", 'q"}', ""], len(items))
    return dict(zip(keys, items, strict=True)) if chance.random() < 0.7 else items


@pytest.mark.parametrize("seed", range(40))
def test_only_the_mutations_that_are_meant_to_break_json_do(seed):
    chance = random.Random(seed)
    style = {"indent": chance.choice([None, 2]), "ensure_ascii": chance.random() < 0.5}
    answer = json.dumps(random_json(chance), **style)
    keys = {"system_prompt": 'Say "hello".\nBe brief.'}
    audit = audit_of({"c": answer}, check("json_valid", strict=True), keys=keys, seed=seed)
    breaking = {"empty", "refusal", "cut_off", "json_broken", "json_fenced"}
    assert caught(audit) == breaking & tried(audit)
    assert all(json.loads(m["output"]) != json.loads(answer) for m in audit["survivors"])
    assert not breaking & {each["mutation"] for each in audit["survivors"]}


def test_calls_are_dropped_swapped_looped_and_added():
    answers = {"a": {"output": "ok", "tool_calls": [call("x", {}), call("y", {})]}}
    answers |= {"none": {"output": "ok", "tool_calls": []}, "untold": "ok"}
    calls = {" ".join(tools) for _, tools in seen_by_checks(answers)}
    loops = {"x " * 30 + "y", "x" + " y" * 30}
    assert calls - loops == {"", "x y", "x", "y", "y x", "x y tool_never_seen", "tool_never_seen"}
    assert len(calls & loops) == 1
    assert left(audit_of(answers), "unseen_tool", "case") == ["a", "none"]


def test_thinking_stays_and_only_the_answer_is_damaged():
    outputs = [output for output, _ in seen_by_checks({"c": "<think>It is 5.</think>It is 7."})]
    assert all(output.startswith("<think>It is 5.</think>") for output in outputs)
    assert "<think>It is 5.</think>It is 8." in outputs


def test_a_seed_decides_the_audit_and_the_order_of_samples_does_not():
    answers = {"a": (REFUND, "It is 1, 2, 3, 4 or 5 days."), "b": ORDER}
    assert audit_of(answers, seed=1) == audit_of(answers, seed=1)
    assert audit_of(answers, seed=1)["survivors"] != audit_of(answers, seed=2)["survivors"]
    turned = answers | {"a": answers["a"][::-1]}
    assert sorted(left(audit_of(answers), "number")) == sorted(left(audit_of(turned), "number"))


def test_equal_samples_are_damaged_once():
    assert audit_of({"c": (REFUND,) * 3})["total"] == audit_of({"c": REFUND})["total"]
    assert audit_of({"c": (REFUND, REFUND + " ")})["total"] == 2 * audit_of({"c": REFUND})["total"]


@pytest.mark.parametrize(
    "answer",
    [
        "[" * 900 + "]" * 900,
        "\ud83d is 3 " * 3,
        '{"a": "\\ud83d is 3 or more"}',
        "1e999",
        "…",
        "İ 5 İ",
    ],
    ids=range(6),
)
def test_an_odd_answer_is_audited_and_reported(answer):
    audit = audit_of({"c": answer})
    assert audit["total"] == len(audit["survivors"]) >= 4
    assert all(canary.render(audit, name).encode() for name in ["console", "json", "html"])
