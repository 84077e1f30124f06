"""Who may use the team server: the token, this machine, and a browser that has signed in."""

import contextlib
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest import mock
from urllib.parse import urlencode, urlsplit
from wsgiref.util import setup_testing_defaults

import pytest
from servers import hang
from support import Project, case, cleared_environment, eventually, fake, query, restored, suite

import canary

TOKEN, OTHER_TOKEN = fake(24), fake(25)
BEARER = f"Bearer {TOKEN}"
SUITE = suite(case())
ELSEWHERE = "https://elsewhere.invalid"


@contextlib.contextmanager
def serving(folder, *flags, **options):
    with (
        cleared_environment(),
        Project(folder).serve(*flags, **options) as started,
    ):
        yield started


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """It has a token, which requests do not send unless a test says so."""
    folder = tmp_path_factory.mktemp("locked")
    with serving(folder, "--token", TOKEN, env={"CANARY_TOKEN": OTHER_TOKEN}) as started:
        yield started


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("local")) as started:
        yield started


def ask(team, path="/api/runs", method="GET", body=None, **headers):
    with team.send(method, path, body, **headers) as response:
        response.text = response.read().decode()
    return response


def submit(team, path, origin=None, cookie="", **fields):
    """A form, as a browser sends it."""
    headers = {"content_type": "application/x-www-form-urlencoded", "accept": "text/html"}
    headers |= {"origin": origin or team.url, "cookie": cookie}
    return ask(team, path, "POST", urlencode(fields).encode(), **headers)


def session(team):
    return submit(team, "/sign-in", token=TOKEN).headers["set-cookie"].split(";")[0]


def test_every_path_but_health_needs_the_token(locked):
    _, described = locked.call("GET", "/openapi.json", authorization=BEARER)
    routes = [(verb.upper(), path) for path, verbs in described["paths"].items() for verb in verbs]
    pages = "/", "/suites", "/cases", "/compare", "/baselines", "/runs/1", "/nothing", "/healthz/x"
    routes += [("GET", path) for path in pages] + [("DELETE", "/api/runs"), ("GET", "/api/nothing")]
    routes += [("POST", f"/baselines/{form}") for form in ("accept", "restore", "delete", "upload")]
    routes += [("GET", "/baselines/delete?name=b")]
    got = {
        (verb, path): ask(locked, path.format(id=1, name="b"), verb).status for verb, path in routes
    }
    assert {route: status for route, status in got.items() if status != 401} == {
        ("GET", "/healthz"): 200
    }
    assert locked.call("POST", "/api/runs", SUITE) == (401, {"detail": mock.ANY})
    assert locked.call("GET", "/nothing", authorization=BEARER)[0] == 404


@pytest.mark.parametrize(
    "sent",
    [
        "",
        "Bearer",
        TOKEN,
        f"bearer {TOKEN}",
        f"Bearer  {TOKEN}",
        BEARER[:-1],
        f"{BEARER}x",
        "Bearer é",
    ],
)
def test_the_header_must_be_exact(locked, sent):
    response = ask(locked, authorization=sent)
    assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")


def test_the_flag_wins_over_the_variable(locked):
    assert ask(locked, authorization=BEARER).status == 200
    assert ask(locked, authorization=f"Bearer {OTHER_TOKEN}").status == 401


@pytest.mark.parametrize("route", ["GET /", "GET /api/runs", "GET /sign-in", "POST /sign-in"])
def test_a_token_in_a_url_is_neither_accepted_nor_repeated(locked, route):
    method, path = route.split()
    response = ask(locked, f"{path}?token={TOKEN}", method, accept="text/html")
    assert response.status == 401 and "set-cookie" not in response.headers
    assert TOKEN not in response.text


@pytest.mark.parametrize("flags", [["--allow-command"], ["--host", "0.0.0.0"]])
def test_a_token_is_generated_kept_and_printed_where_one_is_needed(project, flags):
    tokens = []
    for _ in range(2):
        with project.serve(*flags) as team:
            team.url = f"http://127.0.0.1:{urlsplit(team.url).port}"
            tokens.append(project.read(".canary/canary.db.token").strip())
            assert ask(team).status == 401
            assert ask(team, authorization=f"Bearer {tokens[0]}").status == 200
            assert tokens[0] in team.stop()[1]
    assert tokens[0] == tokens[1] and len(tokens[0]) >= 32
    mode = (project.folder / ".canary/canary.db.token").stat().st_mode & 0o777
    assert mode == 0o600 or os.name == "nt"
    assert project.read(".canary/.gitignore") == "canary.db*\n"


