BEGIN TRANSACTION;
CREATE TABLE baselines (
    name TEXT PRIMARY KEY,
    updated_at TEXT NOT NULL,
    payload TEXT NOT NULL
);
INSERT INTO "baselines" VALUES('main','2026-12-25T20:40:00+00:00','{"suite": "<b>shop</b>", "cases": {"fixture/refund": {"text": "You have 30 days.", "cost_usd": 0.0}}}');
INSERT INTO "baselines" VALUES('emptied','2026-12-25T20:40:00+00:00','{"suite": "canary", "cases": {}}');
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    passed INTEGER NOT NULL,
    summary TEXT NOT NULL,
    payload TEXT NOT NULL
);
INSERT INTO "runs" VALUES(1,'2026-12-25T20:40:00+00:00','suite','<b>shop</b>',1,'1 passed, 0 failed','{"suite": "<b>shop</b>", "passed": true, "ok": 1, "failed": 0, "results": [{"provider": "fixture", "case": "refund", "passed": true, "error": "", "output": "You have 30 days.", "cost_usd": 0.0, "latency_ms": 0.26759599859360605, "assertions": [{"type": "contains", "passed": true, "message": ""}]}]}');
INSERT INTO "runs" VALUES(2,'2026-12-25T20:40:00+00:00','suite','<b>shop</b>',0,'0 passed, 1 failed','{"suite": "<b>shop</b>", "passed": false, "ok": 0, "failed": 1, "results": [{"provider": "fixture", "case": "refund", "passed": false, "error": "", "output": "Ask someone else, please.", "cost_usd": 0.0, "latency_ms": 0.04413399437908083, "assertions": [{"type": "contains", "passed": false, "message": "output does not contain ''30 days''"}]}]}');
INSERT INTO "runs" VALUES(3,'2026-12-25T20:40:00+00:00','suite','<b>shop</b>',0,'0 passed, 1 failed','{"suite": "<b>shop</b>", "passed": false, "ok": 0, "failed": 1, "results": [{"provider": "fixture", "case": "refund", "passed": false, "error": "fixture provider has no rule matching prompt: ''other''", "output": null, "cost_usd": null, "latency_ms": null, "assertions": []}]}');
INSERT INTO "runs" VALUES(4,'2026-12-25T20:40:00+00:00','suite','canary',1,'0 passed, 0 failed','{"suite": "canary", "passed": true, "ok": 0, "failed": 0, "results": []}');
INSERT INTO "runs" VALUES(5,'2026-12-25T20:40:00+00:00','baseline:main','<b>shop</b>',0,'1 drift(s)','{"drifts": [{"key": "fixture/refund", "kind": "output", "message": "output drifted: similarity 0.000 < 0.800"}]}');
INSERT INTO "runs" VALUES(6,'2026-12-25T20:40:00+00:00','trace','trace',1,'no violations','{"violations": [], "steps": 1}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',6);
COMMIT;
