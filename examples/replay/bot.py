"""A weather bot on the official SDK. It knows nothing of canary.py, and reports only its text."""

import json
import sys

from openai import OpenAI

MODEL = "smol"
SYSTEM_PROMPT = "You are a brief weather assistant."
WEATHER = {"Paris": "18 degrees and cloudy", "Tokyo": "24 degrees and sunny"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]

client = OpenAI()


def example(city):
    """A small model has to be shown a call before it makes one."""
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    call = {"id": city, "type": "function", "function": function}
    question = {"role": "user", "content": f"What is the weather in {city}?"}
    return [question, {"role": "assistant", "tool_calls": [call]}]


def look_up(question):
    messages = [*example("Rome"), *example("Oslo"), {"role": "user", "content": question}]
    completion = client.chat.completions.create(
        model=MODEL, messages=messages, tools=TOOLS, temperature=0, max_tokens=60
    )
    for call in completion.choices[0].message.tool_calls or []:
        city = json.loads(call.function.arguments)["city"]
        yield f"In {city} it is {WEATHER.get(city, 'unknown')}."


def reply(question):
    facts = " ".join(look_up(question))
    stream = client.chat.completions.create(
        model=MODEL,
        messages=[
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": f"{facts}\n\n{question}"},
        ],
        temperature=0,
        max_tokens=60,
        stream=True,
        stream_options={"include_usage": True},
    )
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)


if __name__ == "__main__":
    print(reply(sys.stdin.read()))
