"""Model providers: what they send, how they read replies, and where keys go."""

import pytest
from servers import Server, chat, chat_body, computed, failure, respond
from support import case, check, only, provider, suite

import canary

FIND_ORDER = {"type": "tool_call", "tool": "find_order", "args": {"id": 7}}
CHAT_CALL = {"type": "function", "function": {"name": "find_order", "arguments": '{"id": 7}'}}


def sample_for(server, body, name="openai", **options):
    server.will(respond(body))
    return canary.complete(server.model(name, **options), "hello")


@pytest.mark.parametrize(
    ("name", "options", "keys"),
    [
        ("openai", {}, {"model", "messages"}),
        ("openai", {"api": "responses"}, {"model", "input", "store"}),
        ("anthropic", {}, {"model", "messages", "max_tokens"}),
        ("google", {}, {"contents"}),
    ],
)
def test_nothing_is_sent_that_was_not_set_and_no_key_is_needed(server, name, options, keys):
    canary.complete(server.model(name, **options), "hello")
    assert server.last.json.keys() == keys
    assert not server.last.headers.keys() & {"authorization", "x-api-key", "x-goog-api-key"}


def test_zero_is_a_setting_and_extra_body_is_merged_in(server):
    extra = {"generationConfig": {"candidateCount": 1}, "cachedContent": "c"}
    canary.complete(server.model("google", temperature=0, extra_body=extra), "hello")
    assert server.last.json["generationConfig"] == {"temperature": 0, "candidateCount": 1}
    assert server.last.json["cachedContent"] == "c"


def test_an_option_that_the_api_lacks_is_refused(server):
    with pytest.raises(canary.SpecError, match="the Responses API has no seed"):
        canary.complete(server.model(api="responses", seed=1), "hello")


def test_a_refusal_of_max_tokens_is_met_once(server):
    def strict(request):
        refused = request.json.keys() & {"temperature", "max_tokens"}
        return failure(400, "Unsupported", param=refused.pop()) if refused else chat()

    server.will(computed(strict))
    data = suite(case(), on=server.model(model="team-judge", max_tokens=50), repeat=2)
    run = canary.run(data, max_workers=1)
    caps = [request.json.get("max_completion_tokens") for request in server.requests]
    assert (only(run)["error"], caps) == ("", [None, 50, 50])
    assert "Unsupported" in canary.complete(server.model(temperature=0), "hello")["error"]


def test_a_cap_that_is_only_too_large_is_not_renamed(server):
    server.will(failure(400, "max_tokens is too large"), chat())
    assert "too large" in canary.complete(server.model(max_tokens=50), "hello")["error"]


@pytest.mark.parametrize("content", [None, "absent", "", "Checking"])
def test_a_tool_call_is_kept_whatever_the_text(server, content):
    body = chat_body(content, "tool_calls", tool_calls=[CHAT_CALL])
    if content == "absent":
        del body["choices"][0]["message"]["content"]
    sample = sample_for(server, body)
    assert (sample["steps"], sample["error"]) == ([FIND_ORDER], "")
    assert sample["output"] == ("Checking" if content == "Checking" else "")


def test_arguments_that_are_not_json_stay_text(server):
    call = {"function": {"name": "f", "arguments": '{"id": '}}
    assert sample_for(server, chat_body(None, tool_calls=[call]))["steps"][0]["args"] == '{"id": '


def responses_body(*content, **keys):
    return {"status": "completed", "output": [{"type": "message", "content": content}], **keys}


def output_text(text):
    return {"type": "output_text", "text": text}


def gemini_body(*parts, finish="STOP", **keys):
    return {"candidates": [{"content": {"parts": parts}, "finishReason": finish}], **keys}


FULL_REPLIES = {
    "responses": {
        "model": "m",
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": []},
            {"type": "message", "phase": "commentary", "content": [output_text("Hm")]},
            {"type": "function_call", "name": "find_order", "arguments": '{"id": 7}'},
            {"type": "something_new"},
            {"type": "message", "content": [output_text("A"), output_text("B")]},
        ],
        "usage": {
            "input_tokens": 100,
            "output_tokens": 30,
            "input_tokens_details": {"cached_tokens": 60},
        },
    },
    "anthropic": {
        "model": "m",
        "stop_reason": "tool_use",
        "content": [
            {"type": "thinking", "thinking": "Hm"},
            {"type": "text", "text": "A"},
            {"type": "tool_use", "name": "find_order", "input": {"id": 7}},
            {"type": "something_new"},
            {"type": "text", "text": "B"},
        ],
        "usage": {
            "input_tokens": 40,
            "cache_read_input_tokens": 60,
            "cache_creation_input_tokens": None,
            "output_tokens": 30,
        },
    },
    "google": gemini_body(
        {"text": "Hm", "thought": True},
        {"text": "A"},
        {"functionCall": {"name": "find_order", "args": {"id": 7}}},
        {"text": "B"},
        modelVersion="m",
        usageMetadata={
            "promptTokenCount": 90,
            "toolUsePromptTokenCount": 10,
            "cachedContentTokenCount": 60,
            "candidatesTokenCount": 10,
            "thoughtsTokenCount": 20,
        },
    ),
}


def sample_from(server, api, body, **options):
    if api == "responses":
        return sample_for(server, body, api="responses", **options)
    return sample_for(server, body, api, **options)


