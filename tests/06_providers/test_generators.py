"""A function that yields its reply is held to the limits on size and time."""

import pytest
from support import case, check, only, provider, suite

APP = """
    import itertools
    def endless(prompt):
        while True:
            yield PIECE
    async def endless_async(prompt):
        while True:
            yield PIECE
    def iterator(prompt):
        return itertools.repeat(PIECE)
    async def awaited(prompt):
        return endless(prompt)
"""
KINDS = ["endless", "endless_async", "iterator", "awaited"]


def error_of(project, function, piece, **options):
    project.write("app.py", f"{APP}    PIECE = {piece}")
    on = provider("python", function=f"app.py:{function}", **options)
    run = project.run(suite(case(check("not_contains", "oops")), on=on))
    assert (run["verdict"], only(run)["output"]) == ("block", None)
    return only(run)["error"]


@pytest.mark.parametrize("function", KINDS)
def test_an_endless_reply_is_cut_off_at_32_mb(bare, function):
    error = error_of(bare, function, "'é' * 50_000")
    assert "32 MB" in error and "CallError" not in error


@pytest.mark.parametrize("function", KINDS[:2])
def test_endless_empty_pieces_end_at_the_timeout(bare, function):
    assert "0.2 s" in error_of(bare, function, "''", timeout=0.2, retries=0)


def test_a_piece_that_is_not_text_is_an_error(bare):
    assert "of type dict, not text" in error_of(bare, "endless", "{'delta': 'hi'}")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_generator_that_was_cut_off_is_closed_and_the_next_case_runs(bare, kind):
    bare.write(
        "app.py",
        f"""
        import time
        closed = []
        {kind} stream():
            try:
                while True:
                    yield "x" * 2**20
            finally:
                closed.append(True)
        def reply(prompt):
            if prompt == "endless":
                return stream()
            time.sleep(0.1)
            return f"closed: {{closed}}"
    """,
    )
    cases = (case(check("contains", "True"), name=name, prompt=name) for name in ("endless", "b"))
    run = bare.run(suite(*cases, on=provider("python", function="app.py:reply")))
    assert [result["output"] for result in run["results"]] == [None, "closed: [True]"]
