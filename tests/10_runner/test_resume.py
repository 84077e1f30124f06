"""The journal: an unfinished run is taken up where it stopped."""

import json
import shutil
import signal
from collections import Counter

import pytest
from model import model
from servers import chat, computed, failure, hang, respond
from support import (
    ROOT,
    call,
    case,
    check,
    eventually,
    fake,
    only,
    outputs,
    provider,
    script,
    suite,
)

ANY_TEXT = check("not_contains", "oops")


def numbered(server, count, **keys):
    """Its calls come in order, so that each gets the answer that a test meant for it."""
    cases = (case(ANY_TEXT, name=f"c{n}", prompt=str(n)) for n in range(count))
    return suite(*cases, on=server.model(retries=0), max_workers=1, **keys)


def prompts(server):
    return [request.json["messages"][-1]["content"] for request in server.requests]


def journal_of(project):
    (path,) = project.folder.glob(".canary/journal/*.jsonl")
    return path


def stopped(project, server, data, answered, *flags, stop=signal.SIGKILL, workers=1):
    """Stop a run once `answered` calls have ended, and each worker waits for another."""
    server.will(*[model] * answered, hang)
    arguments = *flags, project.file_for(data), "--max-workers", workers
    with project.start(*arguments) as process:
        eventually(lambda: len(server.requests) == answered + workers)
        process.send_signal(stop)
        printed = process.communicate(timeout=30)
    server.will(model)
    return process.returncode, *printed


def test_a_killed_run_repeats_only_the_calls_in_flight(bare, server):
    data, taped = numbered(server, 40), ["--record-calls", "c.jsonl"]
    stopped(bare, server, data, 20, "run", *taped, workers=4)
    in_flight = set(prompts(server)) - {line["case"][1:] for line in bare.lines("c.jsonl")}
    run = bare.run(data, "--resume", *taped)
    assert (run["ok"], run["spend"]["calls"]) == (40, 20)
    assert run["call_notes"][0].startswith("resumed with 20 samples in hand, up to ")
    assert {prompt for prompt, times in Counter(prompts(server)).items() if times > 1} == in_flight
    assert outputs(bare.run(data, "--replay-calls", "c.jsonl")) == outputs(run)
    assert not (bare.folder / ".canary").exists()


@pytest.mark.parametrize(("stop", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 3)])
def test_ctrl_c_prints_what_finished_and_writes_no_report(bare, server, stop, workers):
    data, flags = numbered(server, 9), ["run", "-v", "--junit", "j.xml"]
    status, stdout, stderr = stopped(bare, server, data, 2, *flags, stop=stop, workers=workers)
    assert (status, stdout.count("[PASS]")) == (130, 2)
    assert "interrupted after 2 of 9 samples" in stdout and "verdict: block" in stdout
    assert stderr == "note: with --resume, the same command reuses 2 samples\ninterrupted\n"
    assert not (bare.folder / "j.xml").exists()
    assert bare.run(data, "--resume")["spend"]["calls"] == 7


def test_an_interrupted_run_is_neither_reported_on_nor_a_baseline(bare, server):
    data = numbered(server, 2)
    _, stdout, _ = stopped(bare, server, data, 7, "record", "--json", stop=signal.SIGINT)
    bare.write("half.json", json.loads(stdout))
    assert "was interrupted" in bare.cli("report", "half.json", status=2).stderr
    assert not (bare.folder / ".canary" / "baseline.json").exists()
    assert "recorded 10 samples" in bare.record(data, "--resume").stdout
    assert len(server.requests) == 11


def test_after_an_outage_only_errors_are_drawn_again(bare, server):
    server.will(chat("one"), chat("oops"), failure(503))
    first = bare.cli("run", bare.file_for(numbered(server, 4)), status=1)
    assert "with --resume, the same command reuses 2 samples" in first.stderr
    assert bare.read(".canary/journal/.gitignore") == "*\n"
    server.will(chat("three"), failure(503), chat("four"))
    assert outputs(bare.run(numbered(server, 4), "--resume")) == ["one", "oops", "three", None]
    run = bare.run(numbered(server, 4), "--resume")
    assert (outputs(run), run["failed"]) == (["one", "oops", "three", "four"], 1)
    assert prompts(server) == list("0123233")


