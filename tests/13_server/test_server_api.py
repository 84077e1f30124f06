"""The team server's routes: what each takes, gives and refuses."""

import codecs
import json
import random
import re
from urllib.parse import quote

import jsonschema
import openapi_spec_validator
import pytest
from servers import Server, failure, respond
from support import ROOT, Project, call, case, check, cleared_environment, only, run_of, suite

import canary

GOOD = suite(case(check("contains", "hello")), name="good")
BAD = suite(case(check("contains", "goodbye")), name="bad")
TRACE = {"steps": [call("delete_records")], "policy": {"forbidden_tools": ["delete_records"]}}
ENTRY = {"id", "created_at", "kind", "baseline", "name", "passed", "verdict", "summary", "branch"}
ENTRY |= {"commit", "is_selection", "pass_rate", "mean_cost_usd", "median_latency_ms"}
VERSION = {"name", "version", "created_at", "note", "run_id", "cases", "thin_cases"}
UPLOAD = "/api/runs/upload"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("api"))
    with (
        cleared_environment(),
        Server() as bot,
        project.serve("--allow-url", bot.url) as api,
    ):
        api.ok("PUT", "/api/baselines/main", GOOD)
        yield api, bot
        api.stop()


@pytest.fixture
def api(shared):
    return shared[0]


@pytest.fixture
def bot(shared):
    return shared[1]


@pytest.fixture
def at(tmp_path):
    """The path of a baseline that no other test has."""
    return f"/api/baselines/{tmp_path.name}"


def saying(**answers):
    return suite(*(case(name=name, prompt=text) for name, text in answers.items()))


def ids(api, query=""):
    return [entry["id"] for entry in api.ok("GET", f"/api/runs?{query}")]


def accept(api, at, run):
    return api.ok("POST", f"{at}/accept", {"run_id": api.ok("POST", UPLOAD, run)["id"]})


def recorded(api, at):
    """Each case's answers."""
    (baseline,) = api.ok("GET", at)["payload"]["suites"].values()
    return {
        each["case"]: [s["output"] for s in each["samples"] for _ in range(s.get("count", 1))]
        for each in baseline["cases"]
    }


def refused_field(api, method, path, body=None):
    """The `loc` of the first problem. Nothing may have been stored."""
    before = ids(api), api.ok("GET", "/api/baselines")
    status, reply = api.call(method, path, body)
    assert status == 422, reply
    assert all(each["msg"] and each["type"] for each in reply["detail"])
    assert (ids(api), api.ok("GET", "/api/baselines")) == before
    return reply["detail"][0]["loc"]


def test_health_tells_the_version(api):
    assert api.ok("GET", "/healthz") == {"status": "ok", "version": canary.__version__}


@pytest.mark.parametrize(("posted", "passed"), [(GOOD, True), (BAD, False)])
def test_a_posted_suite_is_run_and_kept_and_a_failed_gate_is_a_200(api, posted, passed):
    run = api.ok("POST", "/api/runs", posted)
    assert (run["suite"], run["passed"], run["ok"]) == (posted["name"], passed, int(passed))
    assert only(run)["output"] == "hello"
    (entry,) = api.ok("GET", "/api/runs?limit=1")
    assert set(entry) == ENTRY and entry["id"] == run.pop("id")
    assert (entry["kind"], entry["name"]) == ("suite", posted["name"]) and entry["passed"] is passed
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00", entry["created_at"])
    assert api.ok("GET", f"/api/runs/{entry['id']}") == entry | {"payload": run}


def test_v05_a_trace_is_kept_with_its_policy_and_steps(api):
    run = api.ok("POST", "/api/traces/check", TRACE)
    (violation,) = run["violations"]
    assert (run["passed"], run["steps"], violation["rule"]) == (False, 1, "forbidden_tools")
    kept = api.ok("GET", f"/api/runs/{run['id']}")
    assert (kept["kind"], kept["name"]) == ("trace", "trace")
    assert kept["payload"]["policy"] == TRACE["policy"]
    assert "delete_records" in only(kept["payload"])["samples"][0]["trace"]["excerpt"][0]["text"]
    assert api.ok("POST", "/api/traces/check", {"steps": TRACE["steps"]})["passed"]


