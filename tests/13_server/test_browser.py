"""The dashboard in headless Chromium, which must be on PATH."""

import contextlib
import re

import pytest
from playwright.sync_api import expect
from servers import Server, computed, forward, gunicorn
from support import app_that_says, call, check, eventually, fake, run_of

pytestmark = [pytest.mark.in_process, pytest.mark.in_ram]

PHONE = {"width": 360, "height": 740}

NAME = "<b>bold</b> & co"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"


def sign_in(page, token):
    page.get_by_placeholder("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def upload(team, *answers, name="shop", branch="main"):
    run = run_of({"refund": list(answers)}, check("contains", "yes"), min_pass_rate=0.5)
    path = f"/api/runs/upload?branch={branch}&commit={'a1' * 20}"
    return team.ok("POST", path, run | {"suite": name})["id"]


def notes(team, name="shop"):
    return [each["note"] for each in team.ok("GET", f"/api/baselines/{name}/versions")]


def button(page, name):
    return page.get_by_role("button", name=name)


@contextlib.contextmanager
def served(project, token):
    with project.serve(token=token) as team:
        yield team.url


@contextlib.contextmanager
def proxied(project, token, path="", keeps_host=True):
    variables = {"CANARY_TOKEN": token, "SCRIPT_NAME": path}
    with gunicorn(project, "canary:make_app()", "--preload", **variables) as url, Server() as proxy:
        proxy.will(computed(lambda request: forward(request, url, keeps_host)))
        yield proxy.url + path


def proxied_under_a_path(project, token):
    """The proxy also replaces the Host header, as nginx does by default."""
    return proxied(project, token, "/canary", keeps_host=False)


@pytest.mark.parametrize("deployed", [served, proxied, proxied_under_a_path])
def test_sign_in_open_a_failed_run_accept_it_and_see_markup_as_text(project, page, deployed):
    token, requested, complaints = fake(20), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def shop(days):
        answers = {"refund": f"You have {days} days. {MARKUP}", "hours": "From 9 to 5."}
        return app_that_says(project, answers, name=NAME)

    with deployed(project, token) as url:
        page.goto(f"{url}/")
        sign_in(page, token)
        expect(page.locator("pre")).to_have_text(f"python3 canary.py run --server {url}")
        expect(page.locator("article")).to_contain_text("token in CANARY_TOKEN")
        page.context.clear_cookies()

        env = {"CANARY_SERVER": url, "CANARY_TOKEN": token}
        project.record(shop(30), env=env)
        link = project.cli("check", project.file_for(shop(3)), env=env, status=1).stdout.split()[-1]

        assert page.goto(link).status == 401
        sign_in(page, "a guess")
        expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        sign_in(page, token)
        expect(page).to_have_url(link)
        expect(page.locator("h1")).to_have_text("Verdict: block")
        expect(page.locator("h1")).to_have_css("color", "rgb(192, 33, 46)")
        expect(page.locator("del")).to_have_text("30")
        expect(page.locator("header")).to_contain_text(NAME)
        expect(page.locator(".sides pre").last).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        expect(page.locator("main b", has_text="bold")).to_have_count(0)
        expect(page).to_have_title(f"#2 {NAME} · canary.py")
        page.get_by_placeholder("Search").fill("hours")
        expect(page.locator("details:visible")).to_have_count(1)

        page.get_by_role("button", name="Accept #2 as baseline").click()
        expect(page.locator("h1")).to_have_text(NAME)
        expect(page.locator("tbody tr").first).to_contain_text("accepted #2")
        assert project.check(shop(3), env=env)["verdict"] == "pass"
        page.get_by_role("button", name="Restore").click()
        expect(page.locator("tbody tr").first).to_contain_text("restored version 1")
        assert not project.check(shop(3), env=env)["passed"]

        page.get_by_role("link", name="History").click()
        page.get_by_placeholder("Suite").fill(NAME)
        page.get_by_role("button", name="Filter").click()
        expect(page.get_by_role("link", name="Clear")).to_be_visible()
        for run_id in (1, 2):
            page.locator(f"[name=run][value='{run_id}']").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("article")).to_contain_text("30 became 3")

        page.get_by_role("link", name="Baselines").click()
        project.record(shop(30) | {"name": "committed"}, "--baseline", "baseline.json")
        page.get_by_title("A baseline file").set_input_files(project.folder / "baseline.json")
        button(page, "Upload").click()
        expect(page.locator("tbody tr", has_text="committed")).to_contain_text("uploaded")
        assert not project.check(shop(3) | {"name": "committed"}, env=env)["passed"]

        (cookie,) = page.context.cookies()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_placeholder("Token")).to_be_visible()
        assert page.context.cookies() == []
        page.context.add_cookies([cookie])
        assert [page.goto(link).status for _ in range(6)] == [401] * 6  # whichever worker answers
    assert [each for each in requested if not each.startswith(url) or token in each] == []
    assert [text for text in complaints if "Content Security Policy" in text] == []


