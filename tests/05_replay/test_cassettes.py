"""Recording and replaying the calls of model providers, judges and embedders."""

import copy
import json
import random
import shutil

import pytest
from model import after, model
from servers import chat, computed, failure, respond
from support import ROOT, case, check, fake, found, only, outputs, provider, statuses, suite

import canary

ANY_TEXT = check("not_contains", "oops")


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "calls.jsonl"


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def asking(on, *prompts, **keys):
    return suite(*(case(ANY_TEXT, name=each, prompt=each) for each in prompts), on=on, **keys)


def answers(run):
    return {each["case"]: [s["output"] for s in each["samples"]] for each in run["results"]}


@pytest.mark.parametrize(
    ("name", "options"),
    [("openai", {}), ("openai", {"api": "responses"}), ("anthropic", {}), ("google", {})],
)
def test_a_model_replays_with_no_key_and_no_server(server, tape, name, options):
    server.will(model)
    live = canary.run(asking(server.model(name, **options), "hi"), record_calls=tape)
    replayed = canary.run(asking(provider(name, "gpt-6-luna", **options), "hi"), replay_calls=tape)
    assert len(server.requests) == 1
    assert only(replayed)["samples"] == [only(live)["samples"][0] | {"recorded": True}]
    paid = live["spend"]["usd"]
    assert paid == 0.00015
    assert replayed["spend"] | {"calls": 0} == {
        **{"calls": 0, "unpriced_calls": 0, "usd": 0},
        **{"replayed_calls": 1, "recorded_usd": paid},
    }


def test_the_bare_file_records_a_baseline_and_checks_it_offline(bare, server):
    server.will(model)
    data = asking(server.model(), "hi")
    assert (
        "recorded 5 model calls in c.jsonl" in bare.record(data, "--record-calls", "c.jsonl").stdout
    )
    run = bare.check(data, "--replay-calls", "c.jsonl", "--strict", "--repeat", 5)
    assert (run["verdict"], len(server.requests)) == ("pass", 5)


@pytest.mark.in_process
def test_the_further_samples_of_a_check_are_further_repeats(project, server):
    server.will(chat("It takes 30 days."))
    data = asking(server.model(), "hi")
    project.record(data)
    server.will(*(chat(f"It takes 3 days{end}") for end in ".!?;,"))
    live = project.check(data, "--record-calls", "c.jsonl")
    replayed = project.check(data, "--replay-calls", "c.jsonl")
    assert len(set(answers(live)["hi"])) == 5
    assert (answers(replayed), replayed["drifts"]) == (answers(live), live["drifts"])


def test_200_cases_on_32_workers_lose_none_and_replay_in_any_order(server, tape):
    server.will(model)
    cases = [case(ANY_TEXT, name=f"c{n}", prompt=f"question {n % 50}") for n in range(200)]
    live = canary.run(suite(*cases, on=server.model()), max_workers=32, record_calls=tape)
    assert len(lines_of(tape)) == len(set(outputs(live))) == 200
    for workers in (1, 32):
        random.Random(workers).shuffle(cases)
        data = suite(*cases, on=server.model())
        assert answers(canary.run(data, max_workers=workers, replay_calls=tape)) == answers(live)
    assert len(server.requests) == 200


def test_the_file_does_not_depend_on_the_order_of_the_calls(server, tape, tmp_path):
    server.will(model)
    data = asking(server.model(), *"hgfedcba", repeat=2)
    canary.run(data, max_workers=8, record_calls=tape)
    recorded = tape.read_bytes()
    assert [(each["case"], each.get("repeat")) for each in lines_of(tape)][:3] == [
        *[("a", None), ("a", 2), ("b", None)]
    ]
    data["cases"].reverse()
    canary.run(data, max_workers=3, replay_calls=tape, record_calls=tape)
    canary.run(data, replay_calls=tape, record_calls=tmp_path / "copy.jsonl")
    assert tape.read_bytes() == (tmp_path / "copy.jsonl").read_bytes() == recorded


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (
            {"system_prompt": "Be a rude clerk."},
            "messages[0].content: Be a [-kind-]{+rude+} clerk.",
        ),
        ({"system_prompt": "Be a kind clerk.\n"}, r'clerk.{+\n+}"'),
        ({"temperature": 0.5}, "temperature: [-1-]{+0.5+}"),
        ({"seed": 3}, "seed: {+3+}"),
        ({"api": "responses"}, "the endpoint: POST [-chat/completions-]{+responses+}"),
    ],
)
def test_a_miss_shows_the_difference_and_never_goes_live(server, tape, change, shown):
    options = {"system_prompt": "Be a kind clerk.", "temperature": 1.0}
    canary.run(asking(server.model(**options), "a", "b"), record_calls=tape)
    run = canary.run(asking(server.model(**options | change), "b"), replay_calls=tape)
    assert (run["verdict"], len(server.requests)) == ("block", 2)
    assert shown in only(run)["error"] and "[-a-]" not in only(run)["error"]


