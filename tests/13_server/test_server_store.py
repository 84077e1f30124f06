"""The server's database: many writers, a crash, older and newer files, pruning and backups."""

import contextlib
import http.client
import itertools
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import gunicorn
from support import (
    ROOT,
    Client,
    case,
    check,
    eventually,
    fake,
    provider,
    query,
    restored,
    run_of,
    suite,
)

import canary

FORMATS = ROOT / "tests" / "formats"
LONG_AGO = "2020-01-01T00:00:00+00:00"


def numbered(number):
    return suite(case(check("contains", "say"), prompt=f"say {number}"), name=f"suite {number}")


def post_in_parallel(team, count, writers):
    with ThreadPoolExecutor(writers) as pool:
        return list(
            pool.map(lambda n: team.ok("POST", "/api/runs", numbered(n))["id"], range(count))
        )


def assert_each_id_has_its_run(team, number_of):
    def fetch(run_id):
        stored = team.ok("GET", f"/api/runs/{run_id}")
        return stored["name"], stored["payload"]["results"][0]["output"]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(fetch, number_of))
    assert found == [(f"suite {number}", f"say {number}") for number in number_of.values()]


def frozen(project, name):
    script = (FORMATS / name).read_text(encoding="utf-8")
    return restored(project.folder / "old.db", script)


@pytest.mark.in_ram
def test_v08_twenty_writers_get_3000_ids_and_each_returns_its_own_run(team):
    ids = post_in_parallel(team, 3000, writers=20)
    assert len(set(ids)) == 3000
    assert_each_id_has_its_run(team, {run_id: number for number, run_id in enumerate(ids)})
    assert len(team.ok("GET", "/api/runs?limit=5000")) == 3000


def test_every_acknowledged_run_is_there_after_kill_9(project):
    acknowledged, numbers = {}, itertools.count()

    def keep_posting(team):
        with contextlib.suppress(OSError, http.client.HTTPException, json.JSONDecodeError):
            for number in numbers:
                acknowledged[team.ok("POST", "/api/runs", numbered(number))["id"]] = number

    for enough in (100, 200):  # the second round starts from what the first left
        with project.serve() as team, ThreadPoolExecutor(20) as pool:
            writers = [pool.submit(keep_posting, team) for _ in range(20)]
            eventually(lambda enough=enough: len(acknowledged) >= enough, seconds=60)
            team.process.kill()
            assert [writer.result() for writer in writers] == [None] * 20
    with project.serve() as team:
        assert_each_id_has_its_run(team, acknowledged)
        assert acknowledged.keys() <= {run["id"] for run in team.ok("GET", "/api/runs?limit=999")}
    assert query(project.folder / ".canary/canary.db", "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["each on its own", "preloaded"])
@pytest.mark.in_ram
def test_gunicorn_workers_share_runs_baselines_and_sessions(project, flags):
    token = fake(20)
    frozen(project, "store-llm-canary.sql")  # all workers migrate it at once
    with gunicorn(project, 'canary:make_app(db="old.db")', *flags, CANARY_TOKEN=token) as url:
        team, stranger = Client(url, authorization=f"Bearer {token}"), Client(url)
        ids = post_in_parallel(team, 200, writers=20)
        assert sorted(ids) == list(range(4, 204))
        assert_each_id_has_its_run(team, {run_id: number for number, run_id in enumerate(ids)})

        def accept(run_id):
            return team.ok("POST", "/api/baselines/main/accept", {"run_id": run_id})["version"]

        with ThreadPoolExecutor(10) as pool:
            assert sorted(pool.map(accept, ids[:20])) == list(range(2, 22))
        with stranger.send("POST", "/sign-in", f"token={token}".encode()) as response:
            cookie = response.getheader("set-cookie").split(";")[0]
        assert {stranger.call("GET", "/api/runs", cookie=cookie)[0] for _ in range(20)} == {200}
        assert stranger.call("GET", "/api/runs")[0] == 401
        in_chunks = iter([json.dumps(numbered(1)).encode()])
        assert team.call("POST", "/api/runs", in_chunks)[1]["passed"]


def test_the_app_can_be_mounted_under_a_path(project):
    with gunicorn(project, "canary:make_app()", SCRIPT_NAME="/canary") as url:
        project.cli("run", project.file_for(numbered(1)), "--server", f"{url}/canary/", status=0)
        assert '<base href="/canary/">' in Client(url).page("/canary")
        form = b"id=1&name=suite+1"
        with Client(url).send("POST", "/canary/baselines/accept", form) as response:
            assert response.getheader("location") == "/canary/baselines?name=suite%201"


def test_selections_that_are_accepted_at_once_all_stay(team):
    names = [f"case-{number:02}" for number in range(12)]
    whole = suite(*(case(name=name) for name in names))
    start = threading.Barrier(len(names))

    def record(name):
        run = canary.run(whole, k=name)
        run_id = team.ok("POST", "/api/runs/upload", run)["id"]
        start.wait()
        team.ok("POST", "/api/baselines/b/accept", {"run_id": run_id})

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(record, names))
    assert team.ok("GET", "/api/baselines/b")["cases"] == len(names)


