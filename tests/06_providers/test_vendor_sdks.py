"""Our requests beside those that the vendors' own SDKs send to the same loopback server."""

import re
from importlib import import_module

import pytest
from servers import respond
from support import case, check, provider, suite

import canary

KEY = "not-a-real-key"
SYSTEM = "Be brief."
HISTORY = [
    {"role": "user", "content": "Where is order 7?"},
    {"role": "assistant", "content": "発送済みです。"},
    {"role": "user", "content": "When?"},
]
WITH_SYSTEM = [{"role": "system", "content": SYSTEM}, *HISTORY]
ITEMS = [HISTORY[0], {"type": "message", **HISTORY[1]}, HISTORY[2]]
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "integer"}}}
TOOLS = [
    {"name": name, "description": "d", "parameters": PARAMETERS} for name in ("find", "cancel")
]


@pytest.fixture(autouse=True)
def keys(monkeypatch, server, clean_environment):
    for vendor in ("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    server.will(respond({}))


def sdk(name):
    """Not imported at the top: every worker of pytest would spend seconds on that."""
    return import_module(name)


def ours_and_theirs(server, provider):
    canary.complete(provider, WITH_SYSTEM)
    theirs, ours = server.requests
    return ours, theirs


def assert_alike(server, provider, *headers):
    ours, theirs = ours_and_theirs(server, provider)
    assert (ours.method, ours.path, ours.json) == (theirs.method, theirs.path, theirs.json)
    for header in ("content-type", *headers):
        assert ours.headers[header] == theirs.headers[header]


def test_chat_completions(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project")
    settings = {
        "temperature": 0,
        "top_p": 0.5,
        "seed": 1,
        "stop": ["END"],
        "max_completion_tokens": 50,
        "reasoning_effort": "none",
        "response_format": {"type": "json_object"},
        "tool_choice": "required",
    }
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    client = sdk("openai").OpenAI(base_url=f"{server.url}/v1")
    client.chat.completions.create(model="m", messages=WITH_SYSTEM, tools=tools, **settings)
    provider = server.model(model="m", tools=[TOOLS[0], tools[1]], **settings)
    assert_alike(server, provider, "authorization", "openai-organization", "openai-project")


@pytest.mark.parametrize("on_azure", [False, True])
def test_embeddings(server, on_azure):
    address = {"base_url": f"{server.url}/v1"}
    if on_azure:
        address = {"azure_endpoint": server.url, "api_version": "2024-10-21"}
    server.will(respond({"data": [{"index": 0, "embedding": [1.0]}]}))
    client = (sdk("openai").AzureOpenAI if on_azure else sdk("openai").OpenAI)(**address)
    client.embeddings.create(model="m", input=["a", "返品"], dimensions=8, encoding_format="float")
    embedder = provider("openai", "m", dimensions=8, **address)
    canary.run(suite(case(check("similarity", "a"), prompt="返品"), embedder=embedder))
    theirs, ours = server.requests
    assert (ours.method, ours.path, ours.json) == (theirs.method, theirs.path, theirs.json)
    key = "api-key" if on_azure else "authorization"
    assert ours.headers[key] == theirs.headers[key]


def test_responses(server):
    tools = [{"type": "function", "strict": False, **TOOLS[0]}, {"type": "web_search"}]
    sdk("openai").OpenAI(base_url=f"{server.url}/v1").responses.create(
        model="m",
        instructions=SYSTEM,
        input=ITEMS,
        store=False,
        max_output_tokens=50,
        reasoning={"effort": "low"},
        tools=tools,
    )
    settings = {"max_tokens": 50, "reasoning_effort": "low", "tools": [TOOLS[0], tools[1]]}
    assert_alike(server, server.model(model="m", api="responses", **settings), "authorization")


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_azure_dated(server, api):
    client = sdk("openai").AzureOpenAI(azure_endpoint=server.url, api_version="2025-03-01")
    if api == "chat":
        client.chat.completions.create(model="team", messages=WITH_SYSTEM)
    else:
        client.responses.create(model="team", instructions=SYSTEM, input=ITEMS, store=False)
    options = {"azure_endpoint": server.url, "api_version": "2025-03-01", "api": api}
    assert_alike(server, {"name": "openai", "model": "team", "options": options}, "api-key")


def test_azure_v1(server):
    client = sdk("openai").OpenAI(
        base_url=f"{server.url}/openai/v1", default_headers={"api-key": KEY}
    )
    client.chat.completions.create(model="team", messages=WITH_SYSTEM)
    options = {"azure_endpoint": f"{server.url}/"}
    assert_alike(server, {"name": "openai", "model": "team", "options": options}, "api-key")


def test_anthropic(server, monkeypatch):
    settings = {"max_tokens": 50, "thinking": {"type": "adaptive"}, "tool_choice": {"type": "auto"}}
    tools = [{"name": t["name"], "description": "d", "input_schema": PARAMETERS} for t in TOOLS]
    sdk("anthropic").Anthropic(base_url=server.url).messages.create(
        model="m", system=SYSTEM, messages=HISTORY, stop_sequences=["END"], tools=tools, **settings
    )
    # By default we speak the older version, with x-api-key. Asked to, we match the SDK there too.
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    settings |= {"api_key_env": "ANTHROPIC_AUTH_TOKEN", "stop": "END"}
    settings |= {"api_version": server.last.headers["anthropic-version"]}
    provider = server.model("anthropic", "m", tools=[TOOLS[0], tools[1]], **settings)
    assert_alike(server, provider, "authorization", "anthropic-version")


def camel_cased(data):
    """Google's JSON takes a field under either spelling, and its SDK mixes them."""
    if isinstance(data, list):
        return [camel_cased(item) for item in data]
    if not isinstance(data, dict) or data == PARAMETERS:
        return data
    return {re.sub("_(.)", lambda m: m[1].upper(), k): camel_cased(v) for k, v in data.items()}


def test_google(server):
    settings = {
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "seed": 1,
        "response_mime_type": "application/json",
        "response_json_schema": PARAMETERS,
        "thinking_config": {"thinking_level": "LOW"},
        "tool_config": {"function_calling_config": {"mode": "ANY"}},
    }
    declarations = [
        {"name": tool["name"], "description": "d", "parameters_json_schema": PARAMETERS}
        for tool in TOOLS
    ]
    config = {"system_instruction": SYSTEM, "max_output_tokens": 50, "stop_sequences": ["END"]}
    config["tools"] = [{"function_declarations": declarations}]
    roles = {"user": "user", "assistant": "model"}
    contents = [{"role": roles[m["role"]], "parts": [{"text": m["content"]}]} for m in HISTORY]
    client = sdk("google.genai").Client(
        http_options={"base_url": server.url, "api_version": "v1beta"}
    )
    client.models.generate_content(model="m", contents=contents, config=config | settings)
    provider = server.model("google", "m", max_tokens=50, stop="END", tools=TOOLS, **settings)
    ours, theirs = ours_and_theirs(server, provider)
    assert (ours.path, camel_cased(ours.json)) == (theirs.path, camel_cased(theirs.json))
    assert ours.headers["x-goog-api-key"] == theirs.headers["x-goog-api-key"]


def test_google_interactions(server):
    kinds = {"user": "user_input", "assistant": "model_output"}
    steps = [
        {"type": kinds[m["role"]], "content": [{"type": "text", "text": m["content"]}]}
        for m in HISTORY
    ]
    server.will(respond({"status": "completed", "steps": []}))
    client = sdk("google.genai").Client(
        http_options={"base_url": server.url, "api_version": "v1beta"}
    )
    client.interactions.create(
        model="m",
        input=steps,
        system_instruction=SYSTEM,
        store=False,
        tools=[{"type": "function", **TOOLS[0]}, {"type": "google_search"}],
        generation_config={"seed": 1, "max_output_tokens": 50, "stop_sequences": ["END"]},
    )
    tools = [TOOLS[0], {"type": "google_search"}]
    settings = {"seed": 1, "max_tokens": 50, "stop": "END", "tools": tools}
    provider = server.model("google", "m", api="interactions", **settings)
    assert_alike(server, provider, "x-goog-api-key")
