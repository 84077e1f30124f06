"""`embedder:`, for the `similarity` check and for drift."""

import pytest
from servers import computed, failure, respond
from support import app_that_says, case, check, found, only, provider, statuses, suite

MEANINGS = [("refund", "money"), ("ship", "parcel"), ("cat",)]


def vector(text):
    return [sum(word in text for word in words) + 0.01 for words in MEANINGS]


@computed
def embeddings(request):
    data = [{"index": n, "embedding": vector(t)} for n, t in enumerate(request.json["input"])]
    return respond({"data": data[::-1], "usage": {"prompt_tokens": 1000}})


def similar(prompt, server, **options):
    embedder = server.model(model="text-embedding-3-small", **options)
    return suite(case(check("similarity", "a refund"), prompt=prompt), embedder=embedder)


def test_similarity_goes_by_the_embedder_and_is_paid_for(either, server):
    server.will(embeddings)
    run = either.run(similar("your money back", server), "--repeat", 3)
    assert (run["verdict"], run["spend"]["usd"], len(server.requests)) == ("pass", 0.00002, 1)
    assert server.last.path == "/v1/embeddings"
    assert statuses(either.run(similar("a cat", server))) == ["fail"]


def test_the_hash_embedder_is_the_default(bare):
    data = suite(case(check("similarity", "the cat sat"), prompt="the cat ran"))
    runs = [bare.run(data), bare.run(data | {"embedder": {"name": "hash"}})]
    assert {round(only(run)["assertions"][0]["evidence"]["score"], 4) for run in runs} == {0.6667}


def test_a_long_text_goes_in_pieces_and_a_blank_one_is_not_sent(bare, server):
    server.will(embeddings)
    assert statuses(bare.run(similar("x" * 20 + "money", server, max_chars=10))) == ["pass"]
    assert server.last.json["input"] == ["a refund", "money", "x" * 10]
    assert statuses(bare.run(similar(" ", server) | {"allow_empty": True})) == ["fail"]
    assert server.last.json["input"] == ["a refund"]


def items(*vectors):
    return respond({"data": [{"embedding": each} for each in vectors]})


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (failure(400, "input is too large"), "HTTP 400: input is too large"),
        (respond({"data": None}), "not an embeddings reply"),
        (items([1]), "1 vector for 2 texts"),
        (items([1], [1, 2]), "vectors of 1 and of 2"),
        (items([1], "AACAPw=="), "no vector"),
        (items([1], [float("nan")]), "no vector"),
        (items([1], [0]), "no vector"),
    ],
)
def test_a_bad_reply_is_an_error_and_never_a_score(bare, server, answer, words):
    server.will(answer)
    run = bare.run(similar("money", server))
    assert statuses(run) == ["error"]
    assert words in found(run, "block")[0]


def test_drift_goes_by_the_embedders_meaning(bare, server):
    server.will(embeddings)
    embedder = {"embedder": server.model()}
    old = {"refund": "Expect the refund shortly.", "ship": "We ship soon."}
    bare.record(app_that_says(bare, old, **embedder))
    assert bare.check("suite.json")["verdict"] == "pass"
    assert server.requests == []
    paraphrased = old | {"refund": "Your money comes back quickly."}
    assert found(bare.check(app_that_says(bare, paraphrased)), "block")
    assert bare.check(app_that_says(bare, paraphrased, **embedder))["verdict"] == "warn"
    assert bare.check("suite.json", "--similarity-threshold", 0.9)["verdict"] == "pass"
    data = app_that_says(bare, old | {"refund": "Expect the parcel shortly."}, **embedder)
    assert found(bare.check(data), "block") == ["now says something unrelated"]


def test_when_the_embedder_fails_check_blocks(bare, server):
    server.will(failure(401, "no such key"))
    bare.record(app_that_says(bare, {"c": "Hello."}))
    run = bare.check(app_that_says(bare, {"c": "Hello there."}, embedder=server.model()))
    assert found(run, "block") == ["not compared: the embedder failed: HTTP 401: no such key"]


PLUGIN = """
    import canary

    @canary.register_embedder("letters")
    def letters(texts, alphabet: str):
        size = len(alphabet.strip())
        return [(text.count(letter) / size for letter in alphabet) for text in texts]
"""


def test_a_plugin_can_embed(bare):
    def with_alphabet(alphabet):
        embedder = provider("letters", alphabet=alphabet)
        anagram = case(check("similarity", "listen", threshold=1), prompt="silent")
        return suite(anagram, embedder=embedder, plugins=[bare.write("plugin.py", PLUGIN)])

    assert bare.run(with_alphabet("eilnst"))["verdict"] == "pass"
    assert "ZeroDivisionError" in found(bare.run(with_alphabet(" ")), "block")[0]


@pytest.mark.parametrize(
    ("embedder", "words"),
    [
        ({"name": "anthropic"}, "unknown embedder 'anthropic'"),
        ({"model": "m"}, "missing 'name'"),
        (provider("openai", temperature=0), "unknown key 'temperature'"),
        (provider("openai"), "OPENAI_API_KEY is not set"),
    ],
)
def test_an_unusable_embedder_is_bad_input(bare, embedder, words):
    assert words in bare.refuse(suite(case(check("similarity", "a")), embedder=embedder))
