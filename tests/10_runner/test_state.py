"""`setup`, `teardown` and the `command` check."""

import json
import os
import shlex
import signal
import sys

import pytest
from support import case, check, eventually, found, only, provider, query, script, statuses, suite

import canary

pytestmark = pytest.mark.usefixtures("in_project")


@pytest.fixture
def in_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def shell(source, *arguments):
    return ["sh", "-c", source, "sh", *arguments]


def logs(word):
    return shell(f"echo {word} >> log")


def logging_app(source=""):
    return provider("command", cmd=shell(f"echo app >> log; echo ok; {source}"))


def sql(statement):
    source = "import sqlite3, sys; db = sqlite3.connect('shop.db', isolation_level=None); "
    return [sys.executable, "-S", "-c", source + statement]


@pytest.mark.parametrize(("order", "status"), [(7, "pass"), (8, "fail")])
def test_a_check_sees_what_the_app_left_in_a_database(project, order, status):
    app = sql(f"db.execute('insert into refunds values ({order})'); print('Refunded.')")
    rows = "rows = db.execute('select * from refunds').fetchall(); print(rows); "
    refunded = check("command", sql(rows + "sys.exit(rows != [({order},)])"))
    setup = sql("db.executescript('drop table if exists refunds; create table refunds (n)')")
    refund = case(refunded, vars={"order": 7}, setup=setup, repeat=2)
    run = project.run(suite(refund, on=provider("command", cmd=app)))
    assert (statuses(run), query("shop.db", "select * from refunds")) == ([status], [(order,)])
    assert all("exited with status 1; stdout:\n[(8,)]" in message for message in found(run))


def test_each_sample_runs_between_the_suites_commands_and_the_cases(project):
    own = {"setup": [logs("up1"), logs("up2")], "teardown": logs("down")}
    shared = {"setup": logs("first"), "teardown": shlex.join(logs("last"))}
    data = suite(case(check("command", logs("check")), **own), on=logging_app(), **shared)
    assert canary.run(data, repeat=3, max_workers=3)["verdict"] == "pass"
    assert (
        project.read("log").split() == ["first", "up1", "up2", "app", "check", "down", "last"] * 3
    )


@pytest.mark.parametrize(
    ("setup", "app", "teardown", "log", "error"),
    [
        ("echo full >&2; exit 3", "", "", [], "setup failed: the command exited with status 3"),
        ("", "exit 4", "", ["up", "app"], "the command exited with status 4"),
        ("", "", "exit 5", ["up", "app"], "teardown failed: the command exited with status 5"),
    ],
)
def test_any_fault_is_an_error_and_all_of_the_teardown_runs(
    project, setup, app, teardown, log, error
):
    stages = {"setup": [shell(setup), logs("up")], "teardown": [shell(teardown), logs("down")]}
    data = suite(case(check("contains", "ok"), min_pass_rate=0.1, **stages), on=logging_app(app))
    run = canary.run(data, threshold=0)
    assert (run["verdict"], project.read("log").split()) == ("block", [*log, "down"])
    assert only(run)["error"].startswith(error)


@pytest.mark.parametrize("negate", [False, True])
@pytest.mark.parametrize(
    "command", ["./no-such-program", shell("no-such-program"), shell("kill -9 $$"), "sleep 30"]
)
def test_a_command_that_gives_no_answer_is_an_error_even_if_negated(command, negate):
    timeout = 0.1 if command == "sleep 30" else 30
    run = canary.run(suite(case(check("command", command, negate=negate, timeout=timeout))))
    assert statuses(run) == ["error"]


def test_the_reply_is_on_stdin_and_a_value_stays_one_argument(project):
    hostile = "two words; touch pwned $(touch pwned)"
    told = check("command", shlex.join(shell('cat > seen; echo "$#:$1" >> seen')) + " {word}")
    run = canary.run(suite(case(told, prompt="Hi\n", vars={"word": hostile})), strict=True)
    assert (run["passed"], project.read("seen")) == (True, f"Hi\n1:{hostile}\n")
    assert os.listdir() == ["seen"]


def test_commands_run_where_the_app_does(project):
    project.write("work/.keep", "")
    app = script("open('made', 'w').close(); print('ok')", cwd="work")
    assert statuses(canary.run(suite(case(check("command", "test -e made")), on=app))) == ["pass"]


def test_samples_that_their_ids_keep_apart_run_at_once():
    meet = "touch $1.here; until [ $(ls *.here | wc -l) = 2 ]; do sleep 0.02; done"
    data = suite(case(check("command", shell(meet, "{session_id}"), timeout=20)))
    assert canary.run(data, repeat=2, max_workers=2)["verdict"] == "pass"


