"""A case's `messages`, variables with fields, and the ids of supplied replies."""

import csv
import io
import json

import pytest
from servers import respond
from support import case, check, found, json_lines, only, outputs, provider, script, suite

import canary

pytestmark = pytest.mark.in_process


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [user("Shipping?"), assistant("3 days."), user("And the cost?")]
REQUEST = {"text": "Hi", "items": [{"sku": "K-1"}], "rivals": ["ClackCo", "Keyz"]}


def talk(messages, *checks, **keys):
    return {"name": "c", "messages": messages, "assertions": list(checks), **keys}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue().encode()


@pytest.fixture(params=["rows.jsonl", "rows.csv"])
def rows_file(request, project):
    encode = as_csv if request.param.endswith(".csv") else json_lines
    return lambda *rows: project.write(request.param, encode(rows))


def test_a_model_gets_the_whole_history_in_one_call(server):
    run = canary.run(suite(talk([SYSTEM, *HISTORY], check("equals", "ok")), on=server.model()))
    (request,) = server.requests
    assert request.json["messages"] == [SYSTEM, *HISTORY]
    assert (run["verdict"], only(run)["prompt"]) == ("pass", "And the cost?")


def test_checks_see_only_the_new_reply():
    checks = check("contains", "3 days"), check("not_contains", "Shipping")
    run = canary.run(suite(talk(HISTORY, *checks)))
    assert [each["result"] for each in only(run)["assertions"]] == ["fail", "pass"]


def test_each_sample_gets_a_history_of_its_own(project):
    source = """
        def reply(prompt, messages):
            said = " ".join(each["content"] for each in messages)
            messages[0]["content"] = "changed"
            messages.append({"role": "assistant", "content": "added"})
            return said
    """
    app = provider("python", function=project.write("app.py", source) + ":reply")
    said = check("equals", "Shipping? 3 days. And the cost?")
    assert project.run(suite(talk(HISTORY, said, repeat=3), on=app))["verdict"] == "pass"


@pytest.mark.parametrize("body", [{"q": "{prompt}"}, {"q": "{prompt}", "id": "{session_id}"}])
def test_an_app_that_takes_no_messages_warns(server, body):
    server.will(respond("ok"))
    run = canary.run(suite(talk(HISTORY, check("contains", "ok")), on=server.bot(body=body)))
    assert "gets only the last of a case's `messages`" in found(run, "warn")[0]


def test_messages_replace_the_suites_prompt_turns_and_system_prompt(server):
    for default in ({"prompt": "Other"}, {"turns": [{"prompt": "Other"}]}):
        data = suite(talk([SYSTEM, *HISTORY]), on=server.model(), system_prompt="No", **default)
        canary.run(data)
    assert [each.json["messages"] for each in server.requests] == [[SYSTEM, *HISTORY]] * 2


def test_variables_fill_every_message_and_text_parts_are_joined(server):
    messages = [SYSTEM | {"content": "In {x}."}, user("a {x}"), assistant("b {x}")]
    messages.append(user([{"type": "text", "text": "c {x}"}]))
    canary.run(suite(talk(messages, matrix={"x": [1, 2]}), on=server.model()))
    sent = [[m["content"] for m in each.json["messages"]] for each in server.requests]
    assert sorted(sent) == [[f"In {x}.", f"a {x}", f"b {x}", f"c {x}"] for x in (1, 2)]


def test_the_judge_sees_the_history(server):
    judged = talk(HISTORY, check("judge", "Answers the question"))
    canary.run(suite(judged, judge=server.model()))
    assert "3 days." in server.requests[0].body.decode()


IMAGE = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "list"),
        ({"messages": 7}, "list"),
        ({"messages": user("Hi")}, "list"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [None]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [user(None)]}, "content"),
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "user"),
        ({"messages": [user([{"type": "text", "text": "What?"}, IMAGE])]}, "content"),
        ({"messages": HISTORY[:2]}, "its role must be `user`"),
        ({"messages": [user("a"), SYSTEM, user("b")]}, "only the first message"),
        ({"messages": HISTORY, "prompt": "Hi"}, "has both 'messages' and 'prompt'"),
        ({"messages": HISTORY, "turns": [{"prompt": "Hi"}]}, "has both 'messages' and 'turns'"),
        ({"messages": [user("{{x}}"), *HISTORY[1:]]}, "no variable fills {{x}}"),
    ],
)
def test_bad_messages_are_bad_input(project, keys, said):
    error = project.refuse(suite({"name": "c", **keys}))
    assert "cases[0]" in error and said in error


def test_a_row_gives_messages(project, server, rows_file):
    name = rows_file({"id": "a", "messages": HISTORY}, {"id": "b", "messages": [user("{{x}}")]})
    run = project.run(suite(on=server.model(), cases_file=name))
    assert [result["case"] for result in run["results"]] == ["a", "b"]
    sent = sorted((each.json["messages"] for each in server.requests), key=len)
    assert sent == [[user("{{x}}")], HISTORY]


def test_a_row_may_hold_messages_as_vendors_log_them(project, server, rows_file):
    logged = [SYSTEM | {"role": "developer"}, *(each | {"name": "x"} for each in HISTORY)]
    project.run(suite(on=server.model(), cases_file=rows_file({"messages": logged})))
    assert server.last.json["messages"] == [SYSTEM, *HISTORY]


