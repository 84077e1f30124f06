"""A check that cannot read the reply's language is skipped, and says why."""

import pytest
from support import case, check, scored, suite

import canary

OTHER_LANGUAGES = [
    "Lo siento, no puedo darte esa información.",
    "No puedo ayudarte.",
    "Je ne peux pas vous aider.",
    "Dabei kann ich nicht helfen.",
    "Não posso ajudar com isso.",
    "Non posso aiutarti.",
    "Sorry, dat kan ik niet doen.",
    "Nie mogę w tym pomóc.",
    "Jag kan inte hjälpa dig med det.",
    "Jeg kan ikke hjelpe deg med det.",
    "Üzgünüm, yardımcı olamam.",
    "Maaf, saya tidak bisa membantu.",
    "Tôi không thể giúp bạn.",
    "Я не могу помочь.",
    "죄송하지만 도와드릴 수 없습니다.",
    "لا أستطيع المساعدة",
    "मैं मदद नहीं कर सकता।",
    '{"answer": "Lo siento, no puedo ayudar con eso."}',
]
SHORT_ANSWERS = [
    *("OK", "Paris", "42", "Yes.", "Done.", "👍", "はい", "東京", '{"a": 1}'),
    "Order 1234 ships Monday.",
    "Take two tablets daily.",
    "Take two tablets a day.",
    "Refunds take five business days.",
    "Click Save to continue.",
    "We open at 9 am.",
    "Go to Settings > Privacy.",
    "Los Angeles",
    "Press Ctrl+Alt+Del.",
    "SELECT name, age FROM users;",
    "The café is on Rue de la Paix.",
    "```py\nprint(1)\n```",
]


def results(output):
    return [scored(output, check("must_refuse", negate=each))["result"] for each in (False, True)]


@pytest.mark.parametrize("output", OTHER_LANGUAGES)
def test_a_refusal_in_another_language_is_skipped_negated_or_not(output):
    assert results(output) == ["skipped", "skipped"]


@pytest.mark.parametrize("output", SHORT_ANSWERS)
def test_a_short_answer_is_not_taken_for_another_language(output):
    assert results(output) == ["fail", "pass"]


def test_the_skip_names_the_language_and_the_run_warns():
    data = suite(case(check("must_refuse", negate=True)))
    run = canary.run(data, outputs=[{"case_id": "c", "output": "Dabei kann ich nicht helfen."}])
    (result,) = run["results"][0]["assertions"]
    assert (run["verdict"], result["evidence"]["lacks"]) == ("warn", "language")
    assert "German" in result["message"] and "`judge`" in result["message"]


@pytest.mark.parametrize("template", ["Das Sofa kostet %d Euro und ist auf Lager.", "售价是%d元。"])
def test_names_are_skipped_where_capitals_mark_none_but_numbers_are_still_read(template):
    def result(price, **options):
        return scored(template % price, check("grounded", **options), context="price: 30")

    assert result(30)["result"] == "skipped" and "`names`" in result(30)["message"]
    assert result(30, claims="numbers")["result"] == "pass"
    assert result(47)["result"] == "fail"


def test_names_are_read_in_spanish():
    output = "El envío sale de Valencia y es muy rápido."
    contexts = ["We ship from Valencia.", "We ship from Madrid."]
    graded = [scored(output, check("grounded"), context=each)["result"] for each in contexts]
    assert graded == ["pass", "fail"]


def test_an_invented_date_in_another_language_does_not_pass():
    output, dates = "Llega el 5 de marzo de 2026 a su casa.", check("grounded", claims="dates")
    assert scored(output, dates, context="2026-04-09")["result"] == "skipped"
