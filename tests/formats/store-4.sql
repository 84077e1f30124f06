BEGIN TRANSACTION;
CREATE TABLE baseline_versions (
        name TEXT NOT NULL, version INTEGER NOT NULL, created_at TEXT NOT NULL, note TEXT NOT NULL,
        run_id INTEGER, cases INTEGER, thin_cases INTEGER, payload TEXT,
        PRIMARY KEY (name, version));
INSERT INTO "baseline_versions" VALUES('shop',1,'2026-12-30T07:54:53+00:00','recorded',1,2,0,'{
  "format": "canary-baseline/1",
  "suites": {
    "shop": {
      "file": "",
      "cases": [
        {
          "provider": "bot",
          "case": "refund",
          "prompt": "refund",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "You have 30 days.",
              "count": 5
            }
          ]
        },
        {
          "provider": "bot",
          "case": "返品",
          "prompt": "返品",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "返品できます。",
              "count": 5
            }
          ]
        }
      ]
    }
  }
}
');
INSERT INTO "baseline_versions" VALUES('shop',2,'2026-12-30T07:55:11+00:00','accepted',3,2,0,'{
  "format": "canary-baseline/1",
  "suites": {
    "shop": {
      "file": "",
      "cases": [
        {
          "provider": "bot",
          "case": "refund",
          "prompt": "refund",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "You have 3 days.",
              "count": 5
            }
          ]
        },
        {
          "provider": "bot",
          "case": "返品",
          "prompt": "返品",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "返品できます。",
              "count": 5
            }
          ]
        }
      ]
    }
  }
}
');
INSERT INTO "baseline_versions" VALUES('shop',3,'2026-12-30T07:55:11+00:00','deleted',NULL,NULL,NULL,NULL);
INSERT INTO "baseline_versions" VALUES('shop',4,'2026-12-30T07:55:11+00:00','restored version 1',1,2,0,'{
  "format": "canary-baseline/1",
  "suites": {
    "shop": {
      "file": "",
      "cases": [
        {
          "provider": "bot",
          "case": "refund",
          "prompt": "refund",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "You have 30 days.",
              "count": 5
            }
          ]
        },
        {
          "provider": "bot",
          "case": "返品",
          "prompt": "返品",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "返品できます。",
              "count": 5
            }
          ]
        }
      ]
    }
  }
}
');
INSERT INTO "baseline_versions" VALUES('release',1,'2026-12-30T07:55:11+00:00','uploaded',NULL,2,0,'{
  "format": "canary-baseline/1",
  "suites": {
    "shop": {
      "file": "",
      "cases": [
        {
          "provider": "bot",
          "case": "refund",
          "prompt": "refund",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "You have 30 days.",
              "count": 5
            }
          ]
        },
        {
          "provider": "bot",
          "case": "返品",
          "prompt": "返品",
          "checks": [
            "not_contains:8ae044b8"
          ],
          "samples": [
            {
              "output": "返品できます。",
              "count": 5
            }
          ]
        }
      ]
    }
  }
}
');
CREATE TABLE baselines (
        name TEXT PRIMARY KEY, updated_at TEXT NOT NULL, payload TEXT NOT NULL);
CREATE TABLE contracts (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, payload TEXT NOT NULL);
CREATE TABLE golden_cases (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, payload TEXT NOT NULL);
CREATE TABLE history (
        id INTEGER PRIMARY KEY, created_at TEXT NOT NULL, kind TEXT NOT NULL, baseline TEXT,
        name TEXT NOT NULL, passed INTEGER NOT NULL, verdict TEXT NOT NULL, summary TEXT NOT NULL,
        branch TEXT, "commit" TEXT, is_selection INTEGER NOT NULL,
        pass_rate REAL, mean_cost_usd REAL, median_latency_ms REAL);
