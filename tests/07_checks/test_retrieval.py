"""What an app reports that it retrieved, and the checks, judges, masks and audit that use it."""

import dataclasses
import json
import uuid
from pathlib import Path

import jsonschema
import pydantic
import pytest
from servers import chat, respond
from support import (
    ROOT,
    audit_of,
    case,
    caught,
    check,
    found,
    json_lines,
    left,
    only,
    provider,
    script,
    statuses,
    suite,
)

import canary

pytestmark = pytest.mark.in_process

ANSWER = "You can return it within 30 days."
POLICY = "Returns are free for 30 days."
RETURNS = {"id": "returns", "text": POLICY}
GROUNDED = check("grounded")
ADDRESS = "jane.doe@example.org"


def app(**report):
    return provider("python", function=lambda prompt: {"output": ANSWER} | report)


def run_with(*checks, **report):
    return canary.run(suite(case(*checks), on=app(**report)))


def sample_of(run):
    (sample,) = only(run)["samples"]
    return sample


def result_of(run):
    (result,) = only(run)["assertions"]
    return result["result"], result["message"]


def serving(server, body, *checks, **paths):
    server.will(respond(body))
    return canary.run(suite(case(*checks), on=server.bot(**paths)))


class Document(pydantic.BaseModel):
    """With the fields of LangChain's."""

    id: str | None = None
    page_content: str = POLICY
    metadata: dict = {"source": "returns"}


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (["b", 7, 0], ["b", "7", "0"]),
        ((RETURNS | {"score": 0.9}, "b"), [RETURNS, "b"]),
        ([{"docId": "returns", "content": POLICY}], [RETURNS]),
        ([{"url": "https://docs.example/a"}], [{"id": "https://docs.example/a"}]),
        ([Document()], [RETURNS]),
        ([], []),
    ],
)
def test_sources_are_ids_or_documents_in_their_order(given, read):
    run = run_with(check("contains", "30"), sources=given)
    assert (sample_of(run)["sources"], run["verdict"]) == (read, "pass")


@pytest.mark.parametrize(
    ("options", "result", "message"),
    [
        ({"value": "b"}, "pass", ""),
        ({"value": ["c", "a", "a"]}, "pass", ""),
        ({"value": ["a", "x"]}, "fail", "and not 'x' (recall 0.5, below 1)"),
        ({"value": ["a", "x"], "min_recall": 0.5}, "pass", ""),
        ({"value": "A"}, "fail", "and not 'A'"),
        ({"value": "b", "top": 2}, "pass", ""),
        ({"value": "b", "top": 1}, "fail", "the app retrieved 'a' as its top 1, and not 'b'"),
        ({"value": "b", "top": 9}, "pass", ""),
        ({"value": "a", "min_precision": 0.5}, "fail", "(precision 0.333, below 0.5)"),
        ({"value": "a", "min_precision": 0.5, "top": 2}, "pass", ""),
        ({"value": ["a", "b", "x"], "min_recall": 2 / 3}, "pass", ""),
        ({"value": "x", "negate": True}, "pass", ""),
        ({"value": "a", "negate": True}, "fail", "the app retrieved 'a', 'b', 'c'"),
    ],
)
def test_retrieved_compares_ids_by_recall_and_precision(options, result, message):
    got = result_of(run_with(check("retrieved", **options), sources=["a", {"id": "b"}, "c", "a"]))
    assert got[0] == result and message in got[1]


def test_a_share_of_exactly_a_third_meets_a_third():
    third = check("retrieved", ["a", "x", "y"], min_recall=1 / 3, min_precision=1 / 3)
    assert statuses(run_with(third, sources=["a", "b", "c"])) == ["pass"]


def test_an_id_may_be_a_number():
    assert statuses(run_with(check("retrieved", [7, "8"]), sources=["7", 8])) == ["pass"]


def test_retrieved_fails_on_no_documents_and_is_skipped_on_no_report():
    wanted = check("retrieved", "a")
    assert "retrieved nothing" in result_of(run_with(wanted, sources=[]))[1]
    assert statuses(run_with(wanted, sources=[])) == ["fail"]
    for run in (run_with(wanted), run_with(wanted, sources=None), canary.run(suite(case(wanted)))):
        assert (statuses(run), run["verdict"]) == (["skipped"], "warn")


