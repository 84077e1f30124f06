"""A stand-in for an app. The variable BOT chooses its version."""

import os

ANSWERS = {
    "original": ("The jacket is made of leather.", "Your parcel arrives in the morning."),
    "reworded": ("It is a leather jacket.", "Expect the delivery during the morning."),
    "changed": ("The jacket is made of plastic.", "Your parcel arrives in the morning."),
}


def reply(prompt):
    jacket, delivery = ANSWERS[os.environ.get("BOT", "original")]
    return jacket if "jacket" in prompt else delivery
