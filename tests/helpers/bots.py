"""Bots on the official SDKs. Each runs a tool if the model asks, and reports only its text.

As a command: python bots.py NAME, with the prompt on stdin.
"""

import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
RESULT = "A-7 has shipped"


def system_prompt():
    return os.environ.get("BOT_SYSTEM", "You are a kind clerk.")


def openai_chat(prompt, streams=False):
    import openai

    completions = openai.OpenAI().chat.completions
    tools = [{"type": "function", "function": {"name": "find_order", "parameters": SCHEMA}}]
    messages = [{"role": "system", "content": system_prompt()}, {"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-6-luna", "messages": messages, "tools": tools}
        if streams:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULT})


def openai_responses(prompt, streams=False):
    import openai

    responses = openai.OpenAI().responses
    tools = [{"type": "function", "name": "find_order", "parameters": SCHEMA}]
    items = [{"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-6-luna", "instructions": system_prompt(), "tools": tools}
        reply = responses.create(**request, input=items, stream=streams)
        reply = list(reply)[-1].response if streams else reply
        if reply.output_text:
            return reply.output_text
        (call,) = reply.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        items += [call.model_dump(exclude_none=True), result]


def anthropic_messages(prompt, streams=False):
    import anthropic

    api = anthropic.Anthropic().messages
    messages = [{"role": "user", "content": prompt}]
    request = {"model": "claude-haiku-4-5", "max_tokens": 99, "system": system_prompt()}
    request |= {"messages": messages, "tools": [{"name": "find_order", "input_schema": SCHEMA}]}
    while True:
        if streams:
            with api.stream(**request) as stream:
                (block,) = stream.get_final_message().content
        else:
            (block,) = api.create(**request).content
        if block.type == "text":
            return block.text
        result = {"type": "tool_result", "tool_use_id": block.id, "content": RESULT}
        messages.append({"role": "assistant", "content": [block.model_dump(exclude_none=True)]})
        messages.append({"role": "user", "content": [result]})


def gemini(prompt, streams=False):
    from google import genai

    def find_order(order: str, note: str) -> str:
        return RESULT

    config = {"system_instruction": system_prompt(), "tools": [find_order]}
    request = {"model": "gemini-3.5-flash-lite", "contents": prompt, "config": config}
    with genai.Client() as client:
        if streams:
            return "".join(c.text or "" for c in client.models.generate_content_stream(**request))
        return client.models.generate_content(**request).text


def post(body, path="/chat/completions", timeout=None):
    """A call with no SDK, which starts much faster."""
    import urllib.request

    content = json.dumps({"model": "gpt-6-luna"} | body).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, content)
    request.add_header("content-type", "application/json")
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return response.read().decode()


def plain(prompt, **settings):
    reply = post({"messages": [{"role": "user", "content": prompt}], **settings})
    return json.loads(reply)["choices"][0]["message"]["content"]


def looping(prompt):
    """With no SDK, it answers each tool call until the model stops asking."""
    tools = [{"type": "function", "function": {"name": "find_order"}}]
    messages = [{"role": "system", "content": system_prompt()}, {"role": "user", "content": prompt}]
    while True:
        message = json.loads(post({"messages": messages, "tools": tools}))["choices"][0]["message"]
        if message["content"]:
            return message["content"]
        (call,) = message["tool_calls"]
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.stdin.read()))
