"""Opt-in: an app on each popular framework records against a mock, and replays without it.

CANARY_TEST_FRAMEWORKS names a folder with a `venv` and `node_modules`: see docs/development.md.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from manual import blocks
from model import ARGUMENTS, model
from servers import Handler, Server, failure
from support import ROOT, case, check, fake, found, only, outputs, provider, suite

FOLDER = Path(os.getenv("CANARY_TEST_FRAMEWORKS", "")).absolute()
pytestmark = pytest.mark.skipif(
    not os.getenv("CANARY_TEST_FRAMEWORKS"), reason="it needs CANARY_TEST_FRAMEWORKS"
)

HELPERS = ROOT / "tests" / "helpers"
BASE_PATHS = {
    **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], "/v1"),
    **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"], ""),
    **dict.fromkeys(["GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE"], ""),
    **dict.fromkeys(["AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"], ""),
}
KEY = fake(30)
KEYS = {f"{name}_API_KEY": KEY for name in ("OPENAI", "ANTHROPIC", "GEMINI", "AZURE_OPENAI")}
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}

GPT, CLAUDE, GEMINI = "gpt-4o-mini", "claude-haiku-4-5", "gemini-3.5-flash-lite"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GENERATE = f"/v1beta/models/{GEMINI}:generateContent"


class WebProxyHandler(Handler):
    do_CONNECT = Handler.do_POST


@pytest.fixture
def offline():
    """Variables that send whatever would leave the machine to a web proxy, which refuses it."""
    with Server() as web_proxy:
        web_proxy.RequestHandlerClass = WebProxyHandler
        web_proxy.will(failure(403))
        yield QUIET | dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], web_proxy.url)
    assert [each.path for each in web_proxy.requests] == []


def python_app(package, *arguments):
    python = FOLDER / "venv" / "bin" / "python"
    finds = "import importlib.metadata, sys; importlib.metadata.version(sys.argv[1])"
    if not python.exists() or subprocess.run([python, "-c", finds, package]).returncode:
        pytest.skip(f"it needs {package}")
    return provider("command", cmd=[str(python), "-P", str(HELPERS / "frameworks.py"), *arguments])


def record_and_replay(project, on, path, offline):
    """Return the replay, which has no mock, no address and no key."""
    uses_tool = check("trace", {"required_tools": ["find_order"], "max_tool_calls": 1})
    data = suite(case(check("contains", "shipped"), uses_tool), on=on)
    with Server() as mock:
        mock.will(model)
        env = offline | KEYS | {name: mock.url + end for name, end in BASE_PATHS.items()}
        env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        live = project.run(data, "--record-calls", "calls.jsonl", env=env)
    assert live["verdict"] == "pass", found(live)
    assert [each.path.partition("?")[0] for each in mock.requests] == [path, path]
    assert len(project.lines("calls.jsonl")) == 2 and KEY not in project.read("calls.jsonl")
    replayed = project.run(data, "--replay-calls", "calls.jsonl", "--strict", env=offline)
    assert (replayed["verdict"], outputs(replayed)) == ("pass", outputs(live)), found(replayed)
    assert replayed["spend"]["replayed_calls"] == 2
    assert only(replayed)["samples"][0]["steps"][0]["args"] == ARGUMENTS
    return replayed


def azure(deployment):
    return f"/openai/deployments/{deployment}/chat/completions"


@pytest.mark.parametrize(
    ("package", "app", "name", "path"),
    [
        ("langchain-openai", "langchain_openai", GPT, CHAT),
        ("langchain-openai", "langchain_openai", "gpt-6-luna", RESPONSES),
        ("langchain-openai", "langchain_stream_usage", GPT, CHAT),
        ("langchain-openai", "langchain_azure", GPT, azure("clerk")),
        ("langchain-anthropic", "langchain_anthropic", CLAUDE, MESSAGES),
        ("llama-index-llms-openai", "llama_index", GPT, CHAT),
        ("litellm", "litellm", f"openai/{GPT}", CHAT),
        ("litellm", "litellm", f"azure/{GPT}", azure(GPT)),
        ("litellm", "litellm", f"anthropic/{CLAUDE}", MESSAGES),
        ("litellm", "litellm", f"gemini/{GEMINI}", GENERATE),
        ("pydantic-ai-slim", "pydantic_ai", "openai:gpt-6-luna", RESPONSES),
        ("pydantic-ai-slim", "pydantic_ai", f"anthropic:{CLAUDE}", MESSAGES),
        ("pydantic-ai-slim", "pydantic_ai", f"google:{GEMINI}", GENERATE),
        ("openai-agents", "agents", "gpt-6-luna", RESPONSES),
    ],
)
def test_a_python_framework_records_and_replays(project, offline, package, app, name, path):
    run = record_and_replay(project, python_app(package, app, name), path, offline)
    assert only(run)["samples"][0]["output_tokens"] == 200


def test_langchain_streams_no_usage_behind_the_proxy_and_the_run_names_the_cure(project, offline):
    on = python_app("langchain-openai", "langchain_stream", GPT)
    assert "stream_usage=True" in record_and_replay(project, on, CHAT, offline)["call_notes"][-1]


@pytest.mark.parametrize(
    ("vendor", "name", "path"),
    [("openai", "gpt-6-luna", RESPONSES), ("anthropic", CLAUDE, MESSAGES)],
)
def test_the_ai_sdk_records_and_replays(project, offline, vendor, name, path):
    if not (FOLDER / "node_modules" / "@ai-sdk" / vendor).exists():
        pytest.skip(f"it needs @ai-sdk/{vendor}")
    (project.folder / "node_modules").symlink_to(FOLDER / "node_modules")
    shutil.copy(HELPERS / "ai_sdk.mjs", project.folder)
    on = provider("command", cmd=["node", "ai_sdk.mjs", vendor, name])
    run = record_and_replay(project, on, path, offline)
    assert only(run)["samples"][0]["output_tokens"] == 200


WORKFLOW = """
    name: clerk
    config: {{provider: {}, model: {}, stream: {}}}
    steps:
      - {{id: a, type: tool, tool_name: file_read, tool_args: {{path: order.txt}}, output: order}}
      - id: b
        type: llm_call
        depends_on: [a]
        prompt: "{{state.question}} {{state.order}}"
        output: answer
        retry: {{max_retries: 1, backoff_base: 0.1}}
