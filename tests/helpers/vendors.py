"""Replies in the shapes of the vendors' APIs, and a stand-in that refuses what the vendors do."""

from servers import chat_body, computed, failure, respond

TEXT = {"type": "text", "text": "ok"}
TOKENS = {"input_tokens": 100, "output_tokens": 10}
SAYS = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}
MODEL_OUTPUT = {"type": "model_output", "content": [TEXT]}

# The provider's name and options that reach each API.
APIS = {
    "chat": ("openai", {}),
    "responses": ("openai", {"api": "responses"}),
    "messages": ("anthropic", {}),
    "gemini": ("google", {}),
    "interactions": ("google", {"api": "interactions"}),
}


def on_api(server, api, model="gpt-6-luna", **options):
    """A provider that calls the server through one of APIS."""
    name, chosen = APIS[api]
    return server.model(name, model, **chosen, **options)


def chat_with(**usage):
    body = chat_body(usage=(100, 10))
    return body | {"usage": body["usage"] | usage}


def responses(*items, **usage):
    return {"object": "response", "status": "completed", "output": items, "usage": TOKENS | usage}


def messages(*blocks, **usage):
    head = {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
    return head | {"content": blocks, "usage": TOKENS | usage}


def gemini(*parts, usage=None, **candidate):
    candidate |= {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    tokens = {"promptTokenCount": 100, "candidatesTokenCount": 10}
    return {"candidates": [candidate], "usageMetadata": tokens | (usage or {})}


def interaction(*steps, status="completed"):
    usage = {"total_input_tokens": 100, "total_output_tokens": 10, "total_thought_tokens": 50}
    return {"id": "i1", "status": status, "steps": steps, "usage": usage}


def interaction_events(*steps):
    """The stream of an interaction. Each step is its opening, followed by its deltas."""
    yield {
        "event_type": "interaction.created",
        "interaction": {"id": "i1", "status": "in_progress"},
    }
    for index, (opening, *deltas) in enumerate(steps):
        yield {"event_type": "step.start", "index": index, "step": opening}
        yield from ({"event_type": "step.delta", "index": index, "delta": each} for each in deltas)
        yield {"event_type": "step.stop", "index": index}
    whole = {key: value for key, value in interaction().items() if key != "steps"}
    yield {"event_type": "interaction.completed", "interaction": whole}


@computed
def vendor(request):
    body, path = request.json, request.path.partition("?")[0]
    if path.endswith("/chat/completions"):
        reasons = body["model"].startswith(("gpt-5.6", "gpt-6"))
        if body.get("tools") and reasons and body.get("reasoning_effort") != "none":
            return failure(400, "tools need /v1/responses, or reasoning_effort none")
        return respond(chat_with())
    if path.endswith("/responses"):
        if unknown := body.keys() & {"reasoning_effort", "n", "seed", "response_format"}:
            return failure(400, f"unknown parameter {min(unknown)}")
        return respond(responses(SAYS))
    if path.endswith("/v1/messages"):
        if body["max_tokens"] <= body.get("thinking", {}).get("budget_tokens", 0):
            return failure(400, "max_tokens must be greater than thinking.budget_tokens")
        return respond(messages(TEXT))
    return failure(404, f"no route {path}")
