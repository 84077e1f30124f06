"""`${NAME}` in provider options, and what is kept out of every output."""

import pytest
from servers import chat, computed, failure, respond
from support import case, check, only, outputs, provider, script, statuses, suite

import canary

TOKEN = 'fake-7731/"tok+en"'
REPORTS = {"--save": "run.json", "--junit": "junit.xml", "--md": "comment.md"}


def everything_written(project, data, **env):
    flags = [word for pair in REPORTS.items() for word in pair]
    done = project.cli("run", project.file_for(data), "-v", *flags, env=env, status=1)
    return done.stdout + done.stderr + "".join(map(project.read, REPORTS.values()))


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Team": "Bearer ${BOT_PASS}"}},
        {"headers": {"X-Team": "Bearer $BOT_PASS"}},
        {"params": {"t": "${BOT_PASS}"}},
        {"url": "${BOT_URL}/chat?t=${BOT_PASS}"},
    ],
    ids=str,
)
def test_a_value_that_the_server_repeats_is_in_no_output(either, server, options, status):
    server.will(computed(lambda request: respond([request.path, request.headers], status)))
    data = suite(case(check("contains", "absent")), on=server.bot(**options))
    written = everything_written(either, data, BOT_PASS=TOKEN, BOT_URL=server.url)
    assert "7731" in str(server.last)
    assert "fake-7731" not in written
    assert "${BOT_PASS}" in written


@pytest.mark.parametrize("key", [TOKEN, "tiny"])
def test_a_key_that_the_vendor_repeats_is_in_no_output(bare, server, key):
    server.will(failure(401, f"Incorrect key {key}, destiny unknown"))
    written = everything_written(bare, suite(case(), on=server.model()), OPENAI_API_KEY=key)
    assert "Incorrect key ${OPENAI_API_KEY}, destiny unknown" in written
    assert f"key {key[:4]}" not in written


def test_a_key_is_hidden_before_a_long_message_is_cut(bare):
    crash = script("import os, sys; sys.exit(os.environ['OTHER_API_KEY'] * 400)")
    written = everything_written(bare, suite(case(), on=crash), OTHER_API_KEY="zzzz-qqqq-zzzz")
    assert "zz" not in written
    assert "qq" not in written


def test_a_value_in_an_argument_is_hidden_in_errors(bare):
    crash = script("import sys; sys.exit(f'no route to {sys.argv[1]}')", "${DATABASE}")
    written = everything_written(bare, suite(case(), on=crash), DATABASE="db.internal:5432")
    assert "no route to ${DATABASE}" in written
    assert "db.internal" not in written


@pytest.mark.parametrize("name", ["ANTHROPIC_AUTH_TOKEN", "OTHER_API_KEY", "DB_PASSWORD"])
@pytest.mark.parametrize(
    "role", [{"plugins": ["app.py"]}, {"on": provider("python", function="app.py:f")}]
)
def test_a_secret_that_only_the_app_names_is_hidden_in_its_crash(bare, name, role):
    bare.write(".env", f"{name}=fake-7731-value")
    bare.write("app.py", f"import os; raise OSError(os.environ[{name!r}])")
    assert f"OSError: ${{{name}}}" in bare.refuse(suite(case(), **role), "--dotenv", ".env")


def test_one_cookie_of_several_is_hidden_and_in_supplied_outputs_too(server, monkeypatch):
    monkeypatch.setenv("BOT_JAR", "theme=dark; id=fake-7731-id")
    data = suite(case(), on=server.bot(headers={"Cookie": "${BOT_JAR}"}))
    run = canary.run(data, outputs=[{"case_id": "c", "output": "dark fake-7731-id"}])
    assert outputs(run) == ["dark ${BOT_JAR}"]


def test_checks_see_the_real_reply(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "fake-key-1234")
    call = {"function": {"name": "log", "arguments": '{"fake-key-1234": "fake-key-1234"}'}}
    server.will(chat("my key is fake-key-1234", tool_calls=[call]))
    run = canary.run(suite(case(check("regex", r"fake-key-\d+", negate=True)), on=server.model()))
    assert (statuses(run), outputs(run)) == (["fail"], ["my key is ${OPENAI_API_KEY}"])
    assert "fake-key-1234" not in canary.render(run, "json")
    assert "fake-key-1234" not in str(canary.complete(server.model(), "a"))


@pytest.mark.parametrize("env", [{}, {"BOT_TOKEN": ""}])
def test_an_unset_variable_stops_the_run_before_any_call(bare, server, env):
    guarded = server.bot(headers={"Authorization": "Bearer ${BOT_TOKEN}"}) | {"label": "guarded"}
    said = bare.refuse(suite(case(), providers=[server.bot(), guarded]), env=env)
    assert "providers[1]: the environment variable BOT_TOKEN is not set" in said
    assert server.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Team": "${BOT_PASS}"}},
        {"timeout": "${BOT_PASS}"},
        {"url": "${BOT_PASS}"},
    ],
    ids=str,
)
def test_an_unusable_value_is_not_shown(bare, server, options):
    said = bare.refuse(suite(case(), on=server.bot(**options)), env={"BOT_PASS": "fake\nx: 7731"})
    assert "providers[0]" in said
    assert "7731" not in said


def test_variables_are_expanded_in_options_alone(server, monkeypatch):
    monkeypatch.setenv("BOT_HEAT", "0.5")
    model = server.model(temperature="${BOT_HEAT}", system_prompt="${BOT_HEAT} $${BOT_HEAT}")
    canary.run(suite(case(prompt="${BOT_HEAT}"), on=model))
    assert server.last.json["temperature"] == 0.5
    assert [m["content"] for m in server.last.json["messages"]] == [
        "0.5 ${BOT_HEAT}",
        "${BOT_HEAT}",
    ]


def test_a_value_that_is_no_credential_may_be_in_a_reply(monkeypatch):
    monkeypatch.setenv("BOT_GREETING", "Good morning")
    run = canary.run(suite(case(), on=provider("echo", template="${BOT_GREETING}!")))
    assert only(run)["output"] == "Good morning!"


def test_an_unset_variable_does_not_expose_a_set_one_in_supplied_outputs(server, monkeypatch):
    monkeypatch.setenv("BOT_PASS", "fake-7731-pass")
    bot = server.bot(url="${BOT_URL}", headers={"X-Team": "${BOT_TEAM} ${BOT_PASS}"})
    run = canary.run(suite(case(), on=bot), outputs=[{"case_id": "c", "output": "fake-7731-pass"}])
    assert outputs(run) == ["${BOT_PASS}"]
