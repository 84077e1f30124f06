"""Compare the built-in prices with the data of genai-prices, and print the rows that differ.

    pip install --upgrade genai-prices
    python tests/bench/prices.py

It reads the data in the installed package, and makes no request. Each row is printed as canary.py
writes it. The exit status is 1 if a row has changed. A missing row is for you to judge, since the
package also lists retired models.
"""

import argparse
import datetime
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
import canary

RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
# Each vendor's own models. The package also lists those of others that a vendor hosts.
FAMILIES = {"openai": r"gpt-(?!oss)|o\d", "anthropic": "claude-", "google": "gemini-"}
# Models that the providers cannot call, or that are not billed by text tokens alone.
NOT_FOR_TEXT = (
    r"audio|realtime|live|tts|transcribe|whisper|image|moderation|embedding|search|computer-use"
    r"|instruct|banana|omni|robotics"
)


def as_price(rates):
    """Return the package's rates for a model as a Price, or None if tokens have no price."""
    given = [getattr(rates, name, None) for name in RATES]
    if given[0] is None:
        return None
    base = [None if rate is None else float(getattr(rate, "base", rate)) for rate in given]
    tiers = [rate.tiers[-1] for rate in given[:2] if getattr(rate, "tiers", None)]
    long_prompt = None
    if len(tiers) == 2:  # some rows start a tier at 271,999 tokens, and others at 272,000
        long_prompt = round(tiers[0].start, -1), float(tiers[0].price), float(tiers[1].price)
    return canary.Price(base[0], base[1] or 0, base[2], base[3], long_prompt)


def row(model, price):
    numbers = re.sub(r"\.0\b", "", str(tuple(price)))
    return f'"{model}": Price{re.sub(r"(, None)+[)]$", ")", numbers)},'


def differences(vendor, source, today):
    """Yield `(kind, text)` for each of a vendor's rows that differs from the package's."""
    tables = {today: {name: canary.find_price({}, name) for name in vendor.prices}}
    for date, announced in sorted(vendor.announced_prices.items()):
        if date > today:
            tables[date] = announced
    for date, table in tables.items():
        for name, ours in table.items():
            model = source.find_model(name)
            theirs = model and as_price(model.get_prices(datetime.datetime.fromisoformat(date)))
            if not theirs:
                yield "unlisted", row(name, ours)
            elif theirs != ours:
                yield "changed", f"{row(name, theirs)}  # on {date}; we have {row(name, ours)}"
    for model in source.models:
        is_wanted = re.match(FAMILIES.get(vendor.name, ""), model.id) and not model.deprecated
        if not is_wanted or re.search(NOT_FOR_TEXT, model.id) or canary.find_price({}, model.id):
            continue
        if theirs := as_price(model.get_prices(datetime.datetime.fromisoformat(today))):
            yield "missing", row(model.id, theirs)


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    from genai_prices.data import providers

    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    sources = {each.id: each for each in providers}
    found = [
        (kind, vendor.name, text)
        for vendor in canary.VENDORS.values()
        if vendor.prices
        for kind, text in differences(vendor, sources[vendor.name], today)
    ]
    for kind, name, text in sorted(found):
        print(f"{kind:9}{name:10}{text}")
    return int(any(kind == "changed" for kind, _, _ in found))


if __name__ == "__main__":
    sys.exit(main())
