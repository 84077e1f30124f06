"""The console, JSON, JUnit and Markdown reports, and the saved run."""

import contextlib
import json
import os
import pty
import random
import re
from xml.etree import ElementTree

import pytest
from support import ROOT, case, check, only, provider, script, suite

import canary

GOOD = case(check("contains", "hello"), name="good")
BAD = case(check("regex", "yes|no"), name="bad", prompt="maybe\n::error::so")


def test_the_console_is_quiet_when_green(bare):
    done = bare.cli("run", bare.file_for(suite(GOOD, name="s")), status=0)
    assert (done.stdout, done.stderr) == ("suite: s\nverdict: pass\n1 passed, 0 failed\n", "")


def test_the_console_shows_the_prompt_the_reply_and_the_reason(project):
    file = project.file_for("""
        providers: [{name: echo, options: {template: "I say:\\n{prompt}"}}]
        cases:
          - {name: unchecked, prompt: a}
          - name: bad
            prompt: "::error::\\e[2J"
            assertions: [{type: regex, value: yes|no, id: decides}]
    """)
    assert project.cli("run", file, status=1).stdout.splitlines() == [
        "suite: canary",
        "",
        "[BLOCK] echo/bad  (suite.yaml:4)",
        "  prompt | ::error::\\x1b[2J",
        "  reply  | I say:",
        "         | ::error::\\x1b[2J",
        "  reason | decides (regex): nothing in the reply matches /yes|no/",
        "  next   | Fix the app. If this is intended, edit the check: recording does not accept it",
        "",
        "[WARN] echo/unchecked: the case has no checks",
        "",
        "verdict: block (1 warning)",
        "1 passed, 1 failed",
    ]


def test_verbose_shows_passing_cases_and_whole_replies(bare):
    file = bare.file_for(suite(GOOD, BAD | {"prompt": "x" * 5000}, repeat=2))
    assert "x" * 5000 not in bare.cli("run", file).stdout
    verbose = bare.cli("run", file, "-v").stdout
    assert "x" * 5000 in verbose
    assert re.search(r"\[PASS\] echo/good  \(2 of 2 samples passed; \d+ ms", verbose)