@pytest.mark.parametrize("name", ["store-llm-canary.sql", "store-llm-canary-failures.sql"])
def test_a_database_of_llm_canary_opens_whole(project, name):
    db = frozen(project, name)
    runs, baselines = (query(db, f"SELECT * FROM {table}") for table in ("runs", "baselines"))
    with project.serve("--db", db) as team:
        for row in runs:
            stored = team.ok("GET", f"/api/runs/{row[0]}")
            keys = ("id", "created_at", "kind", "name", "passed", "summary", "payload")
            assert [stored[key] for key in keys] == [*row[:-1], json.loads(row[-1])]
            assert f"<h1>Verdict: {stored['verdict']}</h1>" in team.page(f"/runs/{row[0]}")
            assert (stored["verdict"] == "block") == (not stored["passed"])
            team.page(f"/compare?run=1&run={row[0]}")
        assert [run["id"] for run in team.ok("GET", "/api/runs")] == [row[0] for row in runs][::-1]
        for baseline, updated_at, payload in baselines:
            stored = team.ok("GET", f"/api/baselines/{baseline}")
            assert (stored["created_at"], stored["payload"]) == (updated_at, json.loads(payload))
            team.page(f"/baselines?name={baseline}")
        for page in ("/", "/suites", "/cases", "/baselines"):
            team.page(page)
        assert team.ok("POST", "/api/runs", numbered(1))["id"] == len(runs) + 1
    assert query(db, "SELECT * FROM runs")[:-1] == runs
    assert query(db, "SELECT * FROM baselines") == baselines


def test_llm_canarys_rows_say_why_they_failed_and_its_baselines_still_gate(project):
    def saying(text):
        bot = provider("fixture", default=text)
        return {"suite": suite(case(name="refund"), on=bot)}

    with project.serve("--db", frozen(project, "store-llm-canary-failures.sql")) as team:
        verdicts = [run["verdict"] for run in team.ok("GET", "/api/runs")][::-1]
        assert verdicts == ["pass", "block", "block", "warn", "block", "pass"]
        assert "Ask someone else" in team.page("/runs/2")
        assert "no rule matching" in team.page("/runs/3")
        assert "similarity 0.000" in team.page("/runs/5")
        assert [run["id"] for run in team.ok("GET", "/api/runs?kind=baseline:main")] == [5]
        assert team.ok("POST", "/api/baselines/main/check", saying("You have 30 days."))["passed"]
        assert not team.ok("POST", "/api/baselines/main/check", saying("Go away."))["passed"]
        assert not team.ok("POST", "/api/baselines/emptied/check", saying("Any."))["passed"]
        team.ok("DELETE", "/api/baselines/main")
    with project.serve("--db", "old.db") as team:
        assert [each["name"] for each in team.ok("GET", "/api/baselines")] == ["emptied"]