INSERT INTO "history" VALUES(1,'2026-12-30T07:54:53+00:00','record','shop','shop',1,'pass','2 passed, 0 failed','main','93ab4fe84ed27c1925516898595627fe3fa905dd',0,1.0,NULL,2.462);
INSERT INTO "history" VALUES(2,'2026-12-30T07:55:00+00:00','baseline','shop','shop',1,'pass','no drift','tweak','93ab4fe84ed27c1925516898595627fe3fa905dd',0,1.0,NULL,7.089);
INSERT INTO "history" VALUES(3,'2026-12-30T07:55:10+00:00','baseline','shop','shop',0,'block','1 drift(s)','tweak','93ab4fe84ed27c1925516898595627fe3fa905dd',0,0.5,NULL,0.166);
INSERT INTO "history" VALUES(4,'2026-12-30T07:55:11+00:00','trace',NULL,'trace',0,'block','1 violation(s)',NULL,NULL,0,0.0,NULL,NULL);
CREATE TABLE outcomes (id INTEGER PRIMARY KEY, payload TEXT NOT NULL);
INSERT INTO "outcomes" VALUES(1,'{"bot/refund": [true, false], "bot/\u8fd4\u54c1": [true, false]}');
INSERT INTO "outcomes" VALUES(2,'{"bot/refund": [true, false], "bot/\u8fd4\u54c1": [true, false]}');
INSERT INTO "outcomes" VALUES(3,'{"bot/refund": [false, false], "bot/\u8fd4\u54c1": [true, false]}');
INSERT INTO "outcomes" VALUES(4,'{"trace/steps": [false, false]}');
CREATE TABLE prompts (
        name TEXT NOT NULL, version TEXT NOT NULL, created_at TEXT NOT NULL, template TEXT NOT NULL,
        PRIMARY KEY (name, version));
CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, created_at TEXT NOT NULL, kind TEXT NOT NULL,
        name TEXT NOT NULL, passed INTEGER NOT NULL, summary TEXT NOT NULL, payload TEXT NOT NULL);