def test_a_check_resumes_among_its_further_samples(bare, server):
    server.will(chat("It takes 30 days."))
    bare.record(numbered(server, 1))
    server.will(*[chat("It takes 3 days.")] * 3, failure(503), chat("It takes 3 days."))
    bare.check(numbered(server, 1))
    run = bare.check(numbered(server, 1), "--resume")
    assert (run["spend"]["calls"], len(only(run)["samples"])) == (1, 5)
    assert [drift["kind"] for drift in run["drifts"]] == ["number"]


def test_a_judges_outage_does_not_cost_the_reply_again(bare, server):
    server.will(respond("Hello"), failure(503), chat('{"score": 1}'))
    data = suite(case(check("judge", "is kind")), on=server.bot(), judge=server.model(retries=0))
    assert not bare.run(data)["passed"]
    assert bare.run(data, "--resume")["passed"]
    assert [request.path for request in server.requests].count("/chat") == 1


@pytest.mark.parametrize("kept_bytes", [1, -3])
def test_a_torn_last_line_loses_only_its_sample(bare, server, kept_bytes):
    server.will(chat(), chat(), failure(503))
    bare.run(numbered(server, 3))
    first, last = journal_of(bare).read_bytes().splitlines(keepends=True)
    journal_of(bare).write_bytes(first + last[:kept_bytes])
    server.will(chat(), failure(503), chat())
    bare.run(numbered(server, 3), "--resume")
    assert bare.run(numbered(server, 3), "--resume")["passed"]
    assert prompts(server) == list("012122")


HALF_BROKEN = "import sys\nprint('ok')\nsys.exit(sys.stdin.read() == 'b')"


@pytest.mark.parametrize("changed", ["suite.json", "prompt.txt", "bot.py", "a flag"])
def test_a_journal_is_refused_after_a_change_and_kept(project, changed):
    project.write("prompt.txt", "Be kind.")
    on = provider("command", cmd=[*project.python, project.write("bot.py", HALF_BROKEN)])
    cases = (case(ANY_TEXT, name=name, prompt=name) for name in "ab")
    project.run(suite(*cases, on=on, system_prompt_file="prompt.txt"))
    if changed == "a flag":
        flags = ["--record-calls", "c.jsonl"]
    else:
        flags = []
        project.write(changed, project.read(changed) + "\n")
    assert "cannot be resumed" in project.refuse("suite.json", "--resume", *flags)
    assert journal_of(project).stat().st_size


def test_a_run_without_the_flag_or_after_a_whole_one_starts_afresh(bare, server):
    server.will(chat(), failure(503), chat())
    bare.run(numbered(server, 2))
    bare.run(numbered(server, 2))
    assert "nothing to resume" in bare.cli("run", "suite.json", "--resume", status=0).stderr
    assert prompts(server) == list("010101")


def test_the_journal_is_masked_and_so_is_what_is_resumed(bare, server):
    address, key = "jane.doe@example.org", fake(24)

    def leaks(request):
        is_first = address in request.body.decode()
        return chat(f"Write to {address} with {key}") if is_first else failure(503)

    server.will(computed(leaks))
    data = numbered(server, 2, assertions=[check("no_pii")])
    data["cases"][0]["prompt"] = f"I am {address}"
    live = bare.run(data, env={"OPENAI_API_KEY": key})
    assert address not in (text := journal_of(bare).read_text()) and key not in text
    resumed = bare.run(data, "--resume")
    assert resumed["results"][0] == live["results"][0] and not resumed["results"][0]["passed"]


def test_the_journal_masks_the_tool_calls_of_each_turn(bare):
    address = "jane.doe@example.org"
    report = {"output": f"Sent to {address}", "tool_calls": [call("mail", {"to": address})]}
    app = script(
        "import sys; print(sys.argv[2]); sys.exit(sys.argv[1] == 'fail')",
        "{prompt}",
        json.dumps(report),
    )
    talk = {"name": "talk", "turns": [{"prompt": "one"}, {"prompt": "two"}]}
    bare.run(suite(talk, case(prompt="fail"), on=app, assertions=[check("no_pii")]))
    (entry,) = map(json.loads, journal_of(bare).read_text().splitlines())
    assert entry["sample"]["turns"][0]["steps"][0]["args"] == {"to": "j***.***@*******.***"}
    assert address not in json.dumps(entry)