def test_supplied_outputs_have_no_state_to_check():
    holds = check("command", "grep -q ok")
    data = suite(case(holds, name="plain"), case(holds, name="stateful", setup=logs("up")))
    run = canary.run(data, outputs=[{"case_id": c["name"], "output": "ok"} for c in data["cases"]])
    assert (statuses(run), os.listdir()) == (["pass", "skipped"], [])


@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupted_sample_is_torn_down(bare, workers):
    app = provider("command", cmd=shell("touch $1.db; sleep 60", "{session_id}"))
    data = suite(case(teardown="rm {session_id}.db", repeat=2), on=app)
    with bare.start("run", bare.file_for(data), "--max-workers", workers) as process:
        eventually(lambda: len(list(bare.folder.glob("*.db"))) == workers)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=30)
    assert (process.returncode, list(bare.folder.glob("*.db"))) == (130, [])


def test_a_list_of_whole_commands_is_several():
    canary.run(suite(case(setup=["touch one", "touch two"], teardown=["touch", "and three"])))
    assert sorted(os.listdir()) == ["and three", "one", "two"]


def test_shell_syntax_is_refused_and_a_misspelt_variable_warns():
    with pytest.raises(canary.SpecError, match="&& is only an argument"):
        canary.run(suite(case(check("command", "true && false"))))
    run = canary.run(suite(case(check("command", "test {ordr} != 5"), vars={"order": 5})))
    assert found(run, "warn") == ["suite: cases[0]: no variable fills {ordr}"]


def test_what_a_command_printed_is_masked():
    dump = shell("echo jane.doe@$1; exit 1", "corp.example")
    for keys in ({"setup": dump}, {"teardown": dump}, {"assertions": [check("command", dump)]}):
        stored = json.dumps(canary.run(suite(case(**keys), assertions=[check("no_pii")])))
        assert "j***.***@" in stored and "jane.doe@corp" not in stored


def test_a_chatty_command_still_shows_why_it_crashed():
    app = provider("command", cmd=shell("seq 2000; (echo FIRST; seq 900; echo LAST) >&2; exit 1"))
    error = only(canary.run(suite(case(), on=app)))["error"]
    assert "FIRST" in error and "LAST" in error and "2000" in error


def test_no_pack_or_row_runs_a_command(project):
    project.write("rows.csv", "prompt,assertions\nhi,command: touch pwned\n")
    project.write("pack.json", {"contracts": [check("command", "touch pwned", id="{x}")]})
    for data in ({"cases_file": "rows.csv"}, suite(case(packs=["pack.json"]))):
        with pytest.raises(canary.SpecError, match="runs no command"):
            canary.run(data)


def test_a_cases_file_column_runs_no_command(project):
    project.write("rows.csv", "name,setup\nc,touch pwned\n")
    run = canary.run({"cases_file": "rows.csv", "prompt": "{setup}"})
    assert (only(run)["output"], os.listdir()) == ("touch pwned", ["rows.csv"])


def test_contracts_and_policies_run_no_command():
    touch = check("command", "touch pwned")
    with pytest.raises(canary.SpecError, match="runs no command"):
        canary.score_case({"case_id": "c"}, "hi", [touch])
    with pytest.raises(canary.SpecError, match="does not apply to arguments"):
        canary.check_trace([{"type": "tool_call", "tool": "t"}], {"arguments": [touch]})


def test_a_posted_suite_runs_no_command_and_reads_no_label(team, project):
    touch, judge = "touch pwned", script("open('pwned', 'w')")
    for data in (
        suite(case(), setup=touch),
        suite(case(teardown=touch)),
        suite(case(check("command", touch))),
        suite(case(check("tone", "warm")), judge=[provider("echo"), judge]),
    ):
        status, reply = team.call("POST", "/api/runs", data)
        assert (status, "--allow-command" in reply["detail"]) == (400, True)
    assert not os.path.exists("pwned")
    crowd = suite(case(check("tone", "warm")), judge=[provider("echo")] * 300, repeat=50)
    assert team.call("POST", "/api/runs", crowd)[0] == 422
    project.write(".canary/labels.json", "damaged")
    assert statuses(team.ok("POST", "/api/runs", suite(case(check("human", "x"))))) == ["skipped"]


def test_data_whose_type_is_the_name_of_a_check_is_still_a_variable():
    history = [{"type": "human", "content": "hi"}, {"type": "command", "value": "ls"}]
    run = canary.run(suite(case(prompt="{history}", vars={"history": history})))
    assert json.loads(only(run)["output"]) == history
