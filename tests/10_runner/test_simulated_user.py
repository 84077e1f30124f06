"""A case's `user`, whom the suite's `simulator` plays."""

import io
import itertools
import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from xml.etree import ElementTree

import pytest
from servers import chat, computed, failure
from support import (
    ROOT,
    call,
    case,
    check,
    drawn,
    fake,
    found,
    json_lines,
    only,
    provider,
    script,
    suite,
)

import canary

FORMATS = ROOT / "tests" / "formats"
GOAL, OPENING, REFUNDED = "Get a refund", "I want my money back.", "Your order is refunded."
FACTS = {"order": "1001", "PIN": "4821"}
IS_REFUNDED, NEVER_SORRY = check("contains", "is refunded"), check("not_contains", "sorry")
REFUND = call("refund", {"order": "1001"})
FAILED = "the simulator failed, not the app"


def function(target, **keys):
    return provider("python", function=target) | keys


def agent(asks=FACTS, then=REFUNDED, calls=(REFUND,), seed=0):
    """An app that asks its questions in a random order, and then acts."""
    generator = random.Random(seed)

    def reply(prompt, messages):
        said = [each["content"] for each in messages]
        if left := [text for name in asks if (text := f"Your {name}?") not in said]:
            return {"output": generator.choice(left), "tool_calls": []}
        return {"output": then() if callable(then) else then, "tool_calls": list(calls)}

    return function(reply, label="agent")


def customer(vars):
    """Answers each question from its facts, and is done at a reply that asks nothing."""
    reply = json.loads(vars["conversation"].splitlines()[-1])["content"]
    facts = dict(line.split(": ") for line in vars["facts"].splitlines())
    return facts.get(reply[5:-1], "No idea.") if reply.endswith("?") else "DONE"


