"""A support bot that retrieves from the files in documents/, and streams its answer.

    bot.answer("Is shipping free?")   as a generator
    python3 bot.py --serve 8000       as a service: POST {"question": "..."} to /chat

It words an answer at random from the document that it found. If BOT_MODEL_URL is the address of an
OpenAI-compatible API, such as http://127.0.0.1:8080/v1, the model BOT_MODEL writes the answer.
"""

import argparse
import json
import math
import os
import random
import re
import urllib.request
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

Source = dict[str, str]

DOCUMENTS = Path(__file__).parent / "documents"
STOP_WORDS = r"\b(?:a|an|and|are|can|do|does|for|how|i|is|it|my|of|the|to|what|when|you)\b"
OPENINGS = ["", "Good question. ", "Happy to help. ", "Here is what I found. ", "Let me see. "]
CLOSINGS = ["", " Anything else?", " I hope that helps.", " Thanks for asking."]


def stems(text: str) -> Counter[str]:
    words = re.findall(r"[a-z]+", re.sub(STOP_WORDS, " ", text.lower()))
    return Counter(word[:4] for word in words)


def retrieve(question: str) -> list[Source]:
    """The documents that match best by TF-IDF: at most two, and none far behind the first."""
    texts = {path.stem: path.read_text(encoding="utf-8") for path in DOCUMENTS.glob("*.md")}
    index = {name: stems(text) for name, text in texts.items()}
    spread = Counter(stem for counts in index.values() for stem in counts)
    weights = {stem: math.log(len(index) / spread[stem]) for stem in spread & stems(question)}
    scores = {
        name: sum(counts[stem] * weight for stem, weight in weights.items())
        for name, counts in index.items()
    }
    best = sorted(scores, key=lambda name: (-scores[name], name))[:2]
    return [
        {"id": name, "text": texts[name].partition("\n\n")[2].strip()}
        for name in best
        if scores[name] > scores[best[0]] / 2
    ]


def words_from_template(sources: list[Source]) -> list[str]:
    fact = sources[0]["text"] if sources else "Our documents do not cover that."
    return re.findall(r"\S+\s*", random.choice(OPENINGS) + fact + random.choice(CLOSINGS))


def words_from_model(question: str, sources: list[Source]) -> Iterator[str]:
    facts = "\n".join(source["text"] for source in sources)
    body = {
        "model": os.environ.get("BOT_MODEL", "default"),
        "messages": [
            {"role": "system", "content": f"Answer in one sentence, from these facts:\n{facts}"},
            {"role": "user", "content": question},
        ],
        "stream": True,
    }
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("BOT_MODEL_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    url = os.environ["BOT_MODEL_URL"].rstrip("/") + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        for line in response:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                    yield choice["delta"].get("content") or ""
    raise ConnectionError("the model's stream broke off")


def answer(question: str) -> Iterator[str | dict[str, object]]:
    """Yield the pieces of the answer, and dicts that report its sources and cost."""
    sources = retrieve(question)
    yield {"sources": sources}
    if os.environ.get("BOT_MODEL_URL"):
        yield from words_from_model(question, sources)
    else:
        words = words_from_template(sources)
        yield from words
        yield {"cost_usd": 0, "output_tokens": len(words)}


class Chat(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            question = str(request["question"])
        except (ValueError, LookupError, TypeError):
            self.send_error(400, "Send JSON with a question")
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        try:
            for piece in answer(question):
                self.send_event({"delta": piece} if isinstance(piece, str) else piece, False)
        except (OSError, ValueError, LookupError) as error:
            self.send_event({"error": str(error)}, True)
        else:
            self.send_event({}, True)

    def send_event(self, event: dict[str, object], done: bool) -> None:
        self.wfile.write(f"data: {json.dumps(event | {'done': done})}\n\n".encode())

    def log_message(self, *arguments: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer customers' questions from documents.")
    parser.add_argument("--serve", type=int, metavar="PORT", required=True)
    with ThreadingHTTPServer(("127.0.0.1", parser.parse_args().serve), Chat) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
