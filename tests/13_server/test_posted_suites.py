"""A local suite is code, and one that is posted to the server is data."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from model import model
from servers import Server, chat, respond
from support import (
    Project,
    case,
    check,
    cleared_environment,
    eventually,
    fake,
    is_running,
    only,
    provider,
    script,
    suite,
)

import canary

MB = 2**20
VALUE, TOKEN = fake(20), fake(21)
KEYS = {"openai": fake(31), "anthropic": fake(32), "google": fake(33), "azure_openai": fake(34)}
MARKS = "open('ran', 'w').close()\n"
PLUGIN = f"""{MARKS}import canary
reply = canary.register_provider("shout")(lambda prompt: prompt.upper())
canary.register_embedder("ones")(lambda texts: [[1] for text in texts])
"""
COMMAND = script(f"{MARKS}print('HELLO')")
PYTHON = provider("python", function="app.py:reply")
ROLES = ["provider", "judge", "embedder"]
ROUTES = ["POST /api/runs", "PUT /api/baselines/main", "POST /api/baselines/main/check"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The server's own variables name `vendor` and `azure`. It allows `azure` and `allowed`."""
    project = Project(tmp_path_factory.mktemp("posted"))
    project.write("app.py", PLUGIN)
    project.write("private.csv", f"prompt\n{VALUE}\n")
    for name in ("private", "json-api"):
        project.write(f"packs/{name}.json", {"contracts": [check("contains", VALUE, id="OWN")]})
    with Server() as vendor, Server() as azure, Server() as allowed, Server() as other:
        env = {f"{name.upper()}_API_KEY": key for name, key in KEYS.items()}
        env |= {"OPENAI_BASE_URL": f"{vendor.url}/v1", "AZURE_OPENAI_ENDPOINT": azure.url}
        env |= {"ANTHROPIC_BASE_URL": vendor.url, "GOOGLE_GEMINI_BASE_URL": vendor.url}
        env |= {"SERVER_VALUE": VALUE, "CANARY_ALLOW_COMMAND": "true"}
        flags = "--allow-url", f"{allowed.url}/some/path", "--allow-url", azure.url
        with cleared_environment(), project.serve(*flags, env=env) as api:
            api.ok("PUT", "/api/baselines/main", suite(case()))
            mocks = {"vendor": vendor, "azure": azure, "allowed": allowed, "other": other}
            yield SimpleNamespace(api=api, folder=project.folder, mocks=mocks.values(), **mocks)
            api.stop()


@pytest.fixture
def site(shared):
    for each in shared.mocks:
        each.requests.clear()
        each.will(chat())
    return shared


def using(role, used):
    """A suite that calls this provider, in this role."""
    if role == "provider":
        return suite(case(), on=used)
    kind = {"judge": "judge", "embedder": "similarity"}[role]
    return suite(case(check(kind, "a greeting")), **{role: used})


def refusal(site, posted, route=ROUTES[0], status=400):
    """What is said of a suite, which must have had no effect."""
    got, reply = site.api.call(*route.split(), {"suite": posted} if "check" in route else posted)
    assert got == status and VALUE not in str(reply), reply
    assert not any(each.requests for each in site.mocks) and not (site.folder / "ran").exists()
    return str(reply["detail"])


def keys_sent(server):
    assert server.requests
    return {name for name, key in KEYS.items() if key in str(server.requests)}


@pytest.mark.parametrize(
    "posted",
    [
        *(using(role, used) for role in ROLES[:2] for used in (COMMAND, PYTHON)),
        using("provider", provider("shout")) | {"plugins": ["app.py"]},
        using("judge", provider("shout")) | {"plugins": ["app"]},
        using("embedder", provider("ones")) | {"plugins": ["app.py"]},
        suite(case(), judge=COMMAND),
    ],
)
def test_no_route_runs_code_unless_the_server_allows_it(site, posted):
    assert all("--allow-command" in refusal(site, posted, route) for route in ROUTES)


@pytest.mark.parametrize("used", [COMMAND, PYTHON])
def test_code_is_no_embedder(site, used):
    assert "embedder" in refusal(site, using("embedder", used), status=422)


@pytest.mark.parametrize(
    ("flags", "env"), [(["--allow-command"], {}), ([], {"CANARY_ALLOW_COMMAND": "1"})]
)
def test_allowing_commands_allows_code_and_nothing_else(project, server, flags, env):
    project.write("app.py", PLUGIN)
    project.write("bot.py", "def reply(prompt): return prompt.upper()")
    plugged = using("provider", provider("shout")) | {"plugins": ["app.py"]}
    python = using("provider", provider("python", function="bot.py:reply"))
    with project.serve(*flags, token=TOKEN, env=env | {"SERVER_VALUE": VALUE}) as api:
        for posted in (using("provider", COMMAND), python, plugged, plugged):
            assert only(api.ok("POST", "/api/runs", posted))["output"] == "HELLO"
        for posted in (
            using("provider", server.bot()),
            using("provider", script("print(1)", "${SERVER_VALUE}")),
            suite(case(), system_prompt_file=project.write("private.txt", VALUE)),
        ):
            assert api.call("POST", "/api/runs", posted)[0] == 400