def test_every_failure_is_named_however_many_there_are():
    run = canary.run(suite(BAD | {"matrix": {"n": list(range(30))}}))
    console = canary.render(run, "console")
    assert (console.count("[BLOCK]"), console.count("BLOCK echo/bad[")) == (10, 30)


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}])
def test_a_terminal_gets_colour_and_a_progress_line(bare, env):
    ours, theirs = pty.openpty()
    file = bare.file_for(suite(GOOD, BAD, on=script("import time; time.sleep(0.1); print('a')")))
    with bare.start("run", file, stdout=theirs, stderr=theirs, env={"TERM": "xterm", **env}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"running: 1/2, 1 failed" in shown
    assert b"\r\x1b[Ksuite: canary" in shown
    assert (b"\x1b[1;31m[BLOCK]" in shown) == (not env)


def test_a_console_that_is_not_utf8(bare):
    greets = suite(
        case(check("contains", "x"), name="あいさつ ✓", prompt="😀"), on=script("print(input())")
    )
    legacy = {"PYTHONIOENCODING": "cp1252"}
    assert "[BLOCK] command/\\u3042" in bare.cli("run", bare.file_for(greets), env=legacy).stdout
    assert only(bare.run(greets, "--md", "out.md", env=legacy))["output"] == "😀"
    assert "あいさつ ✓" in bare.read("out.md")


def test_stdout_is_json_alone_and_folders_are_made(bare):
    files = "--junit", "a/b/junit.xml", "--md", "c/comment.md", "--save", "d/run.json"
    run = bare.run(suite(GOOD, BAD), *files)
    assert json.loads(bare.read("d/run.json")) == run
    assert bare.read("a/b/junit.xml") == canary.render(run, "junit")
    assert bare.read("c/comment.md") == canary.render(run, "md")


@pytest.mark.parametrize("target", ["suite.json", "rows.csv", "folder", "suite.json/run.json"])
def test_a_report_that_cannot_be_written_stops_the_run_first(bare, server, target):
    data = suite(cases_file=bare.write("rows.csv", "prompt\nhi"), on=server.model())
    bare.write("folder/file", "")
    assert f"{target}: " in bare.refuse(data, "--save", target)
    assert (server.requests, json.loads(bare.read("suite.json"))) == ([], data)


def test_an_app_can_neither_move_a_report_nor_print_after_it(bare):
    bare.write(
        "app/bot.py",
        """
        import atexit, os
        atexit.register(print, "goodbye")
        def reply(prompt): os.chdir("app"); return prompt
    """,
    )
    run = bare.run(
        suite(GOOD, on=provider("python", function="app/bot.py:reply")), "--save", "r.json"
    )
    assert json.loads(bare.read("r.json")) == run


def test_json_keeps_the_fields_of_llm_canary(bare):
    run = bare.run(suite(GOOD, BAD, name="s", on={"name": "echo", "model": "v1"}))
    assert [run[key] for key in ("suite", "passed", "ok", "failed")] == ["s", False, 1, 1]
    good = run["results"][0]
    keys = "provider", "case", "passed", "error", "output", "cost_usd"
    assert [good[key] for key in keys] == ["echo:v1", "good", True, "", "hello", 0]
    assert good["latency_ms"] >= 0
    assert (
        good["assertions"][0].items() >= {"type": "contains", "passed": True, "message": ""}.items()
    )


def test_junit():
    rules = provider("fixture", responses=[{"match": "hello|maybe", "text": "hello"}])
    run = canary.run(suite(GOOD, BAD, case(name="down", prompt="?"), case(name="bare"), on=rules))
    root = ElementTree.fromstring(canary.render(run, "junit"))
    assert root.tag == "testsuite"
    counts = {"tests": "4", "failures": "2", "errors": "0", "skipped": "1"}
    assert root.attrib == {"name": "canary", **counts}
    assert [(test.get("classname"), [part.tag for part in test]) for test in root] == [
        ("fixture", []),
        ("fixture", ["failure"]),
        ("fixture", ["failure"]),
        ("fixture", ["skipped"]),
    ]
    assert root[1][0].get("message") == "regex: nothing in the reply matches /yes|no/"
    assert "reply  | hello" in root[1][0].text


def test_junit_is_red_when_strict_blocks_on_a_warning_of_the_suite():
    run = canary.run(suite(GOOD | {"prompt": "hello {who}"}), strict=True)
    root = ElementTree.fromstring(canary.render(run, "junit"))
    assert "{who}" in root.find("*/failure").get("message")


def test_control_characters_are_spelt_out_in_junit():
    text = "\0\x1b\uffff日本語😀"
    run = canary.run(suite(BAD | {"name": text, "prompt": text}))
    test = ElementTree.fromstring(canary.render(run, "junit"))[0]
    assert test.get("name") == "\\x00\\x1b\\uffff日本語😀"
    assert test.get("name") in test[0].text


def test_markdown_shows_text_as_text():
    text = "<b>x</b> | y *z* [a](http://b) @team #1 `c` </pre>"
    report = canary.render(canary.run(suite(case(check("not_contains", text), prompt=text))), "md")
    (row,) = (line for line in report.splitlines() if line.startswith("| c "))
    assert len(re.findall(r"(?<!\\)\|", row)) == 5
    for active in ("<b>", " *z*", "](", "http://", "@team", "#1", " `c"):
        assert active not in row
    assert "reply  | &lt;b&gt;x&lt;/b&gt; | y" in report
    assert report.count("</pre>") == 1


def test_markdown_fits_a_comment_and_says_what_it_left_out():
    failing = case(
        check("equals", "{n}" + "<語>" * 300), prompt="&" * 1000, matrix={"n": list(range(500))}
    )
    report = canary.render(canary.run(suite(GOOD, failing)), "md")
    assert len(report.encode()) < 65_536
    assert "**1 passed, 500 failed**" in report
    assert f"{501 - report.count('| echo |')} cases left out" in report


def test_reports_stay_well_formed_for_any_text():
    generator = random.Random(2)
    pieces = [*"\0\x1b\r\n\x85\u2028\u202e\ud83d\uffff|`<>&\"'\\語", "]]>", "</pre>", "{a}"]
    for _ in range(150):
        name, reply, value = ("".join(generator.choices(pieces, k=12)) + "x" for _ in range(3))
        data = suite(case(check("equals", value + "y"), name=name, prompt=reply), name=name)
        run = canary.run(data)
        reports = {
            format: canary.render(run, format) for format in ("console", "json", "junit", "md")
        }
        assert json.loads(reports["json"].encode()) == run
        assert len(ElementTree.fromstring(reports["junit"].encode()).findall("*/failure")) == 1
        assert not re.search("[\0\x1b\r\x85\u202e]", "".join(reports.values()))


FROZEN = ROOT / "tests" / "formats" / "run-1.json"


def test_the_frozen_run_opens_whole(bare):
    saved = json.loads(FROZEN.read_text(encoding="utf-8"))
    decided, stored = (
        [run["verdict"], *((f["key"], f["kind"], f["verdict"]) for f in run["findings"])]
        for run in (canary.gate(saved), saved)
    )
    assert decided == stored
    assert json.loads(canary.render(saved, "json")) == saved
    for format in ("console", "junit", "md"):
        assert "within 3 days" in canary.render(saved, format)
    assert "OK, a saved run of 4 cases" in bare.cli("validate", FROZEN, status=0).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": "canary-run/2"}, "this version reads"), ({"results": [{}]}, "is damaged")],
)
def test_a_newer_or_damaged_run_is_refused(bare, change, message):
    file = bare.write("run.json", json.loads(FROZEN.read_text(encoding="utf-8")) | change)
    assert message in bare.cli("validate", file, status=1).stdout
