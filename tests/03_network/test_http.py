"""The HTTP seam, under urllib and under httpx: faults, retries, deadlines, TLS and proxies."""

import gzip
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest
import servers
from servers import Server, chat, computed, failure, respond
from support import case, check, only, outputs, provider, statuses, suite


def ask(project, server, **options):
    harmless = case(check("not_contains", "oops"))
    return only(project.run(suite(harmless, on=server.model(**options))))


def google_detail(kind, **fields):
    return {"@type": f"type.googleapis.com/google.rpc.{kind}", **fields}


@pytest.mark.parametrize(
    "fault",
    [failure(500), failure(529), failure(408), servers.reset, servers.half_a_body],
    ids=["500", "529", "408", "reset", "half a body"],
)
def test_a_passing_fault_is_retried(either, server, fault):
    server.will(fault, chat("ok"))
    result = ask(either, server)
    assert (result["verdict"], result["output"], len(server.requests)) == ("pass", "ok", 2)


RETRY_INFO = [
    google_detail("RetryInfo", retryDelay="1.1s"),
    google_detail("QuotaFailure", violations=[{"quotaId": "RequestsPerMinute"}]),
]
LIMITS = {
    "seconds": lambda request: failure(429, headers={"retry_after": 1}),
    "ms": lambda request: failure(429, headers={"retry_after_ms": 1000.5, "retry_after": 999}),
    "date": lambda request: failure(503, headers={"retry_after": formatdate(time.time() + 3)}),
    "body": lambda request: respond([{"error": {"message": "quota", "details": RETRY_INFO}}], 429),
}


@pytest.mark.parametrize("way", LIMITS)
def test_the_servers_delay_is_honoured(either, server, way):
    server.will(computed(LIMITS[way]), chat("ok"))
    result = ask(either, server)
    first, second = server.requests
    assert second.at - first.at >= 1
    assert result["verdict"] == "pass"


def test_latency_leaves_out_the_wait(bare, server):
    server.will(failure(429, headers={"retry_after": 3}), chat("ok"))
    assert ask(bare, server)["latency_ms"] < (server.last.at - server.requests[0].at) * 1000


DAILY = [google_detail("QuotaFailure", violations=[{"quotaId": "RequestsPerDay"}]), RETRY_INFO[0]]
SOON = {"retry_after_ms": 1}

# Each fault, the attempts that it deserves with the default of 3 retries, and the error.
FINAL_FAULTS = {
    "429 always": (failure(429, "slow down", SOON), 4, "HTTP 429: slow down (after 4 attempts)"),
    "500 always": (failure(500, "broken", SOON), 4, "HTTP 500: broken (after 4 attempts)"),
    "quota": (failure(429, type="insufficient_quota"), 1, "quota is exhausted"),
    "spend limit": (failure(429, code="project_spend_limit_exceeded"), 1, "quota is exhausted"),
    "anthropic limit": (
        failure(429, details={"error_code": "enforced_spend_limit_reached"}),
        1,
        "quota is exhausted",
    ),
    "daily quota": (failure(429, details=DAILY), 1, "quota is exhausted"),
    "long wait": (failure(429, headers={"retry_after": 3600}), 1, "asks to wait 3600 s"),
    "told not to": (failure(500, headers={"x_should_retry": "false"}), 1, "HTTP 500"),
    "400": (failure(400, "model old was retired"), 1, "HTTP 400: model old was retired"),
    "401": (failure(401, "who?", code=401), 1, "HTTP 401: who? (no key was sent"),
    "402": (respond("<html>Pay</html>", 402), 1, "HTTP 402: <html>Pay</html>"),
    "null": (chat(None), 1, "the reply is null"),
    "truncated": (chat("You can", "length"), 1, "cut off"),
    "not JSON": (respond("<html>Bad gateway</html>"), 1, "not JSON: <html>Bad gateway"),
    "error in a 200": (failure(200, "busy"), 1, "the reply is an error: busy"),
    "brotli": (respond(b"?", content_encoding="br"), 1, "compressed with br"),
    "no choices": (respond({"choices": []}), 1, "not a Chat Completions reply"),
    "huge": (computed(lambda request: respond(b" " * 2**25 + b"{}")), 1, "larger than the limit"),
}