def test_a_new_case_is_shown_the_nearest_of_all(server, tape):
    prompts = ["Where is my order of shoes?", "返金は三十日以内ですか", "Can I pay by card?"]
    canary.run(asking(server.model(), *prompts), record_calls=tape)
    run = canary.run(asking(server.model(), "返金は十四日以内ですか"), replay_calls=tape)
    assert "differs in messages[0].content: 返金は[-三-]十{+四+}日以内ですか" in only(run)["error"]


def test_a_repeat_that_was_not_recorded_is_a_miss(server, tape):
    canary.run(asking(server.model(), "a"), record_calls=tape)
    run = canary.run(asking(server.model(), "a"), repeat=2, replay_calls=tape)
    assert "it was not recorded for repeat 2 (in 1 of 2 samples)" in found(run)[0]


def test_a_renamed_case_replays_but_a_rival_provider_does_not(server, tape):
    first, second = (server.model() | {"label": label} for label in ("staging", "production"))
    canary.run(asking(first, "a"), record_calls=tape)
    renamed = suite(case(ANY_TEXT, name="new", prompt="a"), providers=[first, second])
    errors = [each["error"] for each in canary.run(renamed, replay_calls=tape)["results"]]
    assert errors[0] == "" and errors[1].endswith("it was recorded for staging only")


def test_with_both_flags_only_misses_are_paid_for(server, tape):
    server.will(model)
    both = {"record_calls": tape, "replay_calls": tape}
    first = canary.run(asking(server.model(), "a"), **both)
    second = canary.run(asking(server.model(), "a", "b"), **both)
    assert (outputs(second)[0], len(server.requests)) == (outputs(first)[0], 2)
    assert second["spend"]["usd"] == second["spend"]["recorded_usd"] == 0.00015
    assert outputs(canary.run(asking(server.model(), "a", "b"), replay_calls=tape)) == outputs(
        second
    )


def test_recording_again_replaces_what_it_drew_and_keeps_the_rest(server, tape):
    canary.run(asking(server.model(), "a", "b", "c"), record_calls=tape)
    server.will(chat(), failure(400))
    changed = asking(server.model(seed=1), "a", "b", "c")
    canary.run(changed, k=["a", "b"], record_calls=tape, max_workers=1)
    kept = [(each["case"], each["request"].get("seed")) for each in lines_of(tape)]
    assert kept == [("a", 1), ("b", None), ("c", None)]


@pytest.mark.parametrize(
    "fault",
    [
        failure(500),
        respond({"error": {"message": "busy"}}),
        respond("<h1>Sign in</h1>", content_type="text/html"),
        respond({"choices": []}),
        chat(finish="error"),
    ],
)
def test_errors_are_not_stored(server, tape, fault):
    server.will(fault, chat("fine"))
    data, both = asking(server.model(retries=0), "a"), {"record_calls": tape, "replay_calls": tape}
    assert not canary.run(data, **both)["passed"] and tape.read_text() == ""
    assert outputs(canary.run(data, **both)) == ["fine"]


def test_a_retry_and_a_refused_max_tokens_leave_one_call_that_replays(server, tape):
    busy = failure(429, headers={"retry_after_ms": 1})
    server.will(busy, failure(400, "Use max_completion_tokens"), chat("fine"))
    data = asking(server.model(max_tokens=9), "a", "b")
    canary.run(data, record_calls=tape)
    assert len(lines_of(tape)) == 2
    assert outputs(canary.run(data, k="b", replay_calls=tape)) == ["fine"]


