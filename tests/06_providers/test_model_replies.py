"""The calls, failures and usage in a vendor's reply, which providers and traces must read alike."""

import json
from xml.etree import ElementTree

import pytest
from model import stream
from servers import chat_body, failure, respond
from support import case, check, found, only, script, statuses, suite
from vendors import (
    MODEL_OUTPUT,
    SAYS,
    TEXT,
    chat_with,
    gemini,
    interaction,
    interaction_events,
    messages,
    on_api,
    responses,
)

import canary

OK = {"text": "ok"}


@pytest.fixture
def read(tmp_path):
    """The steps of a reply that was saved as a trace."""

    def read_body(body):
        (tmp_path / "reply.json").write_text(json.dumps(body))
        return canary.read_trace(tmp_path / "reply.json")

    return read_body


def ask(server, api, body):
    server.will(respond(body))
    return canary.complete(on_api(server, api), "hello")


def run_on(server, api, body, *checks, **options):
    server.will(respond(body))
    return canary.run(suite(case(*checks), on=on_api(server, api, **options)))


def calls(steps):
    """Each call's tool, and whether it failed."""
    return [(each["tool"], bool(each.get("error"))) for each in steps if "tool" in each]


def mcp_pair(name, is_error):
    use = {"type": "mcp_tool_use", "id": name, "name": name, "server_name": "shop", "input": {}}
    result = {"type": "mcp_tool_result", "tool_use_id": name, "is_error": is_error}
    return use, result | {"content": [TEXT]}


def hosted_pair(kind, call=None, **result):
    opening = {"type": f"{kind}_call", "id": "c1", **(call or {})}
    return opening, {"type": f"{kind}_result", "call_id": "c1", **result}


MCP_ERROR = messages(*mcp_pair("verify", True), *mcp_pair("refund", False), TEXT)
SEARCH_ERROR = messages(
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "x"}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "s1",
        "content": {"type": "web_search_tool_result_error", "error_code": "unavailable"},
    },
    TEXT,
)
MCP_ITEM = {"id": "m1", "server_label": "db", "name": "delete", "arguments": "{}"}
APPROVAL = MCP_ITEM | {"type": "mcp_approval_request"}
SEARCH = {"id": "t1", "toolType": "GOOGLE_SEARCH_WEB"}
SEARCH_PARTS = (
    {"toolCall": SEARCH | {"args": {"queries": ["x"]}}},
    {"toolResponse": SEARCH | {"response": {}}},
)
FAILED_CODE = (
    {"executableCode": {"code": "1/0"}},
    {"codeExecutionResult": {"outcome": "OUTCOME_FAILED"}},
)
QUERIES = {"webSearchQueries": ["x"]}
SEARCHED = [("GOOGLE_SEARCH_WEB", False)]
DELETE = {"type": "function_call", "id": "f1", "name": "delete", "arguments": {"all": True}}


def grounded_by(kind):
    return gemini(OK, groundingMetadata={"groundingChunks": [{kind: {"uri": "u"}}]})


def fetched(status):
    page = {"retrievedUrl": "u", "urlRetrievalStatus": f"URL_RETRIEVAL_STATUS_{status}"}
    return gemini(OK, urlContextMetadata={"urlMetadata": [page]})