def test_what_llm_canary_records_after_a_rollback_is_taken_in(project):
    db = frozen(project, "store-llm-canary.sql")
    canary.make_app(db=db)
    restored(db, "UPDATE baselines SET updated_at = '2999-01-01T00:00:00+00:00', payload = '{'")
    canary.make_app(db=db)
    with project.serve("--db", db) as team:
        assert [each["version"] for each in team.ok("GET", "/api/baselines/main/versions")] == [
            2,
            1,
        ]
        assert "Restore" in team.page("/baselines?name=main")  # though that one is damaged


def test_a_damaged_row_does_not_keep_the_others_from_opening(project):
    db = frozen(project, "store-llm-canary.sql")
    restored(db, "UPDATE runs SET payload = '{\"results\": [' WHERE id = 1")
    with project.serve("--db", db) as team:
        assert [run["verdict"] for run in team.ok("GET", "/api/runs")] == ["block", "pass", "warn"]
        assert "damaged" in team.page("/runs/1")


def test_the_runs_of_schema_2_are_listed(project):
    with project.serve("--db", frozen(project, "store-2.sql")) as team:
        listed = [(run["name"], run["verdict"]) for run in team.ok("GET", "/api/runs")]
        assert listed == [("support@1.1.0", "block"), ("support@1.0.0", "pass")]
        assert "NOW FAILING" in team.page("/compare?run=1&run=2")


@pytest.mark.parametrize("name", ["store-3.sql", "store-4.sql"])
def test_a_frozen_database_opens_whole(project, name):
    with project.serve("--db", frozen(project, name)) as team:
        listed = [
            (run["kind"], run["branch"], run["passed"]) for run in team.ok("GET", "/api/runs")
        ]
        assert listed == [
            ("trace", None, False),
            ("baseline:shop", "tweak", False),
            ("baseline:shop", "tweak", True),
            ("record:shop", "main", True),
        ]
        assert "30 became 3" in team.page("/runs/3")
        assert "forbidden_tools" in team.page("/runs/4")
        assert "bot/refund" in team.page("/cases")
        notes = [version["note"] for version in team.ok("GET", "/api/baselines/shop/versions")]
        assert notes == ["restored version 1", "deleted", "accepted", "recorded"]
        baseline = team.ok("GET", "/api/baselines/shop")["payload"]
        assert canary.gate(team.ok("GET", "/api/runs/2")["payload"], baseline)["passed"]


@pytest.mark.parametrize("name", ["store-2.sql", "store-3.sql", "store-llm-canary.sql"])
def test_an_older_database_gets_the_tables_of_schema_4_and_keeps_its_runs(project, name):
    def schema(db):
        columns = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c"
        return query(db, "PRAGMA user_version"), sorted(query(db, columns))

    db = frozen(project, name)
    runs = query(db, "SELECT * FROM runs")
    canary.make_app(db=db)
    newest = restored(project.folder / "new.db", (FORMATS / "store-4.sql").read_text("utf-8"))
    assert (schema(db), query(db, "SELECT * FROM runs")) == (schema(newest), runs)


def test_the_frozen_database_of_schema_4_knows_its_uploads(project):
    with project.serve("--db", frozen(project, "store-4.sql")) as team:
        stored = team.ok("GET", "/api/runs/3")
        again = f"/api/runs/upload?branch=tweak&commit={stored['commit']}"
        assert team.ok("POST", again, stored["payload"])["id"] == 3
        assert "python3 canary.py record suite.json --case" in team.page("/runs/3")
        assert team.ok("GET", "/api/baselines/release")["note"] == "uploaded"


def test_runs_that_the_python_api_stores_show_at_once(project, team):
    app = canary.Canary(canary.Config(project.folder / ".canary/canary.db"))
    app.registry.publish("support", "1", "Be brief.")
    app.contracts.save_contracts([{"id": "PII", "type": "no_pii"}])
    app.golden.register_cases([{"case_id": "a"}])
    app.score_run("support@1", [{"case_id": "a", "output": "Hello."}])
    assert [run["name"] for run in team.ok("GET", "/api/runs")] == ["support@1"]


