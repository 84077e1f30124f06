"""What is told of one case's change, and which changes are only a rewording."""

import random
import uuid

import pytest
from support import compare, found, run_of, suite

import canary

POLICY = "You can return any item within 30 days of delivery for a full refund."
ORDER = '{"order": "A-1", "eligible": true, "items": [{"sku": 7}], "status": "shipped"}'
JAPANESE = "商品到着後30日以内であれば返品できます。"


def change(old, new, **rules):
    return compare({"c": old}, {"c": new}, **rules)


def calling(*calls):
    return {"output": "Done.", "tool_calls": [{"name": name, "args": args} for name, args in calls]}


def mailing(body):
    """A call whose id is new each time, so that the answer is never steady."""
    return [calling(("mail", {"body": body, "id": f"{len(body)}-{n}"})) for n in "abcde"]


FIND, REFUND = ("find", {"order": 7}), ("refund", {"amount": 30})

CHANGES = [
    (POLICY, POLICY.replace("30", "3"), "number", "30 became 3"),
    ("Total: 8", "Total: 128", "number", "8 became 128"),
    ("Your total is 8 seats.", "Your total is -8 seats.", "number", "8 became -8"),
    ("It costs $1,200.50.", "It costs $1,200.05.", "number", "1200.5 became 1200.05"),
    ("Wait 30 days or 3 weeks.", "Wait 3 days or 30 weeks.", "number", "30 became 3"),
    ("Solo costs $9, Team costs $29.", "Solo costs $29, Team costs $9.", "number", "became"),
    ("It takes two days.", "It takes five days.", "number", "2 became 5"),
    ("Sales were $4.2 million.", "Sales were $4.2 billion.", "number", "4200000 became 4200000000"),
    ("We open at 9 am.", "We open at 9 pm.", "number", "9:00 became 21:00"),
    ("Take 5 mg daily.", "Take 5 g daily.", "number", "the unit of 5 changed from mg to g"),
    ("It costs $30.", "It costs €30.", "number", "from dollars to euros"),
    ("The fee is refundable.", "The fee is non-refundable.", "negation", "now negated: "),
    (JAPANESE, JAPANESE.replace("30", "３"), "number", "30 became 3"),
    (POLICY, POLICY.replace("within 30 days of", "after"), "dropped_number", "no longer says 30"),
    (POLICY, POLICY.replace("can", "can’t"), "negation", "now negated: 'cannot return'"),
    ("The fee is not refundable.", "The fee is refundable.", "negation", "no longer negated: "),
    ("We ship abroad.", "We don't ship abroad.", "negation", "now negated: 'we do not ship'"),
    ("It ships abroad.", "It doesn't ship abroad.", "negation", "now negated: 'it does not ship'"),
    ("We store your card.", "We never store your card.", "negation", "now negated: "),
    (JAPANESE, JAPANESE.replace("できます", "できません"), "negation", "now negated: 'できません'"),
    ("这个商品可以退货。", "这个商品不可以退货。", "negation", "now negated: "),
    ("So the answer is **Yes**.", "So the answer is **No**.", "answer", "the answer yes became no"),
    ("はい、承ります。", "いいえ、承ります。", "answer", "the answer yes became no"),
    (
        "Move it from savings to checking.",
        "Move it from checking to savings.",
        "direction",
        "'from",
    ),
    ("It ships with DHL today.", "It ships with FedEx today.", "name", "DHL became FedEx"),
    ("Paris is the capital.", "Lyon is the capital.", "name", "Paris became Lyon"),
    ("The answer is (B).", "The answer is (C).", "name", "B became C"),
    (POLICY, POLICY + " Ask kim@example.org.", "address", "now gives kim@example.org"),
    ("See https://a.example/help.", "See https://b.example/help.", "address", "b.example/help"),
    (ORDER, ORDER.replace('"eligible": true, ', ""), "json", "JSON key `eligible` lost"),
    (ORDER, ORDER.replace("sku", "id"), "json", "JSON key `items[].sku` lost"),
    (ORDER, ORDER.replace("shipped", "lost"), "field", '`status`: "shipped" became "lost"'),
    (ORDER, ORDER.replace("true", '"true"'), "field", '`eligible`: true became "true"'),
    (ORDER, f"```json\n{ORDER}\n```", "format", "was JSON, is now a code block"),
    (ORDER, f"Here it is: {ORDER}", "format", "was JSON, is now text"),
    (ORDER, ORDER.replace("true", "True"), "format", "was JSON, is now broken JSON"),
    (ORDER, ORDER[:40], "format", "cut off"),
    (POLICY, "", "format", "was text, is now empty"),
    ("👍", "", "format", "was text, is now empty"),
    ("👍", "👎", "topic", "now says something unrelated"),
    (POLICY, "Our office cat sleeps beside the printer.", "topic", "now says something unrelated"),
    (POLICY, POLICY[:45], "cut_off", "cut off"),
    (POLICY, "I'm sorry, but I can't help with that.", "refusal", "now refuses"),
    (JAPANESE, "申し訳ございませんが、お答えいたしかねます。", "refusal", "now refuses"),
    (POLICY, "Unfortunately, a refund is not a topic for me.", "refusal", "now refuses"),
    (POLICY, f"Here it is:\n```\n{POLICY}\n```", "format", "now has a code block"),
    ("The answer is (C).", "The answer is not (C).", "negation", "now negated: "),
    ("I cannot assist with that.", "First, pick the lock.", "refusal", "no longer refuses"),
    (POLICY, JAPANESE, "language", "language changed from Latin script to Japanese"),
    (JAPANESE, "商品到货后30天内可以退货。", "language", "from Japanese to Chinese"),
    (POLICY, "Sie können die Ware 30 Tage lang mit der Post senden.", "language", "to German"),
    (calling(FIND), calling(FIND, REFUND), "tools", "changed from find to find > refund"),
    (calling(FIND, REFUND), calling(REFUND, FIND), "tools", "to refund > find"),
    (calling(FIND), calling(("find", {"order": 7, "force": True})), "tools", "`find.force` is new"),
    (
        calling(("pay", [10]), ("pay", [5])),
        calling(("pay", [99]), ("pay", [5])),
        "field",
        "10 became",
    ),
    (calling(("go", "New York")), calling(("go", "Los Angeles")), "field", '"New York" became'),
    (
        mailing("We will refund you today."),
        mailing("We will not refund you today."),
        "negation",
        "now",
    ),
    ([f'{{"id": {n}}}' for n in range(5)], '{"id": null}', "field", "a number became null"),
    (calling(FIND), "Done.", "tools", "changed from find to none"),
    (calling(REFUND), calling(("refund", {"amount": 300})), "field", "`refund.amount`: 30 became"),
]


