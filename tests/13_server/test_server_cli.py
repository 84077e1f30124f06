"""`--server`: the app runs here, and its baseline and history are there."""

import json
import socket
import subprocess

import pytest
from servers import computed, respond
from support import app_that_says, call, case, check, fake, json_lines, provider, suite

ANSWERS = {"refund": "You have 30 days.", "shipping": "It takes 5 days."}
PLAIN = suite(case(check("contains", "hello")), name="plain")


def shop(project, **changes):
    return app_that_says(project, ANSWERS | changes, name="shop")


def git(project, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.check_output(command, cwd=project.folder, text=True).strip()


def latest(team):
    return team.ok("GET", "/api/runs?limit=1")[0]


def recorded_outputs(team, name="shop"):
    (recorded,) = team.ok("GET", f"/api/baselines/{name}")["payload"]["suites"].values()
    return {
        (each["provider"], each["case"]): [(s["output"], s["count"]) for s in each["samples"]]
        for each in recorded["cases"]
    }


@pytest.fixture
def nowhere():
    """The address of a port that is ours, and refuses."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_record_check_and_accept_with_no_package_on_the_ci_side(project, bare):
    token = fake(20)
    with project.serve("--db", "team.db", token=token) as team:
        env = {"CANARY_SERVER": team.url, "CANARY_TOKEN": token}
        printed = bare.record(shop(bare), env=env).stdout
        assert "recorded 10 samples of 2 cases in baseline 'shop' (version 1)" in printed
        assert printed.endswith(f"uploaded: {team.url}/runs/1\n")
        assert bare.check(shop(bare), env=env)["drifts"] == []
        broken = shop(bare, refund="You have 3 days.")
        done = bare.cli("check", bare.file_for(broken), "--json", env=env, status=1)
        assert done.stderr == f"uploaded: {team.url}/runs/3\n"
        assert team.ok("GET", "/api/runs/3")["payload"] == json.loads(done.stdout)
        kinds = [(run["kind"], run["passed"]) for run in team.ok("GET", "/api/runs")]
        assert kinds == [("baseline:shop", False), ("baseline:shop", True), ("record:shop", True)]
        team.ok("POST", "/api/baselines/shop/accept", {"run_id": 3})
        assert bare.check(broken, env=env)["verdict"] == "pass"
        slower = shop(bare, refund="You have 3 days.", shipping="It takes 9 days.")
        assert not bare.check(slower, env=env)["passed"]  # though the run had one sample of it
    kept = sorted(path.name for path in bare.folder.glob(".canary/**/*") if path.is_file())
    assert [name.partition("-")[0] for name in kept] == [".gitignore", "blocked"]  # no baseline


def test_the_branch_and_commit_come_from_git_or_else_from_ci(project, team):
    def labels(**env):
        project.run(PLAIN, "--server", team.url, env=env)
        return latest(team)["branch"], latest(team)["commit"]

    assert labels() == (None, None)
    assert labels(CI_COMMIT_REF_NAME="lab", CI_COMMIT_SHA="abc", PATH="") == ("lab", "abc")
    git(project, "init", "--quiet", "--initial-branch", "機能/a&b=c")
    git(project, "commit", "--quiet", "--allow-empty", "--message", "Start")
    commit = git(project, "rev-parse", "HEAD")
    assert labels(GITHUB_REF_NAME="other") == ("機能/a&b=c", commit)
    git(project, "checkout", "--quiet", "--detach")
    assert labels(GITHUB_HEAD_REF="fix", GITHUB_REF_NAME="7/merge") == ("fix", commit)


@pytest.mark.in_process
def test_a_trace_is_uploaded_with_its_policy(project, team):
    project.write("trace.jsonl", json_lines([call("look"), call("drop_table")]))
    project.write("policy.toml", 'forbidden_tools = ["drop_*"]\nmax_cost_usd = 0.5')
    flags = "--policy", "policy.toml", "--server", team.url
    assert f"{team.url}/runs/1" in project.cli("trace", "trace.jsonl", *flags, status=1).stdout
    stored = team.ok("GET", "/api/runs/1")
    assert (stored["kind"], stored["summary"]) == ("trace", "1 violation(s)")
    assert stored["payload"]["policy"] == {"forbidden_tools": ["drop_*"], "max_cost_usd": 0.5}


@pytest.mark.in_process
def test_record_k_replaces_one_case_and_follows_a_swapped_provider(project, team):
    project.record(shop(project), "--server", team.url)
    swapped = shop(project, refund="You have 60 days.", shipping="Never.")
    swapped["providers"][0]["label"] = "new"
    assert "and kept 1" in project.record(swapped, "--server", team.url, "-k", "refund").stdout
    assert recorded_outputs(team) == {
        ("new", "refund"): [("You have 60 days.", 5)],
        ("python", "shipping"): [("It takes 5 days.", 5)],
    }


@pytest.mark.in_process
def test_a_check_of_an_earlier_version_cannot_undo_a_teammates_recording(project, team):
    env = {"CANARY_SERVER": team.url}
    project.record(shop(project), env=env)
    project.check(shop(project, refund="You have 3 days."), env=env)
    project.record(shop(project, shipping="It takes 9 days."), "-k", "shipping", env=env)
    status, reply = team.call("POST", "/api/baselines/shop/accept", {"run_id": 2})
    assert (status, "compared with version 1" in reply["detail"]) == (409, True)
    assert "as baseline</button>" not in team.page("/runs/2") + team.page("/baselines?name=shop")


REWORDED = [f"You have 30 days{ending}" for ending in (".", "!", " left.", " to go.", " in all.")]


@pytest.mark.in_process
def test_once_a_fix_is_accepted_its_fault_blocks_again(project, team):
    def saying(answers):
        return app_that_says(project, {"refund": answers}, check("contains", "ok"), name="shop")

    env = {"CANARY_SERVER": team.url}
    project.record(saying(REWORDED), env=env)
    assert project.check(saying("You have 30 days, ok."), env=env)["drifts"] == []
    team.ok("POST", "/api/baselines/shop/accept", {"run_id": 2})
    assert not project.check(saying(REWORDED), env=env)["passed"]


@pytest.mark.in_process
def test_what_only_a_threshold_found_can_be_accepted(project, team):
    flags = "--server", team.url, "--similarity-threshold", 0.99
    project.record(shop(project, refund=REWORDED), *flags[:2])
    reworded = shop(project, refund="You have 30 days, yes.")
    assert not project.check(reworded, *flags)["passed"]
    for _ in range(2):  # as a second click would
        assert team.ok("POST", "/api/baselines/shop/accept", {"run_id": 2})["version"] == 2
    assert project.check(reworded, *flags)["passed"]


@pytest.mark.in_process
def test_two_suites_with_no_name_do_not_replace_each_others_baseline_unasked(project, team):
    flags = "--server", team.url
    project.record(suite(case(name="a")), *flags)
    assert "has only other cases" in project.refuse(suite(case(name="b")), *flags, command="record")
    project.record(suite(case(name="b")), *flags, "--baseline-name", "canary")


@pytest.mark.in_process
def test_a_baseline_can_have_any_name(project, team):
    flags = "--server", team.url, "--baseline-name", "release/二 & ?#%"
    project.record(shop(project), *flags)
    assert project.check(shop(project) | {"name": "renamed"}, *flags)["verdict"] == "pass"
    assert [each["name"] for each in team.ok("GET", "/api/baselines")] == ["release/二 & ?#%"]
    assert "`record --server` makes one" in project.refuse(PLAIN, *flags[:2], command="check")


@pytest.mark.in_process
def test_a_named_file_wins_over_the_server_and_the_result_is_still_uploaded(project, team):
    env = {"CANARY_SERVER": team.url}
    project.record(PLAIN, "--baseline", "b.json", env=env)
    assert project.check(PLAIN, "--baseline", "b.json", env=env)["passed"]
    assert [run["kind"] for run in team.ok("GET", "/api/runs")] == ["baseline", "record"]
    assert team.ok("GET", "/api/baselines") == []


@pytest.mark.parametrize("short_form", ["--ba", "--base", "--baselin"])
@pytest.mark.in_process
def test_the_short_forms_of_baseline_still_work(project, short_form):
    project.record(PLAIN, short_form, "b.json")
    assert "canary-baseline/1" in project.read("b.json")


def test_an_empty_address_means_no_server(project, nowhere):
    assert project.record(PLAIN, env={"CANARY_SERVER": ""}).stderr == ""
    assert project.record(PLAIN, "--server", "", env={"CANARY_SERVER": nowhere}).stderr == ""


@pytest.mark.parametrize(("prompt", "status"), [("hello", 0), ("bye", 1)])
def test_a_failed_upload_keeps_the_reports_and_the_verdict(either, nowhere, prompt, status):
    file = either.file_for(suite(case(check("contains", "hello"), prompt=prompt)))
    flags = "--server", nowhere, "--junit", "junit.xml", "--save", "run.json"
    done = either.cli("run", file, *flags, status=status)
    assert f"warning: the upload to {nowhere} failed: connection failed" in done.stderr
    assert "The local reports are written: run.json, junit.xml" in done.stderr
    assert "<testsuite" in either.read("junit.xml")
    assert "uploaded" not in done.stdout


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (respond({"detail": "unauthorized"}, 401), "CANARY_TOKEN"),
        (respond("<h1>Welcome\x1b[2J</h1>"), "not that of a canary.py server"),
        (respond({"id": "1\n::error::"}), "not a canary.py server"),
        (respond({"detail": "Method Not Allowed"}, 405), "not the address of a canary.py server"),
        (respond("", 307, location="/elsewhere"), "redirects are not followed"),
        (respond({"detail": [{"msg": "results: bad"}]}, 422), "HTTP 422: results: bad"),
    ],
)
@pytest.mark.in_process
def test_a_refused_upload_says_why(project, server, answer, cause):
    server.will(answer)
    done = project.cli("run", project.file_for(PLAIN), "--server", server.url, status=0)
    assert (cause in done.stderr, "uploaded" in done.stdout) == (True, False)
    assert len(server.requests) == 1


def test_an_upload_outlasts_a_restart(project, server):
    server.will(respond("", 503), respond({"id": 7}))
    done = project.cli("run", project.file_for(PLAIN), "--server", server.url, status=0)
    assert done.stdout.endswith(f"{server.url}/runs/7\n")


def test_the_token_is_sent_as_a_header_and_never_printed(project, server):
    token = fake(20)
    server.will(respond({"detail": f"no such token as {token}"}, 403))
    echoes_it = suite(case(check("contains", "x"), prompt=f"it is {token}"))
    flags = "--server", server.url
    done = project.cli("run", project.file_for(echoes_it), *flags, env={"CANARY_TOKEN": token})
    assert server.last.headers["authorization"] == f"Bearer {token}"
    assert token not in done.stdout + done.stderr + server.last.path + str(server.last.json)


@pytest.mark.parametrize("command", ["record", "check"])
def test_nothing_is_paid_for_if_the_server_cannot_be_used(project, server, command):
    with project.serve(token=fake(20)) as team:
        said = project.refuse(suite(case(), on=server.bot()), "--server", team.url, command=command)
    assert (f"{team.url}: HTTP 401" in said, server.requests) == (True, [])


def test_a_recording_that_the_server_loses_is_red_and_can_be_resumed(project, server, team):
    def reply(request):
        team.process.kill()
        return respond("Hello.")

    server.will(computed(reply))
    recorded = suite(case(), on=server.bot())
    done = project.record(recorded, "--server", team.url, status=1)
    assert "nothing was recorded" in done.stdout
    with project.serve() as again:
        project.record(recorded, "--server", again.url, "--resume")
        assert recorded_outputs(again, "canary") == {("http", "c"): [("Hello.", 5)]}
    assert len(server.requests) == 5


@pytest.mark.in_process
def test_a_recording_with_an_error_is_in_the_history_but_no_baseline(project, team):
    project.record(suite(case(), on=provider("fixture")), "--server", team.url, status=1)
    assert (latest(team)["kind"], latest(team)["passed"]) == ("record:canary", False)
    assert team.ok("GET", "/api/baselines") == []


@pytest.mark.parametrize(
    ("flags", "env", "problem"),
    [
        (["--baseline-name", "b"], {}, "--baseline-name needs --server"),
        (["--server", "URL", "--baseline-name", "b", "--baseline", "f"], {}, "cannot go with"),
        (["--server", "URL", "--baseline-name", "a/../b"], {}, "cannot be part of a URL"),
        (["--server", "URL", "--baseline-name", ""], {}, "--baseline-name: is empty"),
        (["--server", "http://me:word@localhost"], {}, "The token goes in CANARY_TOKEN"),
        (["--server", "localhost:8080"], {}, "--server: expected a URL"),
        ([], {"CANARY_SERVER": "http://localhost/?token=x"}, "CANARY_SERVER: takes the server's"),
        (["--server", "URL"], {"CANARY_TOKEN": "a\nb"}, "CANARY_TOKEN: a token must be one line"),
    ],
)
@pytest.mark.in_process
def test_a_mistake_in_the_flags_is_named(project, nowhere, flags, env, problem):
    flags = [nowhere if flag == "URL" else flag for flag in flags]
    assert problem in project.refuse(PLAIN, *flags, command="record", env=env)
