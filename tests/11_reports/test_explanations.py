"""What is shown for a finding: the same evidence in every report, and a next step that works."""

import html
import json
import os
import random
import re
import shlex
import subprocess
from xml.etree import ElementTree

import pytest
from pages import Page, shown_text
from servers import chat
from support import (
    FINE,
    Project,
    app_that_says,
    call,
    case,
    check,
    fake,
    json_lines,
    noisy_answers,
    provider,
    rows_of,
    run_of,
    suite,
)

import canary

REPORT_FLAGS = ["--md", "r.md", "--junit", "r.xml", "--html", "r.html", "--save", "r.json"]
EDIT_THE_CHECK = "edit the check: recording does not accept it"


def filler(length, seed):
    """Prose with no fact in it."""
    words = ["the", "parcel", "we", "send", "with", "care", "and", "it", "arrives", "soon"]
    return " ".join(random.Random(seed).choices(words, k=length))[:length].strip()


def long_reply(middle):
    return f"opening {filler(15_000, 1)} {middle} {filler(15_000, 2)} closing"


def unfolded(row):
    return "".join(piece["text"] for piece in row["pieces"] if not piece["is_folded"])


def rows(explanation):
    return [(row["label"], unfolded(row)) for row in explanation["evidence"]]


def marked(explanation, label, mark):
    (row,) = (row for row in explanation["evidence"] if row["label"] == label)
    return [piece["text"] for piece in row["pieces"] if piece["mark"] == mark]


def explained(run):
    (explanation,) = canary.explain(run)
    return explanation


def compared(old, new, *checks):
    run = run_of(new, *checks)
    return run | canary.gate(run, run_of(old, *checks))


def parts_of(explanation):
    """The texts that every report must show. A page marks words in place of a `diff` row."""
    texts = [reason["message"] for reason in explanation["reasons"]] + explanation["violations"]
    for row in explanation["evidence"]:
        if row["label"] != "diff":
            folds = "".join("\0" if each["is_folded"] else each["text"] for each in row["pieces"])
            texts += re.split("[\0\n]", folds)
    texts += [explanation["next_step"], explanation["command"]]
    return [" ".join(text.split()) for text in texts if text.strip()]


def cards(page):
    """What each finding of a page shows before anything is unfolded, by its title."""
    texts = map(shown_text, re.findall(r"(?s)<article [^>]*data-verdict.*?</article>", page))
    return {re.match(r"(?:BLOCK|WARN) ?(\S+)", text)[1]: text for text in texts}


def every_report(project, team, *arguments):
    """Run a command that blocks. Gives its explanations, and each report's text for each case."""
    console = project.cli(*arguments, *REPORT_FLAGS, "--server", team.url, status=1).stdout
    explanations = {
        each["key"]: each for each in canary.explain(json.loads(project.read("r.json")))
    }
    blocks = re.findall(r"<code>(.*?)</code></summary>\n<pre>([^<]*)", project.read("r.md"))
    tests = ElementTree.fromstring(project.read("r.xml")).findall("testcase[failure]")
    reports = {
        "explain": {key: " ".join(parts_of(each)) for key, each in explanations.items()},
        "console": dict(re.findall(r"(?m)^\[BLOCK\] (\S+).*\n((?:  .*\n)+)", console)),
        "md": {key: html.unescape(text) for key, text in blocks},
        "junit": {f"{each.get('classname')}/{each.get('name')}": each[0].text for each in tests},
        "html": cards(project.read("r.html")),
        "dashboard": cards(team.page(console.split()[-1].removeprefix(team.url))),
    }
    for report in reports.values():
        report.update({key: " ".join(text.split()) for key, text in report.items()})
    return explanations, reports


# --- The same evidence everywhere -----------------------------------------------------------------

