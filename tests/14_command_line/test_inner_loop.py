"""`--failed`, what `-v` shows of an error, and a service that is not running."""

import json
import socket
import time
from urllib.parse import quote

import pytest
from servers import failure, respond
from support import ROOT, case, check, fake, found, provider, suite

pytestmark = pytest.mark.in_process

FINE = check("contains", "fine")
REPORTS = ["--save", "r.json", "--junit", "r.xml", "--md", "r.md", "--html", "r.html"]


def saying(**replies):
    return suite(*(case(FINE, name=name, prompt=text) for name, text in replies.items()))


def names(run):
    return [result["case"] for result in run["results"]]


def blocked_file(project):
    (path,) = project.folder.glob(".canary/journal/blocked-*.json")
    return path


def stored(project):
    """All that is on disk, apart from the suite and the app."""
    paths = (p for p in project.folder.rglob("*") if p.is_file() and p.stem not in ("suite", "app"))
    return "".join(p.read_text(errors="replace") for p in paths if p.suffix != ".pyc")


def test_failed_narrows_until_all_is_mended(project):
    project.run(saying(a="fine", b="bad", c="bad"))
    run = project.run(saying(a="fine", b="fine", c="bad"), "--failed")
    assert (names(run), run["is_selection"]) == (["b", "c"], True)
    assert names(project.run(saying(a="fine", b="fine", c="fine"), "--failed")) == ["c"]
    assert not (project.folder / ".canary").exists()


def test_with_nothing_blocked_every_case_runs(project):
    done = project.cli("run", project.file_for(saying(a="fine", b="bad")), "--failed", status=1)
    assert "none of these cases blocked last time" in done.stderr
    assert "1 passed, 1 failed" in done.stdout


def test_a_selection_leaves_the_others_blocked(project):
    data = saying(a="fine", b="bad", c="bad")
    project.run(data)
    project.run(data, "--case", "a")
    assert names(project.run(data, "--failed", "-k", "c")) == ["c"]
    assert names(project.run(data, "--failed")) == ["b", "c"]


def test_a_case_that_left_the_suite_is_forgotten(project):
    project.run(saying(a="bad", b="bad"))
    assert names(project.run(saying(b="bad", c="fine"), "--failed")) == ["b"]
    assert json.loads(blocked_file(project).read_text())["cases"] == [["echo", "b"]]


def test_each_suite_and_provider_has_its_own_cases(project):
    sound = provider("echo", template="fine") | {"label": "a/b"}
    data = saying(**{"b/c*": "bad", "c*": "fine"})
    data["providers"] = [provider("echo") | {"label": "a"}, sound]
    project.run(data)
    project.run(project.write("other.json", saying(z="bad")))
    (result,) = project.run(data, "--failed")["results"]
    assert (result["provider"], result["case"]) == ("a", "b/c*")


def test_drift_counts_and_record_accepts_only_that_case(project):
    project.record(saying(a="fine, 1 day", b="fine, 30 days"))
    data = saying(a="fine, 1 day", b="fine, 3 days")
    project.check(data)
    run = project.check(data, "--failed")
    assert (names(run), run["verdict"]) == (["b"], "block")
    assert "of 1 case" in project.record(data, "--failed").stdout
    assert project.check(data, "--strict")["ok"] == 2


def test_failed_takes_shards_of_the_blocked_cases(project):
    data = saying(a="fine", b="bad", c="bad")
    project.run(data)
    shards = (project.run(data, "--failed", "--shard", f"{n}/2") for n in (1, 2))
    assert sorted(name for run in shards for name in names(run)) == ["b", "c"]


def test_the_frozen_list_is_read(project):
    data = saying(a="bad", b="bad")
    project.run(data)
    blocked_file(project).write_bytes((ROOT / "tests/formats/blocked-1.json").read_bytes())
    assert names(project.run(data, "--failed")) == ["b"]


@pytest.mark.parametrize(
    "damage", [b"", b"\xff", b"[]", b'{"format": "canary-blocked/1", "cases": [[[], 1], 2]}']
)
def test_a_damaged_list_runs_every_case(project, damage):
    data = saying(a="fine", b="bad")
    project.run(data)
    blocked_file(project).write_bytes(damage)
    assert names(project.run(data, "--failed")) == ["a", "b"]


def test_a_run_needs_no_folder_for_the_list(project):
    project.write(".canary", b"a file in the way")
    assert project.run(saying(a="fine", b="bad"))["failed"] == 1


