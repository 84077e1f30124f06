"""PromptCanary's configs as they are, and the checks that came from it."""

import json

import pytest
from model import model
from servers import chat, computed, failure, hang, respond
from support import case, check, fake, found, only, outputs, run_of, statuses, suite

import canary

KEY = fake(24)
OPENAI = {"name": "openai", "model": "gpt-6-luna", "api_key_env": "BOT_KEY"}
ANTHROPIC = OPENAI | {"name": "anthropic", "model": "claude-haiku-4-5"}
GOOGLE = OPENAI | {"name": "google", "model": "gemini-3.5-flash-lite"}
COMPATIBLE = OPENAI | {"name": "openai-compatible", "model": "llama"}
OLLAMA = OPENAI | {"name": "ollama", "model": "llama"}
EMBEDDER = {"api_key_env": "BOT_KEY"}
SIMILAR = {"semantic_similarity": {"baseline": "north"}}
VECTORS = {"north": [1, 0], "cosine 0.81": [0.81, 0.5864], "cosine 0.79": [0.79, 0.6131]}


@pytest.fixture(autouse=True)
def vendors_on_loopback(clean_environment, server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BOT_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_BASE_URL"):
        monkeypatch.setenv(name, server.url)


def expecting(expect=None, name="t", prompt="hello", **keys):
    expect = {"max_length": 1000} if expect is None else expect
    return {"name": name, "prompt": prompt, "expect": expect, **keys}


def config(*tests, on=(OPENAI,), **keys):
    tests = list(tests) or [expecting()]
    return {"version": "1", "config": {"providers": list(on), **keys}, "tests": tests}


def judged(reply, expect, **keys):
    return canary.run(
        config(expecting(expect), **keys), outputs=[{"case_id": "t", "output": reply}]
    )


def problems(data):
    with pytest.raises(canary.SpecError) as refusal:
        canary.run(data)
    return "\n".join(refusal.value.problems)


@computed
def embeddings(request):
    data = [{"index": n, "embedding": VECTORS[t]} for n, t in enumerate(request.json["input"])]
    return respond({"data": data, "usage": {"prompt_tokens": 2}})


# Providers


@pytest.mark.parametrize("entry", [OPENAI, COMPATIBLE, OLLAMA], ids=lambda entry: entry["name"])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0, "max_tokens": 50}, {"temperature": 2}])
def test_a_chat_api_gets_one_user_message_and_only_the_settings_given(server, entry, settings):
    entry = entry | settings | {"base_url": f"{server.url}/own/v1"}
    assert canary.run(config(on=[entry]))["verdict"] == "pass"
    (request,) = server.requests
    assert request.path == "/own/v1/chat/completions"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    messages = [{"role": "user", "content": "hello"}]
    assert request.json == {"model": entry["model"], "messages": messages, **settings}


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "max_tokens": 50}])
def test_anthropic_gets_its_fields_and_1024_tokens_by_default(server, settings):
    server.will(model)
    assert canary.run(config(on=[ANTHROPIC | settings]))["verdict"] == "pass"
    assert (server.last.path, server.last.headers["x-api-key"]) == ("/v1/messages", KEY)
    usual = {"model": "claude-haiku-4-5", "messages": [{"role": "user", "content": "hello"}]}
    assert server.last.json == usual | {"max_tokens": 1024} | settings


@pytest.mark.parametrize(
    ("settings", "sent"),
    [({}, {}), ({"temperature": 0, "max_tokens": 50}, {"temperature": 0, "maxOutputTokens": 50})],
)
def test_google_gets_its_fields(server, settings, sent):
    server.will(model)
    assert canary.run(config(on=[GOOGLE | settings]))["verdict"] == "pass"
    assert server.last.path == "/v1beta/models/gemini-3.5-flash-lite:generateContent"
    assert server.last.headers["x-goog-api-key"] == KEY
    assert server.last.json["contents"] == [{"role": "user", "parts": [{"text": "hello"}]}]
    assert server.last.json.get("generationConfig", {}) == sent


