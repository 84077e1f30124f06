"""How many calls run at once: to a model, as many as its server takes, and to an app, one."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from servers import Server, chat, failure, hang, respond
from support import case, check, drawn, eventually, found, outputs, provider, statuses, suite

import canary

ANY_TEXT = check("not_contains", "oops")
JUDGED = check("judge", "is kind")
APPROVAL = '{"reason": "It is kind.", "score": 1}'
CENT_A_CALL = {"m": {"input": 0, "output": 10}}
ONE_AT_A_TIME = "--max-workers", 1


def prompt_of(request):
    body = request.json
    return body["message"] if "message" in body else body["messages"][-1]["content"]


def echo(request):
    return chat(prompt_of(request))


def approve(request):
    return chat(APPROVAL)


def embed(request):
    vectors = [{"index": n, "embedding": [1, 1]} for n, _ in enumerate(request.json["input"])]
    return respond({"data": vectors, "usage": {"prompt_tokens": 10}})


def by_path(request):
    """Answer as an embedder, a judge or a model under test."""
    if request.path.endswith("/embeddings"):
        return embed(request)
    return approve(request) if b"is kind" in request.body else echo(request)


class Load:
    """An answer that counts the calls in progress.

    No call ends before `gather` have been in progress together, so a slow machine cannot lower the
    peak. Calls beyond `capacity` get `refusal`, and calls beyond `slots` wait in order.
    """

    def __init__(self, reply=by_path, seconds=0.05, gather=1, capacity=999, slots=999, refusal=429):
        self.reply, self.seconds, self.gather = reply, seconds, gather
        self.capacity, self.slots, self.refusal = capacity, slots, refusal
        self.active, self.levels, self.refused = [], [], 0
        self.arrived_before_a_reply = 0
        self.changed = threading.Condition()

    @property
    def peak(self):
        return max(self.levels)

    def __call__(self, handler, request):
        with self.changed:
            if len(self.active) >= self.capacity:
                self.refused += 1
                failure(self.refusal, headers={"retry-after-ms": 20})(handler, request)
                return
            self.active.append(handler)
            self.levels.append(len(self.active))
            self.changed.notify_all()
            if not self.changed.wait_for(lambda: self.peak >= self.gather, 10):
                self.gather = 0
            self.changed.wait_for(lambda: handler in self.active[: self.slots])
        time.sleep(self.seconds)
        answer = self.reply(request)
        with self.changed:
            self.arrived_before_a_reply = self.arrived_before_a_reply or len(self.levels)
            self.active.remove(handler)
            self.changed.notify_all()
        answer(handler, request)


def loaded(server, *arguments, **options):
    server.will(load := Load(*arguments, **options))
    return load


@pytest.fixture
def other():
    with Server() as started:
        yield started


def prompts(count):
    return [f"p{n}" for n in range(count)]


def numbered(count, *checks, **keys):
    cases = (case(*checks or [ANY_TEXT], name=each, prompt=each) for each in prompts(count))
    return suite(*cases, **keys)


def sent(server):
    return [prompt_of(request) for request in server.requests]


# Models


def test_calls_to_a_model_start_at_4_and_rise_to_32_and_results_keep_their_order(bare, server):
    load = loaded(server, seconds=0.3, gather=4)
    run = bare.run(numbered(160, on=server.model()))
    assert load.arrived_before_a_reply == 4 and 16 < load.peak <= 32
    assert (outputs(run), run["spend"]["calls"], len(server.requests)) == (prompts(160), 160, 160)


@pytest.mark.parametrize("status", [429, 503, 529])
def test_an_overload_that_we_caused_lowers_the_limit_and_uses_no_retry(bare, server, status):
    load = loaded(server, gather=2, capacity=2, refusal=status)
    run = bare.run(numbered(30, on=server.model(retries=0)))
    assert (outputs(run), run["spend"]["calls"], load.peak) == (prompts(30), 30, 2)
    assert 1 <= load.refused <= 8


def test_a_server_that_refuses_every_call_is_given_up_on(bare, server):
    loaded(server, capacity=0)
    run = bare.run(numbered(6, on=server.model(retries=1)))
    assert [result["error"][-18:] for result in run["results"]] == ["(after 2 attempts)"] * 6
    assert 12 <= len(server.requests) <= 24


def test_another_failure_still_uses_a_retry(bare, server):
    loaded(server, lambda request: failure(500), gather=4)
    run = bare.run(numbered(8, on=server.model(retries=0)))
    assert (run["ok"], sorted(sent(server))) == (0, prompts(8))


def test_a_timeout_lowers_the_limit_and_is_not_retried(bare, server):
    server.will(*[hang] * 4, load := Load(seconds=0.1, gather=2))
    run = bare.run(numbered(8, on=server.model(timeout=1)))
    assert ["timed out" in result["error"] for result in run["results"]] == [True] * 4 + [False] * 4
    assert (load.peak, len(server.requests)) == (2, 8)


def test_waiting_behind_our_other_calls_is_no_timeout(either, server):
    load = loaded(server, seconds=0.3, slots=1)
    run = either.run(numbered(5, on=server.model(timeout=1)))
    assert (outputs(run), len(server.requests)) == (prompts(5), 5)
    assert load.peak * load.seconds > 1


def test_waiting_behind_our_other_calls_fails_no_latency_check(bare, server):
    load = loaded(server, seconds=0.25, slots=1)
    run = bare.run(numbered(6, check("max_latency_ms", 700), on=server.model()))
    assert (statuses(run), load.peak) == (["pass"] * 6, 1)


def test_a_generous_latency_check_runs_side_by_side_once_a_call_is_timed(bare, server):
    server.will(chat(), load := Load(gather=4))
    assert bare.run(numbered(6, check("max_latency_ms", 60_000), on=server.model()))["ok"] == 6
    assert load.peak >= 4


def test_each_server_has_its_own_limit(bare, server, other):
    tight, roomy = loaded(server, capacity=1), loaded(other, seconds=0.2, gather=4)
    models = [server.model(model="a", retries=0), other.model(model="b")]
    assert bare.run(numbered(20, providers=models))["ok"] == 40
    assert (tight.peak, roomy.arrived_before_a_reply) == (1, 4)
    assert roomy.peak >= 8


def test_two_servers_are_called_at_the_same_time(bare, server, other):
    other.will(load := loaded(server, gather=8))
    models = [server.model(model="a"), other.model(model="b")]
    assert (bare.run(numbered(4, providers=models))["ok"], load.peak) == (8, 8)


def test_two_models_on_one_server_share_its_limit(bare, server):
    load = loaded(server, seconds=0.2, gather=4)
    models = [server.model(model="a"), server.model(model="b")]
    assert bare.run(numbered(4, providers=models))["ok"] == 8
    assert load.arrived_before_a_reply == 4


def test_the_turns_of_each_conversation_stay_in_order(bare, server):
    load = loaded(server, gather=4)
    talks = [{"name": n, "turns": [{"prompt": f"{n}1"}, {"prompt": f"{n}2"}]} for n in "abcd"]
    run = bare.run(suite(*talks, on=server.model(), assertions=[ANY_TEXT]))
    said = ["".join(m["content"] for m in each.json["messages"]) for each in server.requests]
    assert sorted(said) == [text for n in "abcd" for text in (f"{n}1", f"{n}1{n}1{n}2")]
    assert (run["ok"], load.peak) == (4, 4)


# Apps, and `max_workers`

WATCHED_APP = """
    import json, threading, time
    busy = threading.Lock()
    def reply(prompt):
        assert busy.acquire(blocking=False), "two calls at once"
        time.sleep(0.01)
        with open("calls.jsonl", "a") as log:
            print(json.dumps([prompt, threading.get_native_id()]), file=log)
        busy.release()
        return prompt
