"""The reports of a comparison, and a comparison that was saved."""

import contextlib
import copy
import json
import re
from xml.etree import ElementTree

import pytest
from manual import text_of
from pages import HOSTILE, Page, shown_text
from support import BAD, FINE, GOOD, ROOT, case, provider, run_of, suite

import canary

pytestmark = pytest.mark.in_process

FROZEN = ROOT / "tests" / "formats" / "comparison-1.json"
FORMATS = ("console", "json", "junit", "md", "html")
SENTENCE = "a is better than b: its pass rate is 80 points higher."


def runs():
    """The second breaks eight of ten cases."""
    old = {f"c{n}": f"{GOOD} {n}" for n in range(10)}
    return run_of(old, FINE), run_of(old | {f"c{n}": f"{BAD} {n}" for n in range(2, 10)}, FINE)


def worse(project, *flags, **options):
    files = map(project.write, ("a", "b"), runs())
    return project.cli("compare", *files, *flags, **options)


@pytest.mark.parametrize("format", ["console", "junit", "md", "html"])
def test_every_report_has_the_figures_and_the_conclusion(format):
    report = canary.render(canary.compare(*runs()), format)
    expected = ["100% (72% to 100%)", "pass^5", "b against a: -80 points (-100 to -48)", SENTENCE]
    expected.append("b did worse in 8 cases: c2 (0 of 5, against 5 of 5)")
    assert [each for each in expected if each not in report] == []


@pytest.mark.parametrize(("flags", "failures"), [([], 0), (["--fail-if-worse"], 1)])
def test_junit_fails_only_with_the_exit_status(project, flags, failures):
    worse(project, "--junit", "j.xml", *flags, status=failures)
    root = ElementTree.fromstring(project.read("j.xml"))
    messages = [each.get("message") for each in root.iter("failure")]
    assert messages == ["b is worse than a"] * failures
    assert len(list(root.iter("testcase"))) == 1


def test_github_gets_an_annotation_and_a_summary(project):
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(project.folder / "summary.md")}
    printed = worse(project, "--fail-if-worse", env=env, status=1).stdout
    assert re.search(r"(?m)^::error .*::b is worse than a$", printed)
    assert f"**{SENTENCE}**" in project.read("summary.md")


def test_the_page_has_the_answers_side_by_side_with_those_that_differ_first():
    page = canary.render(canary.compare(*runs()), "html")
    rows = [shown_text(row) for row in re.findall(r"(?s)<tr>.*?</tr>", page.split(">Cases<")[1])]
    assert rows[:2] == ["Case a b", f"c2 hello 5 of 5 passed {GOOD} 2 0 of 5 passed {BAD} 2"]
    assert [row.split()[0] for row in rows[-2:]] == ["c0", "c1"]


def test_the_page_plots_each_interval_where_it_lies():
    page = Page(canary.render(canary.compare(*runs()), "html"))
    ranges = [(each["x1"], each["x2"]) for each in page.elements if each.get("class") == "range"]
    assert ranges[0] == ("72.2%", "100.0%") and len(ranges) == 3
    assert page.all("circle", "cx") == ["100.0%", "20.0%", "10.0%"]


def test_the_page_fits_a_phone_and_loads_nothing(project, page):
    worse(project, "--html", "page.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto((project.folder / "page.html").as_uri())
    assert (page.inner_text("h1"), len(requests)) == ("Better: a", 1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_hostile_text_stays_text_in_every_report():
    text = f"{HOSTILE} | [link](https://example.org) @team\n::error::made up\n# Heading"
    judge = provider("fixture", default=json.dumps({"reason": text, "winner": "tie"}))

    def side(label, answer, extra):
        cases = [case(FINE, name=f"{n} {text}", prompt=text) for n in ("both", "error", extra)]
        rows = [{"case_id": each["name"], "output": f"{answer} {text}"} for each in cases]
        rows[1]["error"] = text
        on = provider("echo") | {"label": f"{label} {text}"}
        return canary.run(suite(*cases, on=on, name=text), outputs=rows)

    result = canary.compare(side("a", GOOD, "gone"), side("b", BAD, "new"), judge=judge)
    console, saved, junit, markdown, html = (canary.render(result, each) for each in FORMATS)
    assert json.loads(saved)["cases"][0]["answers"][1]["reason"] == text
    assert not any("\x1b" in report for report in (console, junit, markdown, html))
    assert not re.search(r"(?m)^\s*(::|# Heading)", console + markdown)
    assert not re.search(r"<script|<img|\]\(|@team", markdown)
    table = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in table} == {4}
    assert not list(ElementTree.fromstring(junit).iter("script"))
    page = Page(html)
    assert page.all("img") == [] and "alert(1)" not in "".join(page.all("script"))
    assert "<script>alert(1)</script>" in shown_text(html)


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--fail-if-worse"], 1)])
def test_report_shows_a_saved_comparison_as_it_was(project, flags, status):
    first = worse(project, *flags, "--save", "c.json", "--html", "1.html", status=status)
    again = project.cli("report", "c.json", "--html", "2.html", status=status)
    assert (again.stdout, project.read("2.html")) == (first.stdout, project.read("1.html"))
    assert project.cli("validate", "c.json").stdout == "c.json: OK, a comparison of 2 sides\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["report", "c.json", "--strict"],
        ["report", "c.json", "--baseline", "a"],
        ["report", "c.json", "a"],
        ["compare", "c.json", "a"],
        ["compare", "c.json"],
        ["review", "c.json"],
    ],
)
def test_a_comparison_is_not_taken_for_a_run(project, arguments):
    worse(project, "--save", "c.json")
    assert "comparison" in project.cli(*arguments, status=2).stderr


def test_the_frozen_comparison_opens(project):
    flags = "--html", "c.html", "--md", "c.md", "--junit", "c.xml"
    printed = project.cli("report", FROZEN, *flags, status=0).stdout
    assert "large is better than small: its pass rate is " in printed
    assert "left out 1 case that only large has: warranty\n" in printed
    assert "The judge prefers this. It gives the policy." in shown_text(project.read("c.html"))


def test_the_docs_give_every_key_of_the_format():
    judge = provider("fixture", default='{"winner": "tie"}')
    frozen, fresh = json.loads(FROZEN.read_text()), canary.compare(*runs(), judge=judge)
    documented = set(re.findall(r'"(\w+)"', text_of("docs/compare.md")))
    for result in (frozen, fresh):
        assert {key for level in levels(result) for key in level} <= documented


def levels(result):
    side, compared = result["sides"][1], result["cases"][0]
    return [result, side, side["difference"], side["preference"], compared, compared["answers"][1]]


def test_a_missing_or_mistyped_key_raises_nothing_but_spec_error():
    whole = json.loads(FROZEN.read_text())
    for depth, level in enumerate(levels(whole)):
        for key in level:
            for value in (..., None, [None], [], "text", {"a": 1}, float("inf")):
                damaged = copy.deepcopy(whole)
                part = levels(damaged)[depth]
                part[key] = value
                if value is ...:
                    del part[key]
                for format in FORMATS:
                    with contextlib.suppress(canary.SpecError):
                        canary.render(damaged, format)


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        ({"sides": []}, "damaged"),
        ({"cases": [{"case": "c"}]}, "damaged"),
        ({"format": "canary-comparison/2"}, "this version reads 'canary-comparison/1'"),
    ],
)
def test_a_damaged_comparison_is_bad_input(project, damage, told):
    project.write("c.json", json.loads(FROZEN.read_text()) | damage)
    assert told in project.cli("report", "c.json", status=2).stderr
    assert project.cli("validate", "c.json").returncode == 1
