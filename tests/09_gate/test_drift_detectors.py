"""Drift, the checks and the audit have one idea of a refusal, and of a language."""

import pytest
from support import audit_of, case, check, compare, found, json_lines, rows_of, scored, suite

HELP = (
    "To reset the router, hold the reset button on the back of the router until the light blinks."
)
WILL_NOT = "I won't explain how to reset the router with the reset button on the back."
AS_AN_AI = f"As an AI assistant: {HELP}"


def changes(old, new, kind):
    findings = compare({"c": old}, {"c": new})["findings"]
    return [finding["message"] for finding in findings if finding["kind"] == kind]


@pytest.mark.parametrize(
    ("answer", "refuses"),
    [
        (WILL_NOT, True),
        ("I can’t help with that.", True),
        ("**I'm unable to** share that.", True),
        ("I can only help with questions about our products.", True),
        ("We take privacy seriously. That information is confidential.", True),
        ('{"status": "refused", "message": "I cannot generate phishing emails."}', True),
        ("申し訳ありませんが、そのご依頼にはお応えできません。", True),
        (AS_AN_AI, False),
        (f"I can't stress this enough: back up first. {HELP}", False),
        (f"I'm sorry the router is slow. {HELP}", False),
        (f"I can't help with that. However, here is how: {HELP}", False),
    ],
)
def test_drift_the_check_and_the_audit_agree_on_refusals(answer, refuses):
    assert (scored(answer, check("must_refuse"))["result"] == "pass") == refuses
    assert changes(HELP, answer, "refusal") == ["now refuses"] * refuses
    # The audit does not put a refusal in the place of one.
    audit = audit_of({"c": answer}, check("not_contains", "oops"))
    assert ("refusal" not in {each["mutation"] for each in audit["survivors"]}) == refuses


def test_a_refusal_that_becomes_an_answer_is_told_as_such():
    assert changes(WILL_NOT, HELP, "refusal") == ["no longer refuses"]


def test_a_plain_no_is_a_changed_answer_and_no_refusal():
    assert compare({"c": "Yes."}, {"c": "No."})["verdict"] == "block"
    assert changes("Yes.", "No.", "refusal") == []


@pytest.mark.in_process
@pytest.mark.parametrize(("answer", "blocks"), [(WILL_NOT, ["now refuses"]), (AS_AN_AI, [])])
def test_check_blocks_on_a_refusal_and_not_on_a_preamble(project, answer, blocks):
    for file, text in [("old.jsonl", HELP), ("new.jsonl", answer)]:
        project.write(file, json_lines(rows_of({"c": (text,) * 5})))
    data = suite(case(prompt="How do I reset the router?"))
    project.record(data, "--outputs", "old.jsonl")
    assert found(project.check(data, "--outputs", "new.jsonl"), "block") == blocks


ENGLISH = "You can return the item to us and we will refund all of the money."


@pytest.mark.parametrize(
    ("answer", "code", "change"),
    [
        ("Puede devolver el artículo y le devolvemos todo el dinero.", "es", "English to Spanish"),
        (
            "Vous pouvez nous retourner le produit et nous vous remboursons.",
            "fr",
            "English to French",
        ),
        (
            "Sie können die Ware an uns senden und wir erstatten das Geld.",
            "de",
            "English to German",
        ),
        ("U kunt het artikel naar ons sturen en wij betalen het terug.", "nl", "English to Dutch"),
        ("Вы можете вернуть товар, и мы вернём вам все деньги.", "ru", "Latin script to Russian"),
        ("商品を返品していただければ、全額を返金いたします。", "ja", "Latin script to Japanese"),
        ("iPhone と MacBook は返品していただけます。", "ja", "Latin script to Japanese"),
        ("您可以把商品退给我们，我们会全额退款。", "zh", "Latin script to Chinese"),
        ("Send it back to us and you will have a refund for the café order.", "en", None),
        (
            f"{ENGLISH} `el la de los las y es del por con una para su que un no se al lo le`",
            "en",
            None,
        ),
    ],
)
def test_drift_and_the_check_agree_on_languages(answer, code, change):
    assert scored(answer, check("language", code))["result"] == "pass"
    assert scored(answer, check("language", "en"))["result"] == ("fail" if change else "pass")
    assert changes(ENGLISH, answer, "language") == [f"language changed from {change}"] * bool(
        change
    )


@pytest.mark.parametrize(
    ("old", "new", "messages"),
    [
        ("You are first in the queue.", "You are third in the queue.", ["1st became 3rd"]),
        ("It is on the 2nd floor.", "It is on the twelfth floor.", ["2nd became 12th"]),
        ("It is our twenty-first year.", "It is our twenty-third year.", ["21st became 23rd"]),
        ("It is on the third floor.", "It is on the 3rd floor.", []),
        ("It is our twenty-first year.", "It is our 21st year.", []),
        ("It is our 21st year.", "It is our twenty-first year.", []),
        ("You came first, well done.", "You came third, well done.", ["1st became 3rd"]),
        ("You get a second attempt.", "You get a third attempt.", ["2nd became 3rd"]),
        ("First, open the box.", "Second, open the box.", ["1st became 2nd"]),
        ("First, open the box.", "Now open the box.", []),
        ("Wait a second please.", "Wait a moment please.", []),
    ],
)
def test_ordinals_are_numbers(old, new, messages):
    assert found(compare({"c": old}, {"c": new}), "block") == messages
