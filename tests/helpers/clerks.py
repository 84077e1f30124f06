"""Agents on the official SDKs that report what their model told them, and a model for them.

An agent reads a stream piece by piece, as a real one does, and compares that with what the SDK's
helper makes of it.
"""

import itertools
import json

from bots import RESULT, SCHEMA
from model import APIS, ARGUMENTS, TOKENS_IN, TOKENS_OUT, halves, responses_reply, stream
from servers import respond

SYSTEM = "You are a clerk. Never guess. Be kind."
ANSWER = '{"order": {"status": "sent"}}'
NUMBERS = itertools.count(1)


def openai_chat(prompt, streams):
    import openai

    api = openai.OpenAI(max_retries=1).chat.completions
    tools = [{"type": "function", "function": {"name": "find_order", "parameters": SCHEMA}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-6-luna", "messages": messages, "tools": tools}
        if streams:
            with api.stream(**request, stream_options={"include_usage": True}) as stream:
                text = "".join(each.delta for each in stream if each.type == "content.delta")
                reply = stream.get_final_completion()
            assert text == (reply.choices[0].message.content or "")
        else:
            reply = api.create(**request)
        message = reply.choices[0].message
        if not message.tool_calls:
            yield message.content, reply.usage.completion_tokens
        (call,) = message.tool_calls
        yield call.id, call.function.name, json.loads(call.function.arguments)
        messages.append(message.model_dump(exclude_none=True))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULT})


