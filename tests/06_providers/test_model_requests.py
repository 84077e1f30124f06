"""The API, the path and the defaults that a model needs, if the user has not chosen them."""

import pytest
from support import case, only, provider, suite
from vendors import vendor

import canary

TOOL = {"name": "find", "description": "d", "parameters": {"type": "object"}}
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


@pytest.fixture
def sent(server):
    """The request for a provider, which the vendor must accept."""
    server.will(vendor)

    def send(used, prompt="hello"):
        sample = canary.complete(used, prompt)
        assert (sample["output"], sample["error"]) == ("ok", "")
        return server.last

    return send


def test_the_default_model_takes_tools(server, sent):
    request = sent(provider("openai", base_url=f"{server.url}/v1", tools=[TOOL]))
    assert (request.path, request.json["model"]) == (RESPONSES, "gpt-6-luna")
    assert request.json["tools"] == [{"type": "function", "strict": False, **TOOL}]


@pytest.mark.parametrize(
    ("model", "options", "path"),
    [
        ("gpt-6-luna", {}, CHAT),
        ("gpt-6-luna", {"tools": []}, CHAT),
        ("gpt-5.6-terra", {"tools": [TOOL]}, RESPONSES),
        ("gpt-6.2-astra", {"tools": [TOOL], "reasoning_effort": "low"}, RESPONSES),
        ("gpt-6-luna", {"tools": [TOOL], "reasoning_effort": "none"}, CHAT),
        ("gpt-6-luna", {"tools": [TOOL], "extra_body": {"reasoning_effort": "none"}}, CHAT),
        ("gpt-5.4", {"tools": [TOOL]}, CHAT),
        ("gpt-5.4-mini", {"tools": [TOOL], "reasoning_effort": "low"}, RESPONSES),
        ("gpt-6-luna", {"tools": [TOOL], "extra_body": {"reasoning_effort": "low"}}, RESPONSES),
        ("gpt-6-luna", {"tools": [TOOL], "extra_body": {"n": 1}}, CHAT),
        ("gpt-6-cyber", {}, RESPONSES),
        ("gpt-4o", {"tools": [TOOL]}, CHAT),
        ("llama-pro", {"tools": [TOOL]}, CHAT),
        ("gpt-5.5-pro", {}, RESPONSES),
        ("o3-pro-2025-06-10", {}, RESPONSES),
        ("gpt-5.3-codex", {}, RESPONSES),
        ("o3-deep-research", {}, RESPONSES),
        ("gpt-5.5-pro", {"api": "chat"}, CHAT),
    ],
)
def test_an_api_is_chosen_that_the_model_works_with(server, sent, model, options, path):
    assert sent(server.model(model=model, **options)).path == path


def test_the_users_choice_of_api_stands_even_if_it_fails(server):
    server.will(vendor)
    sample = canary.complete(server.model(api="chat", tools=[TOOL]), "hello")
    assert "tools need /v1/responses" in sample["error"]
    assert [request.path for request in server.requests] == [CHAT]


@pytest.mark.parametrize("setting", [{"seed": 1}, {"response_format": {"type": "json_object"}}])
def test_a_setting_that_only_chat_has_turns_reasoning_off(server, sent, setting):
    request = sent(server.model(tools=[TOOL], **setting))
    assert request.path == CHAT
    assert request.json.items() >= (setting | {"reasoning_effort": "none"}).items()


def test_settings_that_no_api_takes_together_are_refused_before_a_call(server):
    with pytest.raises(canary.SpecError, match="seed"):
        canary.complete(server.model(tools=[TOOL], seed=1, reasoning_effort="low"), "hello")
    assert server.requests == []


def test_a_model_that_always_reasons_is_not_told_to_stop(server):
    with pytest.raises(canary.SpecError, match="seed"):
        canary.complete(server.model(model="gpt-6-astra", tools=[TOOL], seed=1), "hello")


def test_a_named_host_is_sent_tools_that_are_not_strict(server, sent):
    used = server.model("openrouter", "m", api="responses", tools=[TOOL])
    assert sent(used).json["tools"][0]["strict"] is False