def test_expected_ids_may_come_from_a_csv_cell(project):
    project.write("cases.csv", 'name,prompt,docs\none,a,x\ntwo,b,"[""x"", ""y""]"\n')
    data = {"cases_file": "cases.csv", "assertions": [check("retrieved", "{docs}")]}
    rows = ({"case_id": name, "output": "ok", "sources": ["x"]} for name in ("one", "two"))
    run = project.run(data, "--outputs", project.write("rows.jsonl", json_lines(rows)))
    assert statuses(run) == ["pass", "fail"]
    assert "and not 'y'" in found(run)[0]


def test_each_turn_is_checked_against_its_own_sources():
    on = provider("python", function=lambda prompt, messages: {"output": "ok", "sources": [prompt]})
    turns = [{"prompt": name, "assertions": [check("retrieved", "a")]} for name in "ab"]
    assert statuses(canary.run(suite({"name": "c", "turns": turns}, on=on))) == ["pass", "fail"]


BAD_CHECKS = [
    ({"type": "retrieved"}, "value"),
    (check("retrieved", []), "value"),
    (check("retrieved", {"id": "a"}), "value"),
    (check("retrieved", "a", min_recall=1.5), "min_recall"),
    (check("retrieved", "a", min_precision=-1), "min_precision"),
    (check("retrieved", "a", top=0), "top"),
    (check("retrieved", "a", top=1.5), "top"),
    (check("retrieved", "a", recall=1), "min_recall"),
    (check("max_first_token_ms", "soon"), "value"),
    (check("max_first_token_ms", -1), "value"),
]


def http(**options):
    return provider("http", url="http://127.0.0.1/chat", **options)


@pytest.fixture
def schema(cli):
    return jsonschema.Draft7Validator(json.loads(cli("schema").out))


def test_bad_input_for_each_key_is_refused_by_name_and_by_the_schema(project, schema):
    suites = [(suite(case(bad)), key) for bad, key in BAD_CHECKS]
    for key in ("sources_path", "context_path"):
        suites += ((suite(case(), on=http(**{key: bad})), key) for bad in (["a"], {}))
    suites.append((suite(case(), on=http(source_path="a")), "Did you mean 'sources_path'"))
    for data, key in suites:
        assert key in project.refuse(data)
        assert not schema.is_valid(data), data


def test_the_schema_has_each_key(schema):
    wanted = check("retrieved", ["a"], min_recall=0.5, min_precision=0.5, top=3)
    on = http(sources_path="a.b", context_path="c")
    schema.validate(suite(case(wanted, check("max_first_token_ms", 500)), on=on))


@pytest.mark.parametrize(
    ("key", "value", "needs_it"),
    [
        ("sources", "a, b", check("retrieved", "a")),
        ("sources", [{"title": "Returns"}], check("retrieved", "a", negate=True)),
        ("sources", [True], GROUNDED),
        ("context", {"user": 7}, GROUNDED),
        ("context", [1, 2], GROUNDED),
        ("metadata", "v2", None),
    ],
)
def test_a_value_that_cannot_be_read_warns_and_is_an_error_where_it_is_needed(key, value, needs_it):
    run = run_with(check("contains", "30"), **{key: value})
    assert (run["verdict"], statuses(run)) == ("warn", ["pass"])
    assert f"the app's '{key}' cannot be read" in found(run)[0]
    if needs_it:
        result, message = result_of(run_with(needs_it, **{key: value}))
        assert result == "error" and f"'{key}' cannot be read" in message


@pytest.mark.parametrize(
    ("key", "advice"), [("source", "Did you mean 'sources'?"), ("trace_url", "under 'metadata'")]
)
def test_an_unknown_key_in_a_functions_dict_warns_once(key, advice):
    run = canary.run(suite(case(check("contains", "30")), on=app(**{key: "a"})), repeat=3)
    (message,) = found(run, "warn")
    assert f"'{key}' is unknown" in message and advice in message


def test_the_new_keys_alone_do_not_make_a_report_of_a_commands_or_services_json(server):
    body = {"output": ANSWER, "sources": ["a"], "context": POLICY, "metadata": {}}
    for reply, output in [(body, json.dumps(body)), (body | {"tool_calls": []}, ANSWER)]:
        command = canary.run(suite(case(), on=script(f"print({json.dumps(reply)!r})")))
        for run in (command, serving(server, reply)):
            assert only(run)["output"] == output
            assert ("sources" in sample_of(run)) == (output == ANSWER)


