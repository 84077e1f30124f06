"""A stand-in model for the four APIs. It looks an order up, and then tells what it found.

Its ids and its ticket number are new each time, so only a replay gives the same answer twice.
"""

import itertools
import json
import time

from servers import respond

NUMBERS = itertools.count(1000)
ARGUMENTS = {"order": "A-7", "note": "返品"}
TOKENS_IN, TOKENS_OUT = 1000, 100


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat_reply(model, text, call_id):
    function = {"name": "find_order", "arguments": json.dumps(ARGUMENTS)}
    call = {"id": call_id, "type": "function", "function": function}
    message = {"role": "assistant", "content": text} | ({} if text else {"tool_calls": [call]})
    choice = {"index": 0, "message": message, "finish_reason": "stop" if text else "tool_calls"}
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
    head = {"id": call_id, "object": "chat.completion", "created": 1, "model": model}
    return head | {"choices": [choice], "usage": usage}


def chat_events(reply, request):
    (choice,) = reply["choices"]
    deltas = [{"role": "assistant", "content": None}]
    for call in choice["message"].get("tool_calls", []):
        first, rest = halves(call["function"]["arguments"])
        opening = call | {"index": 0, "function": call["function"] | {"arguments": first}}
        deltas += [{"tool_calls": [opening]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": rest}}]}]
    deltas += [{"content": half} for half in halves(choice["message"]["content"] or "") if half]
    pieces = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    pieces.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
    head = reply | {"object": "chat.completion.chunk", "usage": None}
    yield from (head | {"choices": [piece]} for piece in pieces)
    if request.get("stream_options"):
        yield head | {"choices": [], "usage": reply["usage"]}
    yield "[DONE]"


def responses_reply(model, text, call_id):
    item = {"type": "function_call", "call_id": call_id, "name": "find_order"}
    item |= {"id": f"fc_{call_id}", "arguments": json.dumps(ARGUMENTS)}
    if text:
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": call_id, "role": "assistant", "content": [part]}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
    head = {"id": call_id, "object": "response", "model": model, "status": "completed"}
    return head | {"created_at": 1, "output": [item], "usage": usage, "error": None}


def responses_events(reply, request):
    yield {"type": "response.created", "response": reply | {"output": [], "usage": None}}
    yield {"type": "response.output_item.done", "item": reply["output"][0], "output_index": 0}
    yield {"type": "response.completed", "response": reply}


def messages_reply(model, text, call_id):
    call = {"type": "tool_use", "id": call_id, "name": "find_order", "input": ARGUMENTS}
    head = {"id": call_id, "type": "message", "role": "assistant", "model": model}
    return head | {
        "content": [{"type": "text", "text": text} if text else call],
        "stop_reason": "end_turn" if text else "tool_use",
        "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
    }


def messages_events(reply, request):
    (block,) = reply["content"]
    usage = reply["usage"] | {"output_tokens": 1}
    opening = reply | {"content": [], "stop_reason": None, "usage": usage}
    yield {"type": "message_start", "message": opening}
    if "text" in block:
        empty = {"text": ""}
        deltas = [{"type": "text_delta", "text": half} for half in halves(block["text"])]
    else:
        empty, pieces = {"input": {}}, halves(json.dumps(block["input"]))
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in pieces]
    yield {"type": "content_block_start", "index": 0, "content_block": block | empty}
    yield {"type": "ping"}
    yield from ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": 0}
    ending = {"delta": {"stop_reason": reply["stop_reason"]}}
    yield {"type": "message_delta", "usage": {"output_tokens": TOKENS_OUT}} | ending
    yield {"type": "message_stop"}


def gemini_reply(model, text, call_id):
    part = {"text": text} if text else {"functionCall": {"name": "find_order", "args": ARGUMENTS}}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": TOKENS_IN, "candidatesTokenCount": TOKENS_OUT},
    }


def gemini_events(reply, request):
    (part,) = reply["candidates"][0]["content"]["parts"]
    if "text" in part:
        first, part["text"] = halves(part["text"])
        yield {"candidates": [{"content": {"role": "model", "parts": [{"text": first}]}}]}
    yield reply


APIS = {
    "/chat/completions": (chat_reply, chat_events),
    "/responses": (responses_reply, responses_events),
    "/messages": (messages_reply, messages_events),
    "enerateContent": (gemini_reply, gemini_events),
}


def event_text(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
    return f"{name}data: {data}\n\n"


def stream(*events, breaks_off=False):
    """An answer of server-sent events. An event that is a function is called instead."""

    def answer(handler, request):
        handler.send_response(200)
        handler.send_header("content-type", "text/event-stream")
        handler.send_header("transfer-encoding", "chunked")
        handler.end_headers()
        for event in events:
            if callable(event):
                event()
            else:
                content = event_text(event).encode()
                handler.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        handler.wfile.write(b"" if breaks_off else b"0\r\n\r\n")
        handler.close_connection = breaks_off

    return answer


def model(handler, request):
    """With tools on offer, it calls one unless the request has its result, `shipped`."""
    body, number = request.json, next(NUMBERS)
    build, events = next(api for path, api in APIS.items() if path in request.path)
    wants_tool = body.get("tools") and b"shipped" not in request.body
    text = None if wants_tool else f"It has shipped. Ticket {number}."
    reply = build(body.get("model"), text, f"call_{number}")
    is_stream = body.get("stream") or "alt=sse" in request.path
    (stream(*events(reply, body)) if is_stream else respond(reply))(handler, request)


def after(seconds, answer):
    def delayed(handler, request):
        time.sleep(seconds)
        answer(handler, request)

    return delayed