@pytest.mark.parametrize("api", FULL_REPLIES)
def test_every_block_of_a_reply_is_read(server, api):
    sample = sample_from(server, api, FULL_REPLIES[api])
    assert (sample["output"], sample["steps"], sample["error"]) == ("AB", [FIND_ORDER], "")
    counts = sample["input_tokens"], sample["cached_tokens"], sample["output_tokens"]
    assert (counts, sample["model"]) == ((100, 60, 30), "m")


INCOMPLETE = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
TEXT = [{"type": "text", "text": "A"}]


@pytest.mark.parametrize(
    ("api", "body", "error"),
    [
        ("openai", chat_body("", "length"), "cut off"),
        ("openai", chat_body("A", "content_filter"), "stopped with 'content_filter'"),
        ("openai", chat_body("A", "something_new"), "stopped with 'something_new'"),
        ("openai", chat_body(None, refusal="I won't"), "refused: I won't"),
        ("responses", responses_body(output_text("A"), **INCOMPLETE), "cut off"),
        ("responses", responses_body(output_text("A"), status="queued"), "stopped with 'queued'"),
        ("responses", responses_body({"type": "refusal", "refusal": "No"}), "refused: No"),
        ("responses", {"status": "failed", "error": {"message": "broke"}}, "an error: broke"),
        ("anthropic", {"content": TEXT, "stop_reason": "max_tokens"}, "cut off"),
        ("anthropic", {"content": TEXT, "stop_reason": "pause_turn"}, "stopped with 'pause_turn'"),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "refused"),
        ("anthropic", [], "not a Messages reply"),
        ("google", gemini_body({"text": "A"}, finish="MAX_TOKENS"), "cut off"),
        ("google", {"candidates": [{"finishReason": "SAFETY"}]}, "stopped with 'SAFETY'"),
        ("google", {"promptFeedback": {"blockReason": "BLOCKLIST"}}, "blocked: BLOCKLIST"),
        ("google", {}, "null"),
    ],
)
def test_what_is_no_whole_answer_is_an_error(server, api, body, error):
    assert error in sample_from(server, api, body)["error"]


def test_a_reply_that_used_its_whole_cap_is_cut_off_whatever_the_server_says(server):
    body = responses_body(output_text("A"), usage={"input_tokens": 5, "output_tokens": 8})
    assert "cut off" in sample_from(server, "responses", body, max_tokens=8)["error"]
    assert sample_from(server, "responses", body, max_tokens=9)["error"] == ""


def test_allow_truncated_checks_a_cut_off_reply_but_allows_no_other_stop(server):
    data = suite(case(check("contains", "30 days")), on=server.model(allow_truncated=True))
    server.will(chat("30 days unless", "length"), chat("30 days", "content_filter"))
    assert [canary.run(data)["verdict"] for _ in range(2)] == ["pass", "block"]


def test_a_turn_that_was_a_tool_call_enters_the_history_as_text(server):
    server.will(chat(None, "tool_calls", tool_calls=[CHAT_CALL]))
    canary.run(suite({"name": "c", "turns": [{"prompt": "a"}, {"prompt": "b"}]}, on=server.model()))
    assert server.last.json["messages"][1] == {
        "role": "assistant",
        "content": 'find_order({"id": 7})',
    }


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("openai", "OPENAI_API_KEY"),
        ("anthropic", "ANTHROPIC_API_KEY"),
        ("google", "GOOGLE_API_KEY"),
    ],
)
def test_a_vendor_needs_its_key(bare, name, variable):
    file = bare.file_for(suite(case(check("contains", "a")), on={"name": name}))
    assert f"{variable} is not set" in bare.cli("validate", file, status=0).stdout


def test_a_missing_key_stops_the_run_before_any_call(bare, server):
    judged = suite(case(check("judge", "kind")), on=server.model())
    said = bare.refuse(judged | {"judge": server.model(api_key_env="JUDGE_KEY")})
    assert "judge: the environment variable JUDGE_KEY is not set" in said
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "base", "variable", "header", "sent"),
    [
        ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY", "authorization", "Bearer k"),
        ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "x-api-key", "k"),
        ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "authorization", "Bearer k"),
        ("google", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "x-goog-api-key", "k"),
    ],
)
def test_the_sdks_variables_are_honoured(server, monkeypatch, name, base, variable, header, sent):
    monkeypatch.setenv(base, server.url)
    monkeypatch.setenv(variable, "k\n")
    canary.complete({"name": name}, "hello")
    assert server.last.headers[header] == sent


@pytest.mark.parametrize(
    ("options", "sent"),
    [({}, None), ({"api_key_env": "OPENAI_API_KEY"}, "Bearer sk"), ({"api_key_env": ""}, None)],
)
def test_a_vendors_key_follows_a_remote_base_url_only_if_asked(bare, options, sent):
    with Server() as proxy:
        remote = provider("openai", base_url="http://model.invalid/v1", **options)
        bare.run(suite(case(), on=remote), env={"http_proxy": proxy.url, "OPENAI_API_KEY": "sk"})
        assert proxy.last.headers.get("authorization") == sent


@pytest.mark.parametrize(
    ("name", "ending", "path"),
    [
        ("openai", "/v1/?tenant=a", "/v1/chat/completions?tenant=a"),
        ("anthropic", "/v1/", "/v1/messages"),
        ("google", "/v1", "/v1/models/gpt-6-luna:generateContent"),
    ],
)
def test_base_urls_as_people_write_them(server, name, ending, path):
    canary.complete(server.model(name, base_url=server.url + ending), "hello")
    assert server.last.path == path
