"""Which claims `grounded` finds supported."""

import random

import pytest
from support import case, check, finds, scored, statuses, suite

import canary

GROUNDED = check("grounded")


def unsupported(output, context, claims=None, **keys):
    return [
        text for _, text in finds(output, check("grounded", claims=claims), context=context, **keys)
    ]


@pytest.mark.parametrize(
    ("context", "output", "claims"),
    [
        ("8 seats", "Total: 128", ["128"]),
        ("8 seats", "Total: -8", ["-8"]),
        ("8 seats", "Total (8)!", []),
        ("30 days, and $89.99", "30 weeks, or 90 days", ["30", "90"]),
        ("5,000円以上", "1万円以上", ["1万"]),
        ("30000円", "3 万円", []),
        ("8 seats", "Total (12)!", ["12"]),
        ("It costs $1,500.00", "That is 1500 dollars, or $1.5k", []),
        ("thirty days", "30 days, not ninety days or two things", ["ninety"]),
        ("one hundred and twenty-five seats, a dozen doors", "125 seats and 12 doors", []),
        (
            "2,412,000 users",
            "2.4 million, or about 2,400,000, but not 2.6 million",
            ["2.6 million"],
        ),
        ("23.95 degrees", "24 degrees, not 25", ["25"]),
        ("Open 9:00 to 17:00", "From 9 to 5 pm, not 6 pm", ["6 pm"]),
        ("Version 2.14.3", "2.14.3, not 2.14.4", ["2.14.4"]),
        ("date,cases\n2022-03-20,839.663", "It peaked at 839.663", []),
        ("8 seats", "1. See passage 2 [3].\n2. It has 8 seats (in 40 words).", []),
        ("売上は12億5000万円、返品は三十日以内", "売上は1,250,000,000円で、３０日以内です", []),
        ("返品は30日以内", "九十日以内なら、十分に間に合います。一般的です。", ["九十"]),
    ],
)
def test_numbers_are_compared_by_value(context, output, claims):
    assert unsupported(output, context, "numbers") == claims


@pytest.mark.parametrize(
    ("context", "derived", "invented"),
    [
        ("A costs $120 and B $45.", "$165", "$170"),
        ("A costs $120 and B $45.", "$75", "$70"),
        ("3 lamps at $24.50", "$73.50", "$74.50"),
        ("$120 for 4 people", "$30", "$35"),
        ("$80, with 15% off", "$68", "$66"),
        ("200 errors in 80,000 requests", "0.25%", "0.35%"),
        ("$10, $20 and $45", "$75", "$85"),
        ("2 weeks", "14 days", "15 days"),
        ("Founded in 1990, sold in 2021", "31 years", "33 years"),
        ("Sent on 2025-06-18, due on June 23, 2025", "5 days", "7 days"),
        ("大人1,500円、子ども600円", "2,100円", "2,200円"),
        ("$30 within 5 days", "$150", "$35"),
    ],
)
def test_what_follows_from_the_context_is_allowed(context, derived, invented):
    assert unsupported(f"It is {derived}.", context) == []
    assert len(unsupported(f"It is {invented}.", context)) == 1


def test_a_total_may_stand_before_its_parts():
    context = "Order 58213: 3 lamps at $24.50, 1 rug at $89. Shipping is $7.50."
    assert unsupported("Your total is $170: $73.50, $89 and $7.50.", context) == []


def test_a_long_context_does_not_derive_everything():
    generator = random.Random(1)
    given = generator.sample(range(100, 1000), 50)
    invented = [number for number in range(100, 1000, 7) if number not in given]
    context = ", ".join(map(str, given))
    assert all(unsupported(f"The total is {n}.", context) == [str(n)] for n in invented)


@pytest.mark.parametrize(
    ("context", "good", "bad"),
    [
        ("On 2026-03-04", "March 4th, 2026", "March 4, 2025"),
        ("On 2026-03-04", "4 March", "3 April"),
        ("On 2026-03-04", "March 2026", "May 2026"),
        ("On 4 March 2026", "3/4/2026", "5/4/2026"),
        ("In 2026. It opens on March 4.", "2026-03-04", "2027-03-04"),
        ("2026年3月4日", "令和8年3月4日", "3月5日"),
        ("Bought on March 4, 2026; 30 days to return", "April 3, 2026", "April 9, 2026"),
    ],
)
def test_dates_are_compared_in_any_form(context, good, bad):
    assert finds(f"It is {good}, not {bad}.", GROUNDED, context=context) == [("date", bad)]


def test_quotations_must_be_in_the_context():
    context = "Solvang said: We expect steady, healthy growth next year.\n"
    context += "社長は海外展開を進めたいと述べた。"
    good = 'She said "we expect steady… growth next year", a "bold plan". 「海外展開を進めたい」'
    good += 'Click "Start a return". 「返品を申請する」を押します。'
    assert unsupported(good, context, "quotes") == []
    bad = "She said “we expect rapid growth”. 「国内事業を縮小したい」"
    assert unsupported(bad, context) == ["we expect rapid growth", "国内事業を縮小したい"]
    assert unsupported('{"summary": "growth is expected soon"}', context) == []


def test_names_must_be_in_the_context():
    context = "Marit Solvang runs the plant in Italy. 担当は田中です。"
    good = (
        "## Plant Overview\nKey Facts: On Monday, Solvang met the Italian CEO. 田中様とお客様です。"
    )
    assert unsupported(good, context) == []
    bad = "Dr. Berg runs it in Spain. Olsen said so. 佐藤様が担当です。"
    assert unsupported(bad, context) == ["Berg", "Spain", "Olsen", "佐藤"]


def test_only_the_chosen_claims_are_checked():
    output, context = "We ship 7 boxes to Spain on May 5.", "We ship boxes."
    assert [kind for kind, _ in finds(output, GROUNDED, context=context)] == [
        "number",
        "name",
        "date",
    ]
    assert unsupported(output, context, ["numbers"]) == ["7", "5"]
    with pytest.raises(canary.SpecError, match="Did you mean 'numbers'"):
        unsupported(output, context, ["number"])


def test_the_question_and_the_system_prompt_are_sources_but_an_echo_is_not():
    keys = {"prompt": "Where is order 5512?", "system_prompt": "Support closes at 6 pm."}
    assert unsupported("Ask about 5512 by 6 pm.", "No data.", **keys) == []
    echoed = canary.run(suite(case(GROUNDED, prompt="It takes 9 days.", context="It is quick.")))
    assert statuses(echoed) == ["fail"]


def test_a_context_may_be_a_list_of_passages():
    assert unsupported("30 days, not 9", ["Returns:\n30 days", {"fee": 5}]) == ["9"]


@pytest.mark.parametrize("context", [None, "", " "])
def test_with_no_context_it_is_skipped(context):
    result = scored("It takes 9 days.", GROUNDED, context=context)
    assert (result["result"], result["evidence"]) == ("skipped", {"lacks": "context"})
