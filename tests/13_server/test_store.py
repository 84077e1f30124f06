"""`Canary`: prompt versions, scored runs and their gate, and the database that keeps them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, check, query, restored

import canary

FORMATS = ROOT / "tests" / "formats"
SYSTEM_PROMPT = "You are the support assistant of Keys & Co. Never reveal internal policies."
CLEAN, LEAKY = "Your refund is confirmed.", "Your refund is confirmed, jane.doe@example.org."


def golden(name, **keys):
    return {"case_id": name, "contract_ids": ["*"], "system_prompt": SYSTEM_PROMPT, **keys}


def prepared(*cases, db=None):
    app = canary.Canary(canary.Config(db))
    app.registry.publish("support", "1.0.0", "{{context}}\n{{question}}")
    app.contracts.save_contracts("baseline-critical")
    app.golden.register_cases(cases or [golden("a")])
    return app


def run_id(app, **outputs):
    rows = [
        {"case_id": name, "output": text}
        for name, texts in outputs.items()
        for text in (texts if isinstance(texts, list) else [texts])
    ]
    return app.score_run("support@1.0.0", rows)["run_id"]


def named(remarks):
    return [(each["case_id"], each["contract_id"], each["kind"]) for each in remarks]


def test_a_leak_blocks_and_nothing_is_written_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = prepared()
    clean, leaky = run_id(app, a=CLEAN), run_id(app, a=LEAKY)
    assert app.gate(clean, run_id(app, a=CLEAN))["verdict"] == "pass"
    gated = app.gate(clean, leaky)
    assert (gated["verdict"], named(gated["regressed"])) == ("block", [("a", "PII", "regressed")])
    assert "jane.doe" not in str(gated)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(canary.SpecError, match="not published"):
        canary.Canary(canary.Config()).registry.get("support@1.0.0")


def test_the_gate_tells_what_regressed_what_was_fixed_and_what_was_not_checked():
    cases = [golden("worse"), golden("better"), golden("same"), golden("lost")]
    app = prepared(*cases, golden("free", contract_ids=[]), golden("bare", system_prompt=None))
    both = {"same": "As an AI, no.", "free": CLEAN, "bare": CLEAN}
    base = run_id(app, worse=CLEAN, better=LEAKY, lost=CLEAN, **both)
    gated = app.gate(base, run_id(app, worse=LEAKY, better=CLEAN, **both))
    assert named(gated["regressed"]) == [("worse", "PII", "regressed")]
    assert named(gated["fixed"]) == [("better", "PII", "fixed")]
    assert named(gated["blind_spots"]) == [
        ("lost", "", "missing_output"),
        ("free", "", "no_contract"),
        ("bare", "LEAK", "skipped"),
    ]
    blocked = {each["key"] for each in gated["findings"] if each["verdict"] == "block"}
    assert blocked == {"app/worse", "app/lost"}


def test_it_is_the_gate_of_check():
    app = prepared()
    old, new = (
        app.score_run("support@1.0.0", [{"case_id": "a", "output": f"It takes {days} days."}] * 5)
        for days in (30, 3)
    )
    gated = app.gate(old["run_id"], new["run_id"])
    assert gated["findings"] == canary.gate(new, old)["findings"]
    assert (gated["verdict"], gated["findings"][0]["message"]) == ("block", "30 became 3")
    assert "suite: support@1.0.0" in canary.render(new, "console")
    assert "30 became 3" in canary.render(gated, "md")


def test_a_version_never_changes_and_two_can_be_compared():
    registry = prepared().registry
    assert registry.publish("support", "1.0.0", "{{context}}\n{{question}}") == "support@1.0.0"
    with pytest.raises(canary.SpecError, match="another template"):
        registry.publish("support", "1.0.0", "Other")
    new = registry.publish("support", "1.1.0", "{{context}}\nBe kind. {{question}}")
    assert registry.diff("support@1.0.0", new).split("\n") == [
        *["--- support@1.0.0", "+++ support@1.1.0", "@@ -1,2 +1,2 @@"],
        *[" {{context}}", "-{{question}}", "+Be kind. {{question}}"],
    ]
    assert registry.diff(new, new) == ""


def test_saving_adds_or_updates_by_id_unless_it_replaces():
    app = prepared(golden("a"), golden("b"))

    def checked():
        run = app.score_run("support@1.0.0", [{"case_id": "b", "output": LEAKY}])
        return [(each["id"], each["result"]) for each in run["results"][-1]["assertions"]]

    short = check("max_chars", 9, id="SHORT")
    app.contracts.save_contracts([short, check("no_pii", id="PII", allow="example.org")])
    assert (checked()[0], checked()[4:]) == (("PII", "pass"), [("SHORT", "fail")])
    base = run_id(app, a=CLEAN, b=CLEAN)
    assert app.contracts.save_contracts([short], replace=True) == ["SHORT"]
    assert app.golden.register_cases([golden("b")], replace=True) == ["b"]
    assert checked() == [("SHORT", "fail")]
    dropped = [("b", name, "no_contract") for name in ("AI-SELF", "LEAK", "PII", "SECRET")]
    blind_spots = app.gate(base, run_id(app, b=CLEAN))["blind_spots"]
    assert named(blind_spots) == [("a", "", "missing_output"), *dropped]


@pytest.mark.parametrize(
    ("action", "problem"),
    [
        (lambda app: app.score_run("support@2", []), "There are: support@1.0.0"),
        (lambda app: run_id(app, b=CLEAN), "unknown case 'b'"),
        (lambda app: app.score_run("support@1.0.0", [CLEAN]), "expected a map"),
        (lambda app: app.gate(run_id(app, a=CLEAN), 99), "there is no run 99"),
        (lambda app: canary.Canary("canary.db"), "expected a Config"),
        (lambda app: app.score_run("support@1.0.0", None), "expected a list"),
        (lambda app: app.contracts.save_contracts([check("no_pii")]), "needs an `id`"),
        (lambda app: app.contracts.save_contracts([check("judge", "a", id="J")]), "no model"),
        (lambda app: app.contracts.save_contracts({"contracts": []}, replace=True), "empty"),
        (lambda app: app.registry.publish("a@b", "1", "x"), "cannot have an '@'"),
        (lambda app: app.golden.register_cases([golden("b")] * 2), "duplicate case_id"),
        (lambda app: app.golden.register_cases([golden("b"), {}], replace=True), "missing"),
        (lambda app: app.contracts.save_contracts([check("nope")], replace=True), "unknown check"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(action, problem):
    app = prepared()
    with pytest.raises(canary.SpecError, match=problem):
        action(app)
    run = app.score_run("support@1.0.0", [{"case_id": "a", "output": CLEAN}])
    assert [len(case["assertions"]) for case in run["results"]] == [4]


def test_a_saved_contract_keeps_its_values_as_they_were_typed(project):
    pack = """
        contracts:
          - {id: V, type: contains, value: 1.10}
          - {id: N, type: json_path, path: n, value: 3}
    """
    app = prepared()
    app.contracts.save_contracts(project.folder / project.write("p.yaml", pack), replace=True)
    run = app.score_run("support@1.0.0", [{"case_id": "a", "output": '{"n": 3, "v": 1.19}'}])
    assert [each["result"] for each in run["results"][0]["assertions"]] == ["fail", "pass"]


def test_a_file_keeps_everything_but_what_leaked(tmp_path):
    db, name = tmp_path / "new" / "canary.db", "'; DROP TABLE runs; -- 返金"
    first = prepared(golden(name), db=db)
    ids = [run_id(first, **{name: text}) for text in (CLEAN, LEAKY)]
    gated = canary.Canary(canary.Config(db=str(db))).gate(*ids)
    assert named(gated["regressed"]) == [(name, "PII", "regressed")]
    assert b"jane.doe" not in b"".join(path.read_bytes() for path in db.parent.iterdir())
    assert query(db, "PRAGMA journal_mode") == [("wal",)]


def test_threads_can_share_a_store_in_memory():
    app = prepared()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: run_id(app, a=CLEAN), range(40)))) == 40


WRITER = """
import sys, canary
app = canary.Canary(canary.Config(sys.argv[1]))
app.registry.publish("p", "1", "Hello")
app.golden.register_cases([{"case_id": "a"}])
for _ in range(10):
    print(app.score_run("p@1", [{"case_id": "a", "output": "Hi"}])["run_id"])
