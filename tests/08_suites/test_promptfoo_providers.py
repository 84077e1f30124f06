"""The providers of a promptfoo config: what each is sent, and what becomes of its answer."""

import json
import shlex
import sys

import pytest
from servers import chat, computed, respond
from support import fake, found, only, outputs, statuses
from vendors import SAYS, TEXT, gemini, messages, responses

pytestmark = pytest.mark.in_process

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{question}}"}]
QUESTION = 'Is "a" & b\nfine?'
SENT = [CHAT[0], {"role": "user", "content": QUESTION}]
DEFAULTS = {"temperature": 0, "max_tokens": 1024}
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def config(*providers, prompt="{{question}}", assertion=None, **variables):
    assertion = assertion or {"type": "not-contains", "value": "oops"}
    test = {"vars": {"question": QUESTION, "count": 3, **variables}, "assert": [assertion]}
    return {"prompts": [prompt], "providers": list(providers), "tests": [test]}


def any_vendor(request):
    if "generateContent" in request.path:
        return respond(gemini({"text": "ok"}))
    replies = {"messages": messages(TEXT), "responses": responses(SAYS)}
    reply = replies.get(request.path.rpartition("/")[2])
    return respond(reply) if reply else chat()


@pytest.fixture
def sent_by(project, server):
    """The request that a model's id and `config` make of CHAT."""
    server.will(computed(any_vendor))

    def send(name, env=None, **settings):
        model = {"id": name, "config": {"apiBaseUrl": server.url, **settings}}
        run = project.run(config(model, prompt=json.dumps(CHAT)), env=env)
        assert (outputs(run), found(run)) == (["ok"], [])
        return server.last

    return send


@pytest.mark.parametrize(
    ("name", "settings", "body"),
    [
        ("openai:gpt-4o", {}, {"model": "gpt-4o", **DEFAULTS}),
        ("openai:chat:ft:gpt-4o:shop:1", {}, {"model": "ft:gpt-4o:shop:1", **DEFAULTS}),
        ("openai:chat", {"model": "local"}, {"model": "local", **DEFAULTS}),
        (
            "openai:gpt-5",
            {"reasoning_effort": "low"},
            {"model": "gpt-5", "reasoning_effort": "low"},
        ),
        (
            "openai:gpt-4o",
            {"temperature": 0.5, "max_tokens": 9, "seed": 1, "passthrough": {"own": True}},
            {"model": "gpt-4o", "temperature": 0.5, "max_tokens": 9, "seed": 1, "own": True},
        ),
        (
            "openai:gpt-4o",
            {"tools": "file://tools.json"},
            {"model": "gpt-4o", "tools": [TOOL], **DEFAULTS},
        ),
        ("openrouter:meta/llama:free", {}, {"model": "meta/llama:free", **DEFAULTS}),
        ("ollama:mistral:7b", {"num_predict": 5}, {"model": "mistral:7b", "max_tokens": 5}),
    ],
)
def test_the_body_of_a_chat_request(project, sent_by, name, settings, body):
    project.write("tools.json", [TOOL])
    assert sent_by(name, **settings).json == body | {"messages": SENT}


def test_the_other_apis(sent_by):
    body = sent_by("anthropic:messages:claude-sonnet-4-5", top_k=2).json
    asked = {"model": "claude-sonnet-4-5", "system": "Be brief.", "messages": SENT[1:]}
    assert body == asked | DEFAULTS | {"top_k": 2}

    request = sent_by("google:gemini-2.5-flash", generationConfig={"maxOutputTokens": 8, "topK": 3})
    assert request.path.endswith("/models/gemini-2.5-flash:generateContent")
    assert request.json["generationConfig"] == {"maxOutputTokens": 8, "topK": 3}

    body = sent_by("openai:responses:gpt-4o", max_output_tokens=20).json
    assert (body["input"], body["max_output_tokens"]) == (SENT[1:], 20)

    request = sent_by("azure:chat:mine", apiVersion="2024-10-21", apiKey=fake(20))
    assert request.path == "/openai/deployments/mine/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == fake(20)


@pytest.mark.parametrize(
    "settings", [{"apiKey": fake(30)}, {"apiKey": "{{env.MY_KEY}}"}, {"apiKeyEnvar": "MY_KEY"}]
)
def test_each_way_to_give_a_key(sent_by, settings):
    request = sent_by("openai:gpt-4o", {"MY_KEY": fake(30)}, **settings)
    assert request.headers["authorization"] == f"Bearer {fake(30)}"


