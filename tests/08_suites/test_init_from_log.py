"""`init --from`: the suite that a log becomes."""

import json
import re

import pytest
from support import ROOT, fake, json_lines, outputs

pytestmark = pytest.mark.in_process


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("a"), assistant("b"), user("c")]
REPLY = {"choices": [{"message": assistant("d")}]}


@pytest.fixture
def cases_from(project):
    """The cases for a log: rows are JSON Lines, and text is CSV."""

    def init(log, *flags, **options):
        if isinstance(log, list):
            log = project.write("log.jsonl", json_lines(log))
        elif isinstance(log, str):
            log = project.write("log.csv", log)
        (project.folder / "new.json").unlink(missing_ok=True)
        project.cli("init", "new.json", "--from", log, *flags, status=0, **options)
        return json.loads(project.read("new.json"))["cases"]

    return init


def said(cases):
    return [each.get("prompt") or each["messages"] for each in cases]


def prompts(*texts):
    return [{"prompt": text} for text in texts]


LOGS = {
    "prompts": ([{"question": "a", "answer": "b"}, {"userMessage": "c"}, "d"], ["a", "c", "d"]),
    "messages": ([{"messages": [SYSTEM, *TALK, assistant("d")]}], [TALK]),
    "history-apart": ([{"question": "c", "history": TALK[:2]}], [TALK]),
    "requests": ([{"request": {"model": "m", "messages": TALK}, "response": REPLY}], [TALK]),
    "bodies": ([{"body": '{"message": "a"}'}, {"request": {"body": {"query": "b"}}}], ["a", "b"]),
    "gemini": ([{"contents": [{"role": "user", "parts": [{"text": "a"}]}]}], ["a"]),
    "one-array": ([prompts("a", "b")], ["a", "b"]),
    "interleaved": (
        [each | {"session_id": "s"} for each in TALK[:2]]
        + [user("z", session_id="t"), user("c", session_id="s")],
        [TALK, "z"],
    ),
    "no-sessions": (TALK, ["a", "c"]),
    "csv": ("Time,User Message,Bot Reply\n1,返品できますか？,はい\n", ["返品できますか？"]),
    "csv-lines": ("chat_id,role,content\n1,user,a\n1,assistant,b\n1,user,c\n", [TALK]),
    "csv-messages": ('id,messages\n1,"' + json.dumps(TALK).replace('"', '""') + '"\n', [TALK]),
    "duplicates": (prompts("Can I?", "can  i", "Can I?"), ["Can I?"]),
    "session-zero": (
        [each | {"chat_id": n} for each in TALK[:2] for n in (0, 1)]
        + [user("c", chat_id=0), user("z", chat_id=1)],
        [TALK, [*TALK[:2], user("z")]],
    ),
    "prompt-after-messages": ([{"prompt": "c", "messages": TALK[:2]}], [TALK]),
    "pairs": ([{"question": "c", "chat_history": [["a", "b"]]}], [TALK]),
    "other-columns": (
        [
            {"prompt": "a", "role": "admin"},
            {"query": "b", "tool": "web"},
            {"prompt": "c", "trace_id": "1", "span_id": "2", "name": "chat"},
        ],
        ["a", "b", "c"],
    ),
    "senders": ([{"sender": "user", "text": "a"}, {"sender": "bot", "text": "b"}], ["a"]),
    "role-and-text": (
        [{"chat_id": 1, "role": m["role"], "text": m["content"]} for m in TALK],
        [TALK],
    ),
    "csv-titles": ("Chat ID,Role,Message\n1,User,a\n1,Assistant,b\n1,User,c\n", [TALK]),
    "levels": ([{"level": "INFO", "message": "started"}, {"level": "INFO", "query": "a"}], ["a"]),
    "envelopes": ([{"inputs": {"question": "a"}}, {"data": {"prompt": "b"}}], ["a", "b"]),
    "not-duplicates": (prompts("1.5 mg", "15 mg", "2+2", "2-2"), ["1.5 mg", "15 mg", "2+2", "2-2"]),
    "quoted": (prompts('"a"'), ['"a"']),
}


@pytest.mark.parametrize("name", LOGS)
def test_what_a_log_gives(cases_from, name):
    log, expected = LOGS[name]
    assert said(cases_from(log)) == expected


def test_every_trace_with_a_question_gives_it(cases_from):
    traces = [p for p in (ROOT / "tests/traces").glob("*.json*") if "steps" not in p.name]
    asked = {p.name: said(cases_from(p)) for p in traces if p.name != "langgraph-updates.jsonl"}
    assert len(asked) > 25
    assert asked == {name: ["I am customer c1. Please refund my order."] for name in asked}


def test_a_long_conversation_keeps_its_end(cases_from):
    messages = [(assistant if n % 2 else user)(str(n)) for n in range(41)]
    assert said(cases_from([{"messages": messages}])) == [messages[-11:]]