CALLS = {
    "mcp error": ("messages", MCP_ERROR, [("verify", True), ("refund", False)]),
    "search error": ("messages", SEARCH_ERROR, [("web_search", True)]),
    "approval": ("responses", responses(SAYS, APPROVAL), [("delete", False)]),
    "approval alone": ("responses", responses(APPROVAL), [("delete", False)]),
    "mcp call": (
        "responses",
        responses(MCP_ITEM | {"type": "mcp_call", "error": "locked"}, SAYS),
        [("delete", True)],
    ),
    "new kind": ("responses", responses({"type": "new_tool_call"}, SAYS), [("new_tool", False)]),
    "parts": ("gemini", gemini(*SEARCH_PARTS, OK), SEARCHED),
    "queries": ("gemini", gemini(OK, groundingMetadata=QUERIES), SEARCHED),
    "parts and queries": ("gemini", gemini(*SEARCH_PARTS, OK, groundingMetadata=QUERIES), SEARCHED),
    "web chunk": ("gemini", grounded_by("web"), SEARCHED),
    "maps chunk": ("gemini", grounded_by("maps"), [("GOOGLE_MAPS", False)]),
    "file chunk": ("gemini", grounded_by("retrievedContext"), [("FILE_SEARCH", False)]),
    "page": ("gemini", fetched("SUCCESS"), [("URL_CONTEXT", False)]),
    "image chunk": ("gemini", grounded_by("image"), [("GOOGLE_SEARCH_IMAGE", False)]),
    "failed code": ("gemini", gemini(*FAILED_CODE, OK), [("code_execution", True)]),
    "no grounding": ("gemini", gemini(OK, groundingMetadata={}), []),
    "function": (
        "interactions",
        interaction({"type": "thought"}, DELETE, status="requires_action"),
        [("delete", False)],
    ),
    "failed search": (
        "interactions",
        interaction(*hosted_pair("google_search", result=[], is_error=True), MODEL_OUTPUT),
        [("google_search", True)],
    ),
    "file search": (
        "interactions",
        interaction(*hosted_pair("file_search"), MODEL_OUTPUT),
        [("file_search", False)],
    ),
    "mcp server": (
        "interactions",
        interaction(*hosted_pair("mcp_server_tool", {"name": "delete"}, result="Error: locked")),
        [("delete", True)],
    ),
}


@pytest.mark.parametrize(("api", "body", "expected"), CALLS.values(), ids=CALLS)
def test_a_provider_and_a_trace_read_the_same_calls(server, read, api, body, expected):
    sample = ask(server, api, body)
    assert (sample["error"], calls(sample["steps"]), calls(read(body))) == ("", expected, expected)
    run = run_on(server, api, body, check("trace", {"allowed_tools": []}))
    assert statuses(run) == ["fail" if expected else "pass"]


@pytest.mark.parametrize(
    ("reply", "policy"),
    [
        ("mcp error", {"requires": {"refund": ["verify"]}}),
        ("mcp error", {"max_tool_errors": 0}),
        ("approval", {"forbidden_tools": ["delete"]}),
        ("approval", {"required_tools": ["delete"]}),
        ("parts", {"forbidden_tools": ["GOOGLE_SEARCH_WEB"]}),
        ("queries", {"forbidden_tools": ["google_search"]}),
        ("page", {"forbidden_tools": ["url_context"]}),
        ("function", {"arguments": [{"tool": "delete", "path": "all", "equals": False}]}),
    ],
)
def test_a_policy_fails_on_them(server, read, reply, policy):
    api, body, _ = CALLS[reply]
    assert statuses(run_on(server, api, body, check("trace", policy))) == ["fail"]
    assert canary.check_trace(read(body), policy)["verdict"] == "block"


def test_an_interaction_has_its_text_and_its_thought_tokens(server, read):
    body = interaction(
        {"type": "thought", "summary": [{"type": "text", "text": "Hm"}]}, MODEL_OUTPUT
    )
    sample = ask(server, "interactions", body)
    assert (sample["output"], sample["input_tokens"], sample["output_tokens"]) == ("ok", 100, 60)
    assert read(body)[0]["output_tokens"] == 60


@pytest.mark.parametrize(
    ("status", "error"), [("incomplete", "cut off"), ("failed", "failed"), ("queued", "queued")]
)
def test_an_unfinished_interaction_is_an_error(server, status, error):
    assert error in ask(server, "interactions", interaction(MODEL_OUTPUT, status=status))["error"]


def test_a_step_of_a_new_kind_cannot_pass(server, read):
    body, policy = interaction({"type": "new_call", "id": "c"}, MODEL_OUTPUT), {"allowed_tools": []}
    assert statuses(run_on(server, "interactions", body, check("trace", policy))) != ["pass"]
    assert canary.check_trace(read(body), policy)["verdict"] != "pass"


