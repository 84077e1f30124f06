"""The dashboard in headless Chromium, which must be on PATH."""

from playwright.sync_api import expect
from support import app_that_says, fake

NAME = "<b>bold</b> & co"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"


def sign_in(page, token):
    page.get_by_placeholder("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_sign_in_open_a_failed_run_accept_it_and_see_markup_as_text(project, page):
    token, requested, complaints = fake(20), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def shop(days):
        answers = {"refund": f"You have {days} days. {MARKUP}", "hours": "From 9 to 5."}
        return app_that_says(project, answers, name=NAME)

    with project.serve(token=token) as team:
        env = {"CANARY_SERVER": team.url, "CANARY_TOKEN": token}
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

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_placeholder("Token")).to_be_visible()
        assert page.goto(link).status == 401
    assert [url for url in requested if not url.startswith(team.url) or token in url] == []
    assert [text for text in complaints if "Content Security Policy" in text] == []
