"""The dashboard's Compare says which of two runs is better, as `compare` does."""

from pages import HOSTILE, shown_text
from support import BAD, FINE, GOOD, run_of

import canary


def compared(team, *runs):
    old, new = (team.ok("POST", "/api/runs/upload", run)["id"] for run in runs)
    return team.page(f"/compare?run={new}&run={old}").partition("<main>")[2]


def test_it_gives_the_figures_of_the_command(team):
    names = [HOSTILE, *"bcdefgh"]
    old = run_of(dict.fromkeys(names, BAD) | {"h": GOOD}, FINE)
    new = run_of(dict.fromkeys(names, GOOD), FINE)
    page = compared(team, old, new)
    low = round(100 * canary.compare(old, new)["difference"]["interval"][0])
    assert "#2 is better than #1: its pass rate is 88 points higher." in shown_text(page)
    assert f"#2 against #1: +88 points (+{low} to +100)" in shown_text(page)
    assert page.count('class="range"') == 3
    assert "<img" not in page and "<img" in shown_text(page)


def test_it_says_when_it_cannot_tell_and_is_silent_with_nothing_to_compare(team):
    good, bad = run_of({"c": GOOD}, FINE), run_of({"c": BAD}, FINE)
    assert "These samples cannot tell #1 from #2." in shown_text(compared(team, good, bad))
    assert "cannot tell #1 from #1" in shown_text(team.page("/compare?run=1&run=1"))
    for other in (run_of({"c": BAD}), run_of({"other": BAD}, FINE)):
        assert "Which is better" not in compared(team, good, other)
