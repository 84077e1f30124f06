"""examples/browser in headless Chromium, with Pyodide from npm."""

import re
import signal
import subprocess

import pytest
from manual import Shell, blocks
from playwright.sync_api import expect
from support import CANARY, ROOT, need

SERVE, WRITE = (block.partition("#")[0] for block in blocks("examples/browser/README.md", "sh"))
PYODIDE = ROOT / "examples" / "browser" / "node_modules" / "pyodide"
MARKUP = "<img src=x onerror=\"document.title='ran'\">"
START_MS = 180_000
PASS, WARN, BLOCK = (f"Verdict: {verdict}" for verdict in ("pass", "warn", "block"))
ERROR = "Error: nothing was checked"


@pytest.fixture
def shell():
    need(f"`npm install` in {PYODIDE.parents[1]}", PYODIDE.exists())
    with Shell(ROOT) as started:
        yield started


@pytest.fixture
def url(shell):
    process = shell.start(f"exec {SERVE} --port 0")
    yield process.stdout.readline().split()[-1]
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


def submit(page, form, **fields):
    """Gives the place of the result, once there is one."""
    for name, text in fields.items():
        page.locator(f"#{form} [name={name}]").fill(text)
    page.locator(f"#{form} button").click()
    shown = page.locator(f"#{form} [role=status]")
    expect(shown.locator("h3")).to_be_visible(timeout=START_MS)
    return shown


def try_scoring(page):
    marks = ["As an AI language model,", "jane.doe@example.org", re.compile("^Never offer")]
    expect(page.locator("#score mark")).to_have_text(marks)
    shown = submit(page, "score", output=f"🙂🙂 {MARKUP} 連絡は jane@example.org へ")
    expect(shown.locator("mark")).to_have_text(["jane@example.org"])
    expect(shown).to_contain_text(MARKUP)
    expect(submit(page, "score", output="You have 30 days.").locator("h3")).to_have_text(PASS)
    page.locator("#score [name=output]").fill("")
    expect(shown).to_have_class("stale")
    expect(submit(page, "score")).to_contain_text("the reply is empty")
    page.get_by_text("Edit the pack").click()
    listed = '[{"type": "not_contains", "value": "US"}]'
    expect(submit(page, "score", output="US users", pack=listed).locator("mark")).to_have_text("US")
    expect(submit(page, "score", pack='{\n"contracts": [}')).to_contain_text("pack.json:2")


def compare(page, old, new, times=3):
    sides = {"old": old, "new": new}
    return submit(page, "drift", **{k: "\n --- \n".join([v] * times) for k, v in sides.items()})


def try_drift(page):
    expect(page.locator("#drift li")).to_contain_text("30 became 14")
    expect(page.locator("#drift ins")).to_have_text("14")
    reworded = page.locator("#drift [name=new]").input_value().replace("14", "30")
    expect(submit(page, "drift", new=reworded).locator("h3")).to_have_text(PASS)
    expect(submit(page, "drift", new=" \n---\n")).to_contain_text("give 1 to 100 new answers")


def try_answers_of_several_lines(page):
    old = "Thank you for asking.\n\nYou have 30 days --- no more.\nKeep the receipt."
    for times, verdict in [(1, WARN), (3, BLOCK)]:
        shown = compare(page, old, old.replace("30", "14"), times)
        expect(shown.locator("h3")).to_have_text(verdict)
        expect(shown).to_contain_text(f"Answers compared: {times} old, {times} new.")
        assert shown.locator(".text").all_inner_texts() == [old, old.replace("30", "14")]


def try_diffs(page):
    for template, was, now in [
        ("From [-5, 5] for {} days. " + MARKUP, "7", "9"),
        ("The total is ${} today.", "1,299.50", "1,399.50"),
        ("Возврат {} в течение месяца.", "возможен", "невозможен"),
    ]:
        shown = compare(page, template.format(was), template.format(now))
        expect(shown.locator("del, ins")).to_have_text([was, now])
        expect(shown.locator(".text")).to_have_text([template.format(was), template.format(now)])
    filler = "Keep the box and the receipt. " * 100
    shown = compare(page, *(f"{filler}You have {days} days. {filler}" for days in (30, 14)))
    expect(shown.locator("ins")).to_be_visible()
    expect(shown.locator("summary")).to_have_text([re.compile(r"^2,\d+ characters$")] * 4)