"""


def test_a_function_is_called_in_order_on_one_thread_while_a_model_judges(bare, server):
    judge = loaded(server, gather=4)
    app = provider("python", function=bare.write("app.py", WATCHED_APP) + ":reply")
    assert bare.run(numbered(12, JUDGED, on=app, judge=server.model()))["ok"] == 12
    asked, threads = zip(*bare.lines("calls.jsonl"), strict=True)
    assert (list(asked), len(set(threads))) == (prompts(12), 1)
    assert judge.peak >= 4  # so the app went on while its first reply was with the judge


def test_a_service_is_called_in_order_while_a_model_judges(bare, server, other):
    app, judge = loaded(server, lambda request: respond("Hello"), 0.02), loaded(other, gather=4)
    assert bare.run(numbered(8, JUDGED, on=server.bot(), judge=other.model()))["ok"] == 8
    assert (app.peak, sent(server)) == (1, prompts(8))
    assert judge.peak >= 4


def test_two_apps_take_turns_while_a_model_runs_beside_them(bare, server, other):
    apps, model = loaded(server, lambda request: respond("Hello")), loaded(other, gather=4)
    providers = [server.bot() | {"label": "old"}, server.bot() | {"label": "new"}, other.model()]
    assert bare.run(numbered(4, providers=providers))["ok"] == 12
    assert (apps.peak, model.peak) == (1, 4)


@pytest.mark.parametrize("kind", ["bot", "model"])
@pytest.mark.parametrize(
    ("in_suite", "in_provider", "flag", "peak"),
    [
        *((3, None, None, 3), (None, 6, None, 6), (5, 2, None, 2)),
        *((1, 3, None, 3), (2, 3, 5, 5), (5, 6, 1, 1)),
    ],
)
def test_the_flag_wins_over_the_provider_and_that_over_the_suite(
    server, kind, in_suite, in_provider, flag, peak
):
    load = loaded(server, gather=peak)
    on = getattr(server, kind)(**{"max_workers": in_provider} if in_provider else {})
    data = numbered(12, on=on, **{"max_workers": in_suite} if in_suite else {})
    assert (canary.run(data, max_workers=flag)["ok"], load.peak) == (12, peak)


def test_the_flag_counts_the_calls_of_providers_and_judges_together(bare, server, other):
    other.will(load := loaded(server, gather=3))
    data = numbered(9, JUDGED, on=server.model(), judge=other.model())
    assert (bare.run(data, "--max-workers", 3)["ok"], load.peak) == (9, 3)


def test_a_judge_has_its_own_max_workers(bare, server):
    load = loaded(server, gather=2)
    run = bare.run(numbered(8, JUDGED, judge=server.model(max_workers=2)))
    assert (run["ok"], load.peak) == (8, 2)


@pytest.mark.parametrize("count", [0, 1.5, "many", 1025])
def test_a_bad_max_workers_is_named(server, count):
    for data in (numbered(1, max_workers=count), numbered(1, on=server.model(max_workers=count))):
        with pytest.raises(canary.SpecError, match="max_workers"):
            canary.run(data)
    assert not server.requests


def test_cases_with_a_setup_still_run_alone_on_a_model(bare, server):
    load = loaded(server)
    data = numbered(4, on=server.model(), setup=[sys.executable, "-S", "-c", "pass"])
    assert (bare.run(data)["ok"], load.peak, sent(server)) == (4, 1, prompts(4))


# Judges, embedders and simulators


def test_a_panel_votes_at_once_and_its_votes_keep_their_order(bare, server):
    load = loaded(server, gather=3)
    run = bare.run(numbered(1, JUDGED, judge=[server.model(model=name) for name in "abc"]))
    votes = run["results"][0]["assertions"][0]["evidence"]["votes"]
    assert [vote["judge"] for vote in votes] == ["openai:a", "openai:b", "openai:c"]
    assert (run["ok"], load.peak) == (1, 3)


def test_an_embedder_is_called_side_by_side_and_gets_each_text_once(bare, server):
    load = loaded(server, gather=4)
    cases = (case(check("similarity", f"like {n}"), name=n, prompt=n) for n in prompts(6))
    assert bare.run(suite(*cases, embedder=server.model(), repeat=2))["ok"] == 6
    texts = Counter(text for request in server.requests for text in request.json["input"])
    assert (len(texts), set(texts.values())) == (12, {1})
    assert load.peak >= 4


def test_simulated_users_talk_side_by_side(bare, server, other):
    loaded(server)
    users = loaded(other, lambda request: chat('{"message": "Go on", "done": false}'), gather=4)
    cases = (case(ANY_TEXT, name=n, user={"goal": "a refund", "max_turns": 2}) for n in "abcd")
    run = bare.run(suite(*cases, on=server.model(), simulator=other.model()))
    assert ([result["error"] for result in run["results"]], users.peak) == ([""] * 4, 4)


# Budgets and cassettes


def test_a_budget_pays_for_the_same_cases_as_with_one_worker(bare, server):
    loaded(server, seconds=0.02)
    data = numbered(30, on=server.model(model="m"), prices=CENT_A_CALL)
    runs = [bare.run(data, "--budget", 0.205, *flags) for flags in ([], ONE_AT_A_TIME)]
    assert outputs(runs[0]) == outputs(runs[1]) == prompts(20) + [None] * 10
    assert (runs[0]["spend"], len(server.requests)) == (runs[1]["spend"], 40)


def test_an_ample_budget_lets_calls_run_side_by_side_once_a_cost_is_known(bare, server):
    server.will(chat(), load := Load(gather=4))
    data = numbered(8, on=server.model(model="m"), prices=CENT_A_CALL)
    assert bare.run(data, "--budget", 5)["spend"]["usd"] == pytest.approx(0.08)
    assert load.peak >= 4


def test_a_budget_holds_with_a_judge_on_the_same_overloaded_server(bare, server):
    loaded(server, seconds=0.02, capacity=2)
    model = server.model(model="m")
    run = bare.run(numbered(30, JUDGED, on=model, judge=model, prices=CENT_A_CALL), "-b", 0.405)
    assert (run["spend"]["calls"], run["spend"]["usd"]) == (40, pytest.approx(0.4))


def test_a_cassette_is_the_same_as_with_one_worker_and_holds_no_refusal(bare, server):
    data = numbered(6, JUDGED, on=server.model(), judge=server.model(model="j"), repeat=2)
    load = loaded(server, seconds=0.02, gather=3, capacity=3)
    live = bare.run(data, "--record-calls", "many.jsonl")
    bare.run(data, "--record-calls", "one.jsonl", *ONE_AT_A_TIME)
    many, one = (
        [line | {"latency_ms": 0, "recorded_at": ""} for line in bare.lines(name)]
        for name in ("many.jsonl", "one.jsonl")
    )
    assert (many, len(many), load.peak) == (one, 24, 3)
    server.requests.clear()
    replayed = bare.run(data, "--replay-calls", "many.jsonl")
    assert (outputs(replayed), replayed["ok"], server.requests) == (outputs(live), 6, [])


# Ctrl-C


@pytest.mark.parametrize("waiting", ["a model", "a judge", "the budget"])
def test_ctrl_c_ends_the_command_while_calls_wait(bare, server, waiting):
    server.will(hang)
    model = server.model(model="m")
    data = numbered(40, JUDGED, judge=model, prices=CENT_A_CALL)
    data |= {} if waiting == "a judge" else {"providers": [model]}
    flags, in_flight = (["--budget", 5], 1) if waiting == "the budget" else ([], 4)
    with bare.start("run", bare.file_for(data), *flags) as process:
        try:
            eventually(lambda: len(server.requests) == in_flight)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, len(server.requests)) == (130, in_flight)
    assert stderr.endswith("interrupted\n") and "Traceback" not in stderr


SURVIVING_CALLER = """
    import json, sys, canary
    try:
        canary.run("suite.json", **json.loads(sys.argv[1]))
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.read()
"""


def calls_after_ctrl_c(project, server, data, in_flight, answer, **options):
    """Interrupt `canary.run` in a process that lives on, as a notebook's does. Then answer the
    calls in flight, and count those that follow."""
    released = threading.Event()

    def held(handler, request):
        released.wait(30)
        answer(handler, request)

    server.will(held)
    project.file_for(data)
    command = [sys.executable, project.write("caller.py", SURVIVING_CALLER), json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=project.folder, **pipes) as process:
        try:
            eventually(lambda: len(server.requests) == in_flight)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"
            released.set()
            time.sleep(0.7)
        finally:
            process.kill()
    return len(server.requests) - in_flight


def test_no_sample_starts_after_ctrl_c_in_python(project, server):
    assert calls_after_ctrl_c(project, server, numbered(40, on=server.model()), 4, chat()) == 0


# The further samples of `check`


def saying(changed):
    return lambda request: chat(changed.get(prompt_of(request), "It takes 30 days."))


CHANGES = {"p1": "It takes 3 days.", "p2": "oops, it takes 30 days.", "p3": "It needs 30 days."}


def test_check_draws_more_of_a_case_while_a_slow_one_is_in_its_first_round(bare, server):
    data = numbered(2, on=server.model())
    loaded(server, saying({}), 0)
    bare.record(data)
    server.requests.clear()

    def slow_first_case(request):
        with contextlib.suppress(AssertionError):
            eventually(lambda: prompt_of(request) == "p1" or sent(server).count("p1") == 5, 10)
        order.append(prompt_of(request))
        return saying(CHANGES)(request)

    order = []
    loaded(server, slow_first_case, 0)
    run = bare.check(data)
    assert [drift["kind"] for drift in run["drifts"]] == ["number"]
    assert order[:2] == ["p1", "p1"]


@pytest.mark.parametrize("changed", [[], ["p1"], ["p2"], ["p3"], list(CHANGES)], ids=str)
def test_check_has_the_same_verdict_and_samples_as_with_one_worker(project, server, changed):
    data = numbered(6, on=server.model())
    loaded(server, saying({}), 0)
    project.record(data)
    loaded(server, saying({name: CHANGES[name] for name in changed}), 0.005)
    seen = []
    for flags in ([], ONE_AT_A_TIME):
        server.requests.clear()
        run = project.check(data, *flags)
        assert drawn(run) == Counter(sent(server))  # no sample was drawn and then dropped
        seen.append((run["verdict"], found(run), run["drifts"], drawn(run), run["spend"]))
    assert seen[0] == seen[1]
    assert (seen[0][0] == "block") == bool({"p1", "p2"} & set(changed))


def test_check_keeps_an_app_to_one_call_at_a_time_in_its_further_samples(bare, server, other):
    data = numbered(4, JUDGED, on=server.bot(), judge=other.model())
    loaded(other, seconds=0.01)
    server.will(respond("It takes 30 days."))
    bare.record(data)
    app = loaded(server, lambda request: respond("It takes 3 days."), 0.01)
    run = bare.check(data)
    assert (run["verdict"], set(drawn(run).values()), app.peak) == ("block", {5}, 1)


# What is said about time

# It moves the clocks on by three seconds a call, and so is slow at no cost to the tests.
SLOW_APP = """
    import time
    skipped = 0
    for name in ("perf_counter", "monotonic"):
        setattr(time, name, lambda clock=getattr(time, name): clock() + skipped)
    def reply(prompt):
        global skipped
        skipped += 3
        return prompt
