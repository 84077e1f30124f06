"""The less usual corners of promptfoo's configs, where a careless translation would pass."""

import json

import pytest
from servers import chat, respond
from support import case, check, found, outputs, statuses, suite, tool
from test_promptfoo import NO, YES, assert_verdicts, asserts, config, grader, group, says, verdicts

pytestmark = pytest.mark.in_process


def service(server, **settings):
    return {"id": server.url, "config": {"body": {"m": "{{prompt}}"}, **settings}}


def test_a_schemas_format_is_skipped_and_its_other_rules_hold(project):
    is_valid = asserts("is-json", {"properties": {"a": {"type": "string", "format": "email"}}})
    run = project.run(config(says('{"a": "x"}', is_valid), says('{"a": 1}', is_valid)))
    assert verdicts(run) == ["warn", "block"]


def test_a_hyphen_after_a_class_is_no_range(project):
    words = asserts("regex", r"^[\w-.]+$")
    assert_verdicts(project, [says("a-b.c", words)], [says("a b", words)])


def test_what_javascript_prints_is_not_taken_for_its_answer(project):
    tool("node")
    project.write("n.js", "module.exports = () => require('fs').writeSync(1, '{\"a\":3}\\n') > 0")
    run = project.run(suite(case(check("javascript", "file://n.js"), check("javascript", "false"))))
    assert statuses(run) == ["pass", "fail"]


def test_other_forms_of_javascript(project):
    tool("node")
    passing = [
        says("hi", asserts("equals", "HI", transform="return output.toUpperCase()\n")),
        says("hi", asserts("javascript", "!!process.mainModule.require('fs')")),
        says("hi", asserts("javascript", "Promise.reject(1), true"), asserts("javascript", "true")),
    ]
    assert_verdicts(project, passing, [])


def test_a_member_with_no_weight_does_not_fail_its_set(project):
    assert_verdicts(project, [says("hi", group(YES, NO | {"weight": 0}))], [says("hi", group(NO))])


def test_a_threshold_fails_if_no_skipped_assertion_could_reach_it(project):
    tests = (says("hi", NO, asserts("llm-rubric", "kind"), threshold=each) for each in (0.9, 0.5))
    assert verdicts(project.run(config(*tests))) == ["block", "warn"]


def test_a_context_assertion_with_no_context_asks_no_judge(project, server):
    test = says("hi", asserts("context-faithfulness"), options={"provider": grader(server)})
    assert (verdicts(project.run(config(test))), server.requests) == (["warn"], [])


def test_a_grader_that_we_lack_leaves_its_assertions_skipped(project):
    run = project.run(config(says("hi", asserts("llm-rubric", "kind", provider="cohere:x"))))
    assert verdicts(run) == ["warn"] and "cohere:x cannot be used" in run["warnings"][0]


def test_a_services_json_is_the_output_and_never_a_report(project, server):
    server.will(respond({"output": "inner", "error": "none", "a": 1}))
    passing = [says("hi", asserts("python", "output['a'] == 1"))]
    assert_verdicts(project, passing, [], providers=[service(server)])


def test_a_member_of_a_body_that_is_json_is_sent_as_data(project, server):
    body = {"j": "{{j}}", "n": "{{n}}", "m": "{{prompt | dump}}"}
    test = says('"hi"', vars={"j": '{"a":1}', "n": "7"})
    project.run(config(test, providers=[service(server, body=body)]))
    assert server.last.json == {"j": {"a": 1}, "n": "7", "m": '"hi"'}


def test_a_variable_in_a_header_is_refused(project, server):
    data = config(says("hi"), providers=[service(server, headers={"x-k": "{{reply}}"})])
    assert "a header can hold {{env.NAME}}" in project.refuse(data)


@pytest.mark.parametrize(
    ("test", "output"),
    [
        (says("{{a}}", vars={"a": "{{b}}", "b": "{{c}}", "c": "deep"}), "deep"),
        (says("x", options={"prefix": "<{{reply}}"}), "<xx"),
        (says("return {{a:1}} {{ b | upper }}"), "return {{a:1}} {{ b | upper }}"),
    ],
)
def test_variables_in_variables(project, test, output):
    assert outputs(project.run(config(test))) == [output]


def test_a_file_in_a_list_of_texts_is_read(project):
    project.write("w.txt", "hi\n")
    assert_verdicts(project, [], [says("hi", asserts("not-contains-any", ["file://w.txt"]))])


def test_a_tests_file_of_variables_is_beside_it(project):
    project.write("more/v.yaml", "reply: beside")
    project.write("more/t.yaml", "- vars: v.yaml")
    assert outputs(project.run(config("file://more/t.yaml"))) == ["beside"]


@pytest.mark.parametrize("settings", [{"generationConfig": "x"}, {"apiKey": "k", "headers": "x"}])
def test_a_config_of_the_wrong_type_is_bad_input(project, settings):
    data = config(says("hi"), providers=[{"id": "openai:a", "config": settings}])
    assert "providers[0]: expected a map" in project.refuse(data)


def test_a_reply_of_tool_calls_is_checked_as_their_list(project, server):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    server.will(chat(None, "tool_calls", tool_calls=[call]))
    model = grader(server)
    model["config"]["tools"] = [{"type": "function", "function": {"name": "find"}}]
    passing = [says("hi", asserts("python", "output[0]['function']['name'] == 'find'"))]
    failing = [says("hi", asserts("not-contains", "find"))]
    assert_verdicts(project, passing, failing, providers=[model])


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [("t.yaml", "tests: [{vars: {reply: a}}]", "not a test"), ("t.csv", "reply\n", "no test")],
)
def test_tests_never_vanish(project, name, text, problem):
    project.write(name, text)
    assert problem in project.refuse(config(f"file://{name}"))


def test_a_misspelt_key_of_the_config_warns(project):
    run = project.run(config(says("hi", YES), defaultTests={"assert": [NO]}))
    assert "Did you mean 'defaultTest'" in run["warnings"][0]


def test_a_chat_with_only_a_system_message_is_sent_as_the_prompt(project, server):
    project.write("system.md", "Say {{reply}}")
    prompt = json.dumps([{"role": "system", "content": "file://system.md"}])
    run = project.run(config(says("hi"), providers=[grader(server)], prompts=[prompt]))
    assert server.last.json["messages"] == [{"role": "user", "content": "Say hi"}]
    assert "no user message" in run["warnings"][0]


def test_a_variable_with_a_default_names_the_model(project, server):
    model = grader(server, "openai:{{ env.MODEL | default('small') }}")
    data = config(says("hi", asserts("contains", "ok")), providers=[model])
    for env, name in (({}, "small"), ({"MODEL": "large"}, "large")):
        assert (found(project.run(data, env=env)), server.last.json["model"]) == ([], name)
