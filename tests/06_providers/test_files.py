"""A case's `files`: each vendor's form, apps, rows, and bad input."""

import base64
import json

import anthropic.types
import pydantic
import pytest
from google.genai.types import Content
from model import model
from openai.types.chat import ChatCompletionUserMessageParam
from openai.types.responses import EasyInputMessageParam
from servers import respond
from support import case, check, found, outputs, provider, script, suite

pytestmark = pytest.mark.in_process

PNG, PDF = b"\x89PNG\r\n\x1a\n\xff\xfe\xfb pixels", b"%PDF-1.4 pages"
PNG_64, PDF_64 = (base64.b64encode(each).decode() for each in (PNG, PDF))
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG_64}", f"data:application/pdf;base64,{PDF_64}"
FILES = ["a photo.PNG", "bill.pdf"]
SAID = check("not_contains", "oops")


@pytest.fixture(autouse=True)
def files(project, server):
    server.will(model)
    return [
        str(project.folder / project.write(*each)) for each in zip(FILES, [PNG, PDF], strict=True)
    ]


def as_the_sdk_reads(kind, message):
    """An SDK's type drops the keys that it does not know, and checks its lists lazily."""
    adapter = pydantic.TypeAdapter(kind)
    read = adapter.validate_python(message)
    return read | {"content": list(read["content"])}


def test_chat_completions(project, server):
    project.run(suite(case(files=FILES), on=server.model(api="chat")))
    (message,) = server.last.json["messages"]
    assert message == as_the_sdk_reads(ChatCompletionUserMessageParam, message)
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF_URL}},
        {"type": "text", "text": "hello"},
    ]


def test_responses(project, server):
    project.run(suite(case(files=FILES), on=server.model(api="responses")))
    (message,) = server.last.json["input"]
    assert message == as_the_sdk_reads(EasyInputMessageParam, message)
    image, pdf, text = message["content"]
    assert (image["image_url"], pdf["file_data"], text["text"]) == (PNG_URL, PDF_URL, "hello")


def test_anthropic(project, server):
    project.run(suite(case(files=FILES), on=server.model("anthropic", "claude-x")))
    (message,) = server.last.json["messages"]
    image, pdf, text = message["content"]
    kinds = {"ImageBlockParam": image, "DocumentBlockParam": pdf, "TextBlockParam": text}
    for kind, part in kinds.items():
        assert pydantic.TypeAdapter(getattr(anthropic.types, kind)).validate_python(part) == part
    assert (image["source"]["data"], pdf["source"]["data"]) == (PNG_64, PDF_64)


def test_gemini(project, server):
    project.run(suite(case(files=FILES), on=server.model("google", "gemini-x")))
    (content,) = server.last.json["contents"]
    image, pdf, text = Content.model_validate_json(json.dumps(content)).parts
    assert (image.inline_data.mime_type, image.inline_data.data) == ("image/png", PNG)
    assert (pdf.inline_data.mime_type, pdf.inline_data.data) == ("application/pdf", PDF)
    assert text.text == "hello"


def test_files_go_with_the_last_of_messages_and_the_first_of_turns(project, server):
    server.will(respond({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}))
    history = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    cases = {"name": "a", "messages": history}, {"name": "b", "turns": [{"prompt": "Hi"}] * 2}
    project.run(suite(*cases, on=server.model(), files="bill.pdf"))
    sent = [[PDF_64 in str(m) for m in each.json["messages"]] for each in server.requests]
    assert sorted(sent) == [[False, False, True], [True], [True, False, False]]


def test_a_changed_file_is_not_replayed(project, server):
    data = suite(case(SAID, files="bill.pdf"), on=server.model(), allow_empty=True)
    project.run(data, "--record-calls", "calls.jsonl")
    assert project.run(data, "--replay-calls", "calls.jsonl")["passed"]
    project.write("bill.pdf", PDF + b" and one more")
    assert not project.run(data, "--replay-calls", "calls.jsonl")["passed"]
    assert len(server.requests) == 1


def test_apps_get_absolute_paths_from_any_folder(project, server, files):
    project.write("app.py", "def reply(prompt, files): return '|'.join(files)")
    project.write("elsewhere/empty", b"")
    function = provider("python", function="app.py:reply")
    command = script("import sys; print('|'.join(sys.argv[1:]))", "{files}")
    service = server.bot(body={"q": "{prompt}", "paths": "{files}"})
    server.will(respond("ok"))
    data = suite(case(SAID, files="bill.pdf"), files=FILES[:1])
    project.write("suite.json", data | {"providers": [function, command, service]})
    run = project.run(str(project.folder / "suite.json"), "--strict", cwd="elsewhere")
    assert (run["verdict"], outputs(run)[:2]) == ("pass", ["|".join(files)] * 2)
    assert server.last.json["paths"] == files


def test_an_app_that_takes_no_files_warns(project):
    run = project.run(suite(case(SAID, files=FILES), on=script("print('Hi')")))
    assert "is not given a case's `files`" in found(run, "warn")[0]


def test_a_row_sends_its_files_to_a_model(project, server):
    project.write("rows.csv", "prompt,files\nHi,a photo.PNG; bill.pdf\n")
    project.run(suite(on=server.model(), cases_file="rows.csv"))
    assert PNG_URL in str(server.last.json) and PDF_URL in str(server.last.json)


def test_variables_name_files(project, files):
    command = script("import sys; print(sys.argv[1:])", "{files}")
    run = project.run(suite(case(files="{f}", matrix={"f": FILES}), on=command))
    assert outputs(run) == [str([each]) for each in files]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("none.png", "none.png"),
        ("suite.json", "is not an image or a PDF"),
        ("folder.png", "folder.png"),
        ("empty.png", "is empty"),
        ("huge.png", "larger than 20 MB"),
        ("https://example.com/a.png", "example.com"),
        ("a\0.png", "files"),
        ("x" * 5000 + ".png", "files"),
        ([{"path": "bill.pdf"}], "files[0]"),
        ([None], "files[0]"),
        ("", "files"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_reported_before_any_call(project, server, value, said):
    project.write("empty.png", b"")
    project.write("folder.png/inside", b"")
    with (project.folder / "huge.png").open("wb") as huge:
        huge.truncate(20 * 2**20 + 1)
    error = project.refuse(suite(case(name="a"), case(files=value), on=server.model()))
    assert "cases[1].files" in error and said in error
    assert server.requests == []


def test_a_file_that_goes_missing_is_an_error_of_its_case(project, server):
    removes = script("import os; os.remove('bill.pdf')")["options"]["cmd"]
    run = project.run(suite(case(files="bill.pdf", setup=[removes]), on=server.model()))
    assert "bill.pdf" in found(run, "block")[0]


def test_a_report_cannot_replace_a_file(project):
    project.refuse(suite(case(files="bill.pdf")), "--save", "bill.pdf")
    assert (project.folder / "bill.pdf").read_bytes() == PDF


def test_a_posted_suite_cannot_name_files(project, server, files):
    with project.serve("--allow-url", server.url) as team:
        assert team.call("POST", "/api/runs", suite(case(), on=server.model()))[0] == 200
        for data in (suite(case(files=files)), suite(case(), files="bill.pdf")):
            status, reply = team.call("POST", "/api/runs", data | {"providers": [server.model()]})
            assert 400 <= status < 500 and "files" in str(reply)
    assert len(server.requests) == 1
