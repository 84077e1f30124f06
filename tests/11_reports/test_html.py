"""The page that `--html` writes, and the other reports of `check`."""

import base64
import hashlib
import re
import subprocess
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from pages import HOSTILE, Page, shown_text
from playwright.sync_api import expect
from support import FINE, app_that_says, case, check, noisy_answers, provider, suite, tool

import canary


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


def header_of(page):
    return shown_text(re.search("(?s)<header.*</header>", page)[0])


@pytest.mark.in_process
@pytest.mark.parametrize(
    "arguments", [["run", "s.json"], ["audit", "s.json"], ["trace", "t.json", "--policy", "p.json"]]
)
def test_a_page_tells_its_date_branch_and_commit(project, arguments):
    def git(*words):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=0"]
        command = [tool("git"), *identity, *words]
        return subprocess.check_output(command, cwd=project.folder, text=True)

    git("init", "--quiet", "--initial-branch", "fix/refunds")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    project.write("s.json", suite(case(FINE, prompt="It is fine.")))
    project.write("t.json", [{"type": "tool_call", "tool": "ls"}])
    project.write("p.json", {"max_steps": 1})
    before = datetime.now(UTC)
    project.cli(*arguments, "--html", "r.html", status=0)
    origin = r"(\S+ \S+) UTC · branch fix/refunds · commit (\w+)"
    date, commit = re.search(origin, header_of(project.read("r.html"))).groups()
    assert f"{before:%Y-%m-%d %H:%M}" <= date <= f"{datetime.now(UTC):%Y-%m-%d %H:%M}"
    assert commit == git("rev-parse", "HEAD")[:12]


@pytest.mark.in_process
def test_the_page_of_a_saved_run_tells_when_and_where_that_was_made(project):
    then = {"GITHUB_HEAD_REF": "old-branch", "GITHUB_SHA": "a" * 40}
    run = project.run(suite(case(FINE)), env=then)
    run["origin"]["created_at"] = "2020-02-03T04:05:06.000+00:00"
    now = {"GITHUB_HEAD_REF": "new-branch", "GITHUB_SHA": "b" * 40}
    project.cli("report", project.write("r.json", run), "--html", "r.html", env=now, status=1)
    told = f"2020-02-03 04:05 UTC · branch old-branch · commit {'a' * 12}"
    assert told in header_of(project.read("r.html"))


def test_a_run_with_no_date_says_so():
    assert "has no date" in header_of(canary.render(canary.run(suite(case(FINE))), "html"))


def test_equal_warnings_fold_into_one_card_that_names_every_case():
    mild = case(FINE | {"severity": "low"}, name="mild")
    run = canary.run(suite(*(case(name=f"bare-{n}") for n in range(40)), mild))
    page = canary.render(run, "html")
    folded, other = map(shown_text, re.findall("(?s)<article.*?</article>", page))
    assert "and 39 other cases" in folded and folded.count("the case has no checks") == 1
    assert re.findall(r"bare-(\d+)", folded) == list(map(str, range(40)))
    assert "echo/mild" in other and "other case" not in other


@pytest.fixture
def opened(project, page):
    """Open a report's HTML as a file."""

    def show(markup):
        page.goto((project.folder / project.write("page.html", markup.encode())).as_uri())
        return page

    return show


@pytest.mark.in_process
def test_text_may_run_from_right_to_left(project, opened):
    def saying(days):
        asked = case(check("contains", "קבלה"), name="החזר", prompt="כמה זמן?")
        return suite(asked, name="חנות", on=provider("echo", template=f"יש לך {days}."))

    project.record(saying("30 ימים עם קבלה"))
    project.check(saying("14 ימים"), "--html", "r.html")
    page = opened(project.read("r.html"))
    hebrew = page.locator("body").get_by_text(re.compile("[א-ת]"))
    assert set(hebrew.evaluate_all("all => all.map(each => each.closest('[dir]')?.dir)")) == {
        "auto"
    }
    for side in (0, 1):
        expect(page.locator(".sides pre").nth(side)).to_have_css("direction", "rtl")
    expect(page.locator("h1")).to_have_css("direction", "ltr")


@pytest.mark.in_process
def test_search_filters_findings_and_cases_by_their_own_words_and_counts_them(project, opened):
    def shop(days, fee):
        answers = {
            "refund": f"You have {days} days to return shoes.",
            "postage": f"It costs {fee} euros to return a coat.",
            "hours": "We open at nine.",
        }
        rules = [{"match": name, "text": text} for name, text in answers.items()]
        cases = (case(name=name, prompt=name) for name in answers)
        return suite(*cases, on=provider("fixture", responses=rules))

    project.record(shop(30, 5))
    project.check(shop(14, 9), "--html", "r.html")
    page = opened(project.read("r.html"))
    search = page.get_by_placeholder("Search")
    assert search.bounding_box()["y"] < page.locator("article").first.bounding_box()["y"]

    def shows(words, findings, cases):
        search.fill(words)
        count = f"{len(findings)} of 2 findings, {len(cases)} of 3 cases"
        expect(page.locator("output")).to_have_text(count)
        for selector, names in [("article h3", findings), ("details > summary", cases)]:
            titles = page.locator(f"{selector} > [dir]:visible")
            expect(titles).to_have_text([f"fixture/{name}" for name in names])

    both = ["refund", "postage"]
    shows("", both, [*both, "hours"])
    shows("return", both, both)
    shows("  SHOES   return ", ["refund"], ["refund"])
    shows("shoes coat", [], [])
    shows("nine", [], ["hours"])
    shows("30 days", ["refund"], [])
    for label in ("prompt", "reply", "block", "baseline", "samples", "next", "intended"):
        assert label in page.locator("body").text_content().lower()
        shows(label, [], [])
    page.get_by_label("block").uncheck()
    shows("", [], ["hours"])


def test_what_is_folded_away_can_be_searched_and_opened(opened):
    reply = f"needle {'word ' * 3000}swordfish {'word ' * 3000}"
    run = canary.run(
        suite(
            case(check("not_contains", "swordfish"), prompt="a"),
            on=provider("echo", template=reply),
        )
    )
    page = opened(canary.render(run, "html"))
    card = page.locator("article")
    expect(card.locator("mark")).to_have_text("swordfish")
    assert "swordfish" in card.inner_text() and "needle" not in card.inner_text()
    page.get_by_placeholder("Search").fill("characters")
    expect(card).to_be_hidden()
    page.get_by_placeholder("Search").fill("needle")
    card.locator(".fold > summary").first.click()
    assert "needle" in card.inner_text()
