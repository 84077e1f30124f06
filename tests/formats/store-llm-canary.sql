BEGIN TRANSACTION;
CREATE TABLE baselines (
    name TEXT PRIMARY KEY,
    updated_at TEXT NOT NULL,
    payload TEXT NOT NULL
);
INSERT INTO "baselines" VALUES('main','2026-12-25T14:42:41+00:00','{"suite": "smoke", "cases": {"echo/hi": {"text": "\u3053\u3093\u306b\u3061\u306f", "cost_usd": 0.0}}}');
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    passed INTEGER NOT NULL,
    summary TEXT NOT NULL,
    payload TEXT NOT NULL
);
INSERT INTO "runs" VALUES(1,'2026-12-25T14:42:41+00:00','suite','smoke',1,'1 passed, 0 failed','{"suite": "smoke", "passed": true, "ok": 1, "failed": 0, "results": [{"provider": "echo", "case": "hi", "passed": true, "error": "", "output": "\u3053\u3093\u306b\u3061\u306f", "cost_usd": 0.0, "latency_ms": 0.011120000635855831, "assertions": [{"type": "contains", "passed": true, "message": ""}]}]}');
INSERT INTO "runs" VALUES(2,'2026-12-25T14:42:41+00:00','baseline:main','smoke',1,'no drift','{"drifts": []}');
INSERT INTO "runs" VALUES(3,'2026-12-25T14:42:41+00:00','trace','trace',0,'1 violation(s)','{"violations": [{"rule": "forbidden_tools", "message": "forbidden tool ''rm'' was called"}], "steps": 1}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',3);
COMMIT;
