"""The OpenAI-compatible hosts that work by name: their addresses, and where their keys go."""

import pytest
from servers import Handler, Server, chat, respond
from support import case, check, fake, only, provider, statuses, suite

import canary

pytestmark = pytest.mark.in_process

VERTEX = "aiplatform.googleapis.com/v1/projects/shop/locations/{}/endpoints/openapi"
REMOTE = {
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "bedrock-mantle.eu-west-1.api.aws/v1/chat/completions"),
    "deepseek": ("DEEPSEEK_API_KEY", "api.deepseek.com/chat/completions"),
    "groq": ("GROQ_API_KEY", "api.groq.com/openai/v1/chat/completions"),
    "mistral": ("MISTRAL_API_KEY", "api.mistral.ai/v1/chat/completions"),
    "openrouter": ("OPENROUTER_API_KEY", "openrouter.ai/api/v1/chat/completions"),
    "perplexity": ("PERPLEXITY_API_KEY", "api.perplexity.ai/chat/completions"),
    "together": ("TOGETHER_API_KEY", "api.together.xyz/v1/chat/completions"),
    "vertex": ("GOOGLE_OAUTH_ACCESS_TOKEN", VERTEX.format("global") + "/chat/completions"),
    "xai": ("XAI_API_KEY", "api.x.ai/v1/chat/completions"),
}
VARIABLES = {name: variable for name, (variable, _) in REMOTE.items()}
VARIABLES |= {"ollama": "OLLAMA_API_KEY", "openai": "OPENAI_API_KEY"}
KEYS = {name: fake(30 + number) for number, name in enumerate(VARIABLES)}
NAMES = [*REMOTE, "ollama"]


class WebProxy(Handler):
    do_CONNECT = Handler.do_POST