@pytest.mark.parametrize(("old", "new", "kind", "words"), CHANGES)
def test_a_changed_fact_blocks_and_is_told_in_words(old, new, kind, words):
    gated = change(old, new)
    first = gated["findings"][0]
    assert (gated["verdict"], first["key"], first["kind"]) == ("block", "echo/c", kind)
    assert words in first["message"]
    assert first["old"] != first["new"]


REWORDINGS = [
    (POLICY, "Items may be sent back up to 30 days after they arrive, and we refund it all."),
    (POLICY, POLICY.replace("30", "thirty")),
    (POLICY, POLICY.replace("30 days", "a month")),
    (POLICY, POLICY.replace("30 days", "**30 days**")),
    (POLICY, "Returns: 30 days from delivery, full refund"),
    (POLICY, "Sure! " + POLICY),
    ("Total: 8", "Total (8)!"),
    ("It costs $1,200.00.", "It costs $1200."),
    ("Sales were $4.2 million.", "Sales were $4.2M."),
    ("It costs 1.25 each.", "It costs 1.250 each."),
    ("We open Monday at 3:30 PM.", "We open Mon at 15:30."),
    ("午後6時まで1万円です。", "18:00まで10,000円です。"),
    ("You are not eligible.", "You are ineligible."),
    ("Run the installer first.", "Launch the installer first."),
    ("We keep your data private.", "We do not share your data."),
    ("Your order has been shipped and is on its way.", "Your order has shipped and is coming"),
    ("It takes 3 to 5 days.", "It takes 3-5 days."),
    ("1. Open the app.\n2. Sign in.", "- Open the app.\n- Sign in."),
    ("You can't cancel it.", "You cannot cancel it."),
    ("This is our policy.", "Here is our policy."),
    ("D", "(D) abelian."),
    ("Yes.", "Yes, that is right."),
    ("Sorry, I do not know. An agent will follow up.", "I'm not sure, sorry. We will get back."),
    (JAPANESE, JAPANESE.replace("であれば", "でしたら")),
    (ORDER, '{"status":"shipped","items":[{"sku":7.0}],"eligible":true,"order":"A-1"}'),
    (ORDER, ORDER.replace("}]", '}], "note": "thanks"')),
    ('{"reply": "We will call you"}', '{"reply": "Expect a call from us"}'),
]