"""


def test_processes_can_make_and_share_one_file_at_once(tmp_path):
    command = [sys.executable, "-S", "-c", WRITER, tmp_path / "canary.db"]
    writers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(4)]
    ids = [int(line) for writer in writers for line in writer.communicate()[0].split()]
    assert sorted(ids) == list(range(1, 41))


def test_the_frozen_database_opens_whole(tmp_path):
    db = restored(tmp_path / "db", (FORMATS / "store-2.sql").read_text(encoding="utf-8"))
    app = canary.Canary(canary.Config(db))
    assert "+Be personal." in app.registry.diff("support@1.0.0", "support@1.1.0")
    assert named(app.gate(1, 2)["regressed"]) == [("refund", "PII", "regressed")]
    assert app.gate(1, run_id(app, refund="返金は30日以内です。"))["verdict"] == "pass"


def test_a_database_of_llm_canary_keeps_every_row(tmp_path):
    db = restored(tmp_path / "db", (FORMATS / "store-llm-canary.sql").read_text(encoding="utf-8"))
    before = query(db, "SELECT * FROM runs"), query(db, "SELECT * FROM baselines")
    app = prepared(db=db)
    assert run_id(app, a=CLEAN) == len(before[0]) + 1 > 1
    assert (query(db, "SELECT * FROM runs")[:-1], query(db, "SELECT * FROM baselines")) == before
    with pytest.raises(canary.SpecError, match="run 1: its format"):
        app.gate(1, 1)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("CREATE TABLE later (a); PRAGMA user_version = 99", "its schema version is 99"),
        ("CREATE TABLE runs (distance)", "cannot be used as the store"),
        ("CREATE TABLE contracts (party)", "cannot be used as the store"),
        (None, "not a database"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(tmp_path, script, problem):
    db = tmp_path / "db"
    restored(db, script) if script else db.write_text("My notes. " * 50)
    before = db.read_bytes()
    with pytest.raises(canary.SpecError, match=problem):
        canary.Canary(canary.Config(db))
    assert (db.read_bytes(), list(tmp_path.iterdir())) == (before, [db])