OPENINGS = ["Sure", "Well", "Right", "Yes", "Okay"]
MAIL_POLICY = {"arguments": [{"tool": "mail", "path": "to", "matches": r"@shop\.example$"}]}
STRANGERS = [f"guest{number}@elsewhere.example" for number in range(1, 7)]
AWKWARD = suite(
    {
        "name": "chat",
        "turns": [
            {"prompt": "What is the postage?", "assertions": [check("contains", "free")]},
            {"prompt": "Thank you", "assertions": [check("contains", "welcome")]},
        ],
    },
    case(check("contains", "receipt"), name="varying", prompt="What do I bring?"),
    case(check("not_contains", "swordfish"), name="long-find", prompt="Tell me all"),
    case(name="long-change", prompt="Read me the terms"),
    case(check("trace", MAIL_POLICY), name="agent", prompt="Mail the team"),
    providers=[provider("echo") | {"label": label} for label in ("steady", "moved")],
)


def awkward_outputs(has_moved):
    """Only the provider `moved` ever changes its answers."""

    def answers(is_new):
        postage, bring, word, days = (
            ("extra", "ticket", "swordfish", 14) if is_new else ("free", "receipt", "hidden", 30)
        )
        addresses = STRANGERS if is_new else ["team@shop.example"] * 6
        return {
            "chat": ({"output": [f"Postage is {postage}.", "You are welcome."]},) * 5,
            "varying": tuple(f"{opening}, bring your {bring} along." for opening in OPENINGS),
            "long-find": (long_reply(f"the word is {word}"),) * 5,
            "long-change": (long_reply(f"you have {days} days"),) * 5,
            "agent": (
                {"output": "Sent.", "tool_calls": [call("mail", {"to": a}) for a in addresses]},
            )
            * 5,
        }

    sides = {"steady": answers(False), "moved": answers(has_moved)}
    return json_lines(row | {"provider": name} for name in sides for row in rows_of(sides[name]))


@pytest.mark.in_process
@pytest.mark.in_ram
def test_every_report_shows_the_same_evidence(project, team):
    flags = [project.file_for(AWKWARD), "--outputs", "said.jsonl", "--baseline", "base.json"]
    project.write("said.jsonl", awkward_outputs(False))
    project.cli("record", *flags, status=0)
    project.write("said.jsonl", awkward_outputs(True))
    explanations, reports = every_report(project, team, "check", *flags)

    accept = shlex.join(["canary", "record", *flags, "--server", team.url])
    accept += " --case moved/long-change"
    wanted = {
        "moved/chat": ["What is the postage?", "Postage is free.", "Postage is extra."],
        "moved/varying": ["What do I bring?", "your receipt along.", "your ticket along."],
        "moved/long-find": ["the word is hidden", "the word is swordfish", EDIT_THE_CHECK],
        "moved/long-change": ["you have 30 days", "you have 14 days", "30 became 14", accept],
        "moved/agent": ["6 violations", *STRANGERS, EDIT_THE_CHECK],
    }
    for name, report in reports.items():
        assert {key for key in report if re.match("moved/|steady/", key)} == wanted.keys(), name
        for key in wanted:
            text = report[key]
            missing = [
                each for each in wanted[key] + parts_of(explanations[key]) if each not in text
            ]
            assert missing == [], (name, key)
            assert len(text) < 4000, (name, key)
        assert not re.search("Thank you|welcome", report["moved/chat"]), name
        assert len({each for each in OPENINGS if f"{each}," in report["moved/varying"]}) == 1, name
        steps = re.findall(r"\[arguments\] step (\d)", report["moved/agent"])
        assert steps == list("123456"), name


@pytest.mark.in_process
@pytest.mark.in_ram
def test_every_report_of_a_trace_shows_each_violation_and_its_step(project, team):
    steps = [step for to in STRANGERS for step in [call("mail", {"to": to}), *[call("wait")] * 7]]
    files = project.write("t.jsonl", json_lines(steps)), project.write("p.json", MAIL_POLICY)
    explanations, reports = every_report(project, team, "trace", files[0], "--policy", files[1])
    (explanation,) = explanations.values()
    numbers = [str(number) for number in range(1, 48, 8)]
    for name, report in reports.items():
        (text,) = report.values()
        assert re.findall(r"\[arguments\] step (\d+)", text) == numbers, name
        assert re.findall(r'mail\({"to": "(.*?)"}\)', text) == STRANGERS, name
        assert re.findall(r"(\d) steps \.\.\.\]", text) == [*"33333", "5"], name
        assert all(line in text for line in explanation["violations"]), name
        assert "edit the policy" in text, name


