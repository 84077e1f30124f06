"""Opt-in: suites against a real model that llama.cpp serves. See docs/development.md."""

import contextlib
import functools
import http.client
import os
import socket
import subprocess

import pytest
from support import app_that_says, case, check, eventually, found, only, provider, statuses, suite

import canary

SERVER, MODEL = map(os.environ.get, ["CANARY_TEST_LLAMA_SERVER", "CANARY_TEST_GGUF"])
EMBEDDER = os.environ.get("CANARY_TEST_EMBEDDER_GGUF")
KEY = "local-test-key"

pytestmark = pytest.mark.skipif(
    not (SERVER and MODEL), reason="set CANARY_TEST_LLAMA_SERVER and CANARY_TEST_GGUF"
)


def is_healthy(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextlib.contextmanager
def serving(model, flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += f" --alias small --host 127.0.0.1 --port {port} -t 1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([SERVER, "-m", model, *flags.split()], **quiet) as server:
        try:
            eventually(lambda: is_healthy(port), seconds=120)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def llama():
    with serving(MODEL, f"-c 2048 -np 1 --api-key {KEY}") as url:
        yield url


@pytest.fixture(scope="module")
def embedder():
    if not EMBEDDER:
        pytest.skip("set CANARY_TEST_EMBEDDER_GGUF")
    with serving(EMBEDDER, "--embeddings") as url:
        yield provider("openai", "small", base_url=f"{url}/v1", max_chars=400)


@pytest.fixture(params=["chat", "responses", "anthropic"])
def model(request, llama, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    options = {"temperature": 0, "max_tokens": 80, "timeout": 80, "api_key_env": "LLAMA_KEY"}
    if request.param == "anthropic":
        return provider("anthropic", "small", base_url=llama, **options)
    return provider("openai", "small", base_url=f"{llama}/v1", api=request.param, **options)


def test_one_changed_line_of_the_prompt_turns_the_build_red(either, model):
    asks = case(check("contains", "30"), prompt="How many days do I have to return an item?")
    data = suite(asks, on=model, system_prompt_file="prompt.txt")
    for days, verdict in [(30, "pass"), (14, "block")]:
        either.write(
            "prompt.txt", f"Answer in one sentence. Items can be returned for {days} days."
        )
        result = only(either.run(data))
        assert (result["verdict"], result["error"]) == (verdict, "")
        assert str(days) in result["output"]


def test_the_history_reaches_the_model_and_usage_comes_back(bare, model):
    turns = [
        {"prompt": "What is the capital of France?"},
        {
            "prompt": "Name one famous museum in that city.",
            "assertions": [check("contains", "Louvre")],
        },
    ]
    prices = {"small": {"input": 1, "output": 1}}
    run = bare.run(suite({"name": "c", "turns": turns}, on=model, prices=prices))
    (sample,) = only(run)["samples"]
    assert run["verdict"] == "pass"
    assert sample["cost_usd"] == pytest.approx(
        (sample["input_tokens"] + sample["output_tokens"]) / 1e6
    )


def test_a_cut_off_reply_and_a_wrong_key_are_errors(bare, model):
    model["options"]["max_tokens"] = 3
    data = suite(case(prompt="Tell me a long story."), on=model)
    assert "cut off" in only(bare.run(data))["error"]
    assert "HTTP 401" in only(bare.run(data, env={"LLAMA_KEY": "another-key"}))["error"]


def through_an_sdk(prompt, api, streams):
    import anthropic
    import openai

    system = os.environ.get("BOT_SYSTEM", "Answer in one sentence.")
    request = {"model": "small", "max_tokens": 30, "stream": streams}
    user = {"role": "user", "content": prompt}
    if api == "anthropic":
        reply = anthropic.Anthropic().messages.create(system=system, messages=[user], **request)
    else:
        messages = [{"role": "system", "content": system}, user]
        usage = {"stream_options": {"include_usage": True}} if streams else {}
        reply = openai.OpenAI().chat.completions.create(messages=messages, **request, **usage)
    return "".join(each.to_json(warnings=False) for each in (reply if streams else [reply]))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_bot_on_an_sdk_replays_with_no_server_and_no_key(llama, tmp_path, api, streams):
    bot = provider("python", function=functools.partial(through_an_sdk, api=api, streams=streams))
    data = suite(case(check("max_output_tokens", 30), prompt="Name a colour."), on=bot)
    tape = tmp_path / "calls.jsonl"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(f"{api.upper()}_BASE_URL", f"{llama}/v1" if api == "openai" else llama)
        monkeypatch.setenv(f"{api.upper()}_API_KEY", KEY)
        live = canary.run(data, record_calls=tape)
    replayed = canary.run(data, replay_calls=tape)
    assert (statuses(replayed), only(replayed)["output"]) == (["pass"], only(live)["output"])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("BOT_SYSTEM", "Answer in one word.")
        assert "[-sentence-]{+word+}" in only(canary.run(data, replay_calls=tape))["error"]


def test_a_real_embedder_sees_meaning_where_the_hash_sees_none(either, embedder):
    wanted = check("similarity", "Your money will be refunded.", threshold=0.5)
    replies = ["We are going to reimburse you.", "The cat sleeps on the sofa. " * 200]
    data = suite(*(case(wanted, name=str(n), prompt=text) for n, text in enumerate(replies)))
    assert statuses(either.run(data)) == ["fail", "fail"]
    assert statuses(either.run(data | {"embedder": embedder})) == ["pass", "fail"]


def test_a_real_embedder_tells_a_paraphrase_from_another_subject(bare, embedder):
    bare.record(app_that_says(bare, {"c": "Your money will be refunded."}))
    data = app_that_says(bare, {"c": "We are going to reimburse you."}, embedder=embedder)
    assert bare.check(data)["verdict"] == "warn"
    data = app_that_says(bare, {"c": "The cat sleeps on the sofa."}, embedder=embedder)
    assert found(bare.check(data), "block") == ["now says something unrelated"]