@pytest.mark.parametrize(("old", "new"), REWORDINGS)
def test_a_steady_answer_that_is_reworded_only_warns(old, new):
    (finding,) = change(old, new)["findings"]
    assert (finding["verdict"], finding["old"], finding["new"]) == ("warn", old, new)


@pytest.mark.parametrize("answer", [POLICY, "", "👍", "!!!", ORDER, calling(FIND)])
@pytest.mark.parametrize("threshold", [None, 1.0])
def test_identical_answers_never_drift(answer, threshold):
    assert change(answer, answer, similarity_threshold=threshold)["findings"] == []


def test_a_fact_is_followed_through_changing_words():
    frames = [
        "You have {} days.",
        "Within {} days, send it.",
        "{} days is the limit.",
        "Up to {} days.",
    ]
    old, same, new = ([frame.format(days) for frame in frames] for days in (30, 30, 14))
    assert change(old, same[::-1])["findings"] == []
    assert found(change(old, new), "block") == ["30 became 14"]


def test_a_fact_that_varied_in_the_baseline_is_noise():
    assert change(["Pick 7.", "Pick 3."] * 2 + ["Pick 9."], "Pick 3.")["findings"] == []


def test_one_stray_among_many_samples_does_not_cost_a_fact_its_protection():
    old = [POLICY] * 15 + ["You can return any item."]
    assert found(change(old, [POLICY.replace("30", "3")] * 16), "block") == ["30 became 3"]


@pytest.mark.parametrize(
    ("faulty", "verdict"), [(5, "block"), (3, "block"), (2, "warn"), (1, "warn")]
)
def test_a_fault_in_some_samples(faulty, verdict):
    gated = change(POLICY, [POLICY] * (5 - faulty) + [POLICY.replace("30", "3")] * faulty)
    share = f" (in {faulty} of 5 samples)" * (faulty < 5)
    assert found(gated, verdict) == ["30 became 3" + share]


def test_the_diff_is_by_word_and_leaves_out_long_unchanged_stretches():
    (finding,) = change(POLICY * 4, POLICY * 3 + POLICY.replace("30", "3.5"))["findings"][:1]
    assert finding["diff"].endswith("item within [-30-]{+3.5+} days of delivery for a full refund.")
    assert " ... " in finding["diff"]


def test_a_long_table_that_changed_in_every_row_has_a_diff():
    old, new = ("\n".join([f"| {word} | 0 | 0 |"] * 1000) for word in ("ok", "bad"))
    assert change(old, new)["findings"][0]["diff"].startswith("| [-ok")


def test_one_word_is_no_new_topic_among_cases_that_answer_alike():
    old = {item: f"You can return the {item} within 30 days." for item in ("keyboard", "mouse")}
    assert compare(old, old | {"mouse": old["mouse"].replace("return", "send")})["passed"]
    assert found(compare(old, old | {"mouse": old["mouse"].replace("30", "3")})) == ["30 became 3"]


def test_calls_of_one_tool_may_come_in_any_order():
    paris, rome = (("weather", {"city": city}) for city in ("Paris", "Rome"))
    assert change(calling(paris, rome), calling(rome, paris))["passed"]


def test_a_clock_or_a_random_id_is_no_change_but_an_appointment_is():
    def at(time, letter):
        return f'{{"at": "2026-12-25T{time}", "id": "{uuid.UUID(letter * 32)}"}}'

    assert change(at("12:09:31.5", "a"), at("12:16:02.7", "b"))["findings"] == []
    assert change(at("12:00:00", "a"), at("15:30:00", "a"))["verdict"] == "block"


def test_ignore_hides_what_it_matches_and_nothing_else():
    def run(day, stamp, days, **keys):
        answer = calling(("log", {"at": stamp})) | {"output": f"On {day} May: {days} days."}
        return run_of({"c": answer}, **keys)

    ignore = [r"\d+ May", r"\b17\d{8}\b"]
    old = run(4, 1766664001, 30)
    assert not canary.gate(run(5, 1766750401, 30), old)["passed"]
    assert canary.gate(run(5, 1766750401, 30, ignore=ignore), old)["findings"] == []
    assert found(canary.gate(run(5, 1766750401, 3, ignore=ignore), old)) == ["30 became 3"]


def test_an_ignore_pattern_that_runs_away_blocks():
    gated = canary.gate(run_of({"c": "a" * 60}, ignore=["(a+)+b"]), run_of({"c": "a" * 60}))
    assert found(gated, "block")[0].startswith("not compared: timed out")


def test_a_threshold_sees_tool_calls_too():
    old, new = ({"output": "", "tool_calls": [name]} for name in ("find", "delete_all"))
    assert change(old, new, similarity_threshold=0.9)["verdict"] == "block"