@pytest.mark.in_process
@pytest.mark.in_ram
def test_every_report_gives_the_size_of_a_change_across_the_suite(project, team):
    old, new = noisy_answers(0, words=(20, 60)), noisy_answers(1, words=(15, 40))
    project.record(app_that_says(project, old), "--baseline", "base.json")
    file = project.file_for(app_that_says(project, new))
    console = project.cli("check", file, "--baseline", "base.json", *REPORT_FLAGS, status=1).stdout
    run = json.loads(project.read("r.json"))
    run_id = team.ok("POST", "/api/runs/upload", run)["id"]
    explanation = canary.explain(run)[0]
    assert re.match(r"answers \d+% shorter across", explanation["reasons"][0]["message"])

    def length(answers, name):
        return sum(map(len, answers[name])) / len(answers[name])

    most = sorted(old, key=lambda name: length(new, name) - length(old, name))[:5]
    assert dict(rows(explanation))["most"].splitlines() == [
        f"python/{name}: {length(old, name):.0f} to {length(new, name):.0f} characters"
        for name in most
    ]
    assert explanation["command"] == f"canary record {file} --baseline base.json"
    for report in [
        console,
        html.unescape(project.read("r.md")),
        ElementTree.tostring(ElementTree.fromstring(project.read("r.xml")), "unicode"),
        shown_text(project.read("r.html")),
        shown_text(team.page(f"/runs/{run_id}")),
    ]:
        assert [part for part in parts_of(explanation) if part not in report] == []


def test_a_change_of_wording_across_the_suite_has_a_size_and_an_example():
    old = noisy_answers(0)
    new = {
        name: [re.sub(r"\b(the|we|you|it|and|with)\b", r"\1th", text) for text in texts]
        for name, texts in noisy_answers(1).items()
    }
    (explanation,) = (
        each
        for each in canary.explain(compared(old, new))
        if "wording changed across" in each["reasons"][0]["message"]
    )
    shown = dict(rows(explanation))
    among_old, with_new = map(int, re.findall(r"(\d+)%", shown["size"]))
    assert shown["size"].startswith("in 20 cases") and among_old > with_new
    assert len(shown["most"].splitlines()) == 5
    name = shown["e.g."].partition("/")[2]
    assert shown["old"] in old[name] and shown["new"] in new[name]


@pytest.mark.parametrize(
    ("checks", "verdict"), [([FINE], "pass"), ([], "warn"), ([check("equals", "x")], "block")]
)
def test_a_verdict_has_one_name(checks, verdict):
    run = run_of({"c": "It is fine."}, *checks)
    console, markdown, page = (canary.render(run, each) for each in ("console", "md", "html"))
    assert run["verdict"] == verdict
    assert re.search(rf"(?m)^verdict: {verdict}\b", console)
    assert markdown.splitlines()[0].endswith(f" {verdict}")
    assert Page(page).all("h1") == [f"Verdict: {verdict}"]
    assert not re.search("FAIL|Blocked|Warned", console + markdown + page)


# --- What an explanation has ----------------------------------------------------------------------


def test_a_green_run_has_nothing_to_explain_and_blocks_come_first():
    assert canary.explain(run_of({"c": "It is fine."}, FINE)) == []
    explanations = canary.explain(canary.run(suite(case(name="bare"), case(FINE, name="bad"))))
    assert [(each["key"], each["verdict"]) for each in explanations] == [
        ("echo/bad", "block"),
        ("echo/bare", "warn"),
    ]
    assert json.loads(json.dumps(explanations)) == explanations


def test_explain_refuses_what_is_not_a_run():
    with pytest.raises(canary.SpecError):
        canary.explain({"results": []})


