"""The providers that call the user's app: echo, fixture, command, python and http."""

import json
import signal
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from servers import respond
from support import (
    case,
    check,
    eventually,
    is_running,
    only,
    outputs,
    provider,
    script,
    statuses,
    suite,
)

import canary

AWKWARD = 'say "hi" & <b>\nC:\\new {tier} ${HOME} $(id) 100% é/../?#'
ASK_AWKWARD = case(prompt="{text}", vars={"text": AWKWARD, "tier": "gold"})


@pytest.mark.parametrize("template", ['{"said": "{prompt}"}', '{{"said": "{prompt}"}}'])
def test_an_echo_template_may_hold_json(template):
    assert canary.complete(provider("echo", template=template), "hi")["output"] == '{"said": "hi"}'


def test_fixture_rules_tokens_and_cost():
    rules = [{"match": "A.B", "text": "first"}, {"match": "a", "text": "second reply"}]
    fixture = provider("fixture", responses=rules)
    assert canary.complete(fixture, "xa\nb")["output"] == "first"
    sample = canary.complete(fixture, "a")
    assert (sample["input_tokens"], sample["output_tokens"], sample["cost_usd"]) == (1, 3, 0)
    assert "no fixture rule matches" in canary.complete(fixture, "z")["error"]


SHOW = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read()]))"


def test_a_prompt_is_one_argument_and_then_stdin_is_closed(bare):
    command = provider("command", cmd=f"'{sys.executable}' -c '{SHOW}' --ask={{prompt}} {{tier}}")
    run = bare.run(suite(ASK_AWKWARD, on=command))
    assert json.loads(only(run)["output"]) == [[f"--ask={AWKWARD}", "gold"], ""]


def test_with_no_placeholder_the_prompt_goes_to_stdin():
    long = AWKWARD * 10_000
    assert json.loads(canary.complete(script(SHOW), long)["output"]) == [[], long]
    assert canary.complete(script("print('unread')"), long)["output"] == "unread"


def test_a_command_can_take_the_history():
    messages = [{"role": role, "content": "é"} for role in ("user", "assistant", "user")]
    (history,), stdin = json.loads(canary.complete(script(SHOW, "{messages}"), messages)["output"])
    assert (json.loads(history), stdin) == (messages, "")


def test_a_command_runs_in_the_callers_folder_unless_told(bare):
    where = "import os; print(os.path.basename(os.getcwd()), os.environ.get('TIER'))"
    providers = [script(where), script(where, cwd=".", env={"TIER": "{prompt}"}) | {"label": "b"}]
    run = bare.run(bare.write("evals/s.json", suite(case(), providers=providers)))
    assert outputs(run) == [f"{bare.folder.name} None", "evals hello"]


def test_a_crash_blocks_and_shows_the_end_of_stderr(bare):
    crash = script("import sys; sys.exit('loading\\n' * 50_000 + 'FATAL: no DATABASE_URL')")
    result = only(bare.run(suite(case(check("not_contains", "oops")), on=crash)))
    assert result["error"].startswith("the command exited with status 1")
    assert result["error"].endswith("FATAL: no DATABASE_URL")
    assert len(result["error"]) < 2100
    assert (result["output"], result["cost_usd"], result["latency_ms"]) == (None, None, None)
    assert (result["assertions"], result["passed"]) == ([], False)


def test_a_command_that_cannot_start_or_never_stops_printing():
    assert "cannot start" in canary.complete(provider("command", cmd="no-such-bot"), "a")["error"]
    flood = script("while True: print('x' * 100_000)")
    assert "larger than the limit" in canary.complete(flood, "a")["error"]


FAMILY = """
    import os, subprocess, sys, time
    nap = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]
    children = [subprocess.Popen(nap), subprocess.Popen(nap, start_new_session=True)]
    print("stuck on the database", file=sys.stderr, flush=True)
    with open("pids.tmp", "w") as file:
        print(os.getpid(), *(child.pid for child in children), file=file)
    os.rename("pids.tmp", "pids")
    time.sleep(100)
"""


