"""What changes a server's baselines and history: accepting asks when it may do harm, a file or a
merged run can be uploaded, and what is sent twice is stored once."""

import html
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from servers import computed, forward, reset
from support import app_that_says, call, fake, json_lines

pytestmark = [pytest.mark.in_process, pytest.mark.in_ram]


def shop(project, days=30, name="shop"):
    answers = {"refund": f"You have {days} days.", "shipping": "It takes 5 days."}
    return app_that_says(project, answers, name=name)


def post(team, path, body, **headers):
    with team.send("POST", path, body, accept="text/html", **headers) as response:
        return response.status, html.unescape(response.read().decode().partition("<main>")[2])


def accept(team, **fields):
    return post(team, "/baselines/accept", urlencode(fields).encode())


def confirm(team, question):
    """Press the button of a page that asks."""
    return accept(team, **dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', question)))


def upload_file(team, text, **fields):
    part = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    body = "".join(part.format(*each) for each in {**fields, "file": text}.items()) + "--edge--\r\n"
    form = "multipart/form-data; boundary=edge"
    return post(team, "/baselines/upload", body.encode(), content_type=form)


def notes(team, name="shop"):
    return [each["note"] for each in team.ok("GET", f"/api/baselines/{name}/versions")]


def names(team):
    return [each["name"] for each in team.ok("GET", "/api/baselines")]


@pytest.fixture
def env(team):
    return {"CANARY_SERVER": team.url}


def test_a_check_against_a_file_replaces_the_servers_baseline_only_if_confirmed(project, team, env):
    project.record(shop(project), env=env)
    project.record(shop(project, 3), "--baseline", "mine.json")
    assert project.check(shop(project, 3), "--baseline", "mine.json", env=env)["passed"]
    status, question = accept(team, name="shop", id=2)
    assert (status, notes(team)) == (200, ["recorded"])
    assert "checked against a file" in question and "refund: 30 became 3" in question
    assert (confirm(team, question)[0], notes(team)) == (303, ["accepted", "recorded"])


def test_an_old_recording_undoes_a_newer_version_only_if_confirmed(project, team, env):
    for days in (30, 14):
        project.record(shop(project, days), env=env)
    status, question = accept(team, name="shop", id=1)
    assert (status, len(notes(team))) == (200, 2)
    assert re.search(r"Version 2 \(recorded at .*\) is newer than this run", question)
    assert "refund: 14 became 30" in question

    project.record(shop(project, 7), env=env)  # a teammate, while the question is open
    status, question = confirm(team, question)
    assert (status, "refund: 7 became 30" in question, len(notes(team))) == (200, True, 3)
    assert [confirm(team, question)[0] for _ in range(2)] == [303, 303]
    assert (len(notes(team)), project.check(shop(project), env=env)["verdict"]) == (4, "pass")


@pytest.mark.parametrize(
    ("name", "risk"),
    [("faq", "the suite 'shop', and this is a run of 'faq'"), ("shop", "none of this run's cases")],
)
def test_another_suites_baseline_is_not_replaced_unasked(project, team, env, name, risk):
    project.record(shop(project), env=env)
    project.run(app_that_says(project, {"hours": "From 9 to 5."}, name=name), env=env)
    status, question = accept(team, name="shop", id=2)
    assert (status, risk in question, notes(team)) == (200, True, ["recorded"])
    assert "dropped: python/refund, python/shipping" in question


def test_a_first_baseline_and_a_check_of_the_current_version_need_no_question(project, team, env):
    project.run(shop(project), "--repeat", 5, env=env)
    assert accept(team, name="shop", id=1)[0] == 303
    assert not project.check(shop(project, 3), env=env)["passed"]
    assert (accept(team, name="shop", id=2)[0], notes(team)) == (303, ["accepted"] * 2)


def test_confirming_cannot_force_a_check_of_an_earlier_version(project, team, env):
    project.record(shop(project), env=env)
    project.check(shop(project, 3), env=env)
    project.record(shop(project, 14), env=env)
    status, page = accept(team, name="shop", id=2, confirmed=2)
    assert (status, len(notes(team))) == (409, 2)
    assert "Nothing was changed." in page and "Run `check` again" in page


def test_restores_that_arrive_at_once_store_one_version(project, team, env):
    def restore(_):
        return team.ok("POST", "/api/baselines/shop/restore", {"version": 1})["version"]

    for days in (30, 14):
        project.record(shop(project, days), env=env)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(restore, range(8))) == {3}


def test_requests_whose_answers_are_lost_are_retried_and_stored_once(project, server):
    posted, token = [], fake(20)

    def lose_each_first_answer(request):
        answer = forward(request, team.url)
        if request.method == "POST":
            posted.append(request.path)
        return reset if posted.count(request.path) == 1 else answer

    server.will(computed(lose_each_first_answer))
    with project.serve(token=token) as team:
        done = project.record(shop(project), "--server", server.url, env={"CANARY_TOKEN": token})
        assert (len(posted), done.stdout.split()[-1]) == (4, f"{server.url}/runs/1")
        assert (len(team.ok("GET", "/api/runs")), notes(team)) == (1, ["recorded"])


def test_two_runs_with_the_same_answers_are_both_stored(project, team, env):
    project.write("trace.jsonl", json_lines([call("look")]))
    project.write("policy.toml", "max_steps = 5")
    for _ in range(2):
        project.cli("trace", "trace.jsonl", "--policy", "policy.toml", env=env, status=0)
    assert len(team.ok("GET", "/api/runs")) == 2


@pytest.fixture
def committed(project):
    """The text of a baseline file with two suites."""
    project.record(shop(project))
    project.record(shop(project, 7, name="返品"))
    return project.read(".canary/baseline.json")