def test_a_setting_that_is_not_sent_warns(project, server):
    model = {"id": "openai:gpt-4o", "config": {"apiBaseUrl": server.url, "mood": "calm"}}
    (warning,) = found(project.run(config(model)), "warn")
    assert warning.endswith("config.mood: has no counterpart here, so it is not sent")


def test_a_reply_in_a_json_schema_reaches_a_script_as_data(project, server):
    server.will(chat('{"a": 1}'))
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    model = {"id": "openai:gpt-4o", "config": {"apiBaseUrl": server.url, "response_format": schema}}
    run = project.run(config(model, assertion={"type": "python", "value": "output['a'] == 1"}))
    assert (statuses(run), server.last.json["response_format"]) == (["pass"], schema)


def test_an_http_service(project, server):
    server.will(respond({"data": {"replies": ["Yes."]}}))
    settings = {
        "url": server.url + "/{{shop}}",
        "method": "POST",
        "headers": {"Authorization": "Bearer {{env.MY_TOKEN}}"},
        "queryParams": {"n": "{{count}}"},
        "body": {"message": "{{prompt}}", "about": "n={{ count }}", "stream": False},
        "transformResponse": "json.data?.replies[0]",
    }
    data = config({"id": "http", "config": settings}, prompt="Q: {{question}}", shop="keys")
    assert outputs(project.run(data, env={"MY_TOKEN": fake(20)})) == ["Yes."]
    assert (server.last.method, server.last.path) == ("POST", "/keys?n=3")
    assert server.last.json == {"message": f"Q: {QUESTION}", "about": "n=3", "stream": False}
    assert server.last.headers["authorization"] == f"Bearer {fake(20)}"

    settings["transformResponse"] = "json.data.replies.join(' ')"
    assert "transformResponse must be a path" in project.refuse(data)


def test_a_command_gets_three_arguments_in_the_configs_folder(project):
    source = """
        import json, sys
        flag, prompt, options, context = sys.argv[1:]
        seen = [flag, prompt, json.loads(options)["config"]["k"], json.loads(context)["vars"]]
        print(" ", json.dumps(seen))
    """
    project.write("evals/app.py", source)
    command = {"id": f"exec:{shlex.quote(sys.executable)} -S app.py 'a b'", "config": {"k": 1}}
    (output,) = outputs(project.run(project.write("evals/c.json", config(command))))
    assert output == json.dumps(["a b", QUESTION, 1, {"question": QUESTION, "count": 3}])


def test_python_functions(project):
    source = """
        def call_api(prompt, options, context):
            said = f"{options['config']['k']} {context['vars']['count'] + 1} {prompt}"
            return {"output": said, "tokenUsage": {"prompt": 7, "completion": 2}, "cost": 0.25}
        async def later(prompt, options, context):
            return {"output": "awaited"}
        def refuses(prompt, options, context):
            return {"error": "no quota"}
        def plain(prompt, options, context):
            return "text"
    """
    project.write("app.py", source)
    others = (f"python:app.py:{name}" for name in ("later", "refuses", "plain"))
    run = project.run(config({"id": "file://app.py", "config": {"k": "{count}"}}, *others))
    assert [(each["output"], each["error"]) for each in run["results"]] == [
        (f"{{count}} 4 {QUESTION}", ""),
        ("awaited", ""),
        (None, "no quota"),
        (None, "expected a dict with `output` or `error`, got 'text'"),
    ]
    (sample,) = run["results"][0]["samples"]
    assert (sample["input_tokens"], sample["output_tokens"], sample["cost_usd"]) == (7, 2, 0.25)


def test_a_python_functions_data_reaches_a_script_as_data(project):
    project.write("app.py", "def call_api(prompt, options, context): return {'output': {'a': 1}}")
    data = config("file://app.py", assertion={"type": "python", "value": "output['a'] == 1"})
    assert only(project.run(data))["verdict"] == "pass"


def test_settings_that_a_vendor_would_refuse_are_left_out(sent_by):
    reasoning = sent_by("openai:gpt-5-mini", temperature=0.5, max_tokens=9)
    assert reasoning.json.keys() == {"model", "messages"}
    assert "temperature" not in sent_by("anthropic:claude-sonnet-4-5", top_p=0.5).json