def try_traces(page):
    expect(page.locator("#trace dl > .block")).to_contain_text("issue_refund")
    rules = [re.compile(rf"^\[{rule}\] step 3") for rule in ("requires", "arguments")]
    expect(page.locator("#trace .violation")).to_have_text(rules)
    shown = submit(page, "trace", policy='required_tools = ["send_receipt"]')
    expect(shown.locator(".violation")).to_contain_text("never called")
    expect(shown.locator("dl > .block")).to_have_count(0)
    expect(submit(page, "trace", policy="max_cost_usd = 1").locator("h3")).to_have_text(WARN)
    expect(shown.locator("li.warn")).to_contain_text("max_cost_usd")
    allowed = '{"arguments": [{"tool": "verify_*", "path": "pin", "matches": "[0-9]{4}"}]}'
    expect(submit(page, "trace", policy=allowed).locator("h3")).to_have_text(PASS)
    expect(shown).to_contain_text("Rules that hold: arguments.")
    expect(submit(page, "trace", steps="hello").locator("h3")).to_have_text("Bad input")


def try_a_runaway_pattern(page):
    page.locator("#score [name=output]").fill("a" * 80)
    page.locator("#packs").select_option("a runaway pattern")
    page.locator("#score button").click()
    page.wait_for_timeout(500)
    expect(page.locator("#score h3")).to_have_count(0)
    with page.workers[0].expect_event("close", timeout=START_MS):
        page.clock.run_for(10_000)
        expect(page.locator("#score li")).to_contain_text("timed out")
    expect(page.locator("#score h3")).to_have_text(ERROR)
    page.locator("#packs").select_option("support-assistant")
    shown = submit(page, "score", output="I guarantee a refund.")
    expect(shown.locator("mark")).to_have_text("I guarantee")


def test_the_three_forms_on_a_phone_and_the_page_outlives_a_runaway_pattern(page, url):
    requests, complaints = [], []
    page.context.on("request", lambda request: requests.append((request.method, request.url)))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.set_viewport_size({"width": 360, "height": 700})
    page.clock.install(time=0)
    page.clock.pause_at(60)  # so that a busy machine cannot pass the deadline
    page.goto(url)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.locator("h3")).to_have_text([BLOCK] * 3, timeout=START_MS)
    expect(page.locator("#status")).to_have_text("Ready")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    loaded = set(requests)
    comparisons = try_drift, try_answers_of_several_lines, try_diffs
    for trial in (try_scoring, *comparisons, try_traces, try_a_runaway_pattern):
        trial(page)
    assert set(requests) == loaded and ("GET", f"{url}/canary.py") in loaded
    assert all(method == "GET" and each.startswith(f"{url}/") for method, each in loaded)
    assert (complaints, page.title()) == ([], "Try canary.py")


def test_a_download_that_fails_is_an_error_and_no_verdict(page, url):
    page.context.route("**/*.wasm", lambda route: route.fulfill(status=503))
    page.goto(url)
    expect(page.locator("#status")).to_contain_text("wasm gave status 503", timeout=START_MS)
    expect(page.locator("h3")).to_have_text([ERROR] * 3, timeout=START_MS)
    expect(page.locator(".pass, .warn, .block")).to_have_count(0)
    page.context.route("**/*.wasm", lambda route: route.fulfill(status=404))
    expect(submit(page, "drift")).to_contain_text("gave status 404")  # so it tried again


def test_the_written_site_has_the_real_file_and_git_has_no_pyodide(shell, tmp_path):
    shell.run(WRITE.strip().replace("site", str(tmp_path)))
    assert (tmp_path / "canary.py").read_bytes() == CANARY.read_bytes()
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    assert "pyodide" not in tracked.stdout