def assert_family_is_gone(project):
    pids = project.read("pids").split()
    assert len(pids) == 3
    eventually(lambda: not any(map(is_running, pids)))


def test_a_timed_out_command_leaves_no_child_behind(bare):
    error = only(bare.run(suite(case(), on=script(FAMILY, timeout=3))))["error"]
    assert error.startswith("timed out")
    assert error.endswith("stuck on the database")
    assert_family_is_gone(bare)


@pytest.mark.parametrize(("stop", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 4)])
def test_an_interrupt_exits_130_and_leaves_no_child_behind(bare, stop, workers):
    file = bare.file_for(suite(case(), on=script(FAMILY)))
    with bare.start("run", file, "--max-workers", workers) as process:
        eventually((bare.folder / "pids").exists)
        process.send_signal(stop)
        assert process.communicate(timeout=30) == ("", "interrupted\n")
    assert process.returncode == 130
    assert_family_is_gone(bare)


def test_the_cost_of_an_app_that_reports_none_is_unknown():
    run = canary.run(suite(case(check("max_cost_usd", 0)), on=script("print('a')")))
    assert (statuses(run), run["verdict"], only(run)["cost_usd"]) == (["skipped"], "warn", None)


REPORT = {
    "output": "done",
    "tool_calls": [{"name": "refund", "args": {"id": 7}}, {"function": {"name": "log"}}],
    "cost_usd": 0.25,
    "input_tokens": 3,
    "output_tokens": 0,
}


@pytest.mark.parametrize("kind", ["python", "command", "http", "http with a path"])
def test_an_app_can_report_its_tool_calls_and_usage(server, kind):
    server.will(respond(REPORT))
    app = {
        "python": provider("python", function=lambda prompt: REPORT),
        "command": script(f"print({json.dumps(REPORT)!r})"),
        "http": server.bot(),
        "http with a path": server.bot(response_path="output"),
    }[kind]
    sample = canary.complete(app, "a")
    assert all(sample[key] == REPORT[key] for key in REPORT.keys() - {"tool_calls"})
    assert sample["steps"] == [
        {"type": "tool_call", "tool": "refund", "args": {"id": 7}},
        {"type": "tool_call", "tool": "log", "args": None},
    ]


@pytest.mark.parametrize("path", [None, "output"])
@pytest.mark.parametrize(
    ("fault", "error"),
    [({"error": {"code": 5}}, '{"code": 5}'), ({"finish_reason": "length"}, "cut off")],
)
def test_an_app_can_report_that_it_failed(server, path, fault, error):
    server.will(respond({"output": "Sorry", **fault}))
    assert error in canary.complete(server.bot(response_path=path), "a")["error"]


def test_a_stream_of_events_is_checked_as_one_text(server):
    server.will(respond("data: vou\n\ndata: cher\n\n", content_type="text/event-stream"))
    assert canary.complete(server.bot(), "a")["output"] == "voucher"


@pytest.mark.parametrize(
    ("cmd", "warnings"),
    [
        ("echo {promt}", ["no variable fills {promt}"]),
        ("echo {prompt} | bot", ["no shell runs this, so | is only an argument. Use a script"]),
        ("echo '{x} {prompt} | y'", []),
    ],
)
def test_slips_in_a_command_are_warned_of(cmd, warnings):
    run = canary.run(suite(case(), on=provider("command", cmd=cmd)))
    assert [warning.rpartition(": ")[2] for warning in run["warnings"]] == warnings


def test_an_answer_in_json_is_not_taken_for_a_report():
    answer = '{"output": "a", "unit": "kW"}'
    assert canary.complete(script(f"print({answer!r})"), "a")["output"] == answer