def test_a_python_file_is_not_read_as_data_even_where_code_may_run(project):
    posted = suite(case(), system_prompt_file=project.write("settings.py", f"KEY = '{VALUE}'"))
    with project.serve("--allow-command", token=TOKEN) as api:
        assert api.call("POST", "/api/runs", posted)[0] == 400


@pytest.mark.parametrize("name", ["private.csv", "{folder}/private.csv", "missing.csv"])
def test_no_file_is_read_or_even_looked_for(site, name):
    name = name.format(folder=site.folder)
    named = {"system_prompt_file": name}
    for posted in (
        {"cases_file": name},
        suite(case(), **named),
        suite(case(**named)),
        suite(case(check("trace", name))),
        *(using(role, site.allowed.model(**named)) for role in ROLES[:2]),
    ):
        assert "files" in refusal(site, posted)


def test_packs_are_the_bundled_ones_and_not_those_in_the_server_s_folder(site):
    run = site.api.ok("POST", "/api/runs", suite(case(prompt="{}"), packs=["json-api"]))
    assert run["passed"] and "JSON" in [each["id"] for each in only(run)["assertions"]]
    refusal(site, suite(case(), packs=["private"]), status=422)
    refusal(site, suite(case(), packs=["packs/private.json"]))
    refusal(site, suite(case(), packs=[str(site.folder / "packs/private")]))


@pytest.mark.parametrize("reference", ["${SERVER_VALUE}", "${NOT_SET}"])
def test_v07_the_server_s_environment_is_out_of_reach(site, reference):
    bot, held = site.allowed.bot, {"x": reference}
    for posted in (
        *(using("provider", bot(**{option: held})) for option in ("headers", "params", "body")),
        using("provider", bot(url=f"{site.allowed.url}/{reference}")),
        using("provider", provider("echo", template=reference)),
        *(using(role, site.allowed.model(headers=held)) for role in ROLES),
    ):
        assert reference in refusal(site, posted)


def test_v07_a_reference_that_is_escaped_or_filled_in_stays_text(site):
    bot = site.allowed.bot(body={"a": "$${SERVER_VALUE}", "b": "{prompt}", "c": "{v}"})
    asked = case(prompt="${SERVER_VALUE}", vars={"v": "${SERVER_VALUE}"})
    site.api.ok("POST", "/api/runs", suite(asked, on=bot))
    assert site.allowed.last.json == dict.fromkeys("abc", "${SERVER_VALUE}")


@pytest.mark.parametrize("role", ROLES)
def test_a_suite_chooses_no_key_no_host_and_no_address(site, role):
    azure = provider("openai", "m", azure_endpoint=site.other.url)
    for used, told in [
        (site.allowed.model(api_key_env="SERVER_VALUE"), "api_key_env"),
        (site.allowed.model(headers={"hOsT": "localhost"}), "Host"),
        (site.other.model(), "--allow-url"),
        (azure, "--allow-url"),
    ]:
        assert all(told in refusal(site, using(role, used), route) for route in ROUTES)


@pytest.mark.parametrize("role", ROLES[:2])
def test_an_origin_is_allowed_at_any_path_and_only_as_it_was_given(site, role):
    url, other = site.allowed.url, site.other.url
    aliases = url.replace("http", "https"), url.replace("127.0.0.1", "localhost")
    for each in (other, site.vendor.url, f"{other}/{url}", f"{url}@{other[7:]}", *aliases):
        assert "url" in refusal(site, using(role, site.allowed.bot(url=each)))
    site.api.ok("POST", "/api/runs", using(role, site.allowed.bot()))
    assert site.allowed.last.path == "/chat"


def test_a_url_is_checked_once_it_is_filled(site):
    ports = [site.allowed.server_port, site.other.server_port]
    bot = site.allowed.bot(url="http://127.0.0.1:{port}/chat")
    assert site.other.url in refusal(site, suite(case(matrix={"port": ports}), on=bot))
    by_prompt = site.allowed.bot(url="http://127.0.0.1:{prompt}/chat")
    refusal(site, suite(case(prompt=str(ports[1]), vars={"port": ports[0]}), on=by_prompt))
    site.api.ok("POST", "/api/runs", suite(case(vars={"port": ports[0]}), on=bot))
    assert len(site.allowed.requests) == 1


@pytest.mark.parametrize("status", [302, 307])
@pytest.mark.parametrize("role", ROLES)
def test_a_redirect_is_not_followed(site, role, status):
    site.allowed.will(respond("", status, location=site.other.url))
    assert not site.api.ok("POST", "/api/runs", using(role, site.allowed.model()))["passed"]
    assert site.allowed.requests and not site.other.requests