def test_recorded_latency_and_cost_still_gate_and_are_labelled(server, tape):
    server.will(after(0.2, chat()))
    limits = check("max_latency_ms", 150), check("max_cost_usd", 0.0001)
    canary.run(suite(case(*limits), on=server.model()), record_calls=tape)
    free = {"gpt-6-luna": {"input": 0, "output": 0}}
    run = canary.run(suite(case(*limits), on=server.model(), prices=free), replay_calls=tape)
    report = canary.render(run, "console")
    assert statuses(run) == ["fail", "fail"]
    assert "the recorded latency in ms is" in report and "(recorded cost $0.0006)" in report
    assert "$0.0006, as recorded" in canary.render(run, "html")


def test_a_replay_spends_no_budget(server, tape):
    canary.run(asking(server.model(), "a", "b"), record_calls=tape)
    assert canary.run(asking(server.model(), "a", "b"), replay_calls=tape, budget=0)["passed"]


def test_no_credential_is_stored_and_a_replay_needs_no_variable(server, tape, monkeypatch):
    variables = {"OPENAI_API_KEY": fake(20), "TEAM": fake(21), "QUERY": fake(22), "URL": server.url}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server.will(computed(lambda request: chat(f"You sent {request.headers} to {request.path}")))
    options = {"base_url": "${URL}/v1?key=${QUERY}", "headers": {"x-team": "${TEAM}"}}
    data = asking(provider("openai", **options), "a")
    canary.run(data, record_calls=tape)
    assert "You sent" in tape.read_text()
    assert not any(fake(length) in tape.read_text() for length in (20, 21, 22))
    for name in variables:
        monkeypatch.delenv(name)
    (warning,) = found(canary.run(data, replay_calls=tape))
    assert "the model said a secret that is not stored" in warning
    with pytest.raises(canary.SpecError, match="URL is not set"):
        canary.run(data, replay_calls=tape, record_calls=tape)


@pytest.mark.parametrize("kind", ["model", "service"])
def test_a_judge_is_replayed_and_the_app_is_not(server, tape, kind):
    body = {"text": "{prompt}", "id": "{session_id}"}
    service = server.bot(body=body, response_path="choices.0.message.content")
    server.will(chat("unreadable"), chat('{"score": 0.9, "reason": "kind"}'))
    data = suite(
        case(check("judge", "is kind")), judge=service if kind == "service" else server.model()
    )
    assert canary.run(data, record_calls=tape)["passed"]
    assert [(each["role"], each.get("occurrence")) for each in lines_of(tape)] == [
        *[("judge", None), ("judge", 2)]
    ]
    assert canary.run(data, replay_calls=tape)["passed"]
    changed = canary.run(data, outputs=[{"case_id": "c", "output": "go away"}], replay_calls=tape)
    assert statuses(changed) == ["error"] and "go away+} </text> End" in found(changed)[0]
    assert len(server.requests) == 2


def test_a_service_under_test_is_called_live_and_the_run_says_so(server, tape):
    server.will(respond("before"), respond("after"))
    canary.run(asking(server.bot(), "a"), record_calls=tape)
    run = canary.run(asking(server.bot(), "a"), replay_calls=tape)
    assert (outputs(run), tape.read_text()) == (["after"], "")
    assert "http is a service, so it was called live" in run["call_notes"][-1]


def vectors(request):
    rows = [{"embedding": [1, len(text) % 7, text.count("e")]} for text in request.json["input"]]
    return respond({"data": rows, "usage": {"prompt_tokens": 10}})


def test_an_embedder_replays_whichever_case_asks_first(server, tape):
    server.will(computed(vectors))
    cases = [case(check("similarity", "the reference"), name=n, prompt=n) for n in ("one", "three")]
    data = suite(*cases, embedder=server.model(model="text-embedding-3-small"))
    live = canary.run(data, record_calls=tape)
    replayed = canary.run(data, k="three", replay_calls=tape)
    assert only(replayed)["assertions"] == live["results"][1]["assertions"]
    assert len(server.requests) == len(lines_of(tape)) == 3