BOT = """
    from __future__ import annotations
    import asyncio, dataclasses, subprocess, sys, time
    from concurrent.futures import ThreadPoolExecutor
    from sibling import WORD
    @dataclasses.dataclass
    class Bot:
        word: str
        def reply(self, prompt, vars):
            return f"{self.word} {vars['tier']}"

    instance = Bot(WORD)
    loops = set()

    async def asynchronous(prompt):
        loops.add(asyncio.get_running_loop())
        return f"{len(loops)} loop"

    def streaming(prompt): yield from "abc"
    def noisy(prompt): print("log"); subprocess.run(["echo", "child log"]); return "quiet"
    def crashing(prompt): return {}["key"]
    def exiting(prompt): sys.exit(0)
    async def exiting_async(prompt): sys.exit(0)
    def stuck(prompt): return ThreadPoolExecutor().submit(time.sleep, 200).result()
    async def streaming_async(prompt): yield "a"; yield None; yield "b"
    def forgetful(prompt): pass
    def foreign(prompt): return {"answer": "a"}
    def miscounting(prompt): return {"output": "a", "cost_usd": float("nan")}
"""


def run_function(project, name, **options):
    project.write("app/bot.py", BOT)
    project.write("app/sibling.py", "WORD = 'method'")
    bot = provider("python", function=name if ":" in name else f"app/bot.py:{name}", **options)
    return only(project.run(suite(ASK_AWKWARD, on=bot, repeat=2)))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("instance.reply", "method gold"),
        ("asynchronous", "1 loop"),
        ("streaming", "abc"),
        ("streaming_async", "ab"),
        ("noisy", "quiet"),
        ("html:unescape", AWKWARD),
    ],
)
def test_python_functions(bare, name, output):
    assert [sample["output"] for sample in run_function(bare, name)["samples"]] == [output] * 2


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("crashing", "KeyError: 'key' (bot.py:20)"),
        ("exiting", "SystemExit: 0"),
        ("exiting_async", "SystemExit: 0"),
        ("stuck", "timed out"),
        ("forgetful", "the reply is null"),
        ("foreign", "a dict with the key `output`"),
        ("miscounting", "cost_usd: expected a number"),
    ],
)
def test_python_functions_that_go_wrong(bare, name, error):
    result = run_function(bare, name, timeout=1 if name == "stuck" else 30)
    assert all(error in sample["error"] for sample in result["samples"])
    assert not result["passed"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "cannot import bot.py: ModuleNotFoundError"),
        ("raise SystemExit(0)", "cannot import bot.py: SystemExit"),
        ("def reply(:", "cannot import bot.py: SyntaxError"),
        ("reply = 3", "bot.py has no function 'reply'"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_bad_input(bare, source, message):
    bare.write("bot.py", source)
    assert message in bare.refuse(suite(case(), on=provider("python", function="bot.py:reply")))


def test_an_edited_app_is_never_served_from_a_cache(project):
    data = suite(case(), on=provider("python", function=f"{project.folder}/bot.py:reply"))
    for word in ("old", "new"):
        project.write("bot.py", f"def reply(prompt): return {word!r}")
        assert outputs(canary.run(data)) == [word]


def test_two_apps_never_share_a_module_of_the_same_name(project):
    providers = []
    for name in ("old", "new"):
        project.write(f"{name}/wording.py", f"WORD = {name!r}")
        project.write(f"{name}/app.py", "from wording import WORD\ndef reply(prompt): return WORD")
        by_name = suite(case(), on=provider("python", function="app:reply"))
        assert outputs(canary.run(project.folder / project.write(f"{name}/s.json", by_name))) == [
            name
        ]
        providers.append(provider("python", function=f"{name}/app.py:reply") | {"label": name})
    assert outputs(project.run(suite(case(), providers=providers))) == ["old", "new"]


@pytest.mark.parametrize(
    "body",
    [
        {"message": "{prompt}", "tier": "{tier}", "all": "{messages}", "n": 1.5},
        '{"message": "{prompt}", "tier": "{tier}", "all": {messages}, "n": 1.5}',
        '{"message": "{prompt}", "tier": "{tier}", "all": "{messages}", "n": 1.5}',
    ],
)
def test_a_prompt_cannot_break_a_json_body(either, server, body):
    either.run(suite(ASK_AWKWARD, on=server.bot(body=body)))
    history = [{"role": "user", "content": AWKWARD}]
    assert server.last.json == {"message": AWKWARD, "tier": "gold", "all": history, "n": 1.5}
    assert server.last.headers["content-type"] == "application/json"


def test_a_prompt_cannot_break_a_url(either, server):
    url = f"{server.url}/é/{{prompt}}?a={{prompt}}"
    bot = server.bot(url=url, method="get", body=None, params={"b": "{prompt}", "n": [1, False]})
    either.run(suite(ASK_AWKWARD, on=bot))
    sent = urlsplit(server.last.path)
    assert (server.last.method, server.last.body) == ("GET", b"")
    assert [unquote(part) for part in sent.path.split("/")] == ["", "é", AWKWARD]
    assert parse_qs(sent.query) == {"a": [AWKWARD], "b": [AWKWARD], "n": ["1", "false"]}


@pytest.mark.parametrize(
    ("content_type", "body", "sent"),
    [
        ("application/x-www-form-urlencoded", {"q": "{prompt}"}, b"q=a%26%3Cb"),
        ("application/x-www-form-urlencoded", "q={prompt}", b"q=a%26%3Cb"),
        ("text/xml", "<q>{prompt}</q>", b"<q>a&amp;&lt;b</q>"),
        (None, "{prompt}", b"a&<b"),
    ],
)
def test_other_bodies_are_escaped_as_their_type_needs(server, content_type, body, sent):
    headers = content_type and {"Content-Type": content_type}
    canary.complete(server.bot(body=body, headers=headers), "a&<b")
    assert server.last.body == sent


def test_yaml_gives_a_body_data_and_a_query_text(project, server):
    project.run(f"""
        providers:
          - name: http
            options:
              url: {server.url}
              params: {{api_version: 2025-03-01, v: 1.10}}
              body: {{q: "{{prompt}}", lang: no, zip: 0123, n: 1.5, on: true, none: null}}
        cases: [{{name: c, prompt: a}}]
    """)
    assert server.last.path == "/?api_version=2025-03-01&v=1.10"
    sent = {"q": "a", "lang": "no", "zip": "0123", "n": 1.5, "on": True, "none": None}
    assert server.last.json == sent


BODY = '{"flagged": false, "n": 0, "data": {"é": true}, "list": ["a", "b "], "none": null}'


@pytest.mark.parametrize(
    ("path", "output", "error"),
    [
        (None, BODY, ""),
        ("flagged", "false", ""),
        ("n", "0", ""),
        ("data", '{"é": true}', ""),
        ("list.-1", "b ", ""),
        ("none", None, "'none' is null"),
        ("data.gone", None, "'data.gone' is not in the reply"),
    ],
)
def test_response_path(server, path, output, error):
    server.will(respond(BODY))
    sample = canary.complete(server.bot(response_path=path), "a")
    assert sample["output"] == output
    assert error in sample["error"] if error else not sample["error"]


def test_a_service_that_is_never_sent_the_prompt_is_warned_of(server):
    run = canary.run(
        suite(case(), on=server.bot(body={"message": "{q}"}, headers={"q": "{prompt}"}))
    )
    assert "the prompt is never sent" in run["warnings"][0]


def test_a_session_id_can_go_in_a_header(server):
    bot = server.bot(headers={"X-Session": "{session_id}"})
    run = canary.run(suite({"name": "c", "turns": [{"prompt": "a"}] * 2}, on=bot), repeat=2)
    first, second, third, _ = (request.headers["x-session"] for request in server.requests)
    assert first == second != third
    assert run["warnings"] == []