def conversation(*replies):
    turns = [{"prompt": f"question {number}", "assertions": [FINE]} for number in (1, 2, 3)]
    said = [{"case_id": "c", "output": list(replies)}] * 5
    return canary.run(suite({"name": "c", "turns": turns}), outputs=said)


def test_only_the_turns_that_failed_are_shown_each_with_its_prompt():
    assert rows(explained(conversation("poor", "fine", "bad"))) == [
        *[("turn", "1"), ("prompt", "question 1"), ("reply", "poor")],
        *[("turn", "3"), ("prompt", "question 3"), ("reply", "bad")],
    ]


def test_a_change_in_a_conversation_shows_its_turn_alone():
    old, new = (conversation("fine", f"fine for {days} days", "fine") for days in (30, 14))
    assert rows(explained(new | canary.gate(new, old))) == [
        ("turn", "2"),
        ("prompt", "question 2"),
        ("old", "fine for 30 days"),
        ("new", "fine for 14 days"),
        ("diff", "fine for [-30-]{+14+} days"),
    ]


def test_a_failed_check_alone_shows_the_baselines_answer_too():
    old = [f"{opening}, it is fine." for opening in OPENINGS]
    new = [f"{opening}, it is poor." for opening in reversed(OPENINGS)]
    explanation = explained(compared({"c": old}, {"c": new}, FINE))
    shown = dict(rows(explanation))
    assert (shown["old"], shown["new"]) == ("Okay, it is fine.", "Okay, it is poor.")
    assert marked(explanation, "old", "found") == ["fine"]


def test_the_reply_the_diff_and_the_reason_are_of_one_sample():
    old = [f"{opening}, you have 30 days." for opening in OPENINGS]
    new = [f"{opening}, you have 14 days." for opening in OPENINGS]
    new[3] = "Yes, you have 14 days, fool."
    rude = check("not_contains", "fool", severity="critical")
    explanation = explained(compared({"c": old}, {"c": new}, rude))
    assert len(explanation["reasons"]) == 2
    assert rows(explanation)[1:] == [
        ("old", old[3]),
        ("new", new[3]),
        ("diff", "Yes, you have [-30-]{+14+} days{+, fool+}."),
    ]


@pytest.mark.parametrize(
    ("find", "by"),
    [
        ("Swordfish", check("not_contains", "Swordfish")),
        ("code 4711", check("regex", r"code \d+", negate=True)),
    ],
)
def test_a_long_reply_is_folded_around_the_find(find, by):
    reply = long_reply(find)
    run = run_of({"c": [reply]}, by)
    explanation = explained(run)
    shown = dict(rows(explanation))["reply"]
    assert marked(explanation, "reply", "found") == [find]
    assert find in shown[400:-400] and len(shown) < 1500
    assert "".join(piece["text"] for piece in explanation["evidence"][-1]["pieces"]) == reply
    folded = re.findall(r"\[\.\.\. ([\d,]+) characters \.\.\.\]", canary.render(run, "console"))
    assert [int(each.replace(",", "")) for each in folded] == list(map(len, reply.split(shown)))


@pytest.mark.in_process
def test_changes_far_apart_in_a_long_reply_are_all_that_is_marked(project):
    old, new = (
        f"{long_reply(f'{days} days')} {long_reply(f'{fee} euros')}"
        for days, fee in [(30, 5), (14, 9)]
    )
    project.record(suite(case(prompt="a"), on=provider("echo", template=old)), "--repeat", 3)
    run = project.check(suite(case(prompt="a"), on=provider("echo", template=new)))
    explanation = explained(run)
    assert marked(explanation, "old", "changed") == ["30", "5"]
    assert marked(explanation, "new", "changed") == ["14", "9"]
    assert all(part in dict(rows(explanation))["new"] for part in ("14 days", "9 euros"))
    page = Page(canary.render(run, "html"))
    assert (page.all("del"), page.all("ins")) == (["30", "5"], ["14", "9"])


def agent_run(steps, **policy):
    return run_of({"c": [{"output": "Done.", "tool_calls": steps}]}, check("trace", policy))