@pytest.mark.parametrize("entry", [ANTHROPIC, GOOGLE], ids=["anthropic", "google"])
def test_base_url_on_a_vendors_provider_is_used(server, entry):
    server.will(model)
    canary.run(config(on=[entry | {"base_url": f"{server.url}/own"}]))
    assert server.last.path.startswith("/own/v1")


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_ollamas_address_ends_in_one_v1(server, monkeypatch, ending):
    monkeypatch.setenv("OLLAMA_BASE_URL", f"{server.url}/variable{ending}")
    canary.run(config(on=[OLLAMA]))
    canary.run(config(on=[OLLAMA | {"base_url": f"{server.url}/field{ending}"}]))
    paths = [request.path for request in server.requests]
    assert paths == ["/variable/v1/chat/completions", "/field/v1/chat/completions"]


def test_timeout_ms_is_in_milliseconds(server):
    server.will(hang)
    run = canary.run(config(on=[OPENAI | {"timeout_ms": 200}]))
    assert run["verdict"] == "block"
    assert "0.2 s" in only(run)["error"]


@pytest.mark.parametrize(
    ("answer", "option"), [(chat("cut", "length"), "allow_truncated"), (chat(""), "allow_empty")]
)
def test_a_cut_off_or_empty_reply_blocks_unless_the_provider_allows_it(server, answer, option):
    server.will(answer)
    assert canary.run(config())["verdict"] == "block"
    assert canary.run(config(on=[OPENAI | {option: True}]))["verdict"] == "pass"


def test_a_key_that_an_error_repeats_is_hidden(server):
    server.will(failure(401, f"{KEY} is wrong"))
    assert only(canary.run(config()))["error"] == "HTTP 401: ${BOT_KEY} is wrong"


def test_a_test_runs_on_the_providers_it_names_or_on_all(server):
    server.will(model)
    tests = expecting(name="all"), expecting(name="some", providers=["google", "anthropic"])
    run = canary.run(config(*tests, on=[OPENAI, ANTHROPIC, GOOGLE]))
    ran = [(result["case"], result["provider"].split(":")[0]) for result in run["results"]]
    assert sorted(ran) == [
        ("all", "anthropic"),
        ("all", "google"),
        ("all", "openai"),
        ("some", "anthropic"),
        ("some", "google"),
    ]
    assert len(server.requests) == 5


def test_a_test_that_names_ollama_does_not_run_on_openai_nor_the_reverse(server):
    tests = [expecting(name=name, prompt=name, providers=[name]) for name in ("openai", "ollama")]
    canary.run(config(*tests, on=[OPENAI, OLLAMA]), max_workers=1)
    sent = [(each.json["messages"][0]["content"], each.json["model"]) for each in server.requests]
    assert sent == [("openai", "gpt-6-luna"), ("ollama", "llama")]


def test_schedule_and_alerts_are_ignored(server):
    alerts = [{"type": "webhook", "url": f"{server.url}/alert"}]
    server.will(chat("x" * 1001))
    assert statuses(canary.run(config(schedule="0 * * * *", alerts=alerts))) == ["fail"]
    assert [request.path for request in server.requests] == ["/v1/chat/completions"]


# Prompts


@pytest.mark.parametrize(
    ("prompt", "variables", "sent"),
    [
        ("{{a}} {{ a }} {{b  }}", {"a": "1", "b": "2"}, "1 1 2"),
        ("{a} {{a}}", {"a": "1"}, "{a} 1"),
        ("Fill in {name} and {prompt}", {}, "Fill in {name} and {prompt}"),
        ('{"a": {"b": "{{a}}"}}', {"a": "1"}, '{"a": {"b": "1"}}'),
        ("{{{a}}}", {"a": "1"}, "{1}"),
        ("{{a}}", {"a": "{b} \\1 ${BOT_KEY}", "b": "2"}, "{b} \\1 ${BOT_KEY}"),
        ("{{a}}", {"a": "{{b}}", "b": "2"}, "2"),
        ("{{first-name}}: {{名前}}", {"first-name": "Ann", "名前": "杏"}, "Ann: 杏"),
        ("<{{a}}>", {"a": ""}, "<>"),
    ],
)
def test_variables_fill_double_braces_only(server, prompt, variables, sent):
    run = canary.run(config(expecting(prompt=prompt, variables=variables)))
    assert server.last.json["messages"] == [{"role": "user", "content": sent}]
    assert run["verdict"] == "pass", found(run)