"""


def on_a_slow_app(project, count, **options):
    project.write("app.py", SLOW_APP)
    return numbered(count, on=provider("python", function="app.py:reply", **options))


def test_a_slow_serial_run_says_once_what_max_workers_would_save(bare):
    done = bare.cli("run", bare.file_for(on_a_slow_app(bare, 8)), status=0)
    assert done.stderr == (
        "note: the app took 24 seconds, one call at a time. If it can take several, "
        "max_workers = 4 in its options would save about 18 seconds\n"
    )
    assert "max_workers" not in done.stdout


@pytest.mark.parametrize("reason", ["little to save", "the flag", "the suite", "the provider"])
def test_nothing_is_said_of_max_workers_if_it_is_set_or_would_save_little(bare, reason):
    options = {"max_workers": 1} if reason == "the provider" else {}
    data = on_a_slow_app(bare, 2 if reason == "little to save" else 8, **options)
    data |= {"max_workers": 1} if reason == "the suite" else {}
    flags = ONE_AT_A_TIME if reason == "the flag" else []
    assert bare.cli("run", bare.file_for(data), *flags, status=0).stderr == ""


def test_a_terminal_shows_the_time_left(bare):
    file = bare.file_for(on_a_slow_app(bare, 5))
    ours, theirs = os.openpty()
    screen = b""
    with bare.start("run", file, stderr=theirs, env={"TERM": "xterm"}), open(ours, "rb", 0) as tty:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error
            while printed := tty.read(4096):
                screen += printed
    lines = re.findall(r"running: ([^\r]*)", screen.decode())
    assert (lines[0], lines[-1]) == ("0/5", "5/5")
    assert lines[-2] == "4/5, about 3 seconds left"
    assert all(re.fullmatch(r"\d/5, about \d+ seconds left", line) for line in lines[1:-1])


def test_a_server_that_refuses_every_call_is_given_up_on_under_a_budget(bare, server):
    loaded(server, capacity=0)
    data = numbered(6, on=server.model(model="m", retries=1), prices=CENT_A_CALL)
    with bare.start("run", bare.file_for(data), "--budget", 5) as process:
        try:
            eventually(lambda: process.poll() is not None or len(server.requests) > 24)
        finally:
            process.kill()
    assert (process.returncode, len(server.requests) <= 24) == (1, True)


def test_a_budget_completes_as_many_judged_cases_as_with_one_worker(bare, server):
    loaded(server, seconds=0.02)
    model = server.model(model="m")
    data = numbered(30, JUDGED, on=model, judge=model, prices=CENT_A_CALL)
    runs = [bare.run(data, "--budget", 0.105, *flags) for flags in ([], ONE_AT_A_TIME)]
    assert [run["ok"] for run in runs] == [5, 5]


def test_a_budget_is_not_spent_on_replies_that_a_slower_judge_cannot_then_score(
    bare, server, other
):
    loaded(server, seconds=0)
    loaded(other, seconds=0.1)
    models = {"on": server.model(model="m"), "judge": other.model(model="m")}
    data = numbered(60, JUDGED, **models, prices=CENT_A_CALL)
    assert bare.run(data, "--budget", 0.405)["ok"] == 20


def test_cases_with_and_without_commands_share_an_embedder_without_deadlock(bare, server):
    """The first case asks for a vector late, when the others have every permit and need it too."""

    def slow_but_for_the_first(request):
        if "messages" in request.json and prompt_of(request) != "first":
            time.sleep(1)
        return by_path(request)

    loaded(server, slow_but_for_the_first, 0)
    similar = check("similarity", "a refund")
    cases = [case(check("regex", "first"), similar, name="first", prompt="first")]
    cases += [case(similar, name=name, setup=["true", "{session_id}"]) for name in "ab"]
    data = suite(*cases, on=server.model(), embedder=server.model(), max_workers=2)
    with bare.start("run", bare.file_for(data)) as process:
        try:
            assert process.wait(timeout=20) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["model", "bot"])
def test_waiting_behind_a_judge_on_the_same_server_fails_no_latency_check(bare, server, kind):
    def slow_to_judge(request):
        time.sleep(0.8 * (b"is kind" in request.body))
        return by_path(request)

    loaded(server, slow_to_judge, slots=1)
    checks = check("max_latency_ms", 700), JUDGED
    run = bare.run(numbered(3, *checks, on=getattr(server, kind)(), judge=server.model()))
    assert statuses(run) == ["pass"] * 6


def test_check_calls_an_app_in_the_same_order_as_with_one_worker(bare, server, other):
    data = numbered(8, JUDGED, on=server.bot(), judge=other.model())
    loaded(other, seconds=0.01)
    server.will(respond("It takes 30 days."))
    bare.record(data)
    loaded(server, lambda request: respond("It takes 3 days."), 0.02)
    orders = []
    for flags in ([], ONE_AT_A_TIME):
        server.requests.clear()
        bare.check(data, *flags)
        orders.append(sent(server))
    assert orders[0] == orders[1]


def test_no_judge_is_called_after_ctrl_c_in_python(project, server):
    data = numbered(40, JUDGED, judge=server.model())
    assert calls_after_ctrl_c(project, server, data, 4, chat(APPROVAL)) == 0


def test_no_call_is_retried_after_ctrl_c_in_python(project, server):
    refusal = failure(429, headers={"retry-after-ms": 20})
    assert calls_after_ctrl_c(project, server, numbered(40, on=server.model()), 4, refusal) == 0


def test_no_conversation_goes_on_after_ctrl_c_in_python(project, server):
    talks = ({"name": n, "turns": [{"prompt": "one"}, {"prompt": "two"}]} for n in "abcd")
    assert calls_after_ctrl_c(project, server, suite(*talks, on=server.model()), 4, chat()) == 0


def test_no_call_that_waited_for_the_budget_is_made_after_ctrl_c_in_python(project, server):
    data = numbered(40, on=server.model(model="m"), prices=CENT_A_CALL)
    assert calls_after_ctrl_c(project, server, data, 1, chat(), budget=5) == 0


def test_an_embedder_has_its_own_max_workers(bare, server):
    load = loaded(server, gather=2)
    cases = (case(check("similarity", f"like {n}"), name=n, prompt=n) for n in prompts(6))
    assert (bare.run(suite(*cases, embedder=server.model(max_workers=2)))["ok"], load.peak) == (
        6,
        2,
    )


def test_a_latency_that_grows_with_the_load_lowers_the_limit(bare, server):
    load = loaded(server, seconds=0.06, slots=1)
    assert bare.run(numbered(50, on=server.model()))["ok"] == 50
    assert load.peak <= 8 and min(load.levels[-20:]) <= 2