def test_ticks_survive_a_change_of_filter_and_of_page(team, page):
    def ticked():
        return page.locator("[name=run]:checked").evaluate_all("all => all.map(box => box.value)")

    def filter_by(branch):
        page.get_by_placeholder("Branch").fill(branch)
        with page.expect_navigation():
            button(page, "Filter").click()

    upload(team, "yes", branch="main")
    for _ in range(52):
        upload(team, "no", branch="Fix-Refunds")
    page.goto(team.url)
    filter_by("MAI")
    page.get_by_title("Compare").check()
    filter_by("no such branch")
    expect(page.get_by_text("No run matches")).to_be_visible()
    filter_by("refund")
    assert ticked() == ["1"]
    page.locator("[name=run][value='53']").check()
    with page.expect_navigation():
        page.get_by_role("link", name="Older runs").click()
    assert sorted(ticked()) == ["1", "53"]
    page.locator("[name=run][value='53']").uncheck()
    page.locator("[name=run][value='2']").check()
    with page.expect_navigation():
        page.get_by_role("link", name="Clear").click()
    assert sorted(ticked()) == ["1", "2"]
    button(page, "Compare").click()
    expect(page.locator("h1")).to_have_text("#1 and #2")


def test_a_mistyped_name_asks_first_and_so_does_delete(team, page):
    team.ok("POST", "/api/baselines/shop/accept", {"run_id": upload(team, "yes")})
    page.goto(f"{team.url}/runs/{upload(team, 'yes, today')}")
    page.get_by_title("The baseline's name").fill("shpo")
    button(page, "Accept #2").click()
    expect(page.locator("li").first).to_contain_text("makes a new one. Did you mean 'shop'?")
    page.get_by_role("link", name="Cancel").click()
    expect(page).to_have_url(f"{team.url}/runs/2")
    assert [each["name"] for each in team.ok("GET", "/api/baselines")] == ["shop"]

    page.get_by_title("The baseline's name").fill("release")
    button(page, "Accept #2").click()
    button(page, "Make #2 version 1").click()
    expect(page.locator("h1")).to_have_text("release")

    button(page, "Delete this baseline").click()
    expect(page.locator("h1")).to_have_text("Delete the baseline 'release'?")
    page.get_by_role("link", name="Cancel").click()
    assert notes(team, "release") == ["accepted"]
    button(page, "Delete this baseline").click()
    page.get_by_role("button", name="Delete", exact=True).click()
    expect(page.locator("h1")).to_have_text("release deleted")
    assert (notes(team, "release"), notes(team)) == (["deleted", "accepted"], ["accepted"])


def click_twice(page, proxy, team, name):
    """Click again while the answer to the first click is on its way, so that both are sent."""
    posts = []

    def delay_the_first(request):
        answer = forward(request, team.url)
        if request.method == "POST":
            posts.append(request)
            eventually(lambda: len(posts) > 1)
        return answer

    button(page, name).wait_for()
    proxy.will(computed(delay_the_first))
    with page.expect_event("load"):
        button(page, name).evaluate("it => { it.click(); setTimeout(() => it.click(), 300) }")
    assert len(posts) == 2


