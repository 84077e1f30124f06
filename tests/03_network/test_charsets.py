"""How a service's reply is decoded, and when its `error` counts."""

import pytest
from servers import respond
from support import case, check, only, outputs, suite


def asking(server, count=1, **options):
    cases = (case(check("not_contains", "oops"), name=f"c{n}") for n in range(count))
    return suite(*cases, on=server.bot(retries=0, **options))


def test_a_charset_that_is_unknown_or_no_text_encoding_is_read_as_utf_8(either, server):
    names = ["utf8mb4", "", '""', "binary", "hex", "idna", "unicode_escape", "iso-8859-12", "utf-7"]
    text = r"Café +AGE- \n"
    server.will(*(respond(text, content_type=f"text/plain; charset={name}") for name in names))
    assert outputs(either.run(asking(server, len(names)))) == [text] * len(names)


def test_a_known_charset_is_heeded(either, server):
    texts = {
        **dict.fromkeys(["ISO-8859-1", '"latin1"', "windows-1252", "UTF-16", "utf-32be"], "Café"),
        **dict.fromkeys(["Shift_JIS", "EUC-JP", "iso-2022-jp", "GBK", "gb18030", "Big5"], "日本"),
        **dict.fromkeys(["koi8-r", "cp1251", "iso-8859-5", "ibm866"], "Привет"),
        **dict.fromkeys(["ISO_8859-1", "macintosh"], "§"),
        **dict.fromkeys(["ks_c_5601-1987", "euc-kr", "cp949"], "한국"),
        "tis-620": "ไทย",
    }
    encodings = {name: name.strip('"') for name in texts}
    server.will(
        *(
            respond(text.encode(encodings[name]), content_type=f"text/plain; charset={name}")
            for name, text in texts.items()
        )
    )
    assert dict(zip(texts, outputs(either.run(asking(server, len(texts)))), strict=True)) == texts


@pytest.mark.in_process
@pytest.mark.parametrize("key", ["no_error_text", "errors", "text"])
def test_an_error_counts_whatever_the_path_of_the_answer_is_called(project, server, key):
    server.will(respond({"answer": {key: "Fine."}, "error": "backend down"}))
    run = project.run(asking(server, response_path=f"answer.{key}"))
    assert "backend down" in only(run)["error"] and not run["passed"]


@pytest.mark.in_process
def test_so_does_one_beside_an_answer_whose_inner_key_is_error(project, server):
    server.will(respond({"answer": {"error": "Fine."}, "error": "backend down"}))
    assert (
        "backend down" in only(project.run(asking(server, response_path="answer.error")))["error"]
    )


@pytest.mark.in_process
def test_an_error_that_the_path_asks_for_is_the_answer(project, server):
    server.will(respond({"error": {"message": "No such order."}}))
    result = only(project.run(asking(server, response_path="error.message")))
    assert (result["output"], result["error"]) == ("No such order.", "")