def test_cases_are_named_by_their_words(cases_from):
    long = "What is the price of the big "
    cases = cases_from(prompts("Where's my order?", "👍", "返品は？", long + "A", long + "B"))
    names = [each["name"] for each in cases]
    assert len(set(names)) == 5
    assert {"wheres-my-order", "返品は", "what-is-the-price-of-the-big"} < set(names)


def test_the_selection_is_varied_and_seeded(cases_from):
    rare = ["Reset a password", "Cancel this subscription", "返品できますか"]
    log = prompts(*(f"Where is my order {n}?" for n in range(200)), *rare)
    first, again, other = (said(cases_from(log, "--limit", 5, "--seed", n)) for n in (1, 1, 2))
    assert len(first) == 5 and set(rare) < set(first)
    assert first == again != other
    assert len(cases_from(log)) == 50


PRIVATE = {
    "Write to {}": "jane.doe@acme-corp.com",
    "メールは{}です": "taro@docomo.ne.jp",
    "電話は{}です": "090-1234-5678",
    "Call {}": "(415) 867-5309",
    "My card is {}": "4111 1111 1111 1111",
    "IBAN {}": "DE89 3704 0044 0532 0130 00",
    "My SSN is {}": "219-09-9999",
    "My key is sk-proj-{}": fake(48),
    "password: {}": f"{fake(12)}7",
    "Open postgres://bob:{}@db.acme.test/x": fake(13),
    "From the environment: {}": fake(22),
}


def test_no_personal_data_or_credential_is_written_anywhere(cases_from):
    texts = [text.format(value) for text, value in PRIVATE.items()]
    log = [{"messages": [user(text), assistant(text), user(text)]} for text in texts]
    cases = cases_from(log, env={"BOT_API_KEY": fake(22)})
    written = re.sub(r"[\W_]", "", str(cases).lower())
    assert len(cases) == len(PRIVATE)
    assert not [v for v in PRIVATE.values() if re.sub(r"[\W_]", "", v.lower()) in written]


def test_a_value_keeps_its_stand_in(cases_from):
    messages = [user("kim@acme-corp.com or lee@acme-corp.com"), assistant("?")]
    (talk,) = said(cases_from([{"messages": [*messages, user("LEE@acme-corp.com")]}]))
    assert talk[0]["content"] == "person1@example.com or person2@example.com"
    assert talk[2]["content"] == "person2@example.com"


def test_a_value_that_is_repeated_without_its_label_keeps_its_stand_in(cases_from):
    messages = [user("My phone is 4158675309"), assistant("?"), user("Yes, 4158675309")]
    assert said(cases_from([{"messages": messages}]))[0][2] == user("Yes, +1 202-555-0101")


def test_an_address_in_a_url_is_replaced(cases_from):
    assert "jane" not in str(cases_from(prompts("https://a.test/?to=jane.roe%40acme-corp.com")))


AWKWARD = [
    *("Hello {name}", "{{x}} {% if %}", "${HOME}", "{prompt}", '{"a": {"b": 1}}', "{a.b}"),
    *("no", "0123", "null", "a: b # c", "- y", "\"\"\"'''\\", "one\ttwo\r\nthree"),
    *("\x00\x1b[31m\x7f\x85\u2028z", "返品できますか？"),
]


@pytest.mark.parametrize("name", ["new.yaml", "new.toml", "new.json"])
def test_the_suite_sends_what_was_logged_and_is_a_gate(project, name):
    history = [user("{a}"), assistant("{{b}}"), user("Is it 30 {days}?")]
    project.write("log.jsonl", json_lines([*prompts(*AWKWARD), {"messages": history}]))
    assert "16 cases" in project.cli("init", name, "--from", "log.jsonl", status=0).stdout
    recorded = project.run(name, "--strict", command="record")
    assert sorted(outputs(recorded)) == sorted([*AWKWARD, "Is it 30 {days}?"])
    assert project.check(name, "--strict")["verdict"] == "pass"
    project.write(name, project.read(name).replace("it 30", "it 3").encode())
    assert project.check(name)["failed"] == 1


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--from", "none.jsonl"], "none.jsonl: cannot be read"),
        (["--from", "other.jsonl"], "other.jsonl: has no prompt"),
        (["--from", "other.csv"], "no header row names any of"),
        (["--from", "log.jsonl", "--limit", "0"], "--limit"),
        (["--from", "log.jsonl", "--limit", "2001"], "--limit"),
        (["--from", "log.jsonl", "--contract", "c.yaml"], "--from cannot go with"),
        (["--limit", "5"], "--limit needs --from"),
    ],
)
def test_bad_input_writes_no_suite(project, flags, problem):
    project.write("log.jsonl", json_lines(prompts("a")))
    project.write("other.jsonl", json_lines([{"status": 200}]))
    project.write("other.csv", "a,b\n1,2\n")
    assert problem in project.cli("init", "new.json", *flags, status=2).stderr
    assert not (project.folder / "new.json").exists()
