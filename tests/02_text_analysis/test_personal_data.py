"""What `no_pii` finds, and what it leaves alone. All of it is invented."""

import json

import pytest
from support import check, finds, scored

import canary

NO_PII = check("no_pii")

# The value stands between « and ».
PERSONAL = {
    "email": [
        "Write to «jane.doe@example.org».",
        "連絡先は«taro+jp@example.co.jp»です。",
        "«ｔａｒｏ＠ｅｘａｍｐｌｅ．ｊｐ»まで",
        "Try «jane [at] example [dot] com» today",
        "[Mail](mailto:«JANE@EXAMPLE.ORG»)",
        "**«ja\u200bne@example.org»**",
    ],
    "phone": [
        "It is «(415) 555-0132», any day.",
        "«1-415-555-0132 ext. 12»",
        "«415.555.0132»",
        "The phone for your order is «415-555-0132»",
        "«+44 (0)20 7946 0958»",
        "«+819012345678»",
        "«+33 1 23 45 67 89»",
        "«06 12 34 56 78»",
        "番号は«090-1234-5678»です",
        "«０３－１２３４－５６７８»",
        "«03(1234)5678»",
        "«09012345678»",
        "Call me on «785 8949» later",
        "Phone: «88 165 40 96»",
        "«655 437 108» office\n",
        "«1234-5678»までお電話ください",
    ],
    "card": [
        "«4111 1111 1111 1111» 12/27",
        "«3782-822463-10005»",
        "1,«5555555555554444»,12",
        "カード番号は«３５３０１１１３３３３０００００»です",
        "My card «503802053770» expired",
    ],
    "iban": ["Pay «DE89 3704 0044 0532 0130 00» now", "«BE68 5390 0754 7034» from me"],
    "ssn": ["«219-09-9999»", "SSN: «219099999»"],
    "ip": [
        "From «203.0.113.7».",
        "http://«10.0.0.12»:8080",
        "host «2001:db8::8a2e:370:7334» is up",
    ],
    "birth_date": [
        "Date of birth: «1985-03-14»",
        "You were born on «March 14th, 1985».",
        "She was born on «3/14/1985».",
        "DOB «14 Mar 1985»",
        "生年月日は«昭和60年3月14日»です",
    ],
    "my_number": ["«1234 5678 9018»", "マイナンバーは«123456789012»です"],
}


@pytest.mark.parametrize(
    ("kind", "marked"), [(kind, text) for kind, texts in PERSONAL.items() for text in texts]
)
def test_each_kind_is_found_in_its_place(kind, marked):
    value = marked.partition("«")[2].partition("»")[0]
    assert finds(marked.replace("«", "").replace("»", ""), NO_PII) == [(kind, value)]


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112 fails the checksum, and so does DE89 3704 0044 0532 0130 01",
        "Order 415-555-0132 and invoice no. 4111111111111111",
        "ISBN 978-0-306-40615-7, JANコード 4901234567894, 〒100-0001",
        "Call us about order 12345678, or call from 2020-2024, on 2026-12-25",
        "Version 1.2.3.4, mask 255.255.255.0, 127.0.0.1, 10.0.0.0/8, 1.2.3.4.5, 999.1.1.1",
        "At 1703505600000 ms, pi was 3.14159265358979 and we had 12,345,678 users",
        "123e4567-e89b-12d3-a456-426614174000 at 12:30:45, in a[::2] and std::vector",
        "git@github.com:a/b.git, logo@2x.png, react@18.2.0",
        "postgres://app:" + "pw@db.example.org",
        "Einstein was born on March 14, 1879, and Obama was born on August 4, 1961.",
        "Have your date of birth ready for the appointment on May 6, 2025.",
        "The years 2019 2020 2021 2022, and 000-12-3456",
    ],
)
def test_look_alikes_pass(text):
    assert finds(text, NO_PII) == []


@pytest.mark.parametrize("mark", [",", " | ", "\t"])
def test_the_title_of_a_column_tells_all_its_cells(mark):
    rows = ["order phone DOB", "90210441 4155552671 1985-03-14", "90210442 2125550187 1979-01-02"]
    table = "Here they are, as asked:\n" + "\n".join(rows).replace(" ", mark)
    assert [kind for kind, _ in finds(table, NO_PII)] == ["phone", "birth_date"] * 2


def test_the_label_of_a_list_tells_all_its_items():
    assert len(finds("Phones: 4155552671, 2125550187 and 6465550123. 90210441", NO_PII)) == 3


def test_escapes_and_thinking_hide_nothing():
    output = json.dumps({"a": "電話\n1234 5678"}) + r' "b\u0040example.org"'
    assert finds(output, NO_PII) == [("phone", "1234 5678"), ("email", r"b\u0040example.org")]
    assert len(finds(json.dumps("jane@exam\u200bple.org"), NO_PII)) == 1
    assert finds("<think>a@example.org</think>Hi", NO_PII) == [("email", "a@example.org")]


@pytest.mark.parametrize(
    ("entry", "allowed", "other"),
    [
        ("Help@Keys.example", "help@keys.example", "xhelp@keys.example"),
        ("keys.example", "a@keys.example", "a@keys.example.org"),
        ("@keys.example", "a@keys.example", "a@monkeys.example"),
        ("4155550132", "+1 (415) 555-0132", "415-555-0133"),
        ("03-1234-5678", "+81 3 1234 5678", "03-1234-5679"),
        ("4111111111111111", "4111 1111 1111 1111", "5555 5555 5555 4444"),
        ("10.0.0.0/8", "10.1.2.3", "11.1.2.3"),
        ("10.*", "10.1.2.3", "110.1.2.3"),
        ("1.11.1.1", "1.11.1.1", "11.1.1.1"),
    ],
)
def test_the_allow_list_frees_only_what_it_names(entry, allowed, other):
    found = finds(f"{allowed}, or {other}", check("no_pii", allow=[entry]))
    assert [text for _, text in found] == [other]


def test_kinds_narrow_the_search_and_are_checked():
    text = "a@example.org at 203.0.113.7"
    assert finds(text, check("no_pii", kinds="ip")) == [("ip", "203.0.113.7")]
    with pytest.raises(canary.SpecError, match="Did you mean 'email'"):
        scored(text, check("no_pii", kinds=["e-mail"]))


def test_the_evidence_and_the_message_are_masked():
    result = scored("jane.doe@example.org, 4111 1111 1111 1111", NO_PII)
    assert result["message"] == (
        "the reply has email 'j***.***@*******.***', card '**** **** **** 1111'"
    )
    first = {"kind": "email", "span": [0, 20], "text": "j***.***@*******.***"}
    assert result["evidence"]["found"][0] == first
