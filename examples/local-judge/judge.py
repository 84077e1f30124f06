"""A free, local `drift_judge`: two texts mean the same unless one contradicts the other."""

import functools
import json

MODEL = "cross-encoder/nli-deberta-v3-xsmall"


@functools.cache
def load():
    """Load the model at the first question, so that a run with none does not wait for it."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(MODEL).requires_grad_(False)
    return AutoTokenizer.from_pretrained(MODEL), model


def chance_of_contradiction(old, new):
    """Ask in both directions, and return the higher chance. It reads 512 tokens of the two."""
    tokenizer, model = load()
    tokens = tokenizer([old, new], [new, old], truncation=True, max_length=512, return_tensors="pt")
    chances = model(**tokens).logits.softmax(dim=1)
    return chances[:, model.config.label2id["contradiction"]].max().item()


def same_meaning(prompt, vars):
    """`prompt` is the question as a language model would get it. This judge needs only `vars`."""
    chance = chance_of_contradiction(vars["old"], vars["new"])
    reason = f"the chance of a contradiction is {chance:.0%}"
    return json.dumps({"reason": reason, "same": chance < 0.5})