def test_a_reply_of_another_shape_is_no_interaction(server):
    body = {"status": "completed", "outputs": [TEXT, DELETE]}
    assert "Interactions reply" in ask(server, "interactions", body)["error"]


def test_an_interaction_continues_the_one_that_it_names(tmp_path):
    def pair(tool, **more):
        request = {
            "model": "m",
            "input": [{"type": "user_input", "content": [TEXT | {"text": tool}]}],
        }
        return {
            "request": request | more,
            "response": interaction(DELETE | {"id": tool, "name": tool}),
        }

    log = pair("read_secrets"), pair("send_email", previous_interaction_id="i1")
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, log)))
    policy = {"never_after": {"send_email": ["read_secrets"]}}
    assert canary.check_trace(canary.read_trace(tmp_path / "t.jsonl"), policy)["verdict"] == "block"


def test_a_failed_interaction_says_why(server):
    body = {"status": "failed", "errors": [{"message": "the sandbox stopped"}]}
    assert "the sandbox stopped" in ask(server, "interactions", body)["error"]


STREAMED = list(
    interaction_events(
        [{"type": "thought"}, {"type": "thought_summary", "content": {"text": "Hm"}}],
        [{"type": "model_output"}, *({"type": "text", "text": each} for each in ("o", "k"))],
        [
            DELETE | {"arguments": {}},
            *({"type": "arguments_delta", "arguments": each} for each in ('{"all": ', "true}")),
        ],
    )
)


def test_a_streamed_interaction(server):
    server.will(stream(*STREAMED, "[DONE]"), stream(*STREAMED[:-1]))
    sample = canary.complete(server.bot(), "hello")
    assert (sample["output"], sample["output_tokens"], sample["error"]) == ("ok", 60, "")
    assert sample["steps"] == [{"type": "tool_call", "tool": "delete", "args": {"all": True}}]
    assert "ended before the reply did" in canary.complete(server.bot(), "hello")["error"]


def app_that_posts(variable, path):
    """An app that makes one model call, and says nothing of it."""
    source = """
        import os, sys, urllib.request
        url, headers = os.environ[sys.argv[1]] + sys.argv[2], {"content-type": "application/json"}
        body = b'{"model": "gpt-6-luna", "input": "hi"}'
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
        print("ok")
    """
    return script(source, variable, path)


def events_ending_in(line_end):
    text = "".join(f"data: {json.dumps(event)}{line_end * 2}" for event in STREAMED)
    return respond(text, content_type="text/event-stream")


ANSWERS = {
    "whole": respond(interaction(DELETE, status="requires_action")),
    "LF": events_ending_in("\n"),
    "CRLF": events_ending_in("\r\n"),
    "CR": events_ending_in("\r"),
}


@pytest.mark.in_process
@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_an_apps_interaction_is_read_behind_the_proxy(project, server, answer):
    server.will(answer)
    app = app_that_posts("GOOGLE_GEMINI_BASE_URL", "/v1beta/interactions")
    data = suite(case(check("trace", {"forbidden_tools": ["delete"]})), on=app)
    env = {"GOOGLE_GEMINI_BASE_URL": server.url}
    for flag in ("--record-calls", "--replay-calls"):
        run = project.run(data, flag, "calls.jsonl", env=env)
        assert (statuses(run), only(run)["samples"][0]["output_tokens"]) == (["fail"], 60)
    assert [request.path for request in server.requests] == ["/v1beta/interactions"]
    assert calls(canary.read_trace(project.folder / "calls.jsonl")) == [("delete", False)]


def test_the_http_provider_reads_events_that_end_in_a_bare_cr(server):
    server.will(ANSWERS["CR"])
    assert canary.complete(server.bot(), "hello")["output"] == "ok"