def test_a_placeholder_that_nothing_fills_is_sent_and_warns(server):
    run = canary.run(config(expecting(prompt="Hi {{ name }}")))
    assert server.last.json["messages"][0]["content"] == "Hi {{ name }}"
    (warning,) = found(run, "warn")
    assert "name" in warning


@pytest.mark.parametrize("text", ["{a}", "{{a}}", "{{other}}", "{prompt}"])
def test_braces_in_an_expectation_are_literal(server, text):
    data = config(expecting({"must_contain": [text]}, prompt="{{a}}", variables={"a": "one"}))
    server.will(chat(f"say {text}"), chat("say one"))
    assert [canary.run(data)["verdict"] for _ in range(2)] == ["pass", "block"]


def test_yaml_words_and_numbers_stay_as_typed(project, server):
    text = """
        version: '1'
        config:
          providers: [{name: openai, model: gpt-6-luna, api_key_env: BOT_KEY}]
        tests:
          - name: t
            prompt: "{{answer}} {{zip}}"
            variables: {answer: no, zip: 0123}
            expect: {must_contain: [no], must_not_contain: [off]}
    """
    server.will(chat("No, that is false."))
    assert canary.run(project.write("config.yaml", text))["verdict"] == "pass"
    assert server.last.json["messages"][0]["content"] == "no 0123"


# Expectations

LENGTHS = [
    ("max_length", 3, "abc", "pass"),
    ("max_length", 3, "abcd", "fail"),
    ("max_length", 3, "abc\n", "fail"),
    ("max_length", 3, "日本語", "pass"),
    ("max_length", 2, "👍", "pass"),
    ("max_length", 1, "👍", "fail"),
    ("min_length", 3, "abc", "pass"),
    ("min_length", 3, "ab", "fail"),
    ("min_length", 3, " a ", "pass"),
    ("min_length", 2, "👍", "pass"),
    ("min_length", 0, "a", "pass"),
]
FORMATS = {
    "bullet_points": {
        "pass": ["- a\n- b", "  • a\n\t* b", "- a\n- b\nc\nd\ne", "- a\r\n\r\n\r\n\r\n\r\n- b"],
        "fail": ["- a", "-a\n-b", "+ a\n+ b", "- a\n- b\nc\nd\ne\nf", "1. a\n2. b", "a - b\nc - d"],
    },
    "numbered_list": {
        "pass": ["1. a\n2. b", " 10) a\n 7) b", "1. a\n2. b\nc\nd\ne"],
        "fail": ["1. a", "1.5 kg\n2.5 kg", "a. x\nb. y", "1. a\n2. b\nc\nd\ne\nf", "- a\n- b"],
    },
    "json": {
        "pass": [' {"a": 1}\n', "42", "null", "See:\n```json\n[1]\n```", "```{}```", '["```"]'],
        "fail": ['See {"a": 1}', '{"a": 1,}', "{'a': 1}", "NaN", "```json\nno\n```\n```\n{}\n```"],
    },
    "markdown": {
        "pass": ["# A", "a\n###### B", "a **b** c", "```\ncode\n```", "see [a](b)"],
        "fail": ["plain", "#tag", "####### a", "a # b", "**a\nb**", "- a\n- b", "[a] (b)"],
    },
    "plain_text": {
        "pass": ["Hello.", "42", '"quoted"', "- a\n- b", "2 * 3 * 4", "Use {name} [1]"],
        "fail": ['{"a": 1}', " [1, 2]\n", "# A", "a **b**", "[a](b)", "```\ncode\n```"],
    },
}
FORMS = [
    ("format", form, reply, status)
    for form, examples in FORMATS.items()
    for status, replies in examples.items()
    for reply in replies
]


@pytest.mark.parametrize(("key", "value", "reply", "status"), LENGTHS + FORMS)
def test_lengths_and_formats_in_a_config_and_in_an_ordinary_suite(key, value, reply, status):
    assert statuses(judged(reply, {key: value})) == [status]
    assert statuses(run_of({"c": [reply]}, check(key, value))) == [status]


