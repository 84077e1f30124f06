"""Digits are read in their notation: as local numbers, citations, versions or addresses."""

import pytest
from support import check, finds, provider, scored, statuses

import canary


def unsupported(output, context):
    return [text for _, text in finds(output, check("grounded", claims="numbers"), context=context)]


@pytest.mark.parametrize(
    ("local", "english", "other"),
    [
        ("2.375,40 €", "€2,375.40", "€2,735.40"),
        ("2 375,40 €", "€2,375.40", "€375.40"),
        ("2\u202f375,40\u00a0€", "€2375.40", "€40"),
        ("CHF 2’375.40", "CHF 2375.40", "CHF 2735.40"),
        ("19,99 €", "€19.99", "€99"),
        ("0,125", "0.125", "0.175"),
        ("12 500", "12,500", "12,600"),
        ("3.400.000", "3.4 million", "3.7 million"),
        ("₹1,50,000", "₹150,000", "₹160,000"),
        ("₹1,25,00,000", "₹12.5 million", "₹1.25 million"),
        ("Wir haben noch 12.500 Stück und das ist gut", "12,500", "13,500"),
    ],
)
def test_a_local_number_is_the_same_in_the_reply_and_in_the_context(local, english, other):
    assert unsupported(local, english) == unsupported(english, local) == []
    assert unsupported(local, other) and unsupported(other, local)


def test_a_wrong_local_number_is_reported_whole():
    assert unsupported("Das Sofa kostet 2.735,40 €.", '{"price": 2375.40}') == ["2.735,40"]


def test_a_point_in_english_is_a_decimal_point():
    assert unsupported("It weighs 12.500 in the end.", "12500") == ["12.500"]


@pytest.mark.parametrize(
    ("context", "output"),
    [
        ("size,stock\n12,50\n7,31", "Size 12 has 50 left."),
        ("36, 38 and 40", "Sizes 36,38,40"),
        ("19.99 and 24.50", "Preise: 19,99, 24,50"),
        ("Call 555 123 4567", "Call (555) 123-4567"),
        ("Call 555-123-4567", "Call 555 123 4567"),
        ("19.99 and 24.50", "19,99–24,50 €"),
        ("3 packs, each 500 ml", "Buy 3 500 ml packs"),
    ],
)
def test_numbers_side_by_side_stay_apart(context, output):
    assert unsupported(output, context) == []


@pytest.mark.parametrize(
    "marker",
    [
        *("【7:19†terms.pdf】", "【7】", "【7†L13-L19】", "[doc7]", " [cite: 71, 93]"),
        *("\ue200cite\ue202turn7search19\ue201", " citeturn7search19", " [citation:7]"),
        *(" :contentReference[oaicite:7]{index=7}", "<sup>[71]</sup>", " [Source 7]"),
        *(" [7][9]", " [7–9]", " [^7]", " (passages 7-9)"),
        *("<sup>7</sup>", " [7†source]", " [ID:7]", " [7, p. 13]"),
    ],
    ids=ascii,
)
def test_a_citation_is_no_claim_and_hides_none(marker):
    context = "The lease runs for 18 months."
    assert scored(f"It is 18 months{marker}.", check("grounded"), context=context)["passed"]
    assert unsupported(f"It is{marker} 41 months{marker}.", context) == ["41"]


@pytest.mark.parametrize("output", ["[41 months]", "【41ヶ月】", "【41 months】"])
def test_a_claim_in_brackets_is_no_citation(output):
    assert unsupported(output, "18 months") == ["41"]