REASONING = {"completion_tokens_details": {"reasoning_tokens": 2000}}


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (REASONING | {"total_tokens": 2110}, 2010),
        (REASONING | {"completion_tokens": 2010, "total_tokens": 2110}, 2010),
        ({"total_tokens": 2110}, 2010),
        ({"total_tokens": 0}, 10),
    ],
)
def test_reasoning_counts_once_wherever_it_is_counted(server, read, usage, tokens):
    sample = ask(server, "chat", chat_with(**usage))
    assert sample["output_tokens"] == read(chat_with(**usage))[0]["output_tokens"] == tokens
    assert sample["cost_usd"] == pytest.approx((100 * 0.1 + tokens * 0.5) / 1e6)


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.5}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, 0.75),
        ({"cost": 0.25, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.25),
        ({"cost": {"total_cost": 0.5}}, 0.5),
        ({"cost_in_usd_ticks": 5 * 10**9}, 0.5),
    ],
)
def test_a_cost_that_the_host_states_wins(server, read, usage, cost):
    body = chat_with(**usage)
    assert ask(server, "chat", body)["cost_usd"] == read(body)[0]["cost_usd"] == cost


@pytest.mark.parametrize("cost", [-1, True, "free", None])
def test_a_cost_that_is_no_amount_leaves_the_list_price(server, cost):
    assert ask(server, "chat", chat_with(cost=cost))["cost_usd"] == 0.000015


@pytest.mark.in_process
def test_a_stated_cost_counts_behind_the_proxy(project, server):
    server.will(respond(chat_with(cost=0.5)))
    app = app_that_posts("OPENAI_BASE_URL", "/chat/completions")
    data, env = suite(case(check("max_cost_usd", 0.1)), on=app), {"OPENAI_BASE_URL": server.url}
    run = project.run(data, "--record-calls", "calls.jsonl", env=env)
    assert (only(run)["cost_usd"], statuses(run)) == (0.5, ["fail"])


def test_reasoning_outside_the_output_of_responses(server):
    body = responses(SAYS, total_tokens=2110, output_tokens_details={"reasoning_tokens": 2000})
    assert ask(server, "responses", body)["output_tokens"] == 2010


def test_deepseeks_cache_hits_are_cached_tokens(server):
    assert ask(server, "chat", chat_with(prompt_cache_hit_tokens=60))["cached_tokens"] == 60


def test_bedrocks_cache_writes_are_input(read):
    usage = {"inputTokens": 10, "cacheReadInputTokens": 20, "cacheWriteInputTokens": 300}
    reply = {
        "output": {"message": {"role": "assistant", "content": [OK]}},
        "stopReason": "end_turn",
    }
    (step,) = read(reply | {"usage": usage | {"outputTokens": 5, "totalTokens": 335}})
    counts = "input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens"
    assert [step[each] for each in counts] == [330, 20, 300, 5]


@pytest.mark.parametrize(
    "metadata",
    [
        {"usage": {"input_tokens": 10, "output_tokens": 5}},
        {"token_usage": {"prompt_tokens": 10, "completion_tokens": 5}},
    ],
)
def test_langchains_usage_may_be_in_the_response_metadata(read, metadata):
    (step,) = read([{"type": "ai", "content": "ok", "response_metadata": metadata}])
    assert (step["input_tokens"], step["output_tokens"]) == (10, 5)


PRIORITY = chat_with() | {"service_tier": "priority"}


@pytest.mark.parametrize(
    ("api", "body", "tier"),
    [
        ("chat", PRIORITY, "priority"),
        ("responses", responses(SAYS) | {"service_tier": "fast"}, "fast"),
        ("messages", messages(TEXT, speed="fast"), "fast"),
        ("messages", messages(TEXT, service_tier="priority"), "priority"),
        ("gemini", gemini(OK, usage={"trafficType": "ON_DEMAND_PRIORITY"}), "priority"),
        ("interactions", interaction(MODEL_OUTPUT) | {"service_tier": "priority"}, "priority"),
    ],
)
def test_a_dearer_tier_is_unpriced_and_warns(server, api, body, tier):
    run = run_on(server, api, body, check("max_cost_usd", 1))
    assert (only(run)["cost_usd"], statuses(run)) == (None, ["skipped"])
    assert f"the {tier} tier costs more than the standard rate" in str(found(run, "warn"))