def test_a_history_beside_a_rows_prompt_is_not_dropped_in_silence(project, server, rows_file):
    name = rows_file({"prompt": "And the cost?", "messages": HISTORY[:2]})
    run = project.run(suite(on=server.model(), cases_file=name, assertions=[check("equals", "ok")]))
    assert server.last.json["messages"] == HISTORY or "messages" in " ".join(found(run, "warn"))


def test_a_rows_bad_messages_are_reported_with_its_line(project, rows_file):
    name = rows_file({"messages": HISTORY}, {"messages": HISTORY[:2]})
    line = 3 if name.endswith(".csv") else 2
    assert f"{name}:{line}: " in project.refuse(suite(cases_file=name))


def test_columns_that_mean_something_else_stay_variables(project, rows_file):
    name = rows_file({"q": "Hi", "messages": 3, "files": 2})
    data = suite(cases_file=name, prompt="{q}", assertions=[check("not_contains", "{messages}")])
    assert project.run(data, "--strict")["verdict"] == "pass"


@pytest.mark.parametrize("value", [REQUEST, json.dumps(REQUEST)], ids=["data", "json"])
def test_a_placeholder_reaches_a_field(value):
    prompt = "{request.text} {{ request.items[0].sku }} {request.items.0.sku} {request.rivals}"
    listed = check("contains", "{request.rivals}")
    run = canary.run(suite(case(listed, prompt=prompt, vars={"request": value})))
    assert (run["verdict"], outputs(run)) == ("pass", ['Hi K-1 K-1 ["ClackCo", "Keyz"]'])


def test_a_list_in_a_field_stays_a_list_in_a_check():
    rivals = check("not_contains", "{request.rivals}")
    assert not canary.run(suite(case(rivals, prompt="Keyz", vars={"request": REQUEST})))["passed"]


def test_a_variable_with_a_dot_in_its_name_wins():
    variables = {"a": {"b": "field"}, "a.b": "whole"}
    assert outputs(canary.run(suite(case(prompt="{a.b}", vars=variables)))) == ["whole"]


def test_a_field_of_a_row_reaches_the_prompt(project, rows_file):
    data = suite(cases_file=rows_file({"request": REQUEST}), prompt="{request.text}")
    assert outputs(project.run(data)) == ["Hi"]


@pytest.mark.parametrize("column", ["messages", "prompt", "name", "context"])
def test_a_column_named_like_a_key_gives_its_fields(project, rows_file, column):
    data = suite(cases_file=rows_file({column: REQUEST}), prompt=f"{{{column}.text}}")
    assert outputs(project.run(data)) == ["Hi"]


@pytest.mark.parametrize("where", ["case", "suite", "provider"])
def test_a_field_reaches_a_system_prompt(server, where):
    keys = {"case": {}, "suite": {}, "provider": {}} | {where: {"system_prompt": "{r.text}!"}}
    asked = case(vars={"r": REQUEST}, **keys["case"])
    canary.run(suite(asked, on=server.model(**keys["provider"]), **keys["suite"]))
    assert server.last.json["messages"][0] == {"role": "system", "content": "Hi!"}


def test_a_field_reaches_a_providers_options(server):
    asked = case(check("contains", "K-1"), vars={"r": REQUEST})
    bot = server.bot(url=server.url + "/{r.text}", body={"q": "{prompt} {r.items[0].sku}"})
    canary.run(suite(asked, on=bot))
    assert (server.last.path, server.last.json) == ("/Hi", {"q": "hello K-1"})
    command = script("import sys; print(sys.argv[1])", "{r.items[0].sku}")
    assert outputs(canary.run(suite(asked, on=command))) == ["K-1"]


def test_a_field_reaches_the_suites_setup_beside_the_cases_own(project):
    def writes(name):
        return script(f"import sys; open({name!r}, 'w').write(sys.argv[1])", f"{{r.{name}}}")

    first, second = ([writes(name)["options"]["cmd"]] for name in "ab")
    project.run(suite(case(vars={"r": {"a": "1", "b": "2"}}, setup=second), setup=first))
    assert (project.read("a"), project.read("b")) == ("1", "2")


def test_a_missing_field_is_reported(project):
    variables = {"request": REQUEST}
    assert "no variable fills {{request.txt}}" in project.refuse(
        suite(case(prompt="{{request.txt}}", vars=variables))
    )
    run = canary.run(suite(case(check("not_contains", "{request.txt}"), vars=variables)))
    assert "no variable fills {request.txt}" in found(run, "warn")[0]


def test_a_missing_field_in_a_providers_options_warns(server):
    bot = server.bot(body={"q": "{prompt}", "user": "{request.customer_number}"})
    run = canary.run(suite(case(check("contains", "ok"), vars={"request": REQUEST}), on=bot))
    assert "no variable fills {request.customer_number}" in " ".join(found(run, "warn"))


@pytest.mark.parametrize("column", ["case_id", "name", "id"])
def test_outputs_name_a_case_as_rows_do(project, rows_file, column):
    name = rows_file({column: 0, "output": "Free."})
    run = project.run(suite(talk(HISTORY, check("equals", "Free."), name="0")), "--outputs", name)
    assert run["verdict"] == "pass"


def test_one_file_is_both_cases_and_outputs(project, rows_file):
    name = rows_file({"id": 7, "name": "cost", "messages": HISTORY, "output": "Free."})
    assert outputs(project.run(suite(cases_file=name), "--outputs", name)) == ["Free."]


def test_an_output_with_no_id_is_bad_input(project, rows_file):
    error = project.refuse(suite(case()), "--outputs", rows_file({"output": "Free."}))
    assert "missing 'case_id' (or 'name', or 'id')" in error