def openai_responses(prompt, streams):
    import openai

    api = openai.OpenAI(max_retries=1).responses
    tools = [{"type": "function", "name": "find_order", "parameters": SCHEMA}]
    items = [{"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-6-luna", "instructions": SYSTEM, "tools": tools, "input": items}
        if streams:
            with api.stream(**request) as stream:
                text = "".join(each.delta for each in stream if each.type.endswith(".delta"))
                reply = stream.get_final_response()
            assert text == (reply.output_text or reply.output[0].arguments)
        else:
            reply = api.create(**request)
        if reply.output_text:
            yield reply.output_text, reply.usage.output_tokens
        (call,) = reply.output
        yield call.call_id, call.name, json.loads(call.arguments)
        items.append(call.model_dump(exclude_none=True))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": RESULT})


def anthropic_messages(prompt, streams):
    import anthropic

    api = anthropic.Anthropic(max_retries=1).messages
    messages = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
    request = {"model": "claude-haiku-4-5", "max_tokens": 999, "messages": messages}
    request["system"] = [{"type": "text", "text": SYSTEM}]
    request["tools"] = [{"name": "find_order", "input_schema": SCHEMA}]
    while True:
        if streams:
            with api.stream(**request) as stream:
                text = "".join(stream.text_stream)
                reply = stream.get_final_message()
            assert text == getattr(reply.content[0], "text", "")
        else:
            reply = api.create(**request)
        (block,) = reply.content
        if block.type == "text":
            yield block.text, reply.usage.output_tokens
        yield block.id, block.name, block.input
        result = {"type": "tool_result", "tool_use_id": block.id, "content": RESULT}
        messages.append({"role": "assistant", "content": [block.model_dump(exclude_none=True)]})
        messages.append({"role": "user", "content": [result]})


def gemini_client():
    from google import genai

    retries = {"attempts": 2, "initial_delay": 0.01, "jitter": 0.01}
    return genai.Client(http_options={"retry_options": retries})


def gemini(prompt, streams):
    tools = [{"function_declarations": [{"name": "find_order", "parameters": SCHEMA}]}]
    contents = [{"role": "user", "parts": [{"text": prompt}]}]
    request = {"model": "gemini-3.5-flash-lite", "contents": contents}
    request["config"] = {"system_instruction": SYSTEM, "tools": tools}
    with gemini_client() as client:
        while True:
            if streams:
                chunks = list(client.models.generate_content_stream(**request))
            else:
                chunks = [client.models.generate_content(**request)]
            last = chunks[-1]
            if not last.function_calls:
                text = "".join(each.text for each in chunks)
                yield text, last.usage_metadata.candidates_token_count
            (call,) = last.function_calls
            yield call.id, call.name, call.args
            result = {"name": call.name, "response": {"output": RESULT}}
            contents.append(last.candidates[0].content)
            contents.append({"role": "user", "parts": [{"function_response": result}]})


def read_interaction(events):
    """The one step of a streamed interaction, and its usage. Text and arguments come in deltas."""
    events = [each.model_dump(exclude_none=True) for each in events]
    (step,) = (each["step"] for each in events if each["event_type"] == "step.start")
    deltas = [each["delta"] for each in events if each["event_type"] == "step.delta"]
    if step["type"] == "function_call":
        step["arguments"] = json.loads("".join(each["arguments"] for each in deltas))
    else:
        step["content"] = deltas
    return step, events[-1]["interaction"]["usage"]


def gemini_interactions(prompt, streams):
    steps = [{"type": "user_input", "content": [{"type": "text", "text": prompt}]}]
    request = {"model": "gemini-3.5-flash-lite", "system_instruction": SYSTEM, "store": False}
    request["tools"] = [{"type": "function", "name": "find_order", "parameters": SCHEMA}]
    with gemini_client() as client:
        while True:
            reply = client.interactions.create(**request, input=steps, stream=streams)
            if streams:
                step, usage = read_interaction(reply)
            else:
                step, usage = reply.steps[0].model_dump(exclude_none=True), dict(reply.usage)
            if step["type"] == "model_output":
                text = "".join(each["text"] for each in step["content"])
                yield text, usage["total_output_tokens"]
            yield step["id"], step["name"], step["arguments"]
            result = {"type": "function_result", "call_id": step["id"], "name": step["name"]}
            steps += [step, result | {"result": RESULT}]


AGENTS = [openai_chat, openai_responses, anthropic_messages, gemini, gemini_interactions]


def report(agent, prompt, streams=False):
    """Run an agent, which yields each tool call and then its answer. Return all that as JSON."""
    calls = []
    try:
        for event in agent(prompt, streams):
            if len(event) == 2:
                return json.dumps({"calls": calls, "text": event[0], "tokens": event[1]})
            calls.append(event)
    except Exception as error:
        if not (status := getattr(error, "status_code", None) or getattr(error, "code", None)):
            raise
        return json.dumps({"calls": calls, "status": status})


def interaction_reply(model, text, call_id):
    step = {"type": "function_call", "id": call_id, "name": "find_order", "arguments": ARGUMENTS}
    if text:
        step = {"type": "model_output", "content": [{"type": "text", "text": text}]}
    usage = {"total_input_tokens": TOKENS_IN, "total_output_tokens": TOKENS_OUT}
    status = "completed" if text else "requires_action"
    return {"id": call_id, "model": model, "status": status, "steps": [step], "usage": usage}


def interaction_events(reply, request):
    (step,) = reply["steps"]
    if step["type"] == "function_call":
        start, pieces = step | {"arguments": {}}, halves(json.dumps(step["arguments"]))
        deltas = [{"type": "arguments_delta", "arguments": each} for each in pieces]
    else:
        start, pieces = {"type": "model_output"}, halves(step["content"][0]["text"])
        deltas = [{"type": "text", "text": each} for each in pieces]
    opening = {"id": reply["id"], "status": "in_progress"}
    yield {"event_type": "interaction.created", "interaction": opening}
    yield {"event_type": "step.start", "index": 0, "step": start}
    yield from ({"event_type": "step.delta", "index": 0, "delta": each} for each in deltas)
    yield {"event_type": "step.stop", "index": 0}
    ending = {key: value for key, value in reply.items() if key != "steps"}
    yield {"event_type": "interaction.completed", "interaction": ending}


def responses_events(reply, request):
    """With the deltas, which the SDK's stream helper needs."""
    (item,) = reply["output"]
    at = {"item_id": item["id"], "output_index": 0}
    empty = {"content": []} if "content" in item else {"arguments": ""}
    yield {"type": "response.created", "response": reply | {"output": [], "usage": None}}
    yield at | {"type": "response.output_item.added", "item": item | empty}
    for part in item.get("content", []):
        at |= {"content_index": 0}
        yield at | {"type": "response.content_part.added", "part": part | {"text": ""}}
        yield at | {"type": "response.output_text.delta", "delta": part["text"], "logprobs": []}
    if "arguments" in item:
        yield at | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
    yield {"type": "response.output_item.done", "item": item, "output_index": 0}
    yield {"type": "response.completed", "response": reply}


def vendor(handler, request):
    """With tools on offer, it calls one unless it has done so already. Otherwise it says ANSWER."""
    apis = APIS | {
        "/responses": (responses_reply, responses_events),
        "/interactions": (interaction_reply, interaction_events),
    }
    body = request.json
    build, events = next(api for path, api in apis.items() if path in request.path)
    wants_tool = body.get("tools") and b"note" not in request.body
    reply = build(body.get("model"), None if wants_tool else ANSWER, f"call_{next(NUMBERS)}")
    is_stream = body.get("stream") or "alt=sse" in request.path
    (stream(*events(reply, body)) if is_stream else respond(reply))(handler, request)
