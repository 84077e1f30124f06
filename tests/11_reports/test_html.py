"""The page that `--html` writes, and the other reports of `check`."""

import base64
import hashlib
import re
from xml.etree import ElementTree

from pages import HOSTILE, Page
from support import app_that_says, case, check, noisy_answers, suite


def test_the_verdict_comes_first_then_the_diffs_then_the_cases(bare):
    old = {"same": "Hello.", "reworded": "Goodbye now.", "refund": "You have 30 days."}
    bare.record(app_that_says(bare, old))
    new = old | {"reworded": "Goodbye then.", "refund": "You have 3 days."}
    bare.check(app_that_says(bare, new), "--html", "out/r.html", "--md", "r.md", "--junit", "r.xml")
    page = Page(bare.read("out/r.html"))
    assert (page.all("h1"), page.all("h2")) == (["Verdict: block"], ["Findings", "Cases"])
    assert (page.all("del"), page.all("ins")) == (["30", "now"], ["3", "then"])
    assert page.all("details", "class") == page.all("input", "value") == ["block", "warn", "pass"]
    assert "[-30-]{+3+}" in bare.read("r.md")
    junit = ElementTree.fromstring(bare.read("r.xml"))
    assert [junit.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "0"]
    assert "[-30-]{+3+}" in junit.find("*/failure").text


def test_a_block_by_the_suite_as_a_whole_is_red_in_every_report(bare):
    bare.record(app_that_says(bare, noisy_answers(0, words=(20, 60))))
    file = bare.file_for(app_that_says(bare, noisy_answers(1, words=(15, 40))))
    flags = ["--html", "r.html", "--md", "r.md", "--junit", "r.xml"]
    said = bare.cli("check", file, *flags, status=1).stdout
    assert "by the suite as a whole" in said
    assert re.search(r"\[BLOCK\] answers \d+% shorter across the suite", said)
    assert re.search(r"❌ answers \d+% shorter", bare.read("r.md"))
    assert "shorter" in ElementTree.fromstring(bare.read("r.xml")).find("*/failure").get("message")
    assert Page(bare.read("r.html")).all("article", "class")[0] == "block"


def test_text_stays_text_and_the_page_loads_nothing(bare):
    def saying(text):
        named = case(check("contains", HOSTILE + "?"), name=HOSTILE, prompt=text)
        return suite(named, name=HOSTILE)

    bare.record(saying("It is 1. " + HOSTILE))
    for command in ("run", "check"):
        bare.run(saying("It is 2. " + HOSTILE), "--html", "r.html", command=command)
        page = Page(bare.read("r.html"))
        assert "\x1b" not in bare.read("r.html")
        assert not [each for each in page.elements if each.keys() & {"src", "href", "onerror"}]
        assert any("<script>alert(1)</script>" in text for text in page.all("pre"))
        policy = page.all("meta", "content")[1]
        assert policy.startswith("default-src 'none';")
        for (source,) in (page.all("script"), page.all("style")):
            assert base64.b64encode(hashlib.sha256(source.encode()).digest()).decode() in policy