def test_settings_written_for_chat_are_translated(server, sent):
    wrapped = {"type": "function", "function": TOOL}
    choice = {"type": "function", "function": {"name": "find"}}
    options = {"tool_choice": choice, "max_completion_tokens": 50, "reasoning_effort": "low"}
    body = sent(server.model(tools=[wrapped], **options)).json
    assert body["tools"] == [{"type": "function", "strict": False, **TOOL}]
    assert body["tool_choice"] == {"type": "function", "name": "find"}
    assert (body["max_output_tokens"], body["reasoning"]) == (50, {"effort": "low"})


def test_a_strict_tool_and_a_vendors_own_stay_as_they_are(server, sent):
    own = [{"type": "function", **TOOL}, {"type": "web_search"}]
    body = sent(server.model(tools=[TOOL | {"strict": True}, *own])).json
    assert body["tools"] == [{"type": "function", "strict": True, **TOOL}, *own]


BUDGET = {"type": "enabled", "budget_tokens": 2000}


@pytest.mark.parametrize(
    ("model", "options", "cap"),
    [
        ("claude-haiku-4-5", {}, 1024),
        ("claude-3-5-haiku-latest", {}, 1024),
        ("claude-haiku-4-5", {"thinking": BUDGET}, 10_192),
        ("claude-haiku-4-5", {"extra_body": {"thinking": BUDGET}}, 10_192),
        ("claude-haiku-4-5", {"thinking": BUDGET, "max_tokens": 3000}, 3000),
        ("claude-opus-4-8", {"thinking": {"type": "adaptive"}}, 8192),
        ("claude-opus-5-6", {}, 8192),
        ("claude-fable-5-2", {}, 8192),
        ("claude-opus-5-6", {"max_tokens": 50}, 50),
        ("claude-sonnet-5", {"thinking": {"type": "disabled"}}, 1024),
    ],
)
def test_anthropics_default_cap_leaves_room_for_thinking(server, sent, model, options, cap):
    assert sent(server.model("anthropic", model, **options)).json["max_tokens"] == cap


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("name", "model", "options", "earlier"),
    [
        ("anthropic", "claude-opus-5-6", {}, {"max_tokens": 1024}),
        ("openai", "gpt-5.5-pro", {}, {"api": "chat"}),
    ],
)
def test_a_cassette_made_without_those_choices_replays(
    project, server, name, model, options, earlier
):
    server.will(vendor)
    recorded = suite(case(), on=server.model(name, model, **options, **earlier))
    project.run(recorded, "--record-calls", "calls.jsonl")
    today = suite(case(), on=server.model(name, model, **options))
    assert only(project.run(today, "--replay-calls", "calls.jsonl"))["output"] == "ok"
    assert len(server.requests) == 1


@pytest.mark.parametrize("ending", ["", "/", "/openai", "/openai/", "/openai/v1", "/openai/v1/"])
@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "/openai/v1/chat/completions"),
        ({"api_version": "preview"}, "/openai/v1/chat/completions?api-version=preview"),
        ({"api_version": "v1", "api": "responses"}, "/openai/v1/responses?api-version=v1"),
        (
            {"api_version": "2025-04-01-preview"},
            "/openai/deployments/team/chat/completions?api-version=2025-04-01-preview",
        ),
    ],
)
def test_azures_path(server, sent, monkeypatch, ending, options, path):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "not-a-real-key")
    used = provider("openai", "team", azure_endpoint=server.url + ending, **options)
    assert sent(used).path == path


def test_azure_endpoint_with_a_query(server, sent, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "not-a-real-key")
    used = provider("openai", "team", azure_endpoint=f"{server.url}/openai/v1?api-version=preview")
    assert sent(used).path == "/openai/v1/chat/completions?api-version=preview"


def test_a_developer_message_is_the_system_prompt(server, sent):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert sent(server.model(), messages).json["messages"][0] == messages[0] | {"role": "system"}
    body = sent(server.model("anthropic"), messages).json
    assert (body["system"], body["messages"]) == ("Be brief.", messages[1:])