def test_a_store_in_memory_writes_nothing(project):
    with project.serve("--db", ":memory:") as team:
        assert sorted(post_in_parallel(team, 20, writers=4)) == list(range(1, 21))
    assert list(project.folder.iterdir()) == []


def test_a_newer_database_is_refused_untouched(project):
    db = restored(project.folder / "new.db", "CREATE TABLE later (a); PRAGMA user_version = 5")
    before = db.read_bytes()
    done = project.cli("serve", "--db", db, "--host", "0.0.0.0", "--keep-days", 1, status=2)
    assert "its schema version is 5; this canary.py reads up to 4" in done.stderr
    assert (db.read_bytes(), list(project.folder.iterdir())) == (before, [db])


def test_a_store_that_fails_acknowledges_nothing(project, team):
    restored(project.folder / ".canary/canary.db", "DROP TABLE outcomes")
    status, reply = team.call("POST", "/api/runs", numbered(1))
    assert (status, "canary.db" in reply["detail"]) == (503, False)
    assert team.ok("GET", "/api/runs") == []
    assert "no such table: outcomes" in team.stop()[1]


def test_keep_days_deletes_old_runs_and_replaced_versions_but_no_current_baseline(project):
    db = project.folder / ".canary/canary.db"
    with project.serve() as team:
        post_in_parallel(team, 3, writers=1)
        for name, run_id in [("busy", 1), ("busy", 2), ("busy", 3), ("quiet", 1)]:
            team.ok("POST", f"/api/baselines/{name}/accept", {"run_id": run_id})
    restored(db, f"UPDATE history SET created_at = '{LONG_AGO}' WHERE id != 2")
    restored(db, f"UPDATE baseline_versions SET created_at = '{LONG_AGO}' WHERE version < 3")
    with project.serve() as team:
        assert len(team.ok("GET", "/api/runs")) == 3
    with project.serve("--keep-days", 30) as team:
        assert [run["id"] for run in team.ok("GET", "/api/runs")] == [2]
        assert query(db, "SELECT id FROM runs UNION ALL SELECT id FROM outcomes") == [(2,), (2,)]
        versions = query(db, "SELECT name, version FROM baseline_versions ORDER BY 1, 2")
        assert versions == [("busy", 2), ("busy", 3), ("quiet", 1)]  # 2 was replaced only now
        assert team.ok("POST", "/api/runs", numbered(9))["id"] == 4  # no link leads to another run


def test_the_backup_of_the_docs_is_whole_while_the_server_runs(project, team):
    docs = (ROOT / "docs" / "server.md").read_text(encoding="utf-8")
    (code,) = re.findall(r'python3 -c "(.*backup.*)"', docs)
    team.ok("POST", "/api/runs/upload", run_of({"refund": "30 days"}))
    subprocess.run([sys.executable, "-c", code], cwd=project.folder, check=True)
    with project.serve("--db", "backup.db") as copy:
        assert copy.ok("GET", "/api/runs/1") == team.ok("GET", "/api/runs/1")
    (project.folder / ".canary/canary.db").unlink()
    assert subprocess.run([sys.executable, "-c", code], cwd=project.folder).returncode == 1
    assert query(project.folder / "backup.db", "SELECT id FROM runs") == [(1,)]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"keep_days": 0}, "keep_days: expected a whole number from 1"),
        ({"allow_url": ["bot:8000"]}, r"allow_url\[0\]: expected a URL"),
        ({"token": "合言葉"}, "token: a token must be one line of ASCII"),
    ],
)
def test_make_app_names_a_bad_option_and_writes_nothing(tmp_path, options, problem):
    with pytest.raises(canary.SpecError, match=problem):
        canary.make_app(db=tmp_path / "db", **options)
    assert list(tmp_path.iterdir()) == []
