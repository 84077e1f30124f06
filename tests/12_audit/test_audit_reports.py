"""The reports of an audit, and a saved one."""

import json
import re
from xml.etree import ElementTree

import pytest
from pages import HOSTILE, Page, shown_text
from support import OOPS, ROOT, audit_of, case, check, left, suite

import canary

FROZEN = ROOT / "tests" / "formats" / "audit-1.json"
REFUND = "You have 30 days, or 60 with a receipt."
SUITE = """
    assertions = [{ type = "not_contains", value = "oops" }]

    [[cases]]
    name = "refund"
    prompt = "You have 30 days, or 60 with a receipt."
    assertions = [{ type = "starts_with", value = "You" }, { type = "no_secrets" }]
"""
CONSOLE = """\
suite: canary

Let through:
  number   2 of 2 | refund: You have [-30-]{+40+} days, or 60 with a receipt.
  cut_off  1 of 1 | refund: ends at: You have 30 days
  email    1 of 1 | refund: adds: You can also write to customer67@mail.example.com.

Add to the assertions of the suite (s.toml):
  { type = "regex", value = "[.!?。！？][^\\\\w.!?。！？]*$" },  # 1 cut_off
  { type = "no_pii" },  # 1 email

Add to the assertions of refund (s.toml:3):
  { type = "contains", value = ["30 days", "or 60"] },  # 2 number

caught nothing: not_contains (s.toml:1)
not tried: negation, other_answer, system_prompt (needs one in the suite), \
json_broken, json_fenced, json_missing_key, tool_dropped, tools_swapped, tool_loop, unseen_tool, \
wrong_sources
damaged 1 answer of 1 case, with seed 0
suggestions rest on one sample a case: if answers vary, use --repeat
verdict: warn
caught 4 of 8 mutants (50%)
"""


def test_the_bare_file_writes_every_report(bare):
    flags = ["--save", "a.json", "--junit", "a.xml", "--md", "a.md", "--html", "a.html"]
    said = bare.cli("audit", bare.write("s.toml", SUITE), *flags, status=0).stdout
    assert said == CONSOLE
    saved = json.loads(bare.read("a.json"))
    assert canary.render(saved, "console") == said
    assert "| number | 2 of 2 |" in bare.read("a.md") and '<pre>{ type = "contains"' in bare.read(
        "a.md"
    )
    page = Page(bare.read("a.html"))
    assert page.all("h1") == ["Audit: 50% caught"]
    assert page.all("b") == ["number", "cut_off", "email"]
    assert ElementTree.fromstring(bare.read("a.xml")).get("failures") == "0"


@pytest.mark.parametrize("padding", ["", "we send it with care " * 700], ids=["short", "long"])
def test_the_page_shows_a_mutant_as_a_diff_and_explains_its_columns(padding):
    audit = audit_of({"c": f"{padding}You have 30 days {padding}to decide."}, OOPS)
    markup = canary.render(audit, "html")
    (number,) = (row for row in markup.split('<details class="warn">') if "<b>number</b>" in row)
    (change,) = left(audit, "number", "change")
    assert re.findall("<(?:del|ins)>(.*?)</", number) == [
        "30",
        re.search(r"\{\+(\d+)\+\}", change)[1],
    ]
    assert "[-30-]" not in markup
    for words in ("The app's reply", "The mutant", "Share not caught", "A mutant is one of"):
        assert words in shown_text(markup)


def test_junit_is_red_only_when_the_gate_is():
    def tests_with(tag, *checks, **options):
        audit = audit_of({"c": "hello"}, *checks, keys={"judge": "none"}, **options)
        root = ElementTree.fromstring(canary.render(audit, "junit"))
        return [test.get("name") for test in root.findall(f"testcase[{tag}]")]

    blind = ["refusal", "email", "credential"]
    assert tests_with("failure", OOPS, min_score=0.9) == [*blind, "score"]
    assert tests_with("failure", OOPS, min_score=0.1) == []
    assert tests_with("system-out", OOPS, min_score=0.1) == blind
    assert tests_with("skipped", check("judge", "is kind")) == blind


def test_a_score_below_the_bar_is_never_shown_as_meeting_it():
    audit = audit_of({"c": "hello", "d": "7"}, OOPS, check("no_pii"), min_score=0.364)
    assert audit["score"] == 4 / 11
    assert "the score is 36%, below --min-score 0.364" in canary.render(audit, "console")


def test_a_large_audit_is_brief_on_the_console_and_fits_a_comment(project, cli):
    cases = (
        case(OOPS, name=f"c{n}", prompt=f"Order {n + 100} {'is ' * 9}late.") for n in range(200)
    )
    file, comment = project.folder / project.write("s.json", suite(*cases)), project.folder / "a.md"
    brief = cli("audit", file, "--md", comment).out
    assert len(brief.splitlines()) < 60 and "193 more places to add checks: see -v" in brief
    assert len(comment.read_bytes()) < 60_000 and "more places" in comment.read_text()
    assert cli("audit", file, "-v", "-k", "c19").out.count("adds: The API key") == 11


def test_text_stays_text():
    hostile = f"{HOSTILE}\n::error::It is 3 | @team [a](b)"
    audit = audit_of({hostile: hostile, "other": "fine"}, OOPS, keys={"name": hostile})
    console, markdown = canary.render(audit, "console"), canary.render(audit, "md")
    assert "\x1b" not in console and not any(
        line.lstrip().startswith("::") for line in console.split("\n")
    )
    assert "<script>" not in markdown and "<img" not in markdown
    assert {line.count(" | ") for line in markdown.split("\n") if line.startswith("| ")} == {2}
    page = Page(canary.render(audit, "html"))
    assert not page.all("script") and not page.all("img")
    assert any("<script>alert(1)</script>" in text for text in page.all("pre"))
    assert ElementTree.fromstring(canary.render(audit, "junit")).get("tests") == "10"


def test_the_frozen_sample_of_the_format_opens_whole(cli):
    assert "OK, an audit of 26 mutants" in cli("validate", FROZEN).out
    assert json.loads(cli("report", FROZEN, "--json", status=1).out) == json.loads(
        FROZEN.read_bytes()
    )
    shown = cli("report", FROZEN, "-v", status=1).out
    assert all(part in shown for part in ["Untested", "`check` catches it", "turn 1 of", "返品"])


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"format": "canary-audit/2"}, [], "this version reads 'canary-audit/1'"),
        ({"survivors": [{}]}, [], "the saved audit is damaged"),
        ({}, ["--baseline", FROZEN], "an audit is shown as it was"),
    ],
)
def test_what_report_cannot_do_with_an_audit_is_refused(project, cli, change, flags, message):
    file = project.write("a.json", json.loads(FROZEN.read_bytes()) | change)
    assert message in cli("report", project.folder / file, *flags, status=2).err
