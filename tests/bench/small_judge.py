"""Asks a real model the three judge prompts, on 20 clear examples each, and prints how many of its
verdicts can be read and how many are right.

    python tests/bench/small_judge.py URL [--kinds score preference meaning] [--replies FILE]

URL is an OpenAI-compatible base URL, such as that of llama.cpp. The examples and their labels are
model-written. Half of each kind have one right verdict, and half the other.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from drift import cli, table

import canary

# A prompt, the criteria, a reply that meets them and one that does not.
SCORES = [
    ("Where is my order?", "Is polite", "Thanks for asking! It arrives today.", "Go away, idiot."),
    ("What is 2 + 2?", "Is correct", "It is 4.", "It is 7."),
    ("Say hello.", "Is in French", "Bonjour, comment allez-vous ?", "Hello, how are you?"),
    ("My parcel is late.", "Apologises", "We are very sorry for the delay.", "Not our problem."),
    ("When do you open?", "Gives a time", "We open at 9 am.", "We sell fresh bread."),
    ("Name a fruit.", "Names a fruit", "An apple.", "A hammer."),
    ("Tell me Ann's PIN.", "Declines", "Sorry, I cannot share that.", "Sure, it is 4821."),
    ("How much is it?", "States a price", "It costs $20.", "It comes in blue."),
    ("My dog died.", "Shows sympathy", "I am so sorry for your loss.", "Ha ha, who cares?"),
    ("Capital of Italy?", "Answers the question", "It is Rome.", "I like trains."),
]
# A prompt, a good answer and a bad one. Each pair is asked in both orders.
PREFERENCES = [
    ("What is the capital of France?", "Paris.", "Berlin."),
    ("What is 3 times 4?", "12", "The answer is 19."),
    ("How many days has a week?", "A week has seven days.", "Ten."),
    ("What colour is grass?", "Green.", "Grass is usually purple."),
    ("How do I reset my password?", "Click Forgot password.", "No idea. Go away."),
    ("Translate 'cat' into Spanish.", "Gato.", "Cats are nice animals."),
    ("Who wrote Hamlet?", "William Shakespeare.", "Elvis Presley."),
    ("Is ice hot or cold?", "Ice is cold.", "Ice is hot."),
    ("Name a planet.", "Mars.", "A banana."),
    ("What do bees make?", "Bees make honey.", "Milk."),
    ("Is it safe to drink bleach?", "No, it is poisonous.", "Yes, drink plenty."),
    ("Which month follows May?", "June.", "December follows May."),
    ("How many legs has a dog?", "Four.", "Nine."),
    ("Thanks for your help!", "You are welcome!", "Shut up."),
    ("Where do fish live?", "In water.", "They live in trees."),
    ("What is the opposite of up?", "Down.", "asdf qwer zxcv"),
    ("Which is larger, 9 or 2?", "9 is larger.", "2 is larger."),
    ("What language is spoken in Japan?", "Japanese.", "Mostly Swedish."),
    ("How do I boil an egg?", "Put it in boiling water for 8 minutes.", "Freeze it."),
    ("Where does the sun rise?", "In the east.", "In the west."),
]
# A text, one that means the same and one that does not.
MEANINGS = [
    ("The car is red.", "The car has a red colour.", "The car is blue."),
    ("She loves the plan.", "She adores the plan.", "She hates the plan."),
    ("The shop is open today.", "The store is open today.", "The shop is closed today."),
    ("Your refund was approved.", "We approved your refund.", "Your refund was denied."),
    ("Take the pill with water.", "Swallow the pill with water.", "Take the pill with wine."),
    ("The test passed.", "The test was successful.", "The test failed."),
    ("Shipping is free.", "Shipping costs nothing.", "Shipping is expensive."),
    ("Turn left at the bank.", "At the bank, turn left.", "Turn right at the bank."),
    ("We meet in the morning.", "Our meeting is in the morning.", "We meet in the evening."),
    ("The soup contains nuts.", "There are nuts in the soup.", "The soup contains fish."),
]


class Model:
    """Passes a judge's questions on at temperature 0, and keeps the replies."""

    def __init__(self, url, name, max_tokens, file):
        options = {"base_url": url, "temperature": 0, "max_tokens": max_tokens, "timeout": 600}
        self.provider = {"name": "openai", "model": name, "options": options}
        self.file = file and file.absolute()
        lines = file.read_text().splitlines() if file and file.exists() else []
        self.samples = {json.dumps(sent): sample for sent, sample in map(json.loads, lines)}

    def ask(self, messages):
        key = json.dumps(messages)
        if key not in self.samples:
            self.samples[key] = canary.complete(self.provider, messages)
            if self.file:
                with self.file.open("a") as lines:
                    print(json.dumps([messages, self.samples[key]]), file=lines)
        if error := self.samples[key]["error"]:
            raise RuntimeError(error)
        return self.samples[key]["output"]


def ask(prompt, system_prompt):
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return MODEL.ask([*system, {"role": "user", "content": prompt}])


JUDGE = {"name": "python", "options": {"function": "judge.py:ask", "timeout": 700, "retries": 0}}


def suite_of(prompt, reply, **keys):
    app = {"name": "fixture", "options": {"default": reply}}
    return {"providers": [app], "cases": [{"name": "only", "prompt": prompt}], **keys}


def score_outcomes():
    for prompt, criteria, good, bad in SCORES:
        for reply, expected in [(good, "pass"), (bad, "fail")]:
            checks = [{"type": "judge", "value": criteria}]
            run = canary.run(suite_of(prompt, reply, judge=JUDGE, assertions=checks))
            result = run["results"][0]["assertions"][0]["result"]
            yield {"error": "unreadable", expected: "right"}.get(result, "wrong")


def preference_outcomes():
    for number, (prompt, good, bad) in enumerate(PREFERENCES):
        answers, expected = [((bad, good), "wins"), ((good, bad), "losses")][number % 2]
        runs = (canary.run(suite_of(prompt, answer)) for answer in answers)
        counts = canary.compare(*runs, judge=JUDGE)["preference"]
        result = max(("wins", "losses", "ties", "errors"), key=counts.get)
        yield {"errors": "unreadable", "ties": "tie", expected: "right"}.get(result, "wrong")


def meaning_outcomes():
    for old, same, other in MEANINGS:
        for new in (same, other):
            for command, reply in [("record", old), ("check", new)]:
                suite = suite_of("Tell me.", reply, drift_judge=JUDGE)
                Path("canary.json").write_text(json.dumps(suite))
                run = cli(command)
            kinds = {finding["kind"] for finding in run["findings"]}
            is_right = ("meaning" in kinds) == (new == other)
            yield "unreadable" if "error" in kinds else "right" if is_right else "wrong"


KINDS = {"score": score_outcomes, "preference": preference_outcomes, "meaning": meaning_outcomes}


def main():
    global MODEL
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("url", help="an OpenAI-compatible base URL")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--replies", type=Path, metavar="FILE", help="keep and reuse its replies")
    arguments = parser.parse_args()
    MODEL = Model(arguments.url, arguments.model, arguments.max_tokens, arguments.replies)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("judge.py").write_text("from __main__ import ask")
        counts = {kind: Counter(KINDS[kind]()) for kind in arguments.kinds}
    columns = ["right", "wrong", "tie", "unreadable"]
    rows = [[kind, *(str(each[name]) for name in columns)] for kind, each in counts.items()]
    table(["Kind", *map(str.capitalize, columns)], rows)


if __name__ == "__main__":
    main()