def test_a_double_click_on_accept_or_restore_stores_one_version(project, page, server):
    with project.serve(token=fake(20)) as team:
        server.will(computed(lambda request: forward(request, team.url)))
        team.ok("POST", "/api/baselines/shop/accept", {"run_id": upload(team, "yes")})
        page.goto(f"{server.url}/runs/{upload(team, 'yes, today')}")
        sign_in(page, fake(20))
        click_twice(page, server, team, "Accept #2")
        click_twice(page, server, team, "Restore")
        expect(page.locator("tbody tr").first).to_contain_text("restored version 1")
        assert notes(team) == ["restored version 1", "accepted", "accepted"]


def test_at_phone_width_nothing_needs_sideways_scrolling(team, page):
    name, branch = "customer_support_assistant_regression_suite", "feature/" + "long_name_" * 5
    for answers in (["yes"], ["no " + "x" * 200], ["yes", "no"], *[["yes"], ["no"]] * 14):
        upload(team, *answers, name=name, branch=branch)
    for run_id in (1, 2):
        team.ok("POST", f"/api/baselines/{name}/accept", {"run_id": run_id})
    trace = {"steps": [call("drop", {"table": "t" * 99})], "policy": {"forbidden_tools": ["drop"]}}
    trace_id = team.ok("POST", "/api/traces/check", trace)["id"]
    page.set_viewport_size(PHONE)
    paths = ["/", "/suites", "/cases", "/runs/2", f"/runs/{trace_id}", "/compare?run=1&run=2"]
    paths += ["/baselines", f"/baselines?name={name}", f"/baselines/delete?name={name}", "/runs/99"]
    too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.tagName)"
    for path in paths:
        page.goto(team.url + path)
        assert page.locator("html, .sheet").evaluate_all(too_wide) == [], path
    for path, needed in [("/", "td .badge"), (f"/baselines?name={name}", "td button")]:
        page.goto(team.url + path)
        box = page.locator(needed).first.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]


@pytest.mark.parametrize("query", ["", "?name=SHO&branch=&verdict="])
def test_by_keyboard_the_first_run_is_five_presses_away(team, page, query):
    for number in range(40):
        upload(team, "yes", name=f"shop-{number % 2}")
    page.goto(f"{team.url}/{query}")
    page.keyboard.press("Tab")
    expect(page.locator(":focus")).to_have_text("Skip to the runs")
    expect(page.locator(":focus")).to_be_in_viewport(ratio=1)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page).to_have_url(f"{team.url}/runs/40")


def test_warn_and_block_differ_by_more_than_colour(team, page):
    for answers in (["yes"], ["yes", "no"], ["no"]):
        upload(team, *answers)
    team.ok("POST", "/api/runs/upload?branch=main", run_of({"other": "ok"}) | {"suite": "shop"})
    page.goto(team.url)
    verdicts = [run["verdict"] for run in team.ok("GET", "/api/runs")]
    assert verdicts == ["warn", "block", "pass", "pass"]
    expect(page.locator("td .badge")).to_have_text([re.compile(v, re.I) for v in verdicts])
    points = page.locator("svg").first
    expect(points.locator("[href='runs/4'] text:visible")).to_have_text("!")
    expect(points.locator("[href='runs/3'] text:visible")).to_have_text("×")
    expect(points.locator("[href='runs/1'] text")).to_have_count(0)
    page.goto(f"{team.url}/cases")
    expect(page.locator(".strip a")).to_have_text(["", "!", "×"])


def test_an_error_is_a_sentence_with_a_way_back(team, page):
    upload(team, "yes")
    page.goto(team.url)
    page.get_by_title("Compare").check()
    button(page, "Compare").click()
    expect(page.locator("h1")).to_have_text("That request cannot be used.")
    expect(page.locator("header")).to_contain_text("Tick two runs in the history")
    expect(page.locator("body")).not_to_contain_text("422")
    page.get_by_role("link", name="Back to the history").click()
    expect(page).to_have_url(f"{team.url}/")