"""


@pytest.mark.parametrize(
    ("vendor", "name", "streams", "path"),
    [("openai", GPT, False, CHAT), ("anthropic", f"{CLAUDE}-20251001", True, MESSAGES)],
)
def test_an_agentloom_workflow_runs_as_the_docs_say(project, offline, vendor, name, streams, path):
    programs = FOLDER / "venv" / "bin"
    if not (programs / "agentloom").exists():
        pytest.skip("it needs agentloom")
    project.write("loom.py", blocks("docs/agents.md", "python")[0])
    project.write("workflow.yaml", WORKFLOW.format(vendor, name, streams))
    project.write("order.txt", "A-7 has shipped")
    data = suite(
        case(check("trace", {"required_tools": ["file_read"]}), name="reads"),
        case(check("trace", {"forbidden_tools": ["file_read"]}), name="must not"),
        case(name="retries", faults=[{"op": "upstream_error", "at": 0}]),
        on=provider("python", function="loom.py:reply"),
        assertions=[check("contains", "shipped")],
    )
    with Server() as mock:
        mock.will(model)
        offline |= {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        offline |= dict.fromkeys(["OLLAMA_BASE_URL", "GOOGLE_BASE_URL"], mock.url)
        env = offline | KEYS | {name: mock.url + end for name, end in BASE_PATHS.items()}
        live = project.run(data, "--record-calls", "calls.jsonl", env=env)
        replayed = project.run(data, "--replay-calls", "calls.jsonl", env=offline)
    assert [each.path for each in mock.requests] == [path] * 3
    for run in (live, replayed):
        assert [each["verdict"] for each in run["results"]] == ["pass", "block", "pass"], found(run)
        assert "[forbidden_tools]" in found(run)[0] and outputs(run) == outputs(live)
    (sample,) = replayed["results"][0]["samples"]
    (step,) = sample["steps"]
    assert (step["args"], step["result"]) == ({"path": "order.txt"}, "A-7 has shipped")
    assert (sample["output_tokens"], replayed["spend"]["replayed_calls"]) == (100, 3)
