"""The support bot as a promptfoo provider. Like a model, it varies the wording of its replies."""

import random
import runpy
from pathlib import Path

BOT = runpy.run_path(str(Path(__file__).parents[1] / "support-bot" / "bot.py"))
OPENINGS = ["", "Thanks for asking. ", "Good question. ", "Happy to help. "]
CLOSINGS = ["", " I hope that helps.", " Ask me if anything is unclear."]


def call_api(prompt: str, options: object, context: object) -> dict[str, str]:
    return {"output": random.choice(OPENINGS) + BOT["reply"](prompt) + random.choice(CLOSINGS)}
