"""What the dashboard's pages say. How they act in a browser is in test_browser.py."""

import html
import re
import shlex
from urllib.parse import quote, urlencode, urljoin

import pytest
from support import call, case, check, run_of, suite

import canary

MARKUP = "\"><script>alert(1)</script><b x='y'>&amp;"


def upload(team, run, name="shop", **labels):
    return team.ok("POST", f"/api/runs/upload?{urlencode(labels)}", run | {"suite": name})["id"]


def text_of(page):
    body = re.sub(r"(?s)<script>.*?</script>", "", page.partition("<main>")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def listed(page):
    return list(map(int, re.findall(r'name="run" value="(\d+)"', page)))


def link_to(page, label):
    return urljoin("/", html.unescape(re.search(rf'href="([^"]*)">{label}<', page)[1]))


def saying(*answers, **reported):
    """A run of one case that must say yes."""
    samples = [{"output": answer, **reported} for answer in answers]
    return run_of({"c": samples}, check("contains", "yes"), min_pass_rate=0.5)


@pytest.mark.in_process
def test_an_empty_server_shows_a_command_that_fills_it(project, team):
    assert "`record --server` makes one" in text_of(team.page("/baselines"))
    (command,) = {re.search("<pre.*?>(.*?)</pre>", team.page(p), re.S)[1] for p in ("/", "/suites")}
    python, script, *arguments = shlex.split(html.unescape(command))
    assert (python, script) == ("python3", "canary.py")
    project.write("canary.json", suite(case(check("contains", "hello"))))
    project.cli(*arguments, status=0)
    assert (listed(team.page("/")), "No runs yet" in team.page("/")) == ([1], False)


def test_filters_match_part_of_a_name_in_any_letter_case(team):
    upload(team, saying("yes", "no"), name="Support-Bot", branch="fix/ÜBER", commit="abc123")
    upload(team, saying("yes", "no"), name="Поддержка 100%", branch="main", commit="123abc")
    expected = {("name", "port-b"): [1], ("name", "ПОДДЕРЖ"): [2], ("name", "%"): [2]}
    expected |= {("name", "_"): [], ("branch", "über"): [1], ("branch", "I"): [2, 1]}
    expected |= {("commit", "ABC"): [1]}
    assert {each: listed(team.page(f"/?{urlencode([each])}")) for each in expected} == expected
    for path in ("/cases?name=BOT", "/cases?branch=FIX", "/suites?branch=FIX"):
        shown = text_of(team.page(path))
        assert ("Support-Bot" in shown, "Поддержка" in shown) == (True, False)


def test_a_chart_shows_one_branch_and_says_which(team):
    def charted(path):
        chart = re.search(r"(?s)<article.*?</figure>", team.page(path))[0]
        branch = re.search(r"last \d runs? (.*?) Cases", text_of(f"<main>{chart}"))[1]
        return branch, re.findall(r"<title>#(\d)", chart)

    upload(team, saying("yes"))
    assert charted("/") == ("with no branch", ["1"])
    for branch in ("topic", "topic-2", "topic"):
        upload(team, saying("no"), branch=branch)
    assert charted("/") == ("on topic", ["4", "2"])
    for branch in ("main", "topic-2", "main", "topic-2"):
        upload(team, saying("yes"), branch=branch)
    assert charted("/") == charted("/suites") == ("on main", ["7", "5"])
    assert charted("/?branch=topic") == ("on topic", ["4", "2"])
    assert charted("/suites?branch=C-2") == ("on topic-2", ["8", "6", "3"])


def test_compare_with_leads_to_the_last_whole_run_that_was_not_blocked(team):
    def offered(run, branch):
        page = team.page(f"/runs/{upload(team, run, branch=branch)}")
        found = re.search(r'"compare\?run=(\d+)&amp;run=\d+">Compare with #\1<', page)
        return found and int(found[1])

    good, bad = saying("yes"), saying("no")
    part = canary.run(suite(case(name="c"), case(name="other")), k="other")
    assert offered(good, "main") is None
    assert offered(good, "elsewhere") == 1
    upload(team, good, name="another suite", branch="main")
    assert [offered(run, "topic") for run in (bad, bad, good)] == [1, 1, 1]
    assert [offered(run, "topic") for run in (part, bad, bad)] == [6, 6, 6]
    assert offered(good, "main") == 1
    assert "NOW FAILING" in team.page(link_to(team.page("/runs/9"), "Compare with #6"))


def test_the_history_is_filtered_and_its_pages_keep_the_filter(team):
    for number in range(110):
        upload(team, saying("no" if number % 2 else "yes"), branch="main")
    first = team.page("/?name=shop&branch=main&commit=&verdict=block&kind=&since=2020-01-01&until=")
    assert listed(first) == list(range(110, 10, -2))
    assert '<option value="block" selected="">' in first
    second = team.page(link_to(first, "Older runs"))
    assert (listed(second), "Older runs" in second) == ([10, 8, 6, 4, 2], False)
    assert "No run matches" in team.page("/?branch=other")


def test_the_charts_have_a_point_for_each_run_and_none_for_what_is_unknown(team):
    upload(team, saying("yes", "yes", cost_usd=0.002, latency_ms=400))
    upload(team, saying("no"))
    upload(team, saying("yes", cost_usd=0.001, latency_ms=1600))
    upload(team, saying("no", cost_usd=9) | {"command": "record", "notes": []}, baseline="shop")
    charts = re.findall(r"(?s)<figure>.*?</figure>", team.page("/suites"))
    assert [re.findall(r"<title>(#\d: [^,]*)", chart) for chart in charts] == [
        ["#3: 100%", "#2: 0%", "#1: 100%"],
        ["#3: $0.001", "#1: $0.002"],
        ["#3: 1.6 s", "#1: 400 ms"],
    ]
    heights = [re.findall(r'cy="([\d.]+)"', chart) for chart in charts]
    assert heights == [["0.0", "56.0", "0.0"], ["28.0", "0.0"], ["0.0", "42.0"]]


def test_every_suite_has_its_charts(team):
    for number in range(23):
        upload(team, saying("yes"), name=f"suite-{number}")
    first = team.page("/suites")
    pages = text_of(first + team.page(link_to(first, "More suites")))
    assert re.findall(r"suite-(\d+) last", pages) == [str(n) for n in reversed(range(23))]


def test_a_runs_page_holds_the_html_report(team):
    run = run_of({"refund": "In 3 days."}, check("contains", "30")) | {"suite": "shop"}
    report = canary.render(run, "html")
    details = report[report.index("<h2>") : report.index("</body>")]
    assert details in team.page(f"/runs/{upload(team, run)}")


def test_only_a_run_that_could_be_a_baseline_has_the_button(team):
    runs = [
        saying("no"),
        saying("", error="timed out"),
        canary.check_trace([call("a")], {"max_steps": 1}),
    ]
    pages = (team.page(f"/runs/{upload(team, run)}") for run in runs)
    assert ["as baseline</button>" in page for page in pages] == [True, False, False]


def test_two_runs_are_compared_case_by_case(team):
    old = {"same": "ok 1", "breaks": "ok", "heals": "bad", "drifts": "ok in 30 days", "goes": "ok"}
    new = {"same": "ok 1", "breaks": "bad", "heals": "ok", "drifts": "ok in 3 days", "comes": "ok"}
    ids = [upload(team, run_of(each, check("contains", "ok"))) for each in (old, new)]
    page = team.page(f"/compare?run={ids[1]}&run={ids[0]}")
    assert re.findall(r'"badge">([A-Z ]+)</span>echo/(\w+)', page) == [
        ("NOW FAILING", "breaks"),
        ("CHANGED", "drifts"),
        ("NOW PASSING", "heals"),
        ("NEW", "comes"),
        ("GONE", "goes"),
    ]
    assert "30 became 3" in page and "<del>30</del>" in page
    assert "the same results and the same answer" in team.page("/compare?run=1&run=1")


def test_a_case_that_only_does_not_block_is_not_taken_for_passing(team):
    failing = saying("no")
    recording = failing | {"command": "record", "notes": [], "findings": []}
    runs = [failing, recording, run_of({"c": ["no"]}), saying("yes")]
    assert [team.ok("GET", f"/api/runs/{upload(team, run)}")["pass_rate"] for run in runs] == [
        0,
        0,
        0,
        1,
    ]
    pages = (team.page(f"/compare?run=1&run={other}") for other in (2, 3, 4))
    assert [re.findall(r'"badge">([A-Z ]+)</span>echo', page) for page in pages] == [
        [],
        ["CHANGED"],
        ["NOW PASSING"],
    ]
    team.ok("POST", "/api/traces/check", {"steps": [call("a")], "policy": {"max_cost_usd": 1}})
    assert team.ok("GET", "/api/runs/5")["summary"] == "not all was checked"


def test_a_selection_is_marked_and_its_other_cases_are_not_gone(team):
    whole = suite(
        case(check("contains", "hello"), name="a"), case(check("contains", "x"), name="b")
    )
    for run in (canary.run(whole), canary.run(whole, k="b")):
        upload(team, run)
    assert re.search("last 1 run .* run .part.", text_of(team.page("/?utm_source=chat")))
    compared = text_of(team.page("/compare?run=1&run=2"))
    assert "Compared 1 case. Only #1 has 1 case: echo/a (pass)" in compared
    assert "GONE" not in compared


def test_a_passing_part_and_a_failing_whole_are_not_called_the_same(team):
    whole = suite(
        case(check("contains", "hello"), name="a"), case(check("contains", "x"), name="b")
    )
    for run in (canary.run(whole, k="a"), canary.run(whole)):
        upload(team, run)
    compared = text_of(team.page("/compare?run=1&run=2"))
    assert "Compared 1 case. Only #2 has 1 case: echo/b (block)" in compared
    assert "same" not in compared


def test_the_button_tells_what_accepting_would_weaken_and_goes_once_it_is_used(team):
    weak, sound = upload(team, saying("no")), upload(team, saying(*["yes"] * 3))
    cautions = (
        "Checks fail in 1 case. One that held before and now always fails goes on blocking",
        "fewer than 3 samples of 1 case",
    )
    assert [[each in team.page(f"/runs/{n}") for each in cautions] for n in (weak, sound)] == [
        [True, True],
        [False, False],
    ]
    team.ok("POST", "/api/baselines/shop/accept", {"run_id": sound})
    assert "is the current baseline 'shop' (version 1)" in text_of(team.page(f"/runs/{sound}"))


def test_two_traces_are_compared_by_their_steps_and_any_two_runs_can_be(team):
    for tool in ("search", "delete"):
        body = {"steps": [call("open"), call(tool)], "policy": {"forbidden_tools": ["delete"]}}
        team.ok("POST", "/api/traces/check", body)
    page = team.page("/compare?run=1&run=2")
    assert "NOW FAILING" in page and "<ins>\ndelete</ins>" in page
    upload(team, saying("", error="timed out"))
    assert "1 new · 1 gone" in team.page("/compare?run=1&run=3")


@pytest.mark.parametrize(
    ("path", "status", "told"),
    [
        ("/compare?run=1", 422, "Tick two runs"),
        ("/runs/9", 404, "run 9 not found"),
        ("/baselines?name=%3Cb%3E", 404, "baseline '<b>' not found"),
        ("/?since=yesterday", 422, "since: expected a date"),
        ("/nothing", 404, "Not Found"),
    ],
)
def test_a_browser_is_told_of_an_error_in_a_page(team, path, status, told):
    with team.send("GET", path, accept="text/html") as response:
        page = response.read().decode()
    assert (response.status, told in text_of(page)) == (status, True)
    assert (
        re.search(r"<h1>[A-Z][a-z ]+\.</h1>", page) and link_to(page, "Back to the history") == "/"
    )


def test_the_least_stable_cases_come_first_and_a_broken_branch_is_not_unstable(team):
    for number in range(6):
        branch = "broken" if number % 3 == 2 else "main"
        answers = {
            "steady": "yes",
            "regressed": "no" if branch == "broken" else "yes",
            "flips": "no" if number == 1 else "yes",
            "splits": ["yes", "no"],
        }
        upload(team, run_of(answers, check("contains", "yes"), min_pass_rate=0.5), branch=branch)
    rows = re.findall(r"echo/(\w+) shop (\d) (\d) (\d of \d)", text_of(team.page("/cases")))
    assert rows == [("splits", "0", "6", "0 of 6"), ("flips", "2", "0", "1 of 6")]
    assert "flips" not in team.page("/cases?name=shop&branch=broken").partition("<tbody>")[2]


def test_a_baselines_page_warns_of_too_few_samples(team):
    team.ok("POST", "/api/baselines/b/accept", {"run_id": upload(team, saying("yes"))})
    assert "fewer than 3 samples (1 case)" in team.page("/baselines?name=b")
    team.ok("PUT", "/api/baselines/b", suite(case()))
    assert "fewer than" not in team.page("/baselines?name=b")


def test_v06_no_text_becomes_markup_and_no_page_names_another_host(team):
    name = MARKUP.replace("/", "")
    answers = ([MARKUP, "yes"], ["yes"], [MARKUP])
    for each in answers:
        run = run_of({MARKUP: each}, check("contains", "yes", id=MARKUP), prompt=MARKUP)
        run |= {"command": "check", "drifts": [], "notes": [MARKUP]}
        upload(team, run, name=MARKUP, branch=MARKUP, commit=MARKUP, baseline=name)
    team.ok("POST", f"/api/baselines/{quote(name)}/accept", {"run_id": 1})
    trace = {"steps": [call(MARKUP, {MARKUP: MARKUP})], "policy": {"forbidden_tools": [MARKUP]}}
    team.ok("POST", "/api/traces/check", trace)
    paths = ["/", "/suites", "/cases", "/runs/1", "/runs/4", "/compare?run=2&run=3", "/baselines"]
    paths += [f"/?{urlencode({'name': MARKUP})}", f"/baselines?{urlencode({'name': name})}"]
    paths += [f"/baselines/delete?{urlencode({'name': name})}"]
    for page in map(team.page, paths):
        assert "&lt;script&gt;alert(1)" in page
        assert "<script>alert" not in page and "<b x" not in page
        assert not re.search(r'(href|src|action)="(\w+:)?//|url\(|@import', page)
