"""Every command and snippet of the manual, run as it is written, and what the manual lists."""

import json
import re
import shutil
import sys
import tomllib

import pytest
import yaml
from manual import PAGES, Shell, blocks, commands, text_of
from model import chat_reply, messages_reply
from servers import computed, respond
from support import (
    ROOT,
    case,
    check,
    compiled_script,
    fake,
    json_lines,
    provider,
    rows_of,
    suite,
    tool,
)

import canary

# The commands that need what a test has not, or that another file runs.
NOT_RUN_HERE = {
    r"tests/run": "it runs these tests",
    r"--peer ": "it needs llm-canary",
    r"examples\.dask": "test_executors.py",
    r"^docker ": "it needs an engine; test_container.py comes as near as it can",
    r"^python3 -m pip install openai bottle$": "it needs an index",
    r"examples/browser/serve\.py": "test_browser_example.py",
    r"debootstrap|CANARY_TEST_": "it is for an opt-in test",
}
PAGES_TESTED_APART = {
    "docs/install.md": "test_vendored.py and test_installed.py",
    "examples/github-actions/README.md": "test_actions.py",
}
# A comment that opens with "red" or "green" says so itself.
RED = r"# red|prompt-broken\.txt(?!.*# green)|failing\.json|validate contract\.yaml --agent"
ANSWER = "You can return it within 30 days."


def runnable(page):
    lines = (line for block in blocks(page, "sh") for line in commands(block))
    return [line for line in lines if not any(re.search(each, line) for each in NOT_RUN_HERE)]


