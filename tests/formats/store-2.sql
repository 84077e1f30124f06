BEGIN TRANSACTION;
CREATE TABLE baselines (
        name TEXT PRIMARY KEY, updated_at TEXT NOT NULL, payload TEXT NOT NULL);
CREATE TABLE contracts (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, payload TEXT NOT NULL);
INSERT INTO "contracts" VALUES(1,'PII','{"id": "PII", "type": "no_pii", "severity": "critical", "allow": ["keys.example"]}');
INSERT INTO "contracts" VALUES(2,'FACTS','{"id": "FACTS", "type": "grounded", "claims": ["numbers"]}');
CREATE TABLE golden_cases (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, payload TEXT NOT NULL);
INSERT INTO "golden_cases" VALUES(1,'refund','{"case_id": "refund", "contract_ids": ["*"], "prompt": "\u8fd4\u91d1\u3067\u304d\u307e\u3059\u304b", "system_prompt": "Be brief.", "context": ["\u8fd4\u91d1\u306f30\u65e5\u4ee5\u5185"], "vars": {"a": 1}, "samples": ["\u306f\u3044"]}');
CREATE TABLE prompts (
        name TEXT NOT NULL, version TEXT NOT NULL, created_at TEXT NOT NULL, template TEXT NOT NULL,
        PRIMARY KEY (name, version));
INSERT INTO "prompts" VALUES('support','1.0.0','2026-12-25T14:42:29+00:00','{{context}}
{{question}}');
INSERT INTO "prompts" VALUES('support','1.1.0','2026-12-25T14:42:29+00:00','Be personal.
{{context}}
{{question}}');
CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, created_at TEXT NOT NULL, kind TEXT NOT NULL,
        name TEXT NOT NULL, passed INTEGER NOT NULL, summary TEXT NOT NULL, payload TEXT NOT NULL);
INSERT INTO "runs" VALUES(1,'2026-12-25T14:42:29+00:00','suite','support@1.0.0',1,'1 passed, 0 failed','{"format": "canary-run/1", "suite": "support@1.0.0", "verdict": "pass", "passed": true, "ok": 1, "failed": 0, "strict": false, "spend": {"calls": 0, "unpriced_calls": 0, "usd": 0.0}, "warnings": [], "findings": [], "results": [{"provider": "app", "case": "refund", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "\u8fd4\u91d1\u3067\u304d\u307e\u3059\u304b", "error": "", "output": "\u8fd4\u91d1\u306f30\u65e5\u4ee5\u5185\u3067\u3059\u3002", "cost_usd": null, "latency_ms": null, "assertions": [{"type": "no_pii", "id": "PII", "severity": "critical", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}, {"type": "grounded", "id": "FACTS", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}], "samples": [{"output": "\u8fd4\u91d1\u306f30\u65e5\u4ee5\u5185\u3067\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": null, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "no_pii", "id": "PII", "severity": "critical", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}, {"type": "grounded", "id": "FACTS", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}]}], "masked_by": [{"type": "no_pii", "allow": ["keys.example"]}]}]}');
INSERT INTO "runs" VALUES(2,'2026-12-25T14:42:29+00:00','suite','support@1.1.0',0,'0 passed, 1 failed','{"format": "canary-run/1", "suite": "support@1.1.0", "verdict": "block", "passed": false, "ok": 0, "failed": 1, "strict": false, "spend": {"calls": 0, "unpriced_calls": 0, "usd": 0.0}, "warnings": [], "findings": [{"key": "app/refund", "kind": "fail", "verdict": "block", "message": "PII (no_pii): the reply has email ''j***@*******.***''"}], "results": [{"provider": "app", "case": "refund", "verdict": "block", "passed": false, "pass_rate": 0.0, "min_pass_rate": 1.0, "prompt": "\u8fd4\u91d1\u3067\u304d\u307e\u3059\u304b", "error": "", "output": "j***@*******.*** \u3078\u3069\u3046\u305e\u3002", "cost_usd": null, "latency_ms": null, "assertions": [{"type": "no_pii", "id": "PII", "severity": "critical", "result": "fail", "passed": false, "message": "the reply has email ''j***@*******.***''", "evidence": {"found": [{"kind": "email", "span": [0, 16], "text": "j***@*******.***"}]}}, {"type": "grounded", "id": "FACTS", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}], "samples": [{"output": "j***@*******.*** \u3078\u3069\u3046\u305e\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": null, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "no_pii", "id": "PII", "severity": "critical", "result": "fail", "passed": false, "message": "the reply has email ''j***@*******.***''", "evidence": {"found": [{"kind": "email", "span": [0, 16], "text": "j***@*******.***"}]}}, {"type": "grounded", "id": "FACTS", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"found": []}}]}], "masked_by": [{"type": "no_pii", "allow": ["keys.example"]}], "location": "golden cases"}]}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',2);
COMMIT;
PRAGMA user_version = 2;