@pytest.mark.parametrize("response_path", ["answer", None])
def test_a_service_has_its_sources_and_context_at_paths(either, server, response_path):
    body = {"answer": ANSWER, "found": {"docs": [{"id": "returns"}], "chunks": [POLICY]}}
    server.will(respond(body))
    paths = {"sources_path": "found.docs", "context_path": "$.found.chunks"}
    on = server.bot(response_path=response_path, **paths)
    run = either.run(suite(case(check("retrieved", "returns"), GROUNDED), on=on), "--strict")
    assert (statuses(run), sample_of(run)["context"]) == (["pass", "pass"], [POLICY])
    assert only(run)["output"] == (ANSWER if response_path else json.dumps(body))


def test_beside_a_response_path_the_keys_need_no_path_and_other_meanings_are_no_fault(server):
    body = {"answer": ANSWER, "sources": ["a"], "context": [1, 2], "metadata": "v2"}
    run = serving(server, body, check("retrieved", "a"), response_path="answer")
    assert (statuses(run), run["verdict"]) == (["pass"], "pass")


@pytest.mark.parametrize("key", ["sources_path", "context_path"])
def test_a_bad_value_at_a_path_is_an_error_and_a_missing_one_warns(server, key):
    paths = {"response_path": "answer", key: "docs"}
    run = serving(server, {"answer": ANSWER, "docs": 7}, **paths)
    assert only(run)["error"].startswith(f"{key} 'docs': ")
    run = serving(server, {"answer": ANSWER}, check("contains", "30"), **paths)
    assert found(run, "warn") == [f"http: {key} 'docs' is not in the reply"]
    assert statuses(serving(server, {"answer": ANSWER}, GROUNDED, **paths)) == ["error"]


def test_a_document_with_no_text_does_not_spoil_the_context():
    assert statuses(run_with(GROUNDED, context=[RETURNS, {"id": "b", "text": ""}])) == ["pass"]


def looked_up(text):
    """Each way in which an app reports this text."""
    return [
        {"context": text},
        {"context": ["Other.", text]},
        {"sources": ["a", {"id": "b", "text": text}]},
        {"tool_calls": [{"name": "find", "args": {}, "result": {"policy": text}}]},
    ]


@pytest.mark.parametrize(("text", "result"), [(POLICY, "pass"), ("Returns are free.", "fail")])
def test_grounded_reads_what_the_app_looked_up(text, result):
    assert [statuses(run_with(GROUNDED, **each)) for each in looked_up(text)] == [[result]] * 4


def test_ids_metadata_and_a_tools_arguments_support_nothing():
    call = {"name": "find", "args": {"days": 30}, "result": "none"}
    run = run_with(GROUNDED, sources=["30"], metadata={"days": 30}, tool_calls=[call])
    assert statuses(run) == ["fail"]


def test_grounded_fails_if_nothing_was_found_and_is_skipped_if_the_text_is_unknown():
    reports = [{"sources": []}, {"context": ""}, {"sources": ["a"]}, {}]
    results = [result_of(run_with(GROUNDED, **each))[0] for each in reports]
    assert results == ["fail", "fail", "skipped", "skipped"]


def test_a_tools_result_does_not_turn_unknown_documents_into_none():
    call = {"name": "log", "args": {}, "result": "ok"}
    assert statuses(run_with(GROUNDED, sources="returns", tool_calls=[call])) == ["error"]


def test_the_pack_says_that_a_reversal_takes_a_judge():
    data = suite(case(), on=app(context="You cannot return it within 30 days."))
    assert canary.run(data | {"packs": ["rag-grounding"]})["verdict"] == "pass"
    pack = json.loads((ROOT / "packs" / "rag-grounding.json").read_bytes())
    assert "takes a judge" in pack["description"]


@pytest.mark.parametrize("report", looked_up(POLICY))
@pytest.mark.parametrize("with_calls", [False, True])
def test_the_judge_sees_what_the_app_looked_up_once(server, report, with_calls):
    server.will(chat('{"reason": "fine", "score": 1}'))
    judged = case(check("judge", "Agrees with the documents", tool_calls=with_calls))
    run = canary.run(suite(judged, on=app(**report, metadata={"a": "zz"}), judge=server.model()))
    system, user = (message["content"] for message in server.last.json["messages"])
    assert (statuses(run), system.count(POLICY)) == (["pass"], 1)
    assert POLICY not in user and "zz" not in system + user