def any_vendor(request):
    """Answers a prompt with ANSWER, and agrees as a judge."""
    text = '{"score": 0.9, "reason": "fine"}' if "score" in request.body.decode() else ANSWER
    if "generateContent" in request.path:
        candidate = {"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}
        return respond({"candidates": [candidate]})
    reply = messages_reply if request.path.endswith("/messages") else chat_reply
    return respond(reply(request.json["model"], text, "id"))


@pytest.fixture
def reader(project, server, monkeypatch, cli):
    """A clone, to which a reader has added the files that the manual takes for granted."""
    folder = project.folder
    unwanted = shutil.ignore_patterns("node_modules", "__pycache__", ".canary")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=unwanted)
    shutil.copytree(ROOT / "packs", folder / "packs")
    shutil.copy(compiled_script(), folder)
    monkeypatch.chdir(folder)
    server.will(computed(any_vendor))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    for vendor, address in {"ANTHROPIC": "ANTHROPIC", "GOOGLE": "GOOGLE_GEMINI"}.items():
        monkeypatch.setenv(f"{address}_BASE_URL", server.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", fake(30))
    monkeypatch.setenv("OPENAI_API_KEY", fake(30))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the pytest example needs none

    checks = check("equals", ANSWER), check("judge", "Is kind")
    model = provider("openai", "gpt-6-luna")
    names = "refund", "exchange"
    cases = (case(*checks, name=name) for name in names)
    project.write("canary.json", suite(*cases, on=model, judge=model))
    project.write("answers.jsonl", json_lines(rows_of(dict.fromkeys(names, ANSWER))))
    cli("run", "--save", "run.json", "--record-calls", "calls.jsonl")
    cli("record")
    for name in ("old.json", "new.json"):
        shutil.copy("run.json", name)
    test = {"name": "refund", "prompt": "Can I?", "expect": {"must_contain": ["30 days"]}}
    gpt = {"name": "openai", "model": "gpt-6-luna", "api_key_env": "OPENAI_API_KEY"}
    project.write(
        "promptcanary.yaml", {"version": "1", "config": {"providers": [gpt]}, "tests": [test]}
    )
    asked = {"vars": {"prompt": "Can I?"}, "assert": [check("icontains", "30 days")]}
    project.write("promptfooconfig.yaml", {"providers": ["openai:gpt-6-luna"], "tests": [asked]})
    for name in ("agent.py", "contract.yaml"):
        shutil.copy(folder / "examples" / "agent-contract" / name, folder)
    shutil.copy(folder / "examples" / "agent-trace" / "policy.toml", folder)
    project.write("runs/a.jsonl", project.read("examples/agent-trace/passing.jsonl"))

    places = {"https://api.openai.com": server.url, "/tmp/": "", "/data/": "", "=...": "=secret"}
    with Shell(folder, places | {"canary.py ": "canary.pyc "}, HOME=str(folder)) as shell:
        yield shell


def is_shown(shown, printed):
    """A line of three dots stands for any lines."""
    return re.search("\n.*".join(map(re.escape, shown.split("\n...\n"))), printed, re.DOTALL)


def run_line(shell, line):
    if " init chats.toml " in line:  # the reader then puts the app in place of `echo`
        printed, written = shell.run(line), shell.folder / "chats.toml"
        (app,) = blocks("examples/support-bot/README.md", "toml")
        written.write_text(re.sub(r"(?s)providers = \[.*?\]\n", app, written.read_text()))
        return printed
    if "init" not in line.split() or " --from " in line:
        return shell.run(line, status=int(bool(re.search(RED, line))))
    # `init` never overwrites, so the reader's suite steps aside.
    ours, aside = shell.folder / "canary.json", shell.folder / "aside"
    if not ours.exists():
        return shell.run(line)
    ours.rename(aside)
    printed = shell.run(line)
    aside.rename(ours)
    (shell.folder / "canary.yaml").unlink()
    return printed


@pytest.mark.parametrize("page", [p for p in PAGES if runnable(p) and p not in PAGES_TESTED_APART])
def test_a_pages_commands_end_as_it_says_and_print_what_it_shows(page, reader, project):
    if page == "docs/server.md":
        team = reader.enter_context(project.serve(token="secret"))
        reader.replace["https://canary.example.com"] = team.url
    elif "../../canary.py" in text_of(page):
        reader.folder = (reader.folder / page).parent
    for service in re.findall(r"in another terminal with `(.+?)`", text_of(page)):
        reader.run(f"{service} &")
    printed = "".join(run_line(reader, line) for line in runnable(page))
    # A report repeats how it was started, which here is from bytecode, in a virtual environment.
    printed = re.sub(r"\S*python3 ", "python3 ", printed).replace("canary.pyc ", "canary.py ")
    # An error is shown for what the reader is told to do, which the example's own test does.
    for shown in (text for text in blocks(page, "text") if not text.startswith("error: ")):
        assert is_shown(shown, printed), printed


def test_the_readmes_suite_gates_a_service(project, server):
    server.will(respond({"reply": ANSWER}))
    text = blocks("README.md", "toml")[0].replace("http://127.0.0.1:8000", server.url)
    assert project.run(project.write("canary.toml", text), "--strict")["ok"] == 1
    assert len(server.requests) == 5
    (accepted,) = re.findall(r"canary record --case (\S+)", text_of("README.md"))
    project.cli("record", "--case", accepted, status=0)


def test_the_suites_and_policies_in_the_docs_are_valid(project):
    project.write("bot.py", "def reply(prompt): ...")
    project.write("receipt.png", b"an image")
    project.write("prompts/support.txt", "Be brief.")
    project.write("questions.csv", blocks("docs/suites.md", "csv")[0])
    project.write("my_plugins.py", blocks("docs/python.md", "python")[1])
    suites = [tomllib.loads(text) for page in PAGES for text in blocks(page, "toml")]
    suites += [yaml.safe_load(text) for page in PAGES for text in blocks(page, "yaml")]
    whole = [d if d.keys() & {"allowed_tools", "tasks"} else suite(case()) | d for d in suites]
    files = [project.write(f"{n}.json", data) for n, data in enumerate(whole)]
    assert project.cli("validate", *files, status=0).stdout.count(": OK") == len(files) > 8


def test_every_snippet_has_a_test_here_or_elsewhere():
    """A new block of these kinds fails this, until it has a test and is counted."""
    counts = {
        (page, language): len(blocks(page, language))
        for page in PAGES
        for language in ("python", "json", "csv")
        if blocks(page, language)
    }
    assert counts == {
        ("docs/agents.md", "python"): 1,  # test_frameworks.py
        ("docs/cli.md", "json"): 1,
        ("docs/contracts.md", "json"): 1,
        ("docs/contracts.md", "python"): 2,
        ("docs/development.md", "python"): 5,  # test_extending.py
        ("docs/install.md", "python"): 2,  # test_vendored.py
        ("docs/providers.md", "json"): 3,
        ("docs/python.md", "python"): 2,
        ("docs/replay.md", "json"): 1,
        ("docs/suites.md", "csv"): 1,
        ("docs/traces.md", "python"): 2,  # test_trace_check.py
    }
    languages = {name for page in PAGES for name in re.findall(r"^```(\w+)", text_of(page), re.M)}
    assert languages == {"sh", "text", "toml", "yaml", "python", "json", "csv"}


def test_the_python_in_the_docs_runs():
    names = {}
    for block in [blocks("docs/python.md", "python")[0], *blocks("docs/contracts.md", "python")]:
        exec(block, names)
    assert (names["result"]["ok"], names["gated"]["verdict"]) == (1, "block")


def test_the_docs_explanation_has_the_keys_of_a_real_one():
    old, new = (
        canary.run(suite(case(name="a")), outputs=rows_of({"a": text}) * 5)
        for text in (ANSWER, ANSWER.replace("30", "3"))
    )
    (explanation,) = canary.explain(new | canary.gate(new, old))
    documented = re.findall(r'"(\w+)":', text_of("docs/reports.md"))
    assert set(documented) == set(re.findall(r'"(\w+)":', json.dumps(explanation)))


def test_the_docs_plugins_run(project):
    project.write("my_plugins.py", blocks("docs/python.md", "python")[1])
    data = yaml.safe_load(blocks("docs/python.md", "yaml")[0])
    run = project.run(data | suite(case(check("similarity", "hello", threshold=0.5))), "--strict")
    assert (run["verdict"], run["results"][0]["output"]) == ("pass", "HELLO!!")


def test_the_docs_rows_are_scored_and_its_error_is_ours(project):
    turns = [{"prompt": "How long?"}, {"prompt": "And the price?"}]
    data = suite(case(name="refund"), {"name": "follow-up", "turns": turns})
    run = project.run(data, "--outputs", project.write("o.jsonl", blocks("docs/cli.md", "json")[0]))
    assert [len(each["samples"]) for each in run["results"]] == [2, 1]
    misspelt = suite(case(name="a"), case(name="b"), case(check("contians", "a")))
    assert project.refuse(misspelt).endswith(blocks("docs/cli.md", "text")[0].partition(" ")[2])


def test_the_docs_pack_finds_a_rival():
    pack = json.loads(blocks("docs/contracts.md", "json")[0])
    assert not canary.score_case({"case_id": "c"}, "Try ClackCo.", pack)["passed"]


def test_the_docs_reports_of_an_app_are_read_and_its_scenario_is_what_we_send(project):
    report, scenario, answer = blocks("docs/providers.md", "json")
    sent = project.folder / "sent.json"
    source = "import sys; open(sys.argv[1], 'w').write(sys.stdin.read()); print(sys.argv[2])"
    anvil = {"protocol": "agentanvil", "inputs": {"query": "{prompt}"}}
    for printed, options in [(report, {}), (answer, anvil)]:
        cmd = [sys.executable, "-S", "-c", source, str(sent), printed]
        asked = case(name="refund", prompt="Refund order 7.")
        (result,) = canary.run(suite(asked, on=provider("command", cmd=cmd, **options)))["results"]
        (sample,) = result["samples"]
        assert (sample["output"], sample["input_tokens"]) == ("Done.", 310)
        assert sample["steps"][0]["args"] == {"order": 7}
    assert json.loads(re.sub("[0-9a-f]{32}", "9f0c...", sent.read_text())) == json.loads(scenario)


def test_the_docs_session_opens(project, server):
    second = json.loads(
        blocks("docs/replay.md", "json")[0].replace("http://127.0.0.1:8080", server.url)
    )
    with project.proxy() as proxy:
        proxy.call("POST", "/_anvil/sessions", {"session_id": "first", "roles": second["roles"]})
        for number in range(3):
            request = {"model": "m", "messages": [{"role": "user", "content": str(number)}]}
            proxy.ok("POST", "/s/first/agent/v1/chat/completions", request)
        proxy.call("DELETE", "/_anvil/sessions/first")
        assert proxy.call("POST", "/_anvil/sessions", second)[1]["session_id"] == "second"


def first_column(page, heading):
    table = text_of(page).partition(f"| {heading} |")[2].partition("\n\n")[0]
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]+)", table, re.MULTILINE)))


def test_the_tour_passes_and_shows_every_check_that_the_docs_list(project):
    tool("node")
    run = project.run(str(ROOT / "examples" / "canary.example.yaml"), "--strict")
    shown = {assertion["type"] for result in run["results"] for assertion in result["assertions"]}
    listed = first_column("docs/checks.md", "Type")
    assert (run["verdict"], shown) == ("pass", set(listed) - {"human", "pending"})
    assert f"The {len(listed)} checks" in text_of("README.md")


def test_the_docs_list_every_mutation():
    tried = [count["mutation"] for count in canary.audit(suite(case()))["mutations"]]
    assert sorted(first_column("docs/audit.md", "Mutation")) == sorted(tried)
    assert f"in {len(tried)} ways" in text_of("README.md")


def test_the_public_names_are_the_documented_ones():
    rows = re.findall(r"^\| (`[^|]+)", text_of("docs/python.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)[(`]", " ".join(rows))) == set(canary.__all__)


@pytest.mark.parametrize("page", PAGES)
def test_links_in_the_docs_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub("[,']", "", h.lower()).replace(" ", "-") for h in headings]