@pytest.fixture(autouse=True)
def web_proxy(monkeypatch, server, clean_environment):
    """Every host has a key. Ollama is the test's server, and a web proxy refuses all the others."""
    with Server() as refusing:
        refusing.RequestHandlerClass = WebProxy
        refusing.will(respond("refused", 403))
        variables = {VARIABLES[name]: key for name, key in KEYS.items()}
        variables |= dict.fromkeys(["HTTPS_PROXY", "HTTP_PROXY"], refusing.url)
        variables |= {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": ""}
        variables |= {"GOOGLE_CLOUD_PROJECT": "shop", "OLLAMA_BASE_URL": server.url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield refusing


def keys_sent(server):
    assert server.requests
    return {name for name, key in KEYS.items() if key in str(server.requests)}


def test_each_name_has_its_address(bare, web_proxy):
    data = suite(case(), providers=[provider(name, "m", retries=0) for name in REMOTE])
    shown = bare.cli("run", bare.file_for(data), "-v", status=1).stdout
    addresses = [address for _, address in REMOTE.values()]
    assert [each for each in addresses if f"POST https://{each}" not in shown] == []
    tunnels = {request.path for request in web_proxy.requests}
    assert tunnels == {f"{each.partition('/')[0]}:443" for each in addresses}
    assert not any(key in shown for key in KEYS.values())


def test_a_region_and_a_location_come_from_the_environment(bare, web_proxy):
    env = {"AWS_REGION": "", "AWS_DEFAULT_REGION": "us-east-2", "GOOGLE_CLOUD_LOCATION": "us-west1"}
    hosts = [provider(name, "m", retries=0) for name in ("bedrock", "vertex")]
    shown = bare.cli("run", bare.file_for(suite(case(), providers=hosts)), "-v", env=env).stdout
    assert "https://bedrock-mantle.us-east-2.api.aws/" in shown
    assert f"https://us-west1-{VERTEX.format('us-west1')}" in shown


@pytest.mark.parametrize("name", NAMES)
def test_a_host_is_sent_its_own_key_alone(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    sample = canary.complete(provider(name, "a/b:8b", base_url=f"{server.url}/v1"), "hello")
    assert (sample["output"], server.last.path) == ("ok", "/v1/chat/completions")
    assert server.last.json["model"] == "a/b:8b"
    assert server.last.headers["authorization"] == f"Bearer {KEYS[name]}"
    assert keys_sent(server) == {name} and "openai-organization" not in server.last.headers


def test_a_key_follows_another_base_url_only_if_it_is_named(bare, web_proxy):
    """The web proxy can read a request in plain HTTP, and does not pass it on."""
    elsewhere = {"base_url": "http://gateway.invalid/v1", "retries": 0}
    bare.run(suite(case(), providers=[provider(name, "m", **elsewhere) for name in NAMES]))
    assert (len(web_proxy.requests), keys_sent(web_proxy)) == (len(NAMES), set())
    bare.run(suite(case(), on=provider("groq", "m", api_key_env="GROQ_API_KEY", **elsewhere)))
    assert keys_sent(web_proxy) == {"groq"}


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        *((name, VARIABLES[name]) for name in REMOTE),
        ("bedrock", "AWS_REGION"),
        ("vertex", "GOOGLE_CLOUD_PROJECT"),
    ],
)
def test_a_missing_variable_is_named(project, name, variable):
    file = project.file_for(suite(case(), on=provider(name, "m")))
    done = project.cli("validate", file, env={variable: ""}, status=0)
    assert f"the environment variable {variable} is not set" in done.stdout + done.stderr


def test_there_is_no_default_model(project):
    said = project.refuse(suite(case(), on=provider("ollama")))
    assert "ollama has no default model. Name one, as in ollama:MODEL" in said


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_ollama_judges_with_no_key(project, server, ending):
    server.will(chat('{"reason": "It greets.", "score": 1, "pass": true}'))
    env = {"OLLAMA_BASE_URL": server.url + ending, "OLLAMA_API_KEY": ""}
    data = suite(case(check("judge", "a greeting")))
    assert statuses(project.run(data, "--judge", "ollama:llama3:8b", env=env)) == ["pass"]
    assert (server.last.path, server.last.json["model"]) == ("/v1/chat/completions", "llama3:8b")
    assert "authorization" not in server.last.headers


def test_a_replay_needs_no_key_and_no_region(bare, server):
    used = provider("bedrock", "m", base_url=f"{server.url}/v1")
    bare.run(suite(case(), on=used), "--record-calls", "calls.jsonl")
    assert KEYS["bedrock"] not in bare.read("calls.jsonl")
    env = {"AWS_REGION": "", "AWS_BEARER_TOKEN_BEDROCK": ""}
    data = suite(case(), on=provider("bedrock", "m"))
    assert only(bare.run(data, "--replay-calls", "calls.jsonl", env=env))["output"] == "ok"


PLUGIN = "import canary\ncanary.register_provider({!r})(lambda prompt: 'from the plugin')\n"


def test_a_plugin_may_take_a_hosts_name_but_not_a_vendors(project, server):
    project.write("mine.py", PLUGIN.format("ollama"))
    data = suite(case(), on=provider("ollama", "m"))
    assert only(project.run(data | {"plugins": ["mine.py"]}))["output"] == "from the plugin"
    assert server.requests == []
    project.write("taken.py", PLUGIN.format("openai"))
    assert "'openai'" in project.refuse(suite(case(), plugins=["taken.py"]))


def test_a_posted_suite_cannot_take_the_servers_key_elsewhere(project, server):
    with Server() as allowed, Server() as other, project.serve("--allow-url", allowed.url) as api:
        hosts = [provider(name, "m", base_url=allowed.url) for name in NAMES]
        api.ok("POST", "/api/runs", suite(case(), providers=hosts))
        assert (len(allowed.requests), keys_sent(allowed)) == (len(NAMES), set())
        posted = suite(case(), on=provider("ollama", "m", base_url=other.url))
        status, reply = api.call("POST", "/api/runs", posted)
        assert (status, other.requests) == (400, []) and "--allow-url" in str(reply)
        api.ok("POST", "/api/runs", suite(case(), on=provider("ollama", "m")))
        assert keys_sent(server) == {"ollama"}  # the address in the server's own environment