@pytest.mark.in_process
def test_record_stores_the_vectors_that_check_will_need(project, server):
    server.will(computed(lambda request: vectors(request) if "embed" in request.path else model))
    data = asking(server.model(), "a", "b", embedder=server.model(model="text-embedding-3-small"))
    project.record(data, "--record-calls", "c.jsonl")
    paid = len(server.requests)
    run = project.check(data, "--replay-calls", "c.jsonl")
    assert (run["verdict"], len(server.requests)) == ("pass", paid)


@pytest.mark.parametrize("kept_bytes", [1, 40, -9, -2])
def test_a_torn_last_line_loses_only_itself(server, tape, kept_bytes):
    server.will(chat("返品"))
    data = asking(server.model(), "a", "b")
    canary.run(data, record_calls=tape)
    first, last = tape.read_bytes().splitlines(keepends=True)
    tape.write_bytes(first + last[:kept_bytes])
    run = canary.run(data, replay_calls=tape)
    assert [each["passed"] for each in run["results"]] == [True, False]
    assert run["call_notes"][0].endswith(
        "calls.jsonl:2: the last line was cut short, and is left out"
    )
    canary.run(data, replay_calls=tape, record_calls=tape)
    assert (len(lines_of(tape)), len(server.requests)) == (2, 3)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", " \r\n\r\n"),
        lambda text: text.rstrip(),
        lambda text: (text * 2).replace("\n", "\r"),
        lambda text: text + text,
    ],
)
def test_a_cassette_as_an_editor_or_git_leaves_it(server, tape, saved):
    canary.run(asking(server.model(), "a\u2028b"), record_calls=tape)
    tape.write_bytes(saved(tape.read_text(encoding="utf-8")).encode())
    canary.run(asking(server.model(), "a\u2028b", "c"), replay_calls=tape, record_calls=tape)
    assert (len(lines_of(tape)), len(server.requests)) == (2, 2)


LINE = {"format": "canary-cassette/1", "endpoint": "POST x", "response": {}}


@pytest.mark.parametrize("flag", ["record_calls", "replay_calls"])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("my notes", "calls.jsonl:1: not valid JSON"),
        ('{"case_id": "c", "output": "x"}\n', "calls.jsonl:1: not a line of a cassette"),
        (f"<<<<<<< HEAD\n{json.dumps(LINE)}\n", "calls.jsonl:1: holds merge conflict markers"),
        (f"{json.dumps(LINE)}\n{{typo}}\n", "calls.jsonl:2: not valid JSON"),
        (json.dumps(LINE | {"format": "canary-cassette/2"}), "this version reads"),
        (json.dumps(LINE | {"latency_ms": -1}), "latency_ms: expected a number of 0 or more"),
    ],
)
def test_any_other_file_is_refused_and_left_as_it_is(server, tape, flag, content, problem):
    tape.write_text(content)
    with pytest.raises(canary.SpecError, match=problem):
        canary.run(asking(server.model(), "a"), **{flag: tape})
    assert (tape.read_text(), server.requests) == (content, [])


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--replay-calls", "none.jsonl"], "none.jsonl: cannot be read"),
        (["--record-calls", "suite.json"], "reads or writes that file already"),
        (["--replay-calls", "c.jsonl", "--save", "c.jsonl"], "reads or writes that file already"),
        (["--record-calls", "."], "it is a folder"),
    ],
)
def test_a_bad_path_is_found_before_any_call(bare, server, flags, problem):
    assert problem in bare.refuse(asking(server.model(), "a"), *flags)
    assert server.requests == []


def test_the_frozen_cassette_replays_validates_and_is_kept_whole(project, tape):
    frozen = ROOT / "tests" / "formats" / "cassette-1.jsonl"
    shutil.copy(frozen, tape)
    checks = check("judge", "is kind"), check("similarity", "shipped", threshold=0.1)
    others = {"judge": provider("anthropic"), "embedder": provider("openai")}
    data = suite(case(*checks), on=provider("openai"), repeat=2, **others)
    assert answers(canary.run(data, replay_calls=tape)) == {"c": ["It has shipped.", "発送済み"]}
    assert "OK, a cassette of 9 calls" in project.cli("validate", tape, status=0).stdout
    canary.run(suite(case(ANY_TEXT)), record_calls=tape)
    assert tape.read_bytes() == frozen.read_bytes()