def test_a_new_token_ends_sessions_and_a_given_one_is_neither_kept_nor_printed(project):
    with project.serve("--token", TOKEN) as team:
        cookie = session(team)
    with project.serve("--token", TOKEN) as team:
        assert ask(team, cookie=cookie).status == 200  # a restart alone does not end it
    with project.serve("--allow-command", env={"CANARY_TOKEN": OTHER_TOKEN}) as team:
        assert ask(team, cookie=cookie).status == 401
        assert ask(team, authorization=f"Bearer {OTHER_TOKEN}").status == 200
        assert OTHER_TOKEN not in team.stop()[1]
    assert not list(project.folder.rglob("*.token"))


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8080", "127.0.0.1:8080", "[::1]:8080"])
def test_with_no_token_this_machine_is_answered(local, host):
    assert ask(local, host=host).status == 200
    assert ask(local, method="POST", body=SUITE, host=host, origin=f"http://{host}").status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "elsewhere.invalid"},
        {"host": "localhost.elsewhere.invalid"},
        {"host": "127.0.0.1.elsewhere.invalid:8080"},
        {"host": "elsewhere.invalid", "origin": ELSEWHERE, "sec_fetch_site": "same-origin"},
        {"origin": ELSEWHERE},
        {"origin": "null"},
        {"host": "localhost:8080", "origin": "http://localhost:3000"},
        {"forwarded": "for=192.0.2.1"},
        {"x_forwarded_for": "192.0.2.1"},
        {"x_forwarded_host": "elsewhere.invalid"},
        {"x_real_ip": "192.0.2.1"},
    ],
)
def test_with_no_token_another_host_another_origin_and_a_proxy_are_refused(local, headers):
    before = local.ok("GET", "/api/runs")
    assert local.call("POST", "/api/runs", SUITE, **headers) == (403, {"detail": mock.ANY})
    assert ask(local, "/", **headers).status == 403 and local.ok("GET", "/api/runs") == before
    assert ask(local, "/healthz", **headers).status == 200


def test_with_a_token_a_reverse_proxy_is_welcome(locked):
    behind = {"host": "canary.invalid", "origin": "https://canary.invalid"}
    assert ask(locked, authorization=BEARER, x_forwarded_for="192.0.2.1", **behind).status == 200
    signed_in = ask(locked, "/sign-in", "POST", f"token={TOKEN}".encode(), **behind)
    assert "Secure" in signed_in.headers["set-cookie"].split("; ")


def test_v06_a_browser_signs_in_and_comes_to_the_page_that_it_wanted(locked):
    form = ask(locked, "/suites?branch=main", accept="text/html")
    assert form.status == 401 and 'type="password"' in form.text and 'method="post"' in form.text
    wanted = re.search(r'name="next" value="(.*?)"', form.text)[1]
    wrong = submit(locked, "/sign-in", token=OTHER_TOKEN, next=wanted)
    assert wrong.status == 401 and "set-cookie" not in wrong.headers
    assert wanted in wrong.text and OTHER_TOKEN not in wrong.text
    right = submit(locked, "/sign-in", token=TOKEN, next=wanted)
    assert (right.status, right.headers["location"]) == (303, "/suites?branch=main")
    cookie, *flags = right.headers["set-cookie"].split("; ")
    assert set(flags) == {f"Max-Age={30 * 86_400}", "Path=/", "HttpOnly", "SameSite=Lax"}
    assert TOKEN not in cookie and ask(locked, "/suites", cookie=f"a=b; {cookie}").status == 200


def test_a_link_with_very_many_parameters_is_no_fault_of_the_server(locked):
    assert ask(locked, "/compare?" + "run=1&" * 101, accept="text/html").status in (400, 401)