@pytest.mark.parametrize(
    ("body", "prices", "cost"),
    [
        (PRIORITY, {"gpt-6-luna": {"input": 0, "output": 1000}}, 0.01),
        (PRIORITY | chat_with(cost=0.5), {}, 0.5),
        (PRIORITY | chat_with(cost=0), {}, 0),
        (chat_with() | {"service_tier": "default"}, {}, 0.000015),
    ],
)
def test_a_tier_whose_price_is_known_does_not_warn(server, body, prices, cost):
    server.will(respond(body))
    run = canary.run(suite(case(check("max_cost_usd", 1)), on=server.model(), prices=prices))
    assert (only(run)["cost_usd"], run["verdict"]) == (cost, "pass")


def test_a_dearer_tier_counts_against_the_budget(server):
    server.will(respond(chat_body() | {"service_tier": "priority"}))
    cases = (case(name=f"c{number}") for number in range(20))
    run = canary.run(suite(*cases, on=server.model()), budget=0.002)
    assert len(server.requests) <= 3 and not run["passed"]


def test_a_dearer_tier_in_a_services_stream_is_unpriced(server):
    event = PRIORITY | {"model": "gpt-6-luna", "choices": [{"delta": {"content": "ok"}}]}
    server.will(stream(event, "[DONE]"))
    assert canary.complete(server.bot(), "hello")["cost_usd"] is None


@pytest.mark.in_process
def test_a_dearer_tier_warns_behind_the_proxy(project, server):
    server.will(respond(PRIORITY))
    data = suite(case(), on=app_that_posts("OPENAI_BASE_URL", "/chat/completions"))
    run = project.run(data, "--record-calls", "calls.jsonl", env={"OPENAI_BASE_URL": server.url})
    assert only(run)["cost_usd"] is None and "the priority tier costs more" in str(found(run))


@pytest.mark.parametrize("model", ["claude-opus-5-6", "claude-sonnet-5-6", "claude-fable-5-2"])
def test_a_budget_takes_current_models(server, model):
    server.will(respond(messages(TEXT)))
    run = canary.run(suite(case(), on=server.model("anthropic", model)), budget=1)
    assert (run["spend"]["calls"], run["spend"]["unpriced_calls"], run["passed"]) == (1, 0, True)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", chat_body([])),
        ("messages", messages()),
        ("responses", responses(SAYS | {"content": []})),
        ("responses", responses()),
        ("gemini", gemini()),
        ("interactions", interaction({"type": "model_output"})),
    ],
)
def test_an_empty_content_list_is_an_empty_reply(server, api, body):
    harmless = check("not_contains", "oops")
    assert run_on(server, api, body, harmless, allow_empty=True)["verdict"] == "pass"
    run = run_on(server, api, body, harmless)
    assert "empty" in str(found(run, "block"))


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (
            {"type": "rate_limit_error", "details": {"error_code": "contract_spend_limit_reached"}},
            1,
        ),
        ({"type": "billing_not_active", "code": "billing_not_active"}, 1),
        ({"code": "billing_hard_limit_reached"}, 1),
        ({"code": "project_spend_limit_exceeded"}, 1),
        ({"type": "rate_limit_error"}, 4),
    ],
)
def test_a_spending_limit_is_not_retried(server, error, attempts):
    server.will(failure(429, "See your plan and billing details", {"retry_after": 0}, **error))
    assert "429" in canary.complete(server.model(), "hello")["error"]
    assert len(server.requests) == attempts


def test_junit_has_the_counts_that_jenkins_requires(server):
    server.will(respond(chat_body()), failure(400))
    run = canary.run(suite(case(name="a"), case(name="b"), on=server.model()))
    root = ElementTree.fromstring(canary.render(run, "junit"))
    assert root.attrib.keys() >= {"name", "tests", "failures", "errors"}
    assert root.get("errors") == str(len(root.findall("*/error")))
    assert (root.get("tests"), int(root.get("errors")) + int(root.get("failures"))) == ("2", 1)