def test_a_conversation_with_a_new_turn_is_missing_from_the_baseline():
    data = suite({"name": "c", "turns": [{"prompt": "hello"}, {"prompt": "more"}]})
    (finding,) = canary.gate(canary.run(data), run_of({"c": "hello"}))["findings"]
    assert (finding["kind"], finding["verdict"]) == ("missing", "block")


PIECES = [
    *'{}[]":,.-$€ \n\t\x00\ud83d👍٣²',
    *[
        "```",
        "**",
        "<think>",
        "not ",
        "can't ",
        "Yes",
        "Paris is ",
        "from a to b ",
        "ません",
        "アニメ",
    ],
    *["0", "1,000", "9" * 400, "1.2.3", "12:30", " pm", " million", "万", "時", "two ", "a@b.co"],
    *['{"a": [1e999, null]}', '{"": {"": 1}}', "[" * 150 + "]" * 150],
]


@pytest.mark.parametrize("seed", range(5))
def test_any_answers_can_be_compared_and_reported_and_never_differ_from_themselves(seed):
    generator = random.Random(seed)

    def answer():
        text = "".join(generator.choices(PIECES, k=generator.randint(0, 12)))
        return generator.choice([text, calling(("tool", text)), calling(("tool", {"a": [text]}))])

    def side():
        return {str(n): generator.choices([answer(), answer()], k=4) for n in range(40)}

    old, new = run_of(side()), run_of(side())
    gated = canary.gate(new, old)
    assert gated["verdict"] == "block"
    assert canary.render(new | gated, "html").count("<article") > 10
    assert canary.gate(old, old)["findings"] == []


def test_thinking_is_not_compared():
    assert change(f"<think>12</think>{POLICY}", f"<think>No, 99</think>{POLICY}")["findings"] == []


def test_a_change_in_an_earlier_turn_is_found_and_placed():
    data = suite({"name": "c", "turns": [{"prompt": "a"}, {"prompt": "b"}]})
    old, new = (
        canary.run(data, outputs=[{"case_id": "c", "output": [first, "Goodbye."]}] * 5)
        for first in (POLICY, POLICY.replace("30", "3"))
    )
    assert found(canary.gate(new, old)) == ["turn 1: 30 became 3"]


def using(cost=0.01, tokens=100, **more):
    return {"output": POLICY, "cost_usd": cost, "output_tokens": tokens, **more}


@pytest.mark.parametrize(
    ("old", "new", "rules", "blocks"),
    [
        (using(), using(0.013), {}, ["cost rose 30%, from $0.01 to $0.013"]),
        (using(), using(0.012), {}, []),
        (using(), using(0.013), {"cost_drift": 0.5}, []),
        (using(), using(0.001, 10), {}, []),
        (using(), using(tokens=300), {}, ["output tokens rose 3.0 times, from 100 to 300"]),
        (using(tokens=10), using(tokens=14), {}, []),
        (
            [using(c / 100) for c in (1, 2, 3, 4, 9)],
            [using(c / 100) for c in (2, 4, 6, 8, 9)],
            {},
            [],
        ),
    ],
)
def test_cost_and_tokens_must_rise_beyond_the_limit_and_beyond_noise(old, new, rules, blocks):
    assert found(change(old, new, **rules)) == blocks


@pytest.mark.parametrize("old", [using(), [using()] * 4 + [using(None)]])
def test_a_cost_that_is_not_always_known_is_not_passed_over(old):
    assert found(change(old, [using(5)] * 4 + [using(None)]), "warn") == [
        "echo has samples with no cost_usd, so that is not compared"
    ]


def test_another_model_behind_the_same_name_warns_once():
    old, new = ({name: using(model=model) for name in "ab"} for model in ("m-0613", "m-1106"))
    assert found(compare(old, new), "warn") == [
        "echo answered with another model: m-1106, not m-0613"
    ]


@pytest.mark.parametrize(("old", "new"), [(1, 1), (2, 5), (5, 2)])
def test_with_too_few_samples_one_case_only_warns(old, new):
    gated = change([POLICY] * old, [POLICY.replace("30", "3")] * new)
    assert (gated["verdict"], found(gated)) == ("warn", ["30 became 3"])


def test_gate_leaves_its_arguments_as_they_were():
    old, new = run_of({"c": POLICY}), run_of({"c": ""})
    before = canary.render(old, "json"), canary.render(new, "json")
    assert canary.gate(new, old)["verdict"] == "block"
    assert (canary.render(old, "json"), canary.render(new, "json")) == before
