"""`run(executor=)`, and the option `rpm`."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from manual import blocks
from servers import chat, failure
from support import CANARY, ROOT, case, check, found, provider, suite

import canary

APP = """
    import os
    def reply(prompt, messages):
        open(os.path.join(os.path.dirname(__file__), "pids"), "a").write(f"{os.getpid()}\\n")
        if prompt == "die":
            os._exit(1)
        return {"output": f"{len(messages)} {prompt}", "cost_usd": 0.25}
"""
PLUGIN = (
    "import canary\n@canary.register_check('odd')\ndef odd(reply): return '7' not in reply.text"
)
SUITE = suite(
    case(
        check("regex", r"\d \d"), check("odd"), prompt="{n}", matrix={"n": [*range(12)]}, repeat=2
    ),
    case(check("no_pii"), check("stable"), name="leak", prompt="jane.doe@example.org", repeat=2),
    {"name": "talk", "turns": [{"prompt": "a"}, {"prompt": "b", "assertions": [check("odd")]}]},
    case(check("contains", "1"), name="alone", setup=["true"]),
    on=provider("python", function="app.py:reply"),
    plugins=["plugin.py"],
    packs=["support-assistant"],
)


def timeless(run):
    return json.loads(json.dumps(run), object_hook=lambda each: each | {"latency_ms": None})


@pytest.fixture
def file(project):
    project.write("app.py", APP)
    project.write("plugin.py", PLUGIN)
    return project.folder / project.file_for(SUITE)


def processes(method="spawn"):
    return ProcessPoolExecutor(2, mp_context=multiprocessing.get_context(method))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["threads", "spawn", "fork"])
def test_the_result_is_that_of_one_process_and_the_next_run_sees_an_edit(project, file, kind):
    alone = canary.run(file)
    (project.folder / "pids").unlink()
    with ThreadPoolExecutor(4) if kind == "threads" else processes(kind) as executor:
        spread = canary.run(canary.load(file), executor=executor)
        assert (str(os.getpid()) in project.read("pids").split()) == (kind == "threads")
        assert timeless(spread) == timeless(alone)
        assert (spread["spend"]["usd"], spread["failed"]) == (7.25, 2)
        assert "jane.doe" not in json.dumps(spread)
        project.write("app.py", APP.replace("{len(messages)}", "5"))
        edited = canary.run(file, executor=executor, k="talk")
        assert edited["results"][0]["output"] == "5 b"


def test_data_outputs_and_a_judge_reach_other_processes(server):
    server.will(chat('{"score": 1, "reason": "kind"}'))
    data = suite(case(check("judge", "Is kind")), on=provider("python", function=str.upper))
    with processes() as executor:
        called = canary.run(data, executor=executor, judge=server.model())
        rows = ({"case_id": "c", "output": text} for text in "ab")
        scored = canary.run(data, outputs=rows, executor=executor, judge=server.model())
        for options in ({"budget": 0}, {"replay_calls": ROOT / "examples/replay/calls.jsonl"}):
            with pytest.raises(canary.SpecError, match="cannot be kept across processes"):
                canary.run(suite(case()), executor=executor, **options)
    assert (called["passed"], called["results"][0]["output"]) == (True, "HELLO")
    assert [each["output"] for each in scored["results"][0]["samples"]] == ["a", "b"]
    assert len(server.requests) == 3


def test_what_an_executor_loses_is_an_error_and_never_a_pass(project, file):
    dies = project.folder / project.write("d.json", SUITE | suite(case(prompt="die")))
    with processes("fork") as executor:
        unsendable = suite(case(), on=provider("python", function=lambda prompt: prompt))
        for given in (unsendable, dies, dies):
            (message,) = found(canary.run(given, executor=executor), "block")
            assert message.startswith("error: the executor failed: ")


def test_a_worker_that_sees_another_suite_calls_nothing(project, file):
    loaded = canary.load(file)
    project.write("suite.json", SUITE | suite(case()))
    with processes("fork") as executor, pytest.raises(canary.SpecError, match="another suite"):
        canary.run(loaded, executor=executor)
    assert not (project.folder / "pids").exists()


def test_threads_share_a_budget(file):
    with ThreadPoolExecutor(8) as executor:
        assert canary.run(file, executor=executor, budget=1)["spend"]["usd"] == 1


def test_the_dask_example_gives_the_report_of_one_process_with_a_copied_file(project, file):
    shutil.copy(CANARY, project.folder)
    shutil.copytree(ROOT / "examples" / "dask", project.folder / "examples" / "dask")
    shutil.copytree(ROOT / "packs", project.folder / "packs")
    command = [sys.executable, *blocks("examples/dask/README.md", "sh")[0].split()[1:-1], file]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True) as client:
        printed = client.communicate(timeout=120)[0]
    callers = set(map(int, project.read("pids").split()))
    assert callers and client.pid not in callers
    assert (client.returncode, printed) == (1, canary.render(canary.run(file), "console"))


def test_rpm_spaces_all_calls_to_one_model_with_retries_and_the_judges(server):
    server.will(failure(429, headers={"retry_after_ms": 1}), chat('{"score": 1, "reason": "a"}'))
    model = server.model(rpm=400)
    data = suite(case(check("judge", "Is kind")), on=model, judge=model, repeat=4)
    started = time.monotonic()
    assert canary.run(data, max_workers=4)["passed"] and len(server.requests) == 9
    for earlier, request in enumerate(server.requests):
        assert request.at - started >= earlier * 0.15


def test_a_replay_does_not_wait_for_its_turn(server, tmp_path, monkeypatch):
    cassette = tmp_path / "calls.jsonl"
    canary.run(suite(case(), on=server.model(), repeat=3), record_calls=cassette)
    monkeypatch.setattr(canary.RateLimiter, "wait", lambda *_: pytest.fail("it waited"))
    slow = suite(case(), on=server.model(rpm=1), repeat=3)
    assert canary.run(slow, replay_calls=cassette)["spend"]["replayed_calls"] == 3