def replying(*replies):
    """An app that gives these replies in the turns of each conversation."""
    return function(lambda prompt, messages: replies[len(messages) // 2], label="agent")


def saying(*messages):
    """A simulator that answers the app's replies with these messages."""
    return function(lambda vars: messages[vars["conversation"].count("\n") // 2])


def talk(*checks, user=(), **keys):
    user = {"goal": GOAL, "facts": FACTS} | dict(user)
    return case(*checks, **{"prompt": OPENING} | keys, user=user)


def simulated(app, *cases, **keys):
    keys = {"simulator": function(customer)} | keys
    return suite(*cases or [talk(IS_REFUNDED)], on=app, **keys)


def sample_of(run):
    (sample,) = only(run)["samples"]
    return sample


def prompts(sample):
    return [turn["prompt"] for turn in sample["turns"]]


def results(run):
    return [(each["turn"], each["type"], each["result"]) for each in sample_of(run)["assertions"]]


def played(request):
    """One model as both sides: as the app it asks for the PIN, and as the user it gives it."""
    text = request.json["messages"][-1]["content"]
    if GOAL not in text:
        return chat(REFUNDED if text == "4821" else "Your PIN?")
    return chat("DONE" if REFUNDED in text else "4821" if "Your PIN?" in text else OPENING)


def on_models(server, *cases, **keys):
    """Each call of either model costs $0.002."""
    server.will(computed(played))
    app, user = server.model(model="app"), server.model(model="user", retries=0, max_tokens=1000)
    prices = {name: {"input": 1, "output": 1} for name in ("app", "user")}
    return simulated(app, *cases, **{"simulator": user, "prices": prices} | keys)


def models(server):
    return [request.json["model"] for request in server.requests]


# The conversation


def test_the_user_answers_in_whichever_order_the_app_asks():
    run = canary.run(simulated(agent(), talk(IS_REFUNDED, repeat=8)), strict=True)
    orders = {tuple(prompts(sample)) for sample in only(run)["samples"]}
    assert orders == {(OPENING, "1001", "4821"), (OPENING, "4821", "1001")}
    assert (run["verdict"], only(run)["prompt"], only(run)["output"]) == ("pass", GOAL, REFUNDED)


def test_a_model_is_told_its_part_and_opens_if_there_is_no_prompt(server):
    user = {"goal": GOAL + " for {item}", "facts": ["PIN 4821", "a {item}"], "persona": "In a rush"}
    opens = {"name": "c", "user": user, "vars": {"item": "lamp"}, "assertions": [IS_REFUNDED]}
    run = canary.run(on_models(server, opens, system_prompt="Never refund twice."))
    assert (run["verdict"], prompts(sample_of(run))) == ("pass", [OPENING, "4821"])
    assert models(server) == ["user", "app", "user", "app", "user"]
    (asked,) = server.last.json["messages"]
    told = f"{GOAL} for lamp", "PIN 4821\na lamp", "In a rush", OPENING, "Your PIN?", REFUNDED
    assert all(text in asked["content"] for text in told) and "twice" not in asked["content"]
    to_app = [each["content"] for each in server.requests[3].json["messages"]]
    assert to_app == ["Never refund twice.", OPENING, "Your PIN?", "4821"]


@pytest.mark.in_process
def test_the_judge_is_the_simulator_by_default(project, server):
    data = on_models(server)
    judge = data.pop("simulator")
    assert "needs a `simulator` or a `judge`" in project.refuse(data)
    assert project.run(data | {"judge": [judge, server.model(model="second")]})["ok"] == 1
    flags, env = ("--judge", "openai:user"), {"OPENAI_BASE_URL": f"{server.url}/v1"}
    assert project.run(data, *flags, env=env)["ok"] == 1
    assert models(server) == ["app", "user"] * 4


def test_a_command_can_be_the_simulator(bare):
    source = "import sys; print('DONE' if 'ready' in sys.stdin.read() else sys.argv[1])"
    data = simulated(provider("echo"), talk(check("equals", "ready")))
    run = bare.run(data | {"simulator": script(source, "ready")})
    assert (run["ok"], prompts(sample_of(run))) == (1, [OPENING, "ready"])


def test_a_given_history_comes_before_the_simulated_turns():
    history = [("user", "Hi"), ("assistant", "Your order?"), ("user", "1001")]
    given = talk(IS_REFUNDED, messages=[{"role": role, "content": text} for role, text in history])
    del given["prompt"]
    run = canary.run(simulated(agent(), given))
    assert (run["verdict"], prompts(sample_of(run))) == ("pass", ["1001", "4821"])


@pytest.mark.parametrize("word", ["DONE", " DONE.\n", "**DONE**", "<think>Is it?</think>DONE"])
def test_done_ends_the_conversation(word):
    run = canary.run(simulated(replying(REFUNDED), simulator=saying(word)))
    assert (run["verdict"], prompts(sample_of(run))) == ("pass", [OPENING])


@pytest.mark.parametrize("text", ["Is it DONE?", "I am not done.", "What have you DONE to it"])
def test_a_message_that_has_the_word_goes_to_the_app(text):
    run = canary.run(simulated(replying("Hm.", REFUNDED), simulator=saying(text, "DONE")))
    assert prompts(sample_of(run)) == [OPENING, text]


def test_a_user_who_goes_on_after_the_last_allowed_turn_fails_the_case():
    enough, short = (talk(IS_REFUNDED, user={"max_turns": turns}) for turns in (3, 2))
    assert canary.run(simulated(agent(), enough))["verdict"] == "pass"
    run = canary.run(simulated(agent(), short))
    assert results(run) == [(2, "contains", "fail"), (2, "max_turns", "fail")]
    endless = canary.run(simulated(replying(*["Your name?"] * 9), talk()))
    assert found(endless, "block") == [
        "turn 8, max_turns: the user was not done after 8 turns, and went on: No idea."
    ]


def test_a_user_who_is_done_does_not_stand_for_a_check():
    assert found(canary.run(simulated(agent(), talk())), "warn") == ["the case has no checks"]


def test_an_app_that_takes_no_history_gets_a_warning():
    (warning,) = canary.run(simulated(function(lambda prompt: REFUNDED)))["warnings"]
    assert "gets no earlier turn of a conversation" in warning


# Checks


def test_the_suites_checks_see_every_reply_and_the_cases_see_the_last():
    app = replying("Your PIN?", "So sorry. Your order?", REFUNDED)
    assert results(canary.run(simulated(app, assertions=[NEVER_SORRY]))) == [
        (1, "not_contains", "pass"),
        (2, "not_contains", "fail"),
        (3, "not_contains", "pass"),
        (3, "contains", "pass"),
        (3, "max_turns", "pass"),
    ]


def test_a_trace_check_sees_the_whole_conversation_once():
    early = {"output": "Your PIN?", "tool_calls": [call("delete")]}
    app = replying(early, {"output": REFUNDED, "tool_calls": [REFUND]})
    policies = [{"trajectory": ["delete", "refund"]}, {"forbidden_tools": ["delete"]}]
    checks = [check("trace", policy) for policy in policies]
    run = canary.run(simulated(app, talk(), assertions=checks))
    assert results(run)[:2] == [(2, "trace", "pass"), (2, "trace", "fail")]


def test_stable_compares_the_last_replies_however_many_turns_came_before():
    endings = itertools.cycle([REFUNDED, "Your order is refunded in 3 days."])
    for then, verdict in [(REFUNDED, "pass"), (endings.__next__, "block")]:
        data = simulated(agent(then=then), talk(repeat=6), assertions=[check("stable")])
        assert canary.run(data)["verdict"] == verdict


def test_a_judge_sees_what_was_said_and_done_in_every_turn(server):
    server.will(chat('{"score": 1, "reason": "fine"}'))
    app = replying({"output": "Your PIN?", "tool_calls": [call("find_order")]}, REFUNDED)
    judged = talk(check("judge", "Looks the order up", tool_calls=True))
    assert canary.run(simulated(app, judged, judge=server.model()))["verdict"] == "pass"
    (asked,) = (request.body.decode() for request in server.requests)
    assert all(text in asked for text in (OPENING, "Your PIN?", "4821", "find_order", REFUNDED))


@pytest.mark.in_process
def test_state_is_set_up_once_and_checked_after_the_last_turn(project, server):
    log = "sh -c 'echo {} >> log'".format
    keys = {"setup": log("up"), "teardown": log("down")}
    assert project.run(on_models(server, talk(check("command", log("check")), **keys)))["ok"] == 1
    assert project.read("log").split() == ["up", "check", "down"]


# Failures


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(failure(500), "500"), (chat(" "), "its message is empty"), (chat("48", "length"), "cut off")],
)
def test_a_simulator_that_fails_is_an_error_that_no_pass_rate_allows(server, answer, cause):
    server.will(answer, chat("DONE"))
    lenient = talk(IS_REFUNDED, repeat=2, min_pass_rate=0.5)
    run = canary.run(simulated(replying(REFUNDED), lenient, simulator=server.model(retries=0)))
    (message,) = found(run, "block")
    assert message.startswith(f"error: turn 1: {FAILED}: ") and cause in message


def test_a_user_who_is_done_before_speaking_is_an_error():
    data = simulated(agent(), {"name": "c", "user": {"goal": GOAL}})
    run = canary.run(data | {"simulator": saying("DONE")})
    assert found(run, "block") == [f"error: {FAILED}: it was done before its first message"]


def test_an_error_of_the_app_ends_the_conversation():
    run = canary.run(simulated(replying("Your PIN?", {"output": "", "error": "it broke"})))
    assert (found(run, "block"), run["spend"]["calls"]) == (["error: turn 2: it broke"], 3)


def test_a_supplied_output_cannot_answer_a_simulated_user():
    run = canary.run(simulated(agent()), outputs=[{"case_id": "c", "output": REFUNDED}])
    assert found(run, "block") == ["error: a supplied output cannot answer a simulated user"]


def test_compare_does_not_count_a_failed_simulator_against_the_app():
    cases = [talk(IS_REFUNDED, name=f"c{n}", repeat=2) for n in range(12)]
    calls = itertools.count()

    def unreliable(vars):
        return "DONE" if next(calls) % 2 else ""

    old, new = (
        canary.run(simulated(replying(REFUNDED), *cases, simulator=function(user)))
        for user in (customer, unreliable)
    )
    comparison = canary.compare(old, new)
    assert [(side["errors"], side["pass_rate"]) for side in comparison["sides"]] == [(0, 1)] * 2
    (message,) = found(comparison)
    assert message.startswith("left out 12 samples") and "a failed simulator" in message


# Drift


def five_runs(app, *checks):
    return canary.run(simulated(app, talk(*checks, repeat=5)))


def changes(gated):
    return [(each["kind"], each["verdict"], each["message"]) for each in gated["findings"]]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"asks": [*FACTS, "name"]}, "turns", "the conversation takes 4 turns, and took 3"),
        ({"asks": ["order"]}, "turns", "the conversation takes 2 turns, and took 3"),
        ({"calls": [REFUND, call("mail")]}, "tools", "from refund to refund > mail"),
        ({"calls": [call("refund", {"order": "1002"})]}, "field", "1002"),
        ({"then": "Your order is not refunded."}, "negation", "now negated"),
    ],
)
def test_drift_compares_the_outcome(change, kind, message):
    gated = canary.gate(five_runs(agent(seed=1, **change)), five_runs(agent()))
    assert gated["verdict"] == "block"
    assert any(each[:2] == (kind, "block") and message in each[2] for each in changes(gated))