def test_v05_a_check_is_kept_with_its_drifts_and_answers(api, bot, at):
    asked = suite(case(), on=bot.bot())
    bot.will(respond("You have 30 days."))
    before = ids(api)
    version = api.ok("PUT", at, asked)
    assert set(version) == VERSION and (version["version"], version["cases"]) == (1, 1)
    assert ids(api) == before
    assert api.ok("POST", f"{at}/check", {"suite": asked})["drifts"] == []
    bot.will(respond("You have 14 days."))
    run = api.ok("POST", f"{at}/check", {"suite": asked})
    assert not run["passed"] and set(run["drifts"][0]) >= {"key", "kind", "message"}
    kept = api.ok("GET", f"/api/runs/{run['id']}")
    assert (kept["kind"], kept["baseline"]) == (f"baseline:{version['name']}", version["name"])
    assert only(kept["payload"])["output"] == "You have 14 days."


@pytest.mark.parametrize(
    ("field", "tight", "loose", "now"),
    [
        ("similarity_threshold", 0.99, 0.1, {"output": "we ship parcels soon", "cost_usd": 0.01}),
        ("cost_drift_ratio", 0.2, 5, {"output": "we ship parcels fast", "cost_usd": 0.02}),
    ],
)
def test_a_check_takes_its_thresholds_from_the_body(api, bot, at, field, tight, loose, now):
    asked = suite(case(), on=bot.bot())
    bot.will(respond({"output": "we ship parcels fast", "cost_usd": 0.01}))
    api.ok("PUT", at, asked)
    bot.will(respond(now))
    assert not api.ok("POST", f"{at}/check", {"suite": asked, field: tight})["passed"]
    assert api.ok("POST", f"{at}/check", {"suite": asked, field: loose})["passed"]


def test_history_is_filtered(team):
    team.ok("PUT", "/api/baselines/main", GOOD)
    team.ok("POST", f"{UPLOAD}?branch={quote('fix/返品')}&commit=abc123", canary.run(GOOD))
    team.ok("POST", f"{UPLOAD}?branch=main&commit=def456", canary.run(BAD))
    team.ok("POST", "/api/traces/check", TRACE)
    team.ok("POST", "/api/baselines/main/check", {"suite": GOOD})
    team.ok("POST", "/api/runs", saying(unchecked="hello"))
    every = [5, 4, 3, 2, 1]
    first, *_, last = sorted(entry["created_at"] for entry in team.ok("GET", "/api/runs"))
    expected = {"name=good": [4, 1], "name=goo": [], "kind=suite": [5, 2, 1], "kind=trace": [3]}
    expected |= {"kind=baseline": [4], "kind=baseline:main": [4], "kind=baseline:other": []}
    expected |= {"baseline=main": [4], "verdict=warn": [5], "passed=false": [3, 2]}
    expected |= {f"branch={quote('fix/返品')}": [1], "commit=de": [2], "commit=%25": []}
    expected |= {"commit=456": [], "kind=suite&passed=true": [5, 1], "name=&branch=": every}
    expected |= {f"since={first[:10]}&until={last[:10]}": every, "until=2020-01-01": []}
    expected |= {f"until={first[:10].replace('-', '')}T0000%2B0100": []}
    expected |= {f"since={quote(first)}&until={quote(last)}": every, "since=2999-01-01": []}
    assert {query: ids(team, query) for query in expected} == expected


def test_history_comes_in_pages_of_50_newest_first(api):
    run = canary.run(GOOD)
    added = [api.ok("POST", f"{UPLOAD}?branch=paged", run)["id"] for _ in range(52)][::-1]
    assert ids(api, "branch=paged") == added[:50]
    assert ids(api, f"branch=paged&before={added[49]}") == added[50:]
    assert ids(api, "branch=paged&limit=100000") == added


def test_a_saved_run_is_uploaded_as_curl_sends_it(api, project):
    project.run(GOOD, "--save", "run.json")
    saved, form = project.read("run.json"), "application/x-www-form-urlencoded"
    status, entry = api.call(
        "POST", f"{UPLOAD}?branch=b&commit=c", saved.encode(), content_type=form
    )
    assert (status, set(entry), entry["branch"], entry["commit"]) == (200, ENTRY, "b", "c")
    assert api.ok("GET", f"/api/runs/{entry['id']}")["payload"] == json.loads(saved)