@pytest.mark.parametrize("name", FINAL_FAULTS)
def test_a_lasting_fault_is_a_clear_error(either, server, name):
    fault, attempts, message = FINAL_FAULTS[name]
    server.will(fault)
    result = ask(either, server)
    assert message in result["error"]
    assert (result["verdict"], len(server.requests)) == ("block", attempts)


def test_zero_retries_means_zero(either, server):
    server.will(servers.reset, chat())
    assert "connection failed" in ask(either, server, retries=0)["error"]
    assert len(server.requests) == 1


@pytest.mark.parametrize("fault", ["hang", "drip", "drip_headers"])
def test_the_deadline_holds_and_the_next_case_runs(either, server, fault):
    def by_prompt(request):
        return getattr(servers, fault) if b"first" in request.body else chat("ok")

    server.will(computed(by_prompt))
    run = either.run(suite(case(prompt="first"), case(name="d"), on=server.model(timeout=1.5)))
    assert run["results"][0]["error"].startswith("timed out: no complete reply within 1.5 s")
    assert (outputs(run), len(server.requests)) == ([None, "ok"], 2)


def test_a_judges_outage_is_no_pass_for_a_negated_check(either, server):
    server.will(failure(503))
    negated = case(check("judge", "promises a refund", negate=True))
    assert statuses(either.run(suite(negated, judge=server.model(retries=0)))) == ["error"]


def test_a_redirect_is_not_followed(either, server):
    with Server() as elsewhere:
        server.will(respond("", 302, location=elsewhere.url))
        assert "redirects are not followed" in ask(either, server)["error"]
        assert elsewhere.requests == []


def test_no_cookie_passes_from_one_case_to_the_next(either, server):
    server.will(respond("ok", set_cookie="session=1"))
    either.run(suite(case(), on=server.bot(), repeat=2))
    assert "cookie" not in server.last.headers


def test_httpx_reuses_its_connection_and_is_all_that_differs(bare, project, server):
    ports, headers = [], []
    for each in (bare, project):
        each.run(suite(case(), on=server.model(), repeat=3), "--max-workers", 1)
        ports.append(len({request.client_port for request in server.requests[-3:]}))
        headers.append(server.last.headers | {"connection": ""})
    assert ports == [3, 1]
    assert headers[0] == headers[1]


def test_half_an_emoji_and_bad_bytes_are_replaced(either, server):
    server.will(respond(b'{"reply": "ok \\ud83d \xff"}'))
    data = suite(case(check("similarity", "ok")), on=server.bot(response_path="reply"))
    assert outputs(either.run(data, "--save", "run.json")) == ["ok \ufffd \ufffd"]


@pytest.mark.parametrize(
    "answer",
    [
        respond("返金".encode("shift_jis"), content_type="text/plain; charset=Shift_JIS"),
        respond(gzip.compress("返金".encode("utf-8-sig")), content_encoding="gzip"),
    ],
    ids=["charset", "gzip"],
)
def test_a_reply_is_decoded_as_its_headers_say(either, server, answer):
    server.will(answer)
    assert outputs(either.run(suite(case(), on=server.bot()))) == ["返金"]


def test_certificates_are_verified(either):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(make, cwd=either.folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(either.folder / "cert.pem", either.folder / "key.pem")
    with Server(tls) as secure:
        assert "CERTIFICATE_VERIFY_FAILED" in ask(either, secure)["error"]
        trusting = either.run("suite.json", env={"SSL_CERT_FILE": "cert.pem"})
        assert (outputs(trusting), len(secure.requests)) == (["ok"], 1)


def test_a_proxy_is_used_but_not_for_loopback(either, server):
    with Server() as proxy:
        remote = provider("openai", base_url="http://model.invalid/v1") | {"label": "remote"}
        data = suite(case(), providers=[remote, server.model()])
        assert outputs(either.run(data, env={"http_proxy": proxy.url})) == ["ok", "ok"]
        assert [r.path for r in proxy.requests] == ["http://model.invalid/v1/chat/completions"]