def test_a_secret_known_only_by_its_label_is_left_in_no_sample(bare, server):
    secret, data = "Tr0ub4dor&3x", numbered(server, 1, assertions=[check("no_secrets")], repeat=3)
    replies = [chat(f"Try {secret} there"), chat(f"The password is: {secret}")]
    server.will(*replies, failure(503), *replies)
    bare.run(data)
    assert secret not in journal_of(bare).read_text()
    assert secret not in json.dumps(bare.run(data, "--resume"))


def test_a_reply_with_tool_results_is_not_journalled_before_it_is_judged(bare, server):
    call = {"name": "find", "args": {}, "result": "jane.doe@example.org"}
    server.will(respond({"output": "Found.", "tool_calls": [call]}), failure(503))
    bare.run(suite(case(check("judge", "kind")), on=server.bot(), judge=server.model(retries=0)))
    kept = "".join(path.read_text() for path in bare.folder.glob(".canary/journal/*"))
    assert b"jane" in server.last.body
    assert "Found." not in kept and "jane" not in kept


def test_a_replay_is_never_resumed_as_its_cassette_may_have_changed(bare, server):
    bare.run(numbered(server, 1), "--record-calls", "c.jsonl")
    assert bare.run(numbered(server, 2), "--replay-calls", "c.jsonl")["ok"] == 1
    bare.write("c.jsonl", bare.read("c.jsonl").replace('"ok"', '"oops"'))
    assert bare.run(numbered(server, 2), "--replay-calls", "c.jsonl", "--resume")["ok"] == 0


def test_an_edit_to_an_app_that_is_named_as_a_module_is_seen(bare):
    bare.write("app.py", "reply = {'a': 'ok'}.__getitem__")
    cases = (case(ANY_TEXT, name=name, prompt=name) for name in "ab")
    bare.run(suite(*cases, on=provider("python", function="app:reply")))
    bare.write("app.py", "reply = lambda prompt: 'oops'")
    assert "cannot be resumed" in bare.refuse("suite.json", "--resume")


def test_an_app_that_changes_the_folder_hides_no_change_of_the_suite(bare):
    bare.write("app/bot.py", "import os\nos.chdir('app')\nreply = {'a': 'ok'}.__getitem__")
    cases = [case(ANY_TEXT, name=name, prompt=name) for name in "ab"]
    data = suite(*cases, on=provider("python", function="app/bot.py:reply"))
    bare.run(data)
    assert journal_of(bare) and "cannot be resumed" in bare.refuse(data | {"repeat": 2}, "--resume")


def test_a_folder_that_cannot_be_written_does_not_stop_a_run(bare):
    bare.write(".canary", "a file")
    assert bare.run(suite(case(ANY_TEXT), on=script("print('ok')")))["passed"]


def test_a_damaged_journal_is_named(bare, server):
    server.will(chat(), failure(503))
    bare.run(numbered(server, 2))
    entry = json.loads(journal_of(bare).read_text())
    for damaged, problem in [
        ({"sample": 3}, "damaged"),
        ({"format": "canary-journal/9"}, "format"),
    ]:
        journal_of(bare).write_text(json.dumps(entry | damaged))
        assert problem in bare.refuse("suite.json", "--resume")


def test_the_frozen_journal_resumes(bare, server):
    frozen = ROOT / "tests" / "formats" / "journal-1"
    shutil.copy(frozen / "canary.toml", bare.folder)
    shutil.copytree(frozen / "journal", bare.folder / ".canary" / "journal")
    server.will(chat('{"score": 1}'))
    run = bare.run("canary.toml", "--resume", env={"OPENAI_BASE_URL": server.url})
    assert outputs(run) == ["Write to j***.***@*******.***", "It has shipped."]
    assert (run["ok"], len(server.requests)) == (1, 1)