@pytest.mark.parametrize("forged", [{}, {"findings": [], "ok": 1, "failed": 0}])
def test_an_upload_is_gated_afresh_whatever_it_says_of_itself(api, forged):
    entry = api.ok("POST", UPLOAD, canary.run(BAD) | {"passed": True, "verdict": "pass"} | forged)
    kept = api.ok("GET", f"/api/runs/{entry['id']}")["payload"]
    assert (entry["passed"], entry["verdict"], kept["passed"]) == (False, "block", False)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"results": 7}, "results: cannot be 7"),
        ({"results": [{"case": "c"}]}, "results[0]: missing 'provider'"),
        ({"is_interrupted": True}, "interrupted"),
        ({"format": "canary-run/2"}, "canary-run/2"),
    ],
)
def test_a_damaged_interrupted_or_newer_run_is_not_taken(api, change, told):
    run = canary.run(GOOD) | change
    assert refused_field(api, "POST", UPLOAD, run)[0] == "body"
    assert told in str(api.call("POST", UPLOAD, run))


def test_an_upload_with_any_field_changed_is_refused_or_can_be_shown_compared_and_accepted(api, at):
    sound = api.ok("POST", UPLOAD, canary.run(GOOD))["id"]
    choose, statuses = random.Random(0), set()
    for _ in range(150):
        run = json.loads(json.dumps(canary.run(BAD)))
        (sample,) = only(run)["samples"]
        holder = choose.choice([run, only(run), sample, *sample["assertions"], *run["findings"]])
        wrong = choose.choice([None, 7, -1e308, "x", [], [7], {}, {"a": 1}, True])
        holder[choose.choice(list(holder))] = wrong
        status, entry = api.call("POST", UPLOAD, run)
        statuses.add(status)
        if status == 200:
            for page in (f"/runs/{entry['id']}", f"/compare?run={sound}&run={entry['id']}", "/"):
                api.page(page)
            assert api.call("POST", f"{at}/accept", {"run_id": entry["id"]})[0] in (200, 409)
    assert statuses == {200, 422}


def test_v04_every_version_of_a_baseline_can_be_read_and_restored(api, at):
    api.ok("PUT", at, saying(a="one", b="two"))
    second = api.ok("PUT", at, saying(a="three"))
    assert second in api.ok("GET", "/api/baselines") and recorded(api, at) == {"a": ["three"] * 5}
    assert recorded(api, f"{at}?version=1") == {"a": ["one"] * 5, "b": ["two"] * 5}
    third = api.ok("POST", f"{at}/restore", {"version": 1})
    assert (third["version"], recorded(api, at)) == (3, recorded(api, f"{at}?version=1"))
    assert [each["cases"] for each in api.ok("GET", f"{at}/versions")] == [2, 1, 2]


def test_a_deleted_baseline_is_gone_until_it_is_restored(api, at):
    name = api.ok("PUT", at, GOOD)["name"]
    assert not api.ok("DELETE", at)["cases"]
    assert name not in [each["name"] for each in api.ok("GET", "/api/baselines")]
    assert api.call("GET", at)[0] == api.call("POST", f"{at}/check", {"suite": GOOD})[0] == 404
    assert api.ok("POST", f"{at}/restore", {"version": 1})["version"] == 3
    assert api.ok("POST", f"{at}/check", {"suite": GOOD})["passed"]


def test_the_payload_of_a_baseline_is_a_baseline_file(api, project):
    flags = "--baseline", project.write("b.json", api.ok("GET", "/api/baselines/main")["payload"])
    assert project.check(GOOD, *flags)["verdict"] == "pass"
    assert project.check(suite(case(prompt="14 days"), name="good"), *flags)["drifts"]


@pytest.mark.parametrize(
    "name", ["team/feature/x", "返品\u3000対応", "50%?#+&", "a/check", "n" * 200]
)
def test_a_baseline_may_be_named_like_a_branch_or_in_japanese(api, name):
    at = f"/api/baselines/{quote(name)}"
    assert api.ok("PUT", at, GOOD)["name"] == name
    run = api.ok("POST", f"/api/baselines/{quote(name, safe='')}/check", {"suite": GOOD})
    assert ids(api, f"baseline={quote(name)}") == [run["id"]]
    assert api.ok("POST", f"{at}/accept", {"run_id": run["id"]})["run_id"] == run["id"]
    assert [each["name"] for each in api.ok("GET", f"{at}/versions")] == [name] * 2
    assert api.ok("GET", at)["name"] == api.ok("DELETE", at)["name"] == name