@pytest.mark.parametrize(
    ("role", "name"),
    [(role, name) for role in ROLES[:2] for name in list(KEYS)[:3]] + [("embedder", "openai")],
)
def test_the_server_s_key_goes_to_its_own_vendor_alone(site, role, name):
    for each in site.mocks:
        each.will(respond({"data": []}) if role == "embedder" else model)
    for used in (provider(name, "m"), site.allowed.model(name), site.azure.model(name)):
        site.api.ok("POST", "/api/runs", using(role, used))
    assert keys_sent(site.vendor) == {name}
    assert keys_sent(site.allowed) == keys_sent(site.azure) == set()


@pytest.mark.parametrize("role", ROLES)
def test_the_azure_key_goes_only_to_the_server_s_own_endpoint(site, role):
    for each in (site.azure, site.allowed):
        used = provider("openai", "m", azure_endpoint=each.url)
        site.api.call("POST", "/api/runs", using(role, used))
    assert keys_sent(site.azure) == {"azure_openai"}
    assert not any(key in str(site.allowed.requests) for key in KEYS.values())


@pytest.mark.parametrize("answer", [chat(KEYS["openai"]), respond(KEYS["openai"], 401)])
def test_a_key_that_the_vendor_repeats_is_not_shown(site, answer):
    site.vendor.will(answer)
    run = site.api.ok("POST", "/api/runs", using("provider", provider("openai")))
    shown = str([run, site.api.ok("GET", f"/api/runs/{run['id']}")])
    assert KEYS["openai"] not in shown and "${OPENAI_API_KEY}" in shown


def axes(*sizes):
    return {f"v{n}": list(range(size)) for n, size in enumerate(sizes)}


@pytest.mark.parametrize(
    ("posted", "route"),
    [
        (suite(case(matrix=axes(*[10] * 30))), ROUTES[0]),
        (suite(case(matrix=axes(101)), matrix={"shared": list(range(100))}), ROUTES[0]),
        (suite(*(case(name=f"c{n}") for n in range(101)), repeat=100), ROUTES[0]),
        (suite({"name": "c", "turns": ["hi"] * 101, "repeat": "100"}), ROUTES[0]),
        (suite(case(matrix=axes(2001))), ROUTES[1]),
        (suite(case(matrix=axes(2001))), ROUTES[2]),
    ],
)
def test_calls_are_counted_before_any_is_made(site, posted, route):
    posted = posted | {"providers": [site.allowed.bot()]}
    assert "10,000 calls" in refusal(site, posted, route, 422)


def test_providers_and_the_size_of_cases_count_too(site):
    bots = [site.allowed.bot() | {"label": label} for label in "ab"]
    assert "calls" in refusal(site, suite(case(matrix=axes(5001)), providers=bots), status=422)
    long = suite(case(prompt="a" * MB, matrix=axes(200)), on=bots[0])
    assert "characters" in refusal(site, long, status=422)
    swelling = suite(case(prompt="{x}" * 20_000, vars={"x": "y" * 100_000}))
    assert "characters" in refusal(site, swelling, status=422)


def test_reading_stops_at_a_hundred_problems(site):
    status, reply = site.api.call("POST", "/api/runs", {"cases": [1] * 1_000_000})
    assert (status, len(reply["detail"])) == (422, 100)


@pytest.mark.parametrize("size", [1, MB])
def test_a_duplicate_key_is_named(site, size):
    body = b'{"name": "a", "x-pad": "%s", "name": "b"}' % (b"." * size)
    assert re.search("name.*duplicate|duplicate.*name", refusal(site, body, status=422))


@pytest.mark.parametrize("depth", [129, 100_000])
def test_a_body_is_not_nested_without_end(site, depth):
    body = b'{"x-notes": %s, "cases": []}' % (b"[" * depth + b"]" * depth)
    assert "nested" in refusal(site, body, status=422)


@pytest.mark.parametrize(("path", "limit"), [("/api/runs", 10), ("/api/runs/upload", 64)])
def test_a_body_that_is_declared_too_large_is_refused_before_it_comes(site, path, limit):
    for length in (limit * MB + 1, 10**15):
        status, reply = site.api.call("POST", path, content_length=str(length))
        assert status == 413 and f"{limit} MB" in reply["detail"]


def test_a_client_that_sends_too_much_still_reads_why_it_is_refused(site):
    body = json.dumps(using("provider", site.allowed.bot())).encode().ljust(20 * MB)
    assert "10 MB" in refusal(site, body, status=413)
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    assert site.api.call("POST", "/api/runs", chunks, transfer_encoding="chunked")[0] == 413
    site.api.ok("POST", "/api/runs", body[: 10 * MB])
    site.api.ok(
        "POST", "/api/runs/upload", json.dumps(canary.run(suite(case()))).encode().ljust(11 * MB)
    )


def test_a_server_that_is_stopped_leaves_no_command_running(project):
    sleeper = script("import os, time; open('pid', 'w').write(f'{os.getpid()} '); time.sleep(60)")
    with project.serve("--allow-command", token=fake(20)) as api, ThreadPoolExecutor(1) as pool:
        pool.submit(api.call, "POST", "/api/runs", suite(case(), on=sleeper))
        eventually(lambda: (project.folder / "pid").exists() and project.read("pid"))
        assert api.stop()[0] == 0
    eventually(lambda: not is_running(project.read("pid")))
