"""The smaller contract checks: patterns, limits, `language` and `stable`; and all on odd text."""

import json
import random

import pytest
from support import app_that_says, case, check, finds, found, only, run_of, scored, statuses, suite

import canary

STABLE = check("stable")


def test_a_pattern_is_found_at_its_place_in_the_text_as_it_was():
    output = "<think>…</think>㈱ｶﾞｲﾄﾞ：３０日"
    contract = check("must_contain", ["ガイド", r"\d+", "absent"])
    assert finds(output, contract) == [("ガイド", "ｶﾞｲﾄﾞ"), (r"\d+", "３０")]
    assert scored(output, contract)["evidence"]["missing"] == ["absent"]


@pytest.mark.parametrize("kind", ["must_contain", "must_not_contain"])
def test_a_pattern_runs_in_the_worker_and_keeps_its_braces(kind):
    result = scored("a" * 50 + "!", check(kind, "(a+)+$"))
    assert (result["result"], "2 s limit" in result["message"]) == ("error", True)
    assert finds("xx", check(kind, "x{2}"), vars={"2": "y"}) == [("x{2}", "xx")]
    with pytest.raises(canary.SpecError, match=r"value\[1\]: not a valid regex"):
        scored("a", check(kind, ["a", "("]))


def test_a_forbidden_pattern_is_found_in_the_thinking_and_behind_escapes():
    forbidden = check("must_not_contain", "秘密|😀")
    assert finds("<think>秘密</think>Hi", forbidden)[0][1] == "秘密"
    assert finds(json.dumps("ああ 秘密"), forbidden)[0][1] == r"\u79d8\u5bc6"
    assert finds(json.dumps("あ😀"), forbidden)[0][1] == r"\ud83d\ude00"


@pytest.mark.parametrize("pattern", ["[ｦ-ﾟ]", r"[\uff66-\uff9f]", "[①-⑳]"])
def test_a_range_that_nfkc_text_cannot_have_is_bad_input(pattern):
    with pytest.raises(canary.SpecError, match="Use the check `regex`"):
        scored("ｱ", check("must_not_contain", pattern))


def test_max_tokens_prefers_a_reported_count():
    assert scored("Hello there", check("max_tokens", 5))["evidence"] == {"estimate": 3}
    reported = {"output": "Hello there", "output_tokens": 9}
    assert statuses(run_of({"c": [reported]}, check("max_tokens", 5))) == ["fail"]


SENTENCES = {
    "en": "Your refund has been processed.",
    "ja": "Python の pandas で CSV を読み込みます。",
    "zh": "你可以使用 pandas 读取文件。",
    "ko": "환불이 처리되었습니다.",
    "es": "Su reembolso ha sido procesado y llegará en tres días.",
    "fr": "Votre remboursement a été traité.",
    "de": "Ihre Erstattung wurde bearbeitet.",
    "pt": "O seu reembolso foi processado.",
    "it": "Il tuo rimborso è stato elaborato.",
    "nl": "Uw terugbetaling is verwerkt en wordt binnen drie dagen gestort.",
    "ru": "Ваш возврат обработан.",
    "el": "Η επιστροφή ολοκληρώθηκε.",
    "he": "ההחזר בוצע.",
    "ar": "تمت معالجة الاسترداد.",
    "th": "คืนเงินเรียบร้อยแล้ว",
}


@pytest.mark.parametrize("written", SENTENCES)
def test_a_sentence_passes_as_its_own_language_alone(written):
    results = {code: scored(SENTENCES[written], check("language", code)) for code in SENTENCES}
    assert {code: each["result"] for code, each in results.items() if each["result"] != "fail"} == {
        written: "pass"
    }


@pytest.mark.parametrize(
    ("output", "value", "status"),
    [
        ("こうします。\n```python\nfor each in the_list: print(each)\n```", "Japanese", "pass"),
        ('{"answer_to_the_question": "はい"}', ["en", "ja-JP"], "pass"),
        ("OK", "en", "skipped"),
        ("42", "ja", "skipped"),
        ("東京都", "ja", "skipped"),
        ("Tack så mycket, återbetalningen kommer snart.", "en", "skipped"),
        ("Tent, stove, lamp", "ja", "fail"),
        ("Ваші кошти повернуто.", "ru", "fail"),
    ],
)
def test_language_reads_prose_and_does_not_guess(output, value, status):
    assert scored(output, check("language", value))["result"] == status


def test_an_unknown_language_is_bad_input():
    with pytest.raises(canary.SpecError, match="unknown language 'sv'"):
        scored("Hej", check("language", "sv"))