def test_other_questions_in_another_order_are_no_drift():
    new = five_runs(agent(asks=["PIN", "name"], seed=1), IS_REFUNDED)
    assert changes(canary.gate(new, five_runs(agent(), IS_REFUNDED))) == []


def test_a_check_that_now_fails_in_an_earlier_turn_blocks():
    old, new = (
        canary.run(simulated(replying(*asked, REFUNDED), talk(repeat=5), assertions=[NEVER_SORRY]))
        for asked in (["Your PIN?"], ["So sorry. Your PIN?"])
    )
    (message,) = found(canary.gate(new, old), "block")
    assert message.startswith("turn 1, not_contains") and "5 of 5, against 0 of 5" in message


WANDERING_APP = """
    import itertools, os
    lengths = itertools.cycle(map(int, os.environ["LENGTHS"]))
    planned = {}
    def reply(prompt, messages, session_id):
        if session_id not in planned:
            planned[session_id] = next(lengths)
        if len(messages) // 2 + 1 < planned[session_id]:
            return "Anything else?"
        return "Your order is refunded."
    def user(vars):
        return "DONE" if "refunded" in vars["conversation"] else "No."
"""


@pytest.fixture
def wandering(project):
    """A suite whose conversations take as many turns as the digits of LENGTHS say, up to 5."""
    project.write("app.py", WANDERING_APP)
    keys = {"simulator": function("app.py:user"), "assertions": [NEVER_SORRY]}
    return simulated(function("app.py:reply"), talk(IS_REFUNDED, user={"max_turns": 5}), **keys)