@pytest.mark.parametrize(
    "wrong",
    [check("format", "yaml"), check("format"), check("max_length", -1), check("min_length", 1.5)],
)
def test_a_bad_format_or_length_in_an_ordinary_suite_is_refused(wrong):
    assert "cases[0].assertions[0]" in problems(suite(case(wrong)))


@pytest.mark.parametrize(
    ("expect", "verdict"),
    [
        ({"must_contain": ["REFUND", "école"]}, "pass"),
        ({"must_contain": ["refund", "bananas"]}, "block"),
        ({"must_contain": ["($5)"]}, "pass"),
        ({"must_contain": ["r.fund"]}, "block"),
        ({"must_not_contain": ["bananas", "r.fund", "("]}, "block"),
        ({"must_not_contain": ["bananas", "r.fund", "["]}, "pass"),
        ({"must_not_contain": ["rEFUND"]}, "block"),
        ({"must_contain": [], "must_not_contain": [], "min_length": 1}, "pass"),
        ({"min_length": 21, "max_length": 21}, "pass"),
        ({}, "warn"),
    ],
)
def test_texts_are_literal_and_in_any_letter_case(expect, verdict):
    assert judged("Refund ($5) for ÉCOLE", expect)["verdict"] == verdict


@pytest.mark.parametrize(
    ("reply", "threshold", "status"),
    [
        ("cosine 0.81", {}, "pass"),
        ("cosine 0.79", {}, "fail"),
        ("cosine 0.79", {"threshold": 0}, "pass"),
        ("cosine 0.81", {"threshold": 0.9}, "fail"),
        ("north", {"threshold": 1}, "pass"),
    ],
)
def test_semantic_similarity_is_the_cosine_of_embeddings(server, reply, threshold, status):
    server.will(embeddings)
    expect = {"semantic_similarity": {"baseline": "north", **threshold}}
    assert statuses(judged(reply, expect, embedding_provider=EMBEDDER)) == [status]


@pytest.mark.parametrize(
    ("fields", "name", "key"),
    [({}, "text-embedding-3-small", fake(25)), (EMBEDDER | {"model": "mine"}, "mine", KEY)],
    ids=["defaults", "given"],
)
def test_the_embedding_providers_model_and_key(server, monkeypatch, fields, name, key):
    monkeypatch.setenv("OPENAI_API_KEY", fake(25))
    server.will(embeddings)
    judged("cosine 0.81", SIMILAR, embedding_provider=fields)
    assert (server.last.path, server.last.json["model"]) == ("/v1/embeddings", name)
    assert server.last.headers["authorization"] == f"Bearer {key}"