@pytest.mark.parametrize("name", ["a/versions", "a/../b", "a//b"])
def test_a_name_that_could_not_be_asked_for_again_is_refused(api, name):
    assert refused_field(api, "PUT", f"/api/baselines/{name}", GOOD) == ["path", "name"]


def test_a_name_of_more_than_200_characters_is_refused(api):
    assert refused_field(api, "PUT", f"/api/baselines/{'m' * 201}", GOOD) == ["path", "name"]


def test_a_path_that_is_not_utf8_does_not_name_another_baseline(api):
    assert api.call("DELETE", "/api/baselines/main%E9")[0] == 400


def test_accepting_a_check_keeps_the_samples_of_cases_that_did_not_change(api, at):
    api.ok("PUT", at, saying(same="hello", changed="30 days"))
    run = api.ok("POST", f"{at}/check", {"suite": saying(same="hello", changed="14 days")})
    assert len(run["results"][0]["samples"]) == 1
    version = api.ok("POST", f"{at}/accept", {"run_id": run["id"]})
    assert (version["version"], version["thin_cases"]) == (2, 0)
    assert recorded(api, at) == {"same": ["hello"] * 5, "changed": ["14 days"] * 5}


def test_an_accepted_run_can_be_thin_and_a_check_that_never_held_is_then_a_note(api, at):
    assert accept(api, at, canary.run(BAD))["thin_cases"] == 1
    run = api.ok("POST", f"{at}/check", {"suite": BAD})
    assert run["verdict"] == "pass"
    assert run["notes"][-1].endswith("'goodbye' (failed 1 of 1, against 1 of 1 in the baseline)")


def test_accepting_a_selection_replaces_only_its_own_cases(api, at, project):
    api.ok("PUT", at, saying(a="one", b="two", gone="three"))
    run = project.run(saying(a="four", b="five"), "-k", "a", "--repeat", 5)
    accept(api, at, run)
    assert recorded(api, at) == {"a": ["four"] * 5, "b": ["two"] * 5, "gone": ["three"] * 5}
    accept(api, at, canary.run(saying(b="five")))
    assert set(recorded(api, at)) == {"b"}


def test_a_trace_or_a_run_with_an_error_cannot_be_accepted(api, at):
    broken = run_of({"fine": "yes", "broken": [{"output": "", "error": "it crashed"}]})
    runs = api.ok("POST", UPLOAD, broken), api.ok("POST", "/api/traces/check", TRACE)
    replies = [api.call("POST", f"{at}/accept", {"run_id": run["id"]}) for run in runs]
    assert [status for status, _ in replies] == [409, 409] and "broken" in replies[0][1]["detail"]
    assert api.call("GET", f"{at}/versions")[0] == 404


def test_a_provider_that_fails_while_recording_leaves_the_baseline_as_it_was(api, bot, at):
    version = api.ok("PUT", at, GOOD)
    bot.will(respond("fine"), failure(500, "the bot is down"))
    status, reply = api.call("PUT", at, suite(case(), on=bot.bot(retries=0)))
    assert status == 502 and "the bot is down" in reply["detail"]
    assert api.ok("GET", f"{at}/versions") == [version]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("runs", {"cases": [{"name": "c"}]}, ["cases", 0]),
        ("runs", GOOD | {"judge": {"name": "nobody"}}, ["judge", "name"]),
        ("traces/check", TRACE | {"policy": {"max_steps": "many"}}, ["policy", "max_steps"]),
        ("traces/check", TRACE | {"steps": []}, ["steps"]),
        ("traces/check", {"steps": ["a step"]}, ["steps", 0]),
        ("baselines/main/check", {"suite": {"cases": [{"name": "c"}]}}, ["suite", "cases", 0]),
        ("baselines/main/check", {"suite": GOOD, "cost_drift_ratio": "x"}, ["cost_drift_ratio"]),
        ("baselines/main/accept", {"run_id": 10**30}, ["run_id"]),
        ("baselines/main/restore", {"version": "first"}, ["version"]),
    ],
)
def test_v01_a_bad_field_is_named(api, path, body, field):
    assert refused_field(api, "POST", f"/api/{path}", body) == ["body", *field]


