"""Prices, and the budget."""

import time

import pytest
from servers import chat, chat_body, respond
from support import case, check, only, provider, statuses, suite

import canary

# With the server's 1,000 tokens in and 1,000 out, each call costs one cent.
CENT = {"m": {"input": 0, "output": 10}}


@pytest.mark.parametrize(
    ("asked", "answered", "cost"),
    [
        ("gpt-4o-mini", None, 0.00075),
        ("gpt-4.1", "gpt-4.1-2025-04-14", 0.01),
        ("deployment", "claude-haiku-4-5-20251001", 0.006),
        ("gpt-4o-mini", "gpt-4o", 0.0125),
        ("claude-opus-5-6", None, 0.024),
        ("claude-sonnet-5-6", None, 0.012),
        ("gpt-4.1-giga", "gpt-4.1-giga", None),
        ("claude-opus-5-99", None, None),
    ],
)
def test_a_model_has_its_own_price_or_none(server, asked, answered, cost):
    server.will(chat(model=answered))
    run = canary.run(suite(case(check("max_cost_usd", 1)), on=server.model(model=asked)))
    assert (only(run)["cost_usd"], statuses(run)) == (cost, ["pass" if cost else "skipped"])
    assert run["spend"] == {"calls": 1, "unpriced_calls": int(not cost), "usd": cost or 0}


def test_the_users_table_is_on_top(server):
    server.will(chat(model="gpt-4o"))
    assert (
        only(canary.run(suite(case(), on=server.model(model="m"), prices=CENT)))["cost_usd"] == 0.01
    )


def test_an_app_that_reports_tokens_is_priced():
    bot = provider(
        "python", "m", function=lambda _: {"output": "a", "input_tokens": 1, "output_tokens": 1000}
    )
    assert only(canary.run(suite(case(), on=bot, prices=CENT)))["cost_usd"] == 0.01


@pytest.mark.parametrize(
    ("prompt_tokens", "cost"),
    [
        (100_000, (70_000 * 2 + 20_000 * 0.1 + 10_000 * 2.5 + 1000 * 10) / 1e6),
        (300_000, (270_000 * 4 + 20_000 * 0.2 + 10_000 * 5 + 1000 * 15) / 1e6),
    ],
)
def test_cache_and_long_prompt_rates_and_reasoning_billed_once(server, prompt_tokens, cost):
    body = chat_body(usage=(prompt_tokens, 1000))
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": 20_000, "cache_write_tokens": 10_000}
    body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 900}
    server.will(respond(body))
    assert canary.complete(server.model(model="gpt-6.2-sol"), "a")["cost_usd"] == pytest.approx(
        cost
    )


@pytest.mark.parametrize(("day", "cost"), [("2026-12-31", 0.0045), ("2027-01-01", 0.009)])
def test_an_announced_price_starts_on_its_day(server, monkeypatch, day, cost):
    monkeypatch.setattr(time, "gmtime", lambda *_: time.strptime(day, "%Y-%m-%d"))
    assert canary.complete(server.model(model="gemini-3.8-flash"), "a")["cost_usd"] == cost


@pytest.mark.parametrize("usage", [None, (0, 0)])
def test_a_reply_without_usage_passes_no_limit(server, usage):
    server.will(chat("x" * 40, usage=usage))
    limits = [check(f"max_{name}", n) for name in ("output_tokens", "cost_usd") for n in (0, 99)]
    run = canary.run(suite(case(*limits), on=server.model()))
    assert statuses(run) == ["fail", "skipped", "fail", "skipped"]
    assert only(run)["cost_usd"] is None


def twenty_cases(on, **keys):
    return suite(
        case(check("contains", "ok"), matrix={"n": list(range(20))}), on=on, prices=CENT, **keys
    )


@pytest.mark.parametrize("workers", [1, 8])
def test_a_budget_stops_the_run_before_it_overspends(bare, server, workers):
    data = twenty_cases(server.model(model="m"))
    run = bare.run(data, "--budget", "0.055", "--max-workers", workers)
    assert (len(server.requests), run["spend"]["usd"], run["ok"], run["failed"]) == (5, 0.05, 5, 15)
    assert "not run: the budget is $0.055, $0.05 is spent" in run["findings"][0]["message"]


def test_a_budget_that_is_just_enough_is_green(server):
    run = canary.run(twenty_cases(server.model(model="m")), budget=0.2, max_workers=8)
    assert (run["verdict"], run["spend"]["usd"]) == ("pass", 0.2)


def test_a_call_whose_cap_does_not_fit_is_not_made(server):
    run = canary.run(twenty_cases(server.model(model="m", max_tokens=5000)), budget=0.04)
    assert (server.requests, run["failed"]) == ([], 20)


def test_the_judge_is_in_the_budget_but_not_in_the_replys_cost(server):
    server.will(chat('{"score": 1}'))
    checks = check("judge", "kind"), check("max_cost_usd", 0)
    data = suite(case(*checks), case(*checks, name="d"), judge=server.model(model="m"), prices=CENT)
    run = canary.run(data, budget=0.015)
    assert (statuses(run), run["spend"]["usd"]) == (["pass", "pass", "error", "pass"], 0.01)


def test_replies_without_usage_are_charged_an_estimate(server):
    server.will(chat("ok" * 2000, usage=None))
    canary.run(twenty_cases(server.model(model="m")), budget=0.03)
    assert len(server.requests) == 3


def test_a_budget_refuses_an_unpriced_model(bare, server):
    assert "'new' is unpriced" in bare.refuse(
        twenty_cases(server.model(model="new")), "--budget", 1
    )
    assert server.requests == []


def test_a_budget_says_what_it_could_not_hold():
    silent = provider("python", function=lambda prompt: "ok")
    assert "does not cover" in canary.run(twenty_cases(silent), budget=1)["warnings"][0]
    dear = provider("python", function=lambda prompt: {"output": "ok", "cost_usd": 2})
    run = canary.run(twenty_cases(dear), budget=1)
    assert run["spend"]["calls"] == 1
    assert "$2 was spent of a budget of $1" in run["warnings"][0]