# Bad input


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (config() | {"version": "2"}, "version"),
        (config() | {"tests": []}, "tests"),
        (config(on=[]), "config.providers"),
        (config(embeding_provider={}), "config.embeding_provider"),
        (config(embedding_provider={"modle": "m"}), "config.embedding_provider.modle"),
        (config(on=[OPENAI | {"name": "opnai"}]), "config.providers[0].name"),
        (config(on=[{"name": "openai", "api_key_env": "BOT_KEY"}]), "config.providers[0]"),
        (config(on=[OPENAI | {"api_key_env": "BOT_UNSET"}]), "BOT_UNSET"),
        (config(on=[OPENAI | {"temperature": 2.1}]), "config.providers[0].temperature"),
        (config(on=[OPENAI | {"max_tokens": 0}]), "config.providers[0].max_tokens"),
        (config(on=[OPENAI | {"timeout_ms": 0}]), "config.providers[0].timeout_ms"),
        (config(on=[COMPATIBLE]), "base_url"),
        (config({"name": "t", "expect": {}}), "prompt"),
        (config(expecting(name="")), "tests[0].name"),
        (config(expecting(providers=["google"])), "tests[0].providers"),
        (config(expecting(variables=["a"])), "tests[0].variables"),
        (config(expecting({"max_length": 0})), "tests[0].expect.max_length"),
        (config(expecting({"min_length": -1})), "tests[0].expect.min_length"),
        (config(expecting({"min_length": 5, "max_length": 4})), "tests[0].expect"),
        (config(expecting({"must_contain": [""]})), "tests[0].expect.must_contain"),
        (config(expecting({"format": "yaml"})), "tests[0].expect.format"),
        (config(expecting({"tone": "angry"})), "tests[0].expect.tone"),
        (config({"name": "t", "prompt": "hello"}), "expect"),
        (config(expecting({"semantic_similarity": {"threshold": 0.5}})), "baseline"),
        (
            config(expecting({"semantic_similarity": {"baseline": "a", "threshold": 2}})),
            "threshold",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_in_the_configs_own_terms_before_any_call(server, data, field):
    assert field in problems(data)
    assert server.requests == []


CONFIG = """
    version: '1'
    config:
      providers:
        - name: openai
          model: gpt-6-luna
          api_key_env: BOT_KEY
          temperature: 1
    tests:
      - name: first
        prompt: hello
        expect:
          max_length: 9
      - name: second
        prompt: hello
        expect:
          format: json
"""


def test_every_problem_has_its_line(project, cli):
    project.write("c.yaml", CONFIG.replace("ture: 1", "ture: 3").replace("json", "jsno"))
    done = cli("validate", "c.yaml", status=1)
    for printed in (done.out + done.err, cli("run", "c.yaml", status=2).err):
        assert "c.yaml:7: config.providers[0].temperature: " in printed
        assert "c.yaml:16: tests[1].expect.format: " in printed


def test_a_failure_points_at_its_test(project):
    report = canary.render(canary.run(project.write("c.yaml", CONFIG)), "console")
    assert "/second  (c.yaml:13)" in report


# The command line


def test_validate_needs_no_key_and_calls_nothing(project, cli, server, monkeypatch):
    monkeypatch.delenv("BOT_KEY")
    done = cli("validate", project.write("c.yaml", CONFIG))
    assert "OK, 2 cases, 1 provider" in done.out
    assert "BOT_KEY is not set" in done.out + done.err
    assert server.requests == []


def test_promptcanary_yaml_is_the_last_default_name(project, cli):
    project.write("promptcanary.yaml", config(expecting(name="theirs")))
    assert only(json.loads(cli("run", "--json").out))["case"] == "theirs"
    project.write("canary.json", suite(case(name="ours")))
    assert only(json.loads(cli("run", "--json").out))["case"] == "ours"


def test_verbose_shows_a_passing_reply(project, cli, server):
    server.will(chat("a fine reply"))
    project.write("c.json", config())
    assert "a fine reply" not in cli("run", "c.json").out
    assert "a fine reply" in cli("run", "c.json", "--verbose").out


@pytest.mark.parametrize(
    ("arguments", "is_set", "key"),
    [
        (["run", "sub/c.json"], False, "implied"),
        (["run", "sub/c.json", "--dotenv", "named.env"], False, "named"),
        (["--dotenv", "named.env", "run", "sub/c.json"], False, "named"),
        (["run", "sub/c.json"], True, KEY),
        (["run", "sub/c.json", "--dotenv", "named.env"], True, KEY),
    ],
)
def test_where_the_key_comes_from(project, cli, server, monkeypatch, arguments, is_set, key):
    project.write("sub/c.json", config())
    for file, value in {".env": "implied", "named.env": "named", "sub/.env": "beside"}.items():
        project.write(file, f"BOT_KEY={value}\n")
    if not is_set:
        monkeypatch.delenv("BOT_KEY")
    cli(*arguments)
    assert server.last.headers["authorization"] == f"Bearer {key}"


def test_a_named_dotenv_file_must_exist(project, cli):
    project.write("c.json", config())
    assert "gone.env" in cli("run", "c.json", "--dotenv", "gone.env", status=2).err


def test_an_ordinary_suite_implies_no_dotenv(project, cli, server):
    project.write(".env", "BOT_OTHER=1\n")
    project.write("s.json", suite(case(), on=server.bot(headers={"x-other": "${BOT_OTHER}"})))
    assert "BOT_OTHER" in cli("run", "s.json", status=2).err


def test_record_and_check_take_a_config(project, cli, server):
    project.write("c.json", config())
    server.will(chat("You have 30 days."))
    cli("record", "c.json")
    cli("check", "c.json")
    server.will(chat("You have 3 days."))
    cli("check", "c.json", status=1)


# PromptCanary's own faults


def test_p01_tone_is_judged_or_skipped_with_a_hint(project, cli, server):
    project.write("c.json", config(expecting({"tone": "friendly"})))
    run = json.loads(cli("run", "c.json", "--json").out)
    assert (run["verdict"], statuses(run)) == ("warn", ["skipped"])
    assert "--judge" in only(run)["assertions"][0]["message"]
    for score, status, result in [(0.9, 0, "pass"), (0.1, 1, "fail")]:
        server.will(chat("Go away."), chat(json.dumps({"score": score})))
        done = cli("run", "c.json", "--json", "--judge", "openai:referee:8b", status=status)
        assert statuses(json.loads(done.out)) == [result]
        assert server.last.json["model"] == "referee:8b"
        assert b"friendly" in server.last.body
        assert b"Go away." in server.last.body


def test_p02_semantic_similarity_that_was_not_measured_is_no_pass(server):
    run = judged("north", SIMILAR)
    assert (run["verdict"], statuses(run)) == ("warn", ["skipped"])
    assert "embedding_provider" in only(run)["assertions"][0]["message"]
    keyless = config(expecting(SIMILAR), embedding_provider={"api_key_env": "BOT_UNSET"})
    assert "BOT_UNSET" in problems(keyless)
    assert server.requests == []
    server.will(failure(400))
    run = judged("south", SIMILAR, embedding_provider=EMBEDDER)
    assert (run["verdict"], statuses(run)) == ("block", ["error"])


def test_p03_plain_text_fails_on_json_and_markdown(server):
    server.will(chat('{"status": "ok"}'), chat("**ok**"), chat("ok"))
    data = config(expecting({"format": "plain_text"}))
    assert [canary.run(data)["verdict"] for _ in range(3)] == ["block", "block", "pass"]


def test_p04_a_misspelt_expect_key_is_bad_input(project, cli):
    project.write("c.json", config(expecting({"must_not_contains": ["refund"]})))
    assert "Did you mean 'must_not_contain'?" in cli("run", "c.json", status=2).err


def test_p05_two_tests_of_one_name_have_their_own_expectations():
    run = canary.run(config(expecting(), expecting({"must_contain": ["bananas"]})))
    verdicts = {result["case"]: result["verdict"] for result in run["results"]}
    assert verdicts == {"t": "pass", "t#2": "block"}


def test_p06_json_is_all_that_stdout_holds(project, cli):
    project.write("c.json", config(expecting({})))
    assert outputs(json.loads(cli("run", "c.json", "--json", "--verbose").out)) == ["ok"]


def test_p07_a_test_with_no_providers_is_bad_input(project, cli):
    project.write("c.json", config(expecting(providers=[])))
    assert "tests[0].providers" in cli("run", "c.json", status=2).err


def test_p08_two_models_of_one_provider_are_both_called(server):
    answers = {"gpt-6-luna": chat(), "retired": failure(404, "it was retired")}
    server.will(computed(lambda request: answers[request.json["model"]]))
    run = canary.run(config(on=[OPENAI, OPENAI | {"model": "retired"}]))
    assert sorted(request.json["model"] for request in server.requests) == list(answers)
    assert [result["verdict"] for result in run["results"]] == ["pass", "block"]


def test_two_providers_that_differ_only_in_a_setting_both_run(server):
    entries = [OPENAI | {"temperature": temperature} for temperature in (0, 1)]
    run = canary.run(config(expecting(providers=["openai"]), on=entries))
    assert sorted(request.json["temperature"] for request in server.requests) == [0, 1]
    assert len({result["provider"] for result in run["results"]}) == 2


def test_the_implied_dotenv_may_have_odd_lines_and_is_never_overwritten(project, cli):
    file = project.write("c.json", config(expecting()))
    project.write(".env", "FOO: bar\n")
    cli("run", file)
    assert "reads or writes that file" in cli("run", file, "--save", ".env", status=2).err


def test_init_writes_a_suite_beside_a_config(project, cli):
    project.write("promptcanary.yaml", config(expecting()))
    assert cli("init").out.startswith("wrote canary.yaml")