def test_each_suite_of_an_uploaded_file_becomes_a_baseline_once(project, team, env, committed):
    assert [upload_file(team, committed)[0] for _ in range(2)] == [303, 303]
    assert (names(team), notes(team)) == (["shop", "返品"], ["uploaded"])
    assert project.check(shop(project, 7, name="返品"), env=env)["verdict"] == "pass"
    assert project.check(shop(project, 7), env=env)["drifts"][0]["message"] == "30 became 7"


def test_a_file_replaces_a_baseline_only_from_that_baselines_page(project, team, env, committed):
    project.record(shop(project, 14), env=env)
    status, page = upload_file(team, committed)
    assert (status, "a baseline 'shop' already" in page, names(team)) == (409, True, ["shop"])
    project.record(shop(project, name="faq"), "--baseline", "faq.json")
    status, page = upload_file(team, project.read("faq.json"), name="shop")
    assert (status, "and the file of 'faq'" in page) == (409, True)
    assert upload_file(team, committed, name="shop")[0] == 303
    assert (names(team), notes(team)) == (["shop"], ["uploaded", "recorded"])
    assert project.check(shop(project), env=env)["verdict"] == "pass"


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": "canary-baseline/9", "suites": {}}'])
def test_a_file_that_is_no_baseline_is_refused(team, text):
    status, page = upload_file(team, text)
    assert (status, "Back to the history" in page, names(team)) == (422, True, [])


def test_the_api_takes_a_baseline_file(project, team, env, committed):
    file = json.loads(committed)
    assert [team.ok("PUT", "/api/baselines/shop", file)["version"] for _ in range(2)] == [1, 1]
    assert project.check(shop(project), env=env)["verdict"] == "pass"
    status, reply = team.call("PUT", "/api/baselines/other", file)
    assert (status, "none of 'other'" in str(reply), names(team)) == (422, True, ["shop"])


def test_report_uploads_merged_shards_as_one_whole_run_that_can_be_accepted(project, team, env):
    project.record(shop(project), env=env)
    for number in (1, 2):
        flags = "--shard", f"{number}/2", "--save", f"{number}.json"
        project.check(shop(project, 3), *flags, env=env | {"CI_COMMIT_REF_NAME": "topic"})
    for _ in range(2):
        done = project.cli("report", "1.json", "2.json", env=env, status=1)
        assert done.stdout.endswith(f"uploaded: {team.url}/runs/4\n")
    merged = team.ok("GET", "/api/runs/4")
    labels = [merged[key] for key in ("kind", "branch", "verdict", "is_selection")]
    assert labels == ["baseline:shop", "topic", "block", False]
    assert len(merged["payload"]["results"]) == 2
    assert accept(team, name="shop", id=4)[0] == 303
    assert project.check(shop(project, 3), env=env)["verdict"] == "pass"


def test_report_uploads_a_single_run_only_if_the_flag_asks(project, team, env):
    project.run(shop(project), "--save", "run.json")
    project.cli("report", "run.json", env=env, status=0)
    assert team.ok("GET", "/api/runs") == []
    project.cli("report", "run.json", "--server", team.url, status=0)
    assert [run["name"] for run in team.ok("GET", "/api/runs")] == ["shop"]


def test_traces_of_different_agents_have_different_names(project, team, env):
    def name_of(policy, *flags, cwd="."):
        project.write(f"{cwd}/{policy}", "max_steps = 5")
        trace = project.folder / project.write("trace.jsonl", json_lines([call("look")]))
        project.cli("trace", trace, "--policy", policy, *flags, env=env, cwd=cwd, status=0)
        return team.ok("GET", "/api/runs")[0]["name"]

    assert name_of("policy.toml", cwd="billing") == "billing/policy.toml"
    assert name_of("search/policy.toml") == "search/policy.toml"
    subprocess.run(["git", "init", "--quiet", "repo"], cwd=project.folder, check=True)
    in_repo = "repo/agents/billing/policy.toml"
    assert name_of("agents/billing/policy.toml", cwd="repo") == in_repo
    assert name_of("policy.toml", cwd="repo/agents/billing") == in_repo
    assert name_of("policy.toml", "--name", "refunds") == "refunds"


def test_an_old_recording_that_is_uploaded_late_is_not_accepted_unasked(project, team, env):
    project.record(shop(project), "--save", "old.json")
    time.sleep(1.1)
    project.record(shop(project, 14), env=env)
    project.cli("report", "old.json", "--server", team.url, status=0)
    status, question = accept(team, name="shop", id=2)
    assert (status, "is newer than this run" in question, notes(team)) == (200, True, ["recorded"])


def test_a_double_click_on_delete_ends_on_the_baselines_page(project, team, env):
    project.record(shop(project), env=env)
    assert [post(team, "/baselines/delete", b"name=shop")[0] for _ in range(2)] == [303, 303]
    assert notes(team) == ["deleted", "recorded"]


def test_the_api_does_not_put_another_suites_file_over_a_baseline(project, team, env):
    project.record(shop(project), env=env)
    project.record(shop(project, name="faq"), "--baseline", "faq.json")
    assert team.call("PUT", "/api/baselines/shop", project.read("faq.json").encode())[0] == 409


def test_a_runs_page_shows_when_the_run_was_made(project, team):
    run = project.run(shop(project))
    run["origin"] = {"created_at": "2020-01-02T03:04:05.000+00:00", "branch": "old-topic"}
    page = team.page(f"/runs/{team.ok('POST', '/api/runs/upload', run)['id']}")
    assert ("2020-01-02" in page, "old-topic" in page) == (True, True)