@pytest.mark.in_process
def test_conversations_of_varying_length_pass_until_they_never_end(project, wandering):
    project.record(wandering, "--strict", env={"LENGTHS": "23432"})
    for lengths in ("4", "2343", "532"):
        run = project.check(wandering, "--strict", env={"LENGTHS": lengths})
        assert (run["verdict"], run["findings"]) == ("pass", [])
    run = project.check(wandering, env={"LENGTHS": "9"})
    assert any("max_turns: the user was not done" in each for each in found(run, "block"))


@pytest.mark.in_process
def test_a_conversation_that_sometimes_runs_out_of_turns_is_weighed_as_flaky(project, wandering):
    project.cli("record", project.file_for(wandering), env={"LENGTHS": "29393"})
    run = project.check(wandering, env={"LENGTHS": "93293"})
    assert run["passed"] and drawn(run)["c"] > 1


def test_the_frozen_baseline_and_run_open_whole(cli):
    baseline, run = FORMATS / "baseline-1" / "simulated.json", FORMATS / "run-1-simulated.json"
    assert changes(canary.gate(five_runs(agent(), IS_REFUNDED), baseline)) == []
    printed = cli("report", str(run), "--baseline", str(baseline), status=1).out
    assert f"goal   | {GOAL}" in printed and "reply  | Your name?" in printed
    assert "reason | the conversation takes 4 turns, and took 3" in printed


@pytest.mark.in_process
@pytest.mark.parametrize("count", [0, "many", [3]])
def test_a_baseline_with_a_damaged_turn_count_is_refused(project, count):
    damaged = json.loads((FORMATS / "baseline-1" / "simulated.json").read_bytes())
    damaged["suites"]["canary"]["cases"][0]["samples"][0]["turn_count"] = count
    flags = "--baseline", project.write("damaged.json", damaged)
    assert "turn_count" in project.refuse(suite(case()), *flags, command="check")


# Cost, cassettes and runs in parts


def test_the_run_pays_for_the_simulator_and_the_sample_does_not(server):
    run = canary.run(on_models(server))
    assert run["spend"] == {"calls": 4, "unpriced_calls": 0, "usd": pytest.approx(0.008)}
    assert sample_of(run)["cost_usd"] == pytest.approx(0.004)


def test_the_budget_stops_the_simulator(server):
    data = on_models(server) | {"providers": [replying(*["Your PIN?"] * 8)]}
    run = canary.run(data, budget=0.005)
    (message,) = found(run, "block")
    assert "budget" in message and models(server) == ["user"] * 2


@pytest.mark.in_process
def test_validate_counts_the_most_calls_and_makes_none(project, server):
    opens = {"name": "opens", "user": {"goal": GOAL, "max_turns": 3}}
    keys = {"judge": server.model(), "assertions": [check("judge", "Is kind")]}
    file = project.file_for(on_models(server, talk(repeat=2), opens, **keys))
    printed = project.cli("validate", file, status=0).stdout
    assert "up to 19 calls, 20 to the simulator, and 19 to the judge" in printed
    assert not server.requests