@pytest.mark.parametrize(("method", "path"), [("POST", "runs"), ("PUT", "baselines/main")])
def test_v02_v04_a_wrapped_suite_neither_passes_nor_empties_a_baseline(api, method, path):
    assert refused_field(api, method, f"/api/{path}", {"suite": GOOD}) == ["body", "suite"]


@pytest.mark.parametrize("body", [{"suite": {}}, {"suite": {"cases": []}}, {}, GOOD])
def test_v03_an_empty_suite_does_not_pass_a_check(api, body):
    assert refused_field(api, "POST", "/api/baselines/main/check", body)[0] == "body"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b'{"steps": NaN}'])
def test_a_body_that_is_no_json_object_is_refused(api, body):
    for path in ("runs", "runs/upload", "traces/check", "baselines/main/check"):
        assert refused_field(api, "POST", f"/api/{path}", body)[0] == "body"


@pytest.mark.parametrize(
    "query", ["limit=x", "limit=-1", "limit=100001", "passed=maybe", "since=soon", "kind=other"]
)
def test_a_bad_parameter_is_named(api, query):
    assert refused_field(api, "GET", f"/api/runs?{query}") == ["query", query.split("=")[0]]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "nothing", None, 404),
        ("GET", "runs/999999", None, 404),
        ("GET", "runs/first", None, 422),
        ("GET", "baselines/%FF", None, 404),
        ("GET", "baselines/main?version=9", None, 404),
        ("DELETE", "baselines/none", None, 404),
        ("POST", "baselines/none/check", {"suite": GOOD}, 404),
        ("POST", "baselines/main/accept", {"run_id": 999999}, 404),
        ("POST", "baselines/main/restore", {"version": 9}, 404),
        ("DELETE", "runs/1", None, 405),
        ("GET", "traces/check", None, 405),
        ("PROPFIND", "runs", None, 405),
    ],
)
def test_an_error_is_json_even_for_a_browser(api, method, path, body, status):
    got, reply = api.call(method, f"/api/{path}", body, accept="text/html")
    assert (got, list(reply)) == (status, ["detail"])


def test_a_body_may_have_a_bom_or_come_in_chunks(api):
    body = json.dumps(saying(c="返品" * 50_000), ensure_ascii=False).encode()
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in (body[:99], body[99:], b""))
    _, chunked = api.call("POST", "/api/runs", chunks, transfer_encoding="chunked")
    marked = api.ok("POST", "/api/runs", codecs.BOM_UTF8 + body)
    assert only(chunked)["output"] == only(marked)["output"] == "返品" * 50_000


def test_the_description_is_valid_and_has_the_routes_of_the_manual(api):
    described = api.ok("GET", "/openapi.json")
    openapi_spec_validator.validate(described)
    routes = {
        f"{verb.upper()} {path}" for path, verbs in described["paths"].items() for verb in verbs
    }
    manual = (ROOT / "docs/server.md").read_text(encoding="utf-8")
    assert routes - {"GET /openapi.json"} == set(re.findall(r"(?m)^\| `([A-Z]+ /\S+)`", manual))


def test_real_requests_and_replies_fit_the_description(api):
    described, one = api.ok("GET", "/openapi.json"), "/api/baselines/{name}"
    run_id = api.ok("POST", "/api/runs", GOOD)["id"]

    def fit(data, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(described | schema).validate(data)

    for method, path, body, status in [
        ("POST", "/api/runs", BAD, 200),
        ("POST", "/api/runs", {"cases": [{}]}, 422),
        ("POST", UPLOAD, run_of({"c": [{"output": "", "error": "it crashed"}]}), 200),
        ("POST", "/api/traces/check", TRACE, 200),
        ("GET", one, None, 404),
        ("PUT", one, saying(c="30 days"), 200),
        ("POST", f"{one}/check", {"suite": saying(c="14 days", new="hello")}, 200),
        ("POST", f"{one}/accept", {"run_id": run_id}, 200),
        ("DELETE", one, None, 200),
        ("POST", f"{one}/restore", {"version": 1}, 200),
        *(("GET", path, None, 200) for path, verbs in described["paths"].items() if "get" in verbs),
    ]:
        operation = described["paths"][path][method.lower()]
        got, reply = api.call(method, path.format(name="described", id=run_id), body)
        assert got == status, reply
        fit(reply, operation["responses"][str(status)])
        if body:
            fit(body, operation["requestBody"])