def test_a_cookie_that_is_altered_or_has_expired_is_refused(project):
    db = project.folder / ".canary/canary.db"
    with project.serve("--token", TOKEN) as team:
        name, value = session(team).split("=")
        assert ask(team, cookie=f"{name}={value}").status == 200
        ((stored, expires_at),) = query(db, "SELECT * FROM sessions")
        lasts = datetime.fromisoformat(expires_at) - datetime.now(UTC)
        assert timedelta(days=29, hours=23) < lasts <= timedelta(days=30)
        for wrong in (value[::-1], value[:-1], f"{value}0", stored, TOKEN, "", '"é'):
            assert ask(team, cookie=f"{name}={wrong}").status == 401
        restored(db, "UPDATE sessions SET expires_at = '2020-01-01T00:00:00+00:00'")
        assert ask(team, cookie=f"{name}={value}").status == 401


@pytest.mark.parametrize(
    "wanted",
    [ELSEWHERE, "//x.invalid", "/x.invalid", "\\x.invalid", "\t/x.invalid", "?\r\nx: x.invalid"],
)
def test_signing_in_never_leads_to_another_site(locked, wanted):
    response = submit(locked, "/sign-in", token=TOKEN, next=wanted)
    assert (response.status, response.headers["location"]) == (303, "/")


@pytest.mark.parametrize("origin", [ELSEWHERE, "null"])
def test_another_origin_is_refused_even_with_a_cookie_or_the_token(locked, origin):
    cookie, at = session(locked), "/api/baselines/kept"
    assert ask(locked, at, "PUT", SUITE, cookie=cookie, origin=locked.url).status == 200
    assert submit(locked, "/baselines/delete", origin, cookie, name="kept").status == 403
    assert ask(locked, at, "DELETE", authorization=BEARER, origin=origin).status == 403
    assert submit(locked, "/sign-in", origin, token=TOKEN).status == 403
    assert submit(locked, "/sign-out", origin, cookie).status == 403
    assert ask(locked, at, cookie=cookie).status == 200


def test_signing_out_clears_the_cookie_and_ends_that_session_and_no_other(locked):
    cookie, teammates = session(locked), session(locked)
    response = submit(locked, "/sign-out", cookie=cookie)
    cleared, *flags = response.headers["set-cookie"].split("; ")
    assert (response.status, cleared) == (303, cookie.split("=")[0] + "=") and "Max-Age=0" in flags
    assert [ask(locked, cookie=each).status for each in (cookie, teammates)] == [401, 200]


@pytest.mark.parametrize(("path", "sent"), [("/", BEARER), ("/nothing", BEARER), ("/", "")])
def test_every_page_has_a_strict_content_policy(locked, path, sent):
    headers = ask(locked, path, accept="text/html", authorization=sent).headers
    policy = dict(each.split(" ", 1) for each in headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["form-action"] == "'self'" and policy["script-src"].startswith("'sha256-")
    assert not re.search(r"unsafe|\*|https?:", str(policy))
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")


def test_without_bottle_it_says_what_to_install(bare):
    assert "pip install bottle" in bare.cli("serve", "--port", 0, status=2).stderr
    assert not list(bare.folder.iterdir())


def test_the_server_answers_while_a_run_hangs_and_clients_stall(project, server):
    server.will(hang)
    head = b"POST /api/runs HTTP/1.1\r\nhost: localhost\r\ncontent-le"
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        team = stack.enter_context(project.serve("--allow-url", server.url))
        hung = pool.submit(team.ok, "POST", "/api/runs", suite(case(), on=server.bot(retries=0)))
        eventually(lambda: server.requests)
        for sent in [b"", head, head + b"ngth: 99\r\n\r\n{"] * 10:
            address = "127.0.0.1", urlsplit(team.url).port
            stack.enter_context(socket.create_connection(address)).sendall(sent)
        assert team.ok("GET", "/healthz")["status"] == "ok"
        assert team.ok("POST", "/api/runs", SUITE)["passed"] and not hung.done()
        server.stopping.set()
        assert not hung.result()["passed"] and team.stop()[0] == 0


@pytest.mark.parametrize(("peer", "status"), [("127.0.0.1", "200"), ("192.0.2.1", "403")])
def test_make_app_with_no_token_answers_no_other_machine(tmp_path, peer, status):
    environ, replies = {"REMOTE_ADDR": peer}, []
    setup_testing_defaults(environ)
    canary.make_app(db=tmp_path / "db")(environ, lambda *reply: replies.append(reply))
    assert replies[0][0][:3] == status