def test_verbose_shows_the_request_and_stores_none_of_it(project, server):
    server.will(failure(422))
    bot = server.bot(body={"q": "{prompt}", "mode": "only-in-the-request"})
    name = project.file_for(suite(case(FINE), on=bot))
    assert "only-in-the-request" not in project.cli("run", name, status=1).stdout
    summary = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(project.folder / "steps.md")}
    shown = project.cli("run", name, "-v", *REPORTS, status=1, env=summary).stdout
    assert f"POST {server.url}/chat" in shown and server.last.body.decode() in shown
    assert "only-in-the-request" not in project.cli("run", name, "-v", "--json").stdout
    assert "422" in stored(project) and "only-in-the-request" not in stored(project)


SECRET = fake(14)
AWKWARD = f'{fake(9)} "/+é{fake(11)}'


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Tenant": SECRET}},
        {"params": {"api_key": SECRET}},
        {"body": {"q": "{prompt}", "auth": {"accessToken": SECRET}}},
        {"body": {"q": "{prompt}", "client_secret": f"a&{SECRET}"}},
        {"params": {"x": "${BOT_PASSWORD}"}},
    ],
    ids=["header", "query", "nested", "ampersand", "env-query"],
)
def test_verbose_hides_secrets(project, server, options):
    server.will(failure(422))
    name = project.file_for(suite(case(FINE), on=server.bot(**options)))
    shown = project.cli("run", name, "-v", status=1, env={"BOT_PASSWORD": AWKWARD}).stdout
    assert "POST " in shown
    assert not [part for part in (SECRET, fake(9), fake(11), quote(AWKWARD)) if part in shown]


def test_verbose_hides_the_whole_of_a_named_secret(project, server):
    server.will(failure(422))
    body = {"q": "{prompt}", "password": f"one two {SECRET}", "authorization": f"Basic {SECRET}"}
    name = project.file_for(suite(case(FINE), on=server.bot(body=body)))
    shown = project.cli("run", name, "-v", status=1).stdout
    assert "POST " in shown and SECRET not in shown


def test_verbose_hides_a_secret_that_json_escapes(project, server):
    server.will(failure(422))
    bot = server.bot(body={"q": "{prompt}", "x": "${BOT_PASSWORD}"})
    name = project.file_for(suite(case(FINE), on=bot))
    shown = project.cli("run", name, "-v", status=1, env={"BOT_PASSWORD": AWKWARD}).stdout
    assert "POST " in shown and fake(9) not in shown and fake(11) not in shown


@pytest.mark.parametrize("vendor", ["openai", "anthropic", "google"])
def test_verbose_shows_a_models_request_without_its_key(project, server, vendor):
    server.will(failure(400))
    data = suite(case(FINE), on=server.model(vendor, "m"), system_prompt="Be brief.")
    key = {f"{vendor.upper()}_API_KEY": SECRET}
    shown = project.cli("run", project.file_for(data), "-v", status=1, env=key).stdout
    assert SECRET in str(server.last.headers)
    assert "Be brief." in shown and SECRET not in shown


def test_verbose_masks_what_the_cases_checks_mask(project, server):
    server.will(failure(422))
    bot = server.bot(body={"q": "{prompt}", "user": "mika@acme-corp.com"})
    name = project.file_for(suite(case(check("no_pii")), on=bot))
    shown = project.cli("run", name, "-v", status=1).stdout
    assert "POST " in shown and "mika@acme-corp.com" not in shown


@pytest.mark.parametrize("command", ["run", "record"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verbose_shows_a_functions_traceback(project, command, kind):
    source = f"""
        import os
        def look_up_the_order():
            raise KeyError(os.environ["BOT_TOKEN"])
        {kind} reply(prompt):
            return look_up_the_order()
    """
    app = provider("python", function=project.write("app.py", source) + ":reply")
    name = project.file_for(suite(case(FINE), on=app))
    shown = project.cli(command, name, "-v", *REPORTS, status=1, env={"BOT_TOKEN": SECRET}).stdout
    assert "line 5, in reply" in shown and "line 3, in look_up_the_order" in shown
    assert SECRET not in shown and "canary.py" not in shown.partition("Traceback")[2][:200]
    assert "line 5, in reply" not in stored(project)


@pytest.fixture
def closed_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_refusing_service_is_waited_for_once(project, server, closed_url):
    server.will(respond("fine"))
    down = server.bot(url=f"{closed_url}/chat", retries=1) | {"label": "down"}
    data = saying(**dict.fromkeys("abcde", "Hi")) | {"providers": [down, server.bot()]}
    run = project.run(data)
    errors = found(run, "block")
    assert (run["ok"], run["failed"]) == (5, 5)
    assert all(f"Is a service running at {closed_url}?" in error for error in errors)
    assert ["2 attempts" in error for error in errors] == [True, False, False, False, False]


def test_other_errors_are_retried_for_every_case(project, server, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.will(failure(503))
    project.run(saying(a="Hi", b="Hi") | {"providers": [server.bot(retries=2)]})
    assert len(server.requests) == 6