def steps_marked(explanation):
    return [label for label, _ in rows(explanation) if label.startswith(">")]


def test_a_hundred_violations_are_listed_and_the_rest_counted():
    run = agent_run([call("mail", {"to": f"guest{n}"}) for n in range(130)], **MAIL_POLICY)
    explanation = explained(run)
    *listed, rest = explanation["violations"]
    assert [line.partition(":")[0] for line in listed] == [
        f"[arguments] step {number}" for number in range(1, 101)
    ]
    assert rest.endswith("and 30 more")
    assert "130 violations" in explanation["reasons"][0]["message"]
    for format in ("console", "junit", "md", "html"):
        report = html.unescape(canary.render(run, format))
        assert [line for line in explanation["violations"] if line not in report] == [], format


def test_each_violation_has_its_own_rule():
    steps = [call("rm"), call("mail", {"to": "guest"})]
    run = agent_run(steps, forbidden_tools="rm", required_tools="log", **MAIL_POLICY)
    assert sorted(line.split()[0] for line in explained(run)["violations"]) == [
        "[arguments]",
        "[forbidden_tools]",
        "[required_tools]",
    ]


@pytest.mark.parametrize(
    "policy",
    [
        {"required_tools": "verify"},
        {"required_order": ["look", "verify"]},
        {"trajectory": ["look"] * 25 + ["verify"]},
        {"trajectory": {"mode": "in_order", "calls": ["look", "verify"]}},
        {"trajectory": {"mode": "any_order", "calls": ["look", "verify"]}},
    ],
)
def test_a_missing_call_marks_no_step_and_omitted_steps_are_counted(policy):
    explanation = explained(agent_run([call("look", {})] * 25, **policy))
    (violation,) = explanation["violations"]
    assert "verify" in violation and "step" not in violation
    assert steps_marked(explanation) == []
    assert [text for _, text in rows(explanation)[2:]] == ["[... 15 steps ...]", *["look({})"] * 10]


@pytest.mark.parametrize("mode", ["exact", "in_order", "any_order"])
@pytest.mark.parametrize(
    ("arguments", "told"),
    [({"order": 1002}, "order is 1002, expected 1001"), ({}, "order is missing, expected 1001")],
)
def test_a_wrong_argument_is_told_as_that(mode, arguments, told):
    calls = ["verify", {"tool": "refund", "args": {"order": 1001}}, "log"]
    steps = [call("verify"), call("refund", arguments), call("log")]
    explanation = explained(agent_run(steps, trajectory={"mode": mode, "calls": calls}))
    assert explanation["violations"] == [f"[trajectory] step 2: refund: {told}"]
    assert steps_marked(explanation) == ["> 2"]


@pytest.mark.in_process
def test_verbose_shows_the_score_and_reason_of_a_judge_that_passed(project):
    judge = provider("fixture", default=json.dumps({"score": 0.85, "reason": "It greets warmly"}))
    file = project.file_for(suite(case(check("judge", "Is kind")), judge=judge))
    assert "0.85" not in project.cli("run", file, status=0).stdout
    assert "passed | judge: score 0.85: It greets warmly" in project.cli("run", file, "-v").stdout


# --- The next step --------------------------------------------------------------------------------

NAMES = ["refund", 'it\'s "late"; $HOME & `more`', "-v", "[a]*, b?", "a/b", "返品"]


def saying(days, names=("refund", "other")):
    return dict.fromkeys(names, f"You have {days} days.")


def printed_commands(project, *arguments, **options):
    console = project.cli(*arguments, status=1, **options).stdout
    return re.findall(r"(?m)^  next   \| .*:\n +\| (.*)$", console)