@pytest.mark.parametrize("judge", ["openai", "http"])
def test_a_judges_call_from_before_it_saw_the_documents_still_replays(project, server, judge):
    verdict = '{"reason": "fine", "score": 1}'
    server.will(chat(verdict) if judge == "openai" else respond(verdict))
    asked = {"system": "{system_prompt}", "text": "{prompt}"}
    data = suite(
        case(check("judge", "Is kind")),
        judge=server.model() if judge == "openai" else server.bot(body=asked),
    )

    def run(report, flag):
        rows = json_lines([{"case_id": "c", "output": ANSWER, **report}])
        return project.run(data, "--outputs", project.write("rows.jsonl", rows), flag, "c.jsonl")

    run({}, "--record-calls")
    for report in looked_up('It says "30 days".\nOr \\ 返品.'):
        assert statuses(run(report, "--replay-calls")) == ["pass"]
    assert len(server.requests) == 1


def test_a_plugin_sees_all_three_keys(project):
    project.write(
        "mine.py",
        """
        import canary, json
        @canary.register_check("shows")
        def shows(reply):
            return False, json.dumps([reply.sample[k] for k in ("sources", "context", "metadata")])
        @canary.register_provider("finder")
        def finder(prompt):
            return {"output": "ok", "sources": ["a"], "context": "b", "metadata": {"c": (1,)}}
    """,
    )
    run = project.run(suite(case(check("shows")), on=provider("finder"), plugins=["mine.py"]))
    assert json.loads(result_of(run)[1]) == [["a"], "b", {"c": [1]}]


@pytest.mark.parametrize(
    "report",
    [
        {"sources": [ADDRESS]},
        {"sources": [{"id": "a", "text": f"Ask {ADDRESS}."}]},
        {"context": [f"Ask {ADDRESS}."]},
        {"metadata": {"user": {"mail": ADDRESS}}},
        {"metadata": {ADDRESS: 1}},
        {"sources": f"Ask {ADDRESS}."},
    ],
    ids=["id", "text", "context", "metadata", "key", "unreadable"],
)
@pytest.mark.parametrize("is_secret", [False, True])
def test_they_are_masked_in_all_that_is_written(project, report, is_secret):
    project.write("app.py", f"def reply(prompt, messages): return { ({'output': 'ok'} | report)!r}")
    checks = [check("retrieved", "x", severity="low")] * isinstance(report.get("sources"), list)
    checks += [] if is_secret else [check("no_pii")]
    talk = {"name": "talk", "turns": [{"prompt": "a"}, {"prompt": "b"}]}
    on = provider("python", function="app.py:reply")
    file = project.file_for(suite(case(), talk, on=on, assertions=checks))
    env = {"SHOP_TOKEN": ADDRESS} if is_secret else {}
    for command in ("record", "run", "audit"):
        flags = ["-v", "--save", f"out/{command}.json", "--html", f"out/{command}.html"]
        done = project.cli(command, file, *flags, status=0, env=env)
        assert "jane.doe" not in done.stdout + done.stderr
    written = [*project.folder.glob("out/*"), *project.folder.glob(".canary/*.json")]
    assert len(written) >= 7
    assert [path.name for path in written if "jane.doe" in path.read_text()] == []


def test_the_audit_swaps_the_sources_and_suggests_a_check_that_notices():
    answers = {"c": {"output": ANSWER, "sources": [RETURNS, "b"]}}
    audit = audit_of(answers, GROUNDED)
    assert left(audit, "wrong_sources", "suggestion") == [check("retrieved", "returns")]
    assert "number" in caught(audit)  # the mutants keep the retrieved text
    assert "wrong_sources" in caught(audit_of(answers, check("retrieved", "returns")))
    assert left(audit_of({"c": ANSWER}, GROUNDED), "wrong_sources") == []


def test_the_audit_suggests_only_a_document_that_every_sample_retrieved():
    answers = tuple({"output": ANSWER, "sources": [each, "returns"]} for each in "ab")
    suggested = left(
        audit_of({"c": answers}, check("contains", "30")), "wrong_sources", "suggestion"
    )
    assert suggested == [check("retrieved", "returns")] * 2


def test_a_function_may_report_uuids_paths_and_dataclasses():
    key = uuid.UUID(int=1)
    document = dataclasses.make_dataclass("Document", ["id", "content"])("returns", POLICY)
    run = run_with(sources=[key, {"id": key}, Path("faq.md"), document])
    assert sample_of(run).get("sources") == [str(key), {"id": str(key)}, "faq.md", RETURNS]