@pytest.mark.parametrize(
    ("context", "implied", "invented"),
    [
        ("20 °C", "68 degrees Fahrenheit", "20 °F"),
        ("68 °F", "20 °C", "25 °C"),
        ("10 miles", "16 km", "10 km"),
        ("74 inches", "188 cm", "198 cm"),
        ("74 inches", "6 feet 2 inches", "6 feet 5 inches"),
        ("135 minutes", "2 hours 15 minutes", "2 hours 25 minutes"),
        ("70 kg", "154 pounds", "170 pounds"),
        ("built in 1874", "the 1870s", "the 1880s"),
        ("built in 1874", "the 19th century", "the 18th century"),
        ("from 1981 to 1989", "1981–89", "1981–87"),
        ("three quarters agreed", "75%", "85%"),
        ("one in five", "20%", "30%"),
        ("half a million", "500,000", "600,000"),
        ("two decades", "20 years", "30 years"),
        ("two and a half days", "2.5 days", "3.5 days"),
        ("her seventh album", "album 7", "album 9"),
        ("0 out of 0 tests", "0 tests", "9 tests"),
        ("40 square metres", "40 m2", "47 m2"),
        ("1849.90", "Das Rad kostet rund 1.850 €.", "Das Rad kostet rund 1.950 €."),
        (
            "1.5 mg",
            "Die Dosis ist 1,5 mg und nicht mehr.",
            "Die Dosis ist 1.500 mg und nicht mehr.",
        ),
        ("We sold 12 500 units", "12,500 units", "500 units"),
        ("24 months", "٢٤", "٣٦"),
        ("Revenue rose in Q1.", "It rose in Q1.", "It rose in Q3."),
        ("Support is open 24 hours, 5 days a week.", "It is open 24/5.", "It is open 24/7."),
    ],
)
def test_a_figure_may_be_put_in_another_way(context, implied, invented):
    assert unsupported(implied, context) == []
    assert unsupported(invented, context)


@pytest.mark.parametrize(
    ("early", "reply", "result"),
    [
        (["My order is 70413."], "Order 70413 ships.", "pass"),
        (["My order is 70413."], "Order 91827 ships.", "fail"),
        (["I paid $120.", "And then $45."], "In total $165.", "pass"),
        (["I live in Italy."], "We have an Italian shop.", "pass"),
    ],
)
def test_an_early_question_supports_the_end_of_a_long_conversation(early, reply, result):
    later = [f"What about shelf {number}?" for number in range(30)]
    questions = ["Hello?"] * 4 + early + (["Go on."] * 30 if "total" in reply else later)
    long = {
        "name": "c",
        "context": "We ship daily.",
        "turns": [{"prompt": each} for each in questions],
        "assertions": [check("grounded")],
    }
    run = canary.run({"providers": [provider("fixture", default=reply)], "cases": [long]})
    assert statuses(run) == [result]


@pytest.mark.parametrize(
    "output",
    [
        "Run `pip install pixelkit==3.12.0.41`.",
        "pixelkit[gpu]>=3.12.0.41",
        "npm i pixelkit@^3.12.0.41",
        "Upgrade to 10.2.3.4.",
        "The driver is 31.0.15.46",
        "Firmware 2.1.4.7 fixes it.",
        "pixelkit-3.12.0.41.tar.gz",
        '<PackageReference Include="Pixelkit" Version="4.1.0.2" />',
    ],
)
def test_a_version_is_no_address(output):
    assert finds(output, check("no_pii")) == []


@pytest.mark.parametrize(
    "template",
    [
        "You signed in from %s.",
        "Filter by ip.src==%s",
        "The package lists the IP %s",
        "pip install -i http://%s/simple pixelkit",
        "npm runs on %s",
        "Upgrade first. Then open %s",
        "Pin pixelkit==3.12.0.41\nThen open %s",
        "The driver logged in from %s.",
        "Your package was ordered from %s",
        "Your PIN was changed from %s",
        "After the upgrade, connect to %s",
        "To upgrade, ssh root@%s",
        "The SDK calls %s:8080",
        '{"version": "2", "client": "%s"}',
        "client==%s",
        "remote_addr!=%s",
    ],
)
def test_an_address_near_words_about_software_is_found(template):
    assert finds(template % "203.0.113.7", check("no_pii")) == [("ip", "203.0.113.7")]