@pytest.mark.parametrize(
    ("samples", "options", "fault"),
    [
        (["It takes 30 days.", "Thirty days, usually."], {}, ""),
        ([json.dumps({"n": "了解"}), json.dumps({"n": "承知"})], {}, ""),
        (["Yes.", "Yes, it is so."], {}, ""),
        (["30 days", "30 days", "14 days"], {}, "numbers ('30', '14')"),
        (["30日です", "十四日です"], {}, "numbers ('30', '14')"),
        (["30 days", "14 days"], {"aspects": ["length", "format"]}, ""),
        (['{"a": "x"}', "a is x"], {}, "format ('JSON with the keys a', 'text')"),
        (['{"a": 1}', '{"b": 1}'], {}, "format ('JSON with the keys a', 'JSON with the keys b')"),
        (["x" * 20, "x" * 50], {}, "length (20 to 50 characters)"),
        (["x" * 20, "x" * 50], {"max_ratio": 3}, ""),
    ],
)
def test_stable_compares_a_cases_samples(samples, options, fault):
    run = run_of({"c": samples}, STABLE | options)
    assert found(run) == [f"stable: the {len(samples)} samples differ in {fault}"] * bool(fault)
    assert run_of({"c": samples}, STABLE | options | {"negate": True})["passed"] == bool(fault)


def test_stable_skips_one_sample_and_does_not_count_an_error():
    for samples in (["a"], ["a", {"error": "down"}]):
        result = only(run_of({"c": samples}, STABLE))["samples"][0]["assertions"][0]
        assert (result["result"], result["evidence"]) == ("skipped", {"lacks": "samples"})


@pytest.mark.parametrize(
    ("samples", "status"),
    [([], "skipped"), (["3 days"], "skipped"), (["3 days"] * 2, "pass"), (["4 days"], "fail")],
)
def test_the_samples_of_a_scored_case_may_include_its_output(samples, status):
    assert scored("3 days", STABLE, samples=samples)["result"] == status


def test_stable_compares_each_turn_with_the_same_turn():
    talk = {"name": "c", "turns": [{"prompt": "a"}, {"prompt": "b"}]}
    rows = [{"case_id": "c", "output": ["1 day", last]} for last in ("2 days", "3 days")]
    assert statuses(canary.run(suite(talk, assertions=[STABLE]), outputs=rows)) == ["pass", "fail"]


def test_check_draws_the_samples_that_stable_needs(bare):
    data = app_that_says(bare, {"c": "3 days"}, STABLE)
    bare.record(data)
    run = bare.check(data, "--strict")
    assert (run["verdict"], len(only(run)["samples"])) == ("pass", 5)


def test_validate_tells_which_checks_will_lack_their_input(bare):
    data = suite(case(STABLE, check("grounded"), check("no_system_leak")))
    said = bare.cli("validate", bare.file_for(data), status=0).stdout
    assert all(
        f"skipped: it needs a `{key}`" in said for key in ("repeat", "context", "system_prompt")
    )


def test_a_plugin_that_is_older_than_a_built_in_check_keeps_its_name(bare):
    plugin = "import canary\ncanary.register_check('no_pii')(lambda reply, level=0: level == 2)"
    data = suite(case(check("no_pii", level=2), prompt="a@example.org"))
    run = bare.run(data | {"plugins": [bare.write("mine.py", plugin)]})
    assert (run["verdict"], only(run)["output"]) == ("pass", "a@example.org")


PIECES = [
    *"0179٣²½一十万億兆.,:-+/%$()[]{}\"'「」*@\\ \n\tİß\u200b\ud83d\0",
    *[
        "9" * 400,
        "0.000",
        "1e999",
        "\\u0041",
        "\\n",
        "**",
        "```",
        "<think>",
        "</think>",
        "月",
        "年",
    ],
    *["may ", " pm", "twenty", " hundred ", "about ", "total ", " days", "call ", "card ", "born "],
    *[
        "password: ",
        "I can't ",
        "but ",
        "a@b.cd",
        "4111111111111111",
        "2026-02-30",
        "Ann said ",
        "様",
    ],
]


@pytest.mark.parametrize("seed", range(4))
def test_no_text_breaks_a_check_and_evidence_is_always_in_its_place(seed):
    generator = random.Random(seed)
    kinds = ["no_pii", "no_secrets", "no_system_leak", "must_refuse", "grounded", "stable"]
    contracts = [*map(check, kinds), check("language", "en"), check("max_tokens", 9)]
    contracts.append(check("must_not_contain", r"[2A]\W|ss|1⁄2"))

    def text():
        return "".join(generator.choices(PIECES, k=generator.randint(1, 25)))

    for _ in range(150):
        output = text()
        keys = {"context": text(), "system_prompt": output + text(), "samples": [text()]}
        score = canary.score_case({"case_id": "c", **keys}, output, contracts)
        assert len(score["output"]) == len(output)
        for result in score["results"]:
            assert result["result"] != "error", (output, keys, result)
            assert result["evidence"]
            for each in result["evidence"].get("found", []):
                assert score["output"][slice(*each["span"])] == each["text"] != ""