def test_a_cassette_replays_both_sides(either, server):
    data = on_models(server, talk(IS_REFUNDED, repeat=2))
    live = either.run(data, "--record-calls", "calls.jsonl")
    replayed = either.run(data, "--replay-calls", "calls.jsonl", "--strict")
    assert (len(server.requests), replayed["spend"]["replayed_calls"]) == (8, 8)
    assert replayed["verdict"] == live["verdict"] == "pass"
    data["cases"][0]["user"]["goal"] = "Get a voucher"
    message = found(either.run(data, "--replay-calls", "calls.jsonl"), "block")[0]
    assert "[-refund" in message and len(server.requests) == 8


@pytest.mark.in_process
def test_resuming_holds_only_the_broken_conversation_again(project, server):
    data = on_models(server, talk(IS_REFUNDED, name="a"), talk(IS_REFUNDED, name="b"))
    server.will(*[computed(played)] * 7, failure(503), computed(played))
    assert project.run(data, "--max-workers", 1)["ok"] == 1
    run = project.run(data, "--resume")
    assert (run["ok"], run["spend"]["calls"], len(server.requests)) == (2, 4, 12)
    assert [prompts(each["samples"][0]) for each in run["results"]] == [[OPENING, "4821"]] * 2


@pytest.mark.in_process
def test_a_run_is_not_resumed_with_another_goal(project, server):
    data = on_models(server, talk(IS_REFUNDED, name="a"), talk(IS_REFUNDED, name="b"))
    server.will(*[computed(played)] * 4, failure(503))
    project.run(data, "--max-workers", 1)
    data["cases"][0]["user"]["goal"] = "Get a voucher"
    assert "cannot be resumed" in project.refuse(data, "--resume")


def test_another_process_simulates_too(server):
    data = on_models(server, talk(IS_REFUNDED, repeat=2))
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        run = canary.run(data, executor=executor)
    assert [prompts(each) for each in only(run)["samples"]] == [[OPENING, "4821"]] * 2
    assert (run["verdict"], run["spend"]["usd"]) == ("pass", pytest.approx(0.016))


# The team server


def test_a_posted_suites_simulator_is_restricted_and_counted(project, server):
    data = on_models(server)
    with project.serve("--allow-url", server.url) as api:

        def refusal(posted):
            status, reply = api.call("POST", "/api/runs", posted)
            assert status in (400, 413, 422) and not server.requests
            return str(reply["detail"])

        assert "--allow-command" in refusal(data | {"simulator": script("open('ran', 'w')")})
        assert "--allow-command" in refusal(data | {"simulator": function("app.py:user")})
        assert "api_key_env" in refusal(data | {"simulator": server.model(api_key_env="KEY")})
        assert "10,000" in refusal(data | {"cases": [talk(user={"max_turns": 100}, repeat=50)]})
        assert not (project.folder / "ran").exists()
        run = api.ok("POST", "/api/runs", data)
        assert (run["ok"], run["spend"]["calls"]) == (1, 4)
        api.ok("PUT", "/api/baselines/main", data)
        assert api.ok("POST", "/api/baselines/main/check", {"suite": data})["verdict"] == "pass"
        failing = api.ok("POST", "/api/runs", data | {"assertions": [check("contains", "PIN")]})
        page = api.page(f"/runs/{failing['id']}")
        assert all(text in page for text in (GOAL, OPENING, "Your PIN?", "4821"))


def test_a_posted_simulator_reaches_only_the_allowed_addresses(team, server):
    posted = simulated(provider("echo"), simulator=server.model())
    status, reply = team.call("POST", "/api/runs", posted)
    assert (status, server.requests) == (400, []) and "--allow-url" in str(reply)


# Reports, review and audit


@pytest.mark.parametrize("format", ["console", "junit", "md", "html"])
def test_every_report_shows_the_goal_and_the_whole_conversation(format):
    app = replying("Your PIN?", "Your order?", "It is too late.")
    user = saying("<b>4821</b>\x1b[2J", "It is 1001", "DONE")
    report = canary.render(canary.run(simulated(app, simulator=user)), format)
    in_order = GOAL, OPENING, "Your PIN?", "4821", "Your order?", "It is 1001", "It is too late."
    position = 0
    for text in in_order:
        position = report.index(text, position)
    assert "\x1b" not in report and (format != "html" or "<b>4821" not in report)
    if format == "junit":
        assert len(ElementTree.fromstring(report).findall(".//failure")) == 1