def anvil_entry(prompt, content, vendor="openai", calls=(), **request):
    blank = {"metadata": {}, "name": None, "tool_call_id": None, "tool_calls": []}
    said = {"system": "Be brief.", "user": prompt}
    messages = [blank | {"role": role, "content": text} for role, text in said.items()]
    defaults = {"max_tokens": None, "seed": None, "temperature": 0.0, "tools": []}
    response = {"content": content, "cost_usd": "0.012500", "latency_ms": 312, "raw": {}}
    response |= {"finish_reason": "tool_calls" if calls else "stop", "tool_calls": list(calls)}
    response |= {"model": "m", "provider": vendor, "usage": {"input_tokens": 8, "output_tokens": 9}}
    asked = defaults | {"messages": messages, "model": "m"} | request
    return {"key": "sha256:", "step_id": "s1", "request": asked, "response": response}


@pytest.fixture
def recording(tmp_path):
    def write(*entries, version="1"):
        data = {"entries": entries, "recording_version": version, "run_id": "", "seed": None}
        (tmp_path / "anvil.json").write_text(json.dumps(data, indent=2, sort_keys=True))
        return tmp_path / "anvil.json"

    return write


@pytest.mark.parametrize("vendor", ["openai", "anthropic", "google"])
def test_an_agentanvil_recording_replays_with_its_tools_and_cost(recording, vendor):
    tools = [{"name": "refund", "description": "d", "parameters": {"type": "object"}}]
    calls = [{"id": "c1", "name": "refund", "arguments": {"order": 7}}]
    file = recording(anvil_entry("返品", None, vendor, calls, tools=tools))
    data = asking(provider(vendor, "m", tools=tools), "返品", system_prompt="Be brief.")
    (sample,) = only(canary.run(data, replay_calls=file))["samples"]
    assert sample["steps"] == [{"type": "tool_call", "tool": "refund", "args": {"order": 7}}]
    assert (sample["cost_usd"], sample["latency_ms"], sample["output_tokens"]) == (0.0125, 312, 9)
    changed = copy.deepcopy(data)
    changed["providers"][0]["options"]["temperature"] = 1
    assert "temperature: [-0-]{+1+}" in only(canary.run(changed, replay_calls=file))["error"]


def test_agentanvils_step_id_answers_no_other_request_and_equal_ones_keep_their_order(recording):
    said = [("refund", "30 days"), ("cancel", "Any time"), ("refund", "A month")]
    file = recording(*(anvil_entry(*each) for each in said))
    data = asking(provider("openai", "m"), "cancel", "refund", "track", system_prompt="Be brief.")
    run = canary.run(data, repeat=2, replay_calls=file)
    assert list(answers(run).values()) == [["Any time", None], ["30 days", "A month"], [None, None]]
    assert "{+track+}" in run["results"][2]["error"]


def test_an_agentanvil_recording_is_converted_but_never_written_to(recording, server, tape):
    file = recording(anvil_entry("hi", "Hello"))
    data = asking(server.model(model="m"), "hi")
    data["system_prompt"] = "Be brief."
    with pytest.raises(canary.SpecError, match="Record to another file"):
        canary.run(data, replay_calls=file, record_calls=file)
    canary.run(data, replay_calls=file, record_calls=tape)
    assert outputs(canary.run(data, replay_calls=tape)) == ["Hello"]


@pytest.mark.parametrize(
    ("entries", "version", "problem"),
    [([], "2", "recording_version is '2'"), ([{"request": {}}], "1", r"entries\[0\]: damaged")],
)
def test_an_unknown_or_damaged_agentanvil_recording_is_refused(
    recording, entries, version, problem
):
    with pytest.raises(canary.SpecError, match=problem):
        canary.run(suite(case()), replay_calls=recording(*entries, version=version))