INSERT INTO "runs" VALUES(1,'2026-12-30T07:54:53+00:00','record:shop','shop',1,'2 passed, 0 failed','{"format": "canary-run/1", "command": "record", "suite": "shop", "verdict": "pass", "passed": true, "ok": 2, "failed": 0, "strict": false, "spend": {"calls": 10, "unpriced_calls": 10, "usd": 0.0}, "warnings": [], "findings": [], "results": [{"provider": "bot", "case": "refund", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "refund", "error": "", "output": "You have 30 days.", "cost_usd": null, "latency_ms": 2.474, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 2.577, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 2.922, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 1.678, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.094, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 5.1, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}]}, {"provider": "bot", "case": "\u8fd4\u54c1", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "\u8fd4\u54c1", "error": "", "output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "cost_usd": null, "latency_ms": 5.077, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 2.348, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 18.103, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.142, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 4.689, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.104, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}]}], "notes": [], "origin": {"created_at": "2026-12-30T07:54:52.104+00:00", "branch": "main", "commit": "93ab4fe84ed27c1925516898595627fe3fa905dd", "record_command": ["python3", "canary.py", "record", "suite.json"]}}');
INSERT INTO "runs" VALUES(2,'2026-12-30T07:55:00+00:00','baseline:shop','shop',1,'no drift','{"format": "canary-run/1", "command": "check", "suite": "shop", "verdict": "pass", "passed": true, "ok": 2, "failed": 0, "strict": false, "spend": {"calls": 2, "unpriced_calls": 2, "usd": 0.0}, "warnings": [], "findings": [], "results": [{"provider": "bot", "case": "refund", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "refund", "error": "", "output": "You have 30 days.", "cost_usd": null, "latency_ms": 14.069, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "You have 30 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 14.069, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}]}, {"provider": "bot", "case": "\u8fd4\u54c1", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "\u8fd4\u54c1", "error": "", "output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "cost_usd": null, "latency_ms": 0.108, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.108, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}]}], "drifts": [], "notes": ["no drift from baseline ''shop'' (version 1), in 2 samples"], "shared_baseline": {"name": "shop", "version": 1}, "origin": {"created_at": "2026-12-30T07:55:00.214+00:00", "branch": "tweak", "commit": "93ab4fe84ed27c1925516898595627fe3fa905dd", "record_command": ["python3", "canary.py", "record", "suite.json"], "baseline_flags": []}}');
INSERT INTO "runs" VALUES(3,'2026-12-30T07:55:10+00:00','baseline:shop','shop',0,'1 drift(s)','{"format": "canary-run/1", "command": "check", "suite": "shop", "verdict": "block", "passed": false, "ok": 1, "failed": 1, "strict": false, "spend": {"calls": 6, "unpriced_calls": 6, "usd": 0.0}, "warnings": [], "findings": [{"key": "bot/refund", "kind": "number", "verdict": "block", "message": "30 became 3", "old": "You have 30 days.", "new": "You have 3 days.", "diff": "You have [-30-]{+3+} days."}], "results": [{"provider": "bot", "case": "refund", "verdict": "block", "passed": false, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "refund", "error": "", "output": "You have 3 days.", "cost_usd": null, "latency_ms": 14.406, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "You have 3 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.16, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 3 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 60.843, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 3 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.173, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 3 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.097, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}, {"output": "You have 3 days.", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 10.758, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}], "location": "suite.json:3"}, {"provider": "bot", "case": "\u8fd4\u54c1", "verdict": "pass", "passed": true, "pass_rate": 1.0, "min_pass_rate": 1.0, "prompt": "\u8fd4\u54c1", "error": "", "output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "cost_usd": null, "latency_ms": 0.143, "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}], "samples": [{"output": "\u8fd4\u54c1\u3067\u304d\u307e\u3059\u3002", "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": 0.143, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "not_contains", "id": "not_contains:8ae044b8", "severity": "high", "result": "pass", "passed": true, "message": "", "evidence": {"missing": ["oops"]}}]}]}], "drifts": [{"key": "bot/refund", "kind": "number", "verdict": "block", "message": "30 became 3", "old": "You have 30 days.", "new": "You have 3 days.", "diff": "You have [-30-]{+3+} days."}], "notes": ["compared with baseline ''shop'' (version 1), in 6 samples"], "shared_baseline": {"name": "shop", "version": 1}, "origin": {"created_at": "2026-12-30T07:55:08.383+00:00", "branch": "tweak", "commit": "93ab4fe84ed27c1925516898595627fe3fa905dd", "record_command": ["python3", "canary.py", "record", "suite.json"], "baseline_flags": []}}');
INSERT INTO "runs" VALUES(4,'2026-12-30T07:55:11+00:00','trace','trace',0,'1 violation(s)','{"format": "canary-run/1", "command": "trace", "suite": "trace", "verdict": "block", "passed": false, "ok": 0, "failed": 1, "strict": false, "spend": {"calls": 0, "unpriced_calls": 0, "usd": 0.0}, "warnings": [], "findings": [{"key": "trace/steps", "kind": "fail", "verdict": "block", "message": "forbidden_tools: step 1: forbidden tool ''delete'' was called"}], "results": [{"provider": "trace", "case": "steps", "verdict": "block", "passed": false, "pass_rate": 0.0, "min_pass_rate": 1.0, "prompt": "", "error": "", "output": null, "cost_usd": null, "latency_ms": null, "assertions": [{"type": "forbidden_tools", "id": "forbidden_tools:", "severity": "high", "result": "fail", "passed": false, "message": "step 1: forbidden tool ''delete'' was called", "evidence": {"violations": [{"rule": "forbidden_tools", "message": "forbidden tool ''delete'' was called", "step": 1}], "count": 1}}], "samples": [{"output": null, "steps": [], "input_tokens": null, "output_tokens": null, "cost_usd": null, "latency_ms": null, "model": null, "finish_reason": null, "error": "", "assertions": [{"type": "forbidden_tools", "id": "forbidden_tools:", "severity": "high", "result": "fail", "passed": false, "message": "step 1: forbidden tool ''delete'' was called", "evidence": {"violations": [{"rule": "forbidden_tools", "message": "forbidden tool ''delete'' was called", "step": 1}], "count": 1}}], "trace": {"steps": 1, "tool_calls": 1, "excerpt": [{"step": 1, "text": "delete()"}]}}]}], "steps": 1, "violations": [{"rule": "forbidden_tools", "message": "forbidden tool ''delete'' was called", "step": 1, "trace": "steps"}], "policy": {"forbidden_tools": ["delete"]}}');
CREATE TABLE sessions (signature TEXT PRIMARY KEY, expires_at TEXT NOT NULL);
INSERT INTO "sessions" VALUES('2403b614da4ba6e2be054845bbbe03f41a9b2e7880f541d94a02979169debb83','2027-01-29T07:55:11+00:00');
CREATE TABLE uploads (id INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE);
INSERT INTO "uploads" VALUES(1,'112d1c2cd92c0e0db9a3eba42d14c674f928e46f4cad25eb336df96cf84ad493');
INSERT INTO "uploads" VALUES(2,'bedf47b852b1d6129dd2429d412d245fc2eb5a035ff2b7586af7eb3c3f3f0a04');
INSERT INTO "uploads" VALUES(3,'cc6a1edb1a212645b484b528a2f68d36c01c0a19a334c72f24ba1365d20cb83d');
CREATE INDEX history_by_time ON history (created_at);
CREATE INDEX history_by_kind ON history (kind);
CREATE INDEX history_by_baseline ON history (baseline);
CREATE INDEX history_by_name ON history (name);
CREATE INDEX history_by_verdict ON history (verdict);
CREATE INDEX history_by_branch ON history (branch);
CREATE INDEX history_by_name_and_branch ON history (name, branch);
CREATE INDEX history_by_commit ON history ("commit");
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',4);
COMMIT;
PRAGMA user_version = 4;