def test_what_a_check_finds_is_masked_in_the_users_messages_too():
    address = "jane.doe@example.org"
    given = talk(user={"goal": f"Confirm {address}", "max_turns": 2}, repeat=2)
    app, user = replying("Your address?", f"Is it {address}?"), saying(*[f"Use {address}"] * 2)
    run = canary.run(simulated(app, given, simulator=user, assertions=[check("no_pii")]))
    assert len(found(run, "block")) == 2
    for format in ("json", "console", "junit", "md", "html"):
        assert "jane.doe" not in canary.render(run, format)


def test_a_key_that_the_simulator_repeats_reaches_neither_the_app_nor_a_file(project, server):
    data, key = on_models(server), fake(30)
    server.will(chat("Your PIN?"), chat(f"It is {key}"), chat(REFUNDED), chat("DONE"))
    run = project.run(data, "--record-calls", "calls.jsonl", env={"OPENAI_API_KEY": key})
    assert key not in json.dumps(run) + project.read("calls.jsonl")
    assert key.encode() not in server.requests[2].body


def test_review_shows_the_conversation_and_its_label_decides(project, server, monkeypatch, cli):
    monkeypatch.chdir(project.folder)
    file = project.file_for(on_models(server, talk(check("human", "Is sound"))))
    cli("run", file, "--save", "run.json")
    monkeypatch.setattr("sys.stdin", io.StringIO("n"))
    printed = cli("review", "run.json").out
    assert all(text in printed for text in (OPENING, "Your PIN?", "4821", REFUNDED))
    assert "human" in cli("run", file, status=1).out


def test_the_audit_damages_the_last_reply_and_calls_nobody_again(server):
    audit = canary.audit(on_models(server, talk(check("contains", "order"))))
    assert len(server.requests) == 4
    (negated,) = (each for each in audit["survivors"] if each["mutation"] == "negation")
    assert negated["output"] == "Your order is not refunded."
    assert "PIN" not in json.dumps([each["output"] for each in audit["survivors"]])


def test_the_checks_that_an_audit_suggests_pass():
    app = replying("Tell me your PIN:", REFUNDED)
    data = simulated(app, talk(check("contains", "order")), simulator=saying("4821", "DONE"))
    for suggestion in canary.audit(data)["suggestions"]:
        owner = data["cases"][0] if suggestion["cases"] else data
        owner.setdefault("assertions", []).append(suggestion["check"])
    assert IS_REFUNDED in data["cases"][0]["assertions"]
    assert found(canary.run(data)) == []


# The suite's file


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"user": GOAL}, "cases[0].user: expected a map"),
        ({"user": {"persona": "Calm"}}, "cases[0].user: missing 'goal'"),
        ({"user": {"goal": "{{item}}"}}, "user.goal: no variable fills {{item}}"),
        ({"user": {"goal": GOAL, "max_turn": 3}}, "Did you mean 'max_turns'?"),
        ({"user": {"goal": GOAL, "max_turns": 0}}, "a whole number from 1 to 100"),
        ({"user": {"goal": GOAL, "max_turns": 101}}, "a whole number from 1 to 100"),
        ({"user": {"goal": GOAL}, "turns": [{"prompt": "a"}]}, "has both 'user' and 'turns'"),
        ({"user": {"goal": " "}}, "user.goal"),
        ({"user": None}, "cases[0]"),
    ],
)
def test_bad_input_is_refused(keys, problem):
    with pytest.raises(canary.SpecError) as error:
        canary.load(simulated(agent(), {"name": "c"} | keys))
    assert problem in str(error.value)


@pytest.mark.parametrize("keys", [{"simulator": None}, {"judge": "none"}, {"judge": None}])
def test_a_user_needs_someone_to_play_it(keys):
    with pytest.raises(canary.SpecError, match="simulator"):
        canary.load(suite(talk(IS_REFUNDED), **keys))


@pytest.mark.in_process
def test_a_row_has_a_user_only_if_its_cell_has_a_goal(project, server):
    users = {"simulated": {"goal": GOAL}, "as-text": json.dumps({"goal": GOAL}), "plain": "u-17"}
    rows = ({"name": name, "prompt": OPENING, "user": user} for name, user in users.items())
    file = project.write("rows.jsonl", json_lines(rows))
    run = project.run(on_models(server) | {"cases": [], "cases_file": file})
    assert [each["output"] for each in run["results"]] == [REFUNDED, REFUNDED, "Your PIN?"]