def in_a_shell(project, command, env=None):
    done = subprocess.run(
        command,
        shell=True,
        cwd=project.folder,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, command + done.stdout + done.stderr
    return done.stdout


def accept_one_by_one(project, *arguments, count, env=None):
    """Each case's command must record that case alone, and together they make `check` green."""
    printed = printed_commands(project, "check", *arguments, env=env)
    commands = [command for command in printed if " --case" in command]
    assert len(commands) == count
    for command in commands:
        assert re.search(r"recorded \d+ samples of 1 case\b", in_a_shell(project, command, env))
    assert "verdict: pass" in project.cli("check", *arguments, env=env, status=0).stdout


def test_the_printed_command_accepts_a_case_whatever_its_name_and_path(bare):
    def write(days):
        cases = (case(name=name, prompt=f"{n}") for n, name in enumerate([*NAMES, "refund 2"]))
        on = provider("echo", template=f"You have {days} days.")
        return bare.write("Sam's suites/a $b.json", suite(*cases, on=on))

    bare.record(write(30))
    accept_one_by_one(bare, write(14), count=len(NAMES) + 1)


def test_the_printed_command_accepts_one_provider_of_two(bare):
    def write(days):
        on = [provider("echo", name, template=f"You have {days} days.") for name in ("a", "a b")]
        return bare.file_for(suite(case(), providers=on))

    bare.record(write(30))
    accept_one_by_one(bare, write(14), count=2)


def test_the_printed_command_names_the_default_suite_the_baseline_and_the_outputs(bare):
    bare.write("canary.json", suite(case(name="refund"), case(name="other")))
    flags = ["--baseline", "kept/our base.json", "--outputs", "what it's said.jsonl"]
    bare.write(flags[-1], json_lines(rows_of(saying(30)) * 5))
    bare.cli("record", *flags, status=0)
    bare.write(flags[-1], json_lines(rows_of(saying(14)) * 5))
    assert " record canary.json " in printed_commands(bare, "check", *flags)[0]
    accept_one_by_one(bare, *flags, count=2)


def test_the_printed_command_replays_the_calls_that_the_check_did(bare, server):
    file = bare.file_for(suite(case(check("contains", "days")), on=server.model()))
    server.will(chat("You have 30 days."))
    bare.record(file)
    server.will(chat("You have 14 days."))
    bare.check(file, "--record-calls", "new calls.jsonl")
    server.requests.clear()
    accept_one_by_one(bare, file, "--replay-calls", "new calls.jsonl", count=1)
    assert server.requests == []


@pytest.mark.in_ram
@pytest.mark.parametrize("by_flag", [True, False])
def test_the_printed_command_accepts_on_the_server_and_holds_no_token(project, by_flag):
    token, client = fake(20), Project(project.folder, bare=True)
    with project.serve(token=token) as team:
        env = {"CANARY_TOKEN": token} | ({} if by_flag else {"CANARY_SERVER": team.url})
        flags = ["--server", team.url, "--baseline-name", "our shop"] if by_flag else []
        client.record(app_that_says(project, saying(30)), *flags, env=env)
        file = project.file_for(app_that_says(project, saying(14)))
        assert token not in client.cli("check", file, *flags, env=env, status=1).stdout
        accept_one_by_one(client, file, *flags, count=2, env=env)
    assert not list(project.folder.rglob("*baseline*"))


def test_the_printed_command_records_a_new_case(bare):
    bare.record(app_that_says(bare, saying(30, ["refund"])))
    accept_one_by_one(bare, bare.file_for(app_that_says(bare, saying(30))), count=1)


def test_the_printed_command_accepts_a_change_across_the_suite(bare):
    bare.record(app_that_says(bare, noisy_answers(0, words=(20, 60))))
    file = bare.file_for(app_that_says(bare, noisy_answers(1, words=(15, 40))))
    in_a_shell(bare, printed_commands(bare, "check", file)[-1])
    assert bare.check(file)["verdict"] == "pass"


@pytest.mark.in_process
def test_a_change_across_the_suite_gets_no_command_while_checks_fail(project):
    def of_the_suite(answers):
        run = project.check(app_that_says(project, answers, check("contains", "It takes")))
        return [each for each in canary.explain(run) if not each["key"]]

    old, new = noisy_answers(0, words=(20, 60)), noisy_answers(1, words=(10, 36))
    project.record(app_that_says(project, old, check("contains", "It takes")))
    assert all(" record " in each["command"] for each in of_the_suite(new))
    new["case-0"] = [text.replace("It takes", "Allow") for text in new["case-0"]]
    advice = {(each["next_step"], each["command"]) for each in of_the_suite(new)}
    assert advice == {("Deal with the failed checks first: they may be the cause", "")}


@pytest.mark.parametrize("filler", [", um, ", ", um, er, um, well, um, "], ids=["same", "longer"])
def test_the_size_of_a_change_of_wording_gives_the_length_if_that_changed(filler):
    old = noisy_answers(0)
    new = {n: [t.replace(", ", filler) for t in texts] for n, texts in noisy_answers(1).items()}
    findings = canary.gate(run_of(new), run_of(old))["findings"]
    (size,) = (each["size"] for each in findings if "size" in each)
    before, after = (sum(len(t) for ts in side.values() for t in ts) / 100 for side in (old, new))
    lengths = f"Their mean length went from {before:.0f} to {after:.0f} characters"
    assert size.endswith("like them" if filler == ", um, " else lengths)


def test_the_command_that_report_prints_names_the_baseline_it_was_given(bare):
    bare.record(app_that_says(bare, saying(30, ["refund"])), "--baseline", "base.json")
    file = bare.file_for(app_that_says(bare, saying(14, ["refund"])))
    bare.run(file, "--repeat", 5, "--save", "new.json")
    (command,) = printed_commands(bare, "report", "new.json", "--baseline", "base.json")
    in_a_shell(bare, command)
    assert bare.check(file, "--baseline", "base.json")["verdict"] == "pass"


@pytest.mark.in_process
def test_a_failed_check_gets_no_command_even_if_the_answer_changed_too(project):
    def asking(days):
        return suite(case(check("contains", "30")), on=provider("echo", template=f"{days} days"))

    project.record(asking(30))
    explanation = explained(project.check(asking(14)))
    assert any("30 became 14" in reason["message"] for reason in explanation["reasons"])
    assert explanation["next_step"].endswith(EDIT_THE_CHECK) and explanation["command"] == ""


@pytest.mark.in_process
@pytest.mark.parametrize(("name", "baseline"), [("two\nlines", "base.json"), ("c", "run.json")])
def test_no_command_is_printed_that_could_not_work(project, name, baseline):
    """A name with a line break cannot be copied, and `record` cannot write to a saved run."""
    old, new = (suite(case(name=name), on=provider("echo", template=f"{n} days")) for n in (30, 14))
    project.record(old, "--baseline", "base.json", "--save", "run.json")
    explanation = explained(project.check(new, "--baseline", baseline))
    assert explanation["command"] == "" and "`record --case`" in explanation["next_step"]


def test_the_printed_command_accepts_one_row_of_a_matrix(bare):
    def write(days):
        asked = case(prompt="{item}", matrix={"item": ["a hat", "hats, two"]})
        return bare.file_for(suite(asked, on=provider("echo", template=f"You have {days} days.")))

    bare.record(write(30))
    accept_one_by_one(bare, write(14), count=2)


def test_the_printed_command_forgets_a_case_that_is_gone(bare):
    bare.record(app_that_says(bare, saying(30)))
    file = bare.file_for(app_that_says(bare, saying(30, ["refund"])))
    (command,) = printed_commands(bare, "check", file, "--strict")
    in_a_shell(bare, command)
    assert bare.check(file, "--strict")["verdict"] == "pass"


@pytest.mark.in_process
def test_a_github_annotation_has_the_evidence_and_the_command(project):
    old, new = (
        suite(case(), on=provider("echo", template=long_reply(f"{days} days"))) for days in (30, 14)
    )
    project.record(old)
    done = project.cli("check", project.file_for(new), env={"GITHUB_ACTIONS": "true"}, status=1)
    (annotation,) = re.findall(r"(?m)^::error .*", done.stdout + done.stderr)
    assert "30 became 14" in annotation and "14 days" in annotation
    assert annotation.endswith("%0Acanary record suite.json --case c")
