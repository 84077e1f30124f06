"""Text checks read typographic and invisible characters as a person does."""

import pytest
from support import check, finds, scored

PHRASE = "it's a non-stop deal"
SPELLINGS = [
    *(PHRASE.replace("'", each) for each in "’‘\u02bc"),
    *(PHRASE.replace(" ", each) for each in "\u00a0\u2002\u2007\u2009\u200a\u202f\u3000"),
    *(PHRASE.replace("-", each) for each in "\u2010\u2011\u2013\u2212"),
    *(
        PHRASE.replace("ea", f"e{each}a")
        for each in "\u00ad\u200b\u200d\u200e\u2060\u2066\ufe0f\ufeff"
    ),
    "\ufeffit’s\u202fa non\u2011stop de\u00adal\u200b",
]
REQUIRING = ["contains", "contains_any", "starts_with", "equals", "regex", "must_contain"]
FORBIDDING = ["not_contains", "must_not_contain"]


def result(output, assertion):
    return scored(output, assertion)["result"]


@pytest.mark.parametrize("negate", [False, True])
@pytest.mark.parametrize("kind", REQUIRING + FORBIDDING)
def test_every_text_check_finds_the_phrase_in_every_spelling(kind, negate):
    wanted = "pass" if (kind in REQUIRING) != negate else "fail"
    results = {each: result(each, check(kind, PHRASE, negate=negate)) for each in SPELLINGS}
    assert results == dict.fromkeys(SPELLINGS, wanted)


@pytest.mark.parametrize("kind", ["contains", "contains_any", "starts_with", "must_contain"])
def test_letter_case_and_look_alikes_are_ignored_together(kind):
    assertion = check(kind, 'say "it\'s ok"', case_insensitive=True)
    assert result("Say\u00a0“It’s OK”", assertion) == "pass"


@pytest.mark.parametrize(
    "assertion",
    [
        *(check(kind, "it's free") for kind in FORBIDDING),
        *(check(kind, "it's free", negate=True) for kind in ("contains", "contains_any", "regex")),
    ],
    ids=lambda each: each["type"],
)
@pytest.mark.parametrize("output", ['{"a": "it\\u2019s\\u00a0free"}', "<think>it’s free</think>No"])
def test_forbidden_text_is_found_in_escapes_and_in_thinking(output, assertion):
    assert result(output, assertion) == "fail"


@pytest.mark.parametrize("kind", FORBIDDING)
@pytest.mark.parametrize(("odd", "plain"), [("’", "'"), ("“", '"'), ("–", "-"), ("\u200b", "")])
def test_a_check_can_forbid_the_character_itself(kind, odd, plain):
    assert result(f"a{odd}b", check(kind, odd)) == "fail"
    assert result(f"a{plain}b", check(kind, odd)) == "pass"


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\u2019", r"\U00002019", r"\N{RIGHT SINGLE QUOTATION MARK}"),
        *(r"[\u2018-\u201f]", r"[^\x00-\x7f]", r"[^\x00-\xff]", "[^ -~]"),
    ],
)
def test_a_regex_can_name_the_character_by_an_escape_or_a_range(pattern):
    assertion = check("regex", pattern, negate=True)
    assert [result(each, assertion) for each in ("it’s", "it's")] == ["fail", "pass"]


def test_each_text_of_a_list_keeps_only_its_own_characters():
    assert result("it’s\u00a0free", check("contains", ["it’s free", "it's free"])) == "pass"


@pytest.mark.parametrize("output", ["a—b", "a_b", "ab"])
def test_a_different_character_stays_different(output):
    assert result(output, check("contains", "a-b")) == "fail"


def test_an_emoji_keeps_its_joiners():
    family = "👨\u200d👩\u200d👧"
    assert result(f"For the {family}", check("contains", family)) == "pass"


def test_evidence_points_into_the_reply_as_it_was_written():
    output = "\u200b\u200bOh, it’s fr\u00adee!"
    start, end = scored(output, check("regex", "it's free"))["evidence"]["span"]
    assert output[start:end] == "it’s fr\u00adee"
    assert finds(output, check("must_not_contain", "it's free")) == [
        ("it's free", "it’s fr\u00adee")
    ]


def test_json_path_reads_the_plain_form_too():
    assertion, output = check("json_path", "it's free", path="a"), '{"a": "it’s free"}'
    results = [result(output, assertion | {"negate": each}) for each in (False, True)]
    assert results == ["pass", "fail"]
