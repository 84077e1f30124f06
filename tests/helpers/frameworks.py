"""A small app on each of several frameworks. Each looks an order up if the model asks.

As a command: python frameworks.py NAME MODEL, with the prompt on stdin.
"""

import asyncio
import json
import sys

AZURE_VERSION = "2024-10-21"


def find_order(order: str, note: str) -> str:
    """Look an order up."""
    return f"{order} has shipped"


def langchain_loop(prompt, chat, streams=False):
    from langchain_core.tools import tool

    look_up = tool(find_order)
    chat, messages = chat.bind_tools([look_up]), [("user", prompt)]
    while True:
        first, *rest = chat.stream(messages) if streams else [chat.invoke(messages)]
        reply = sum(rest, first)
        if not reply.tool_calls:
            return reply.text
        messages += [reply, *map(look_up.invoke, reply.tool_calls)]


def langchain_openai(prompt, model):
    from langchain_openai import ChatOpenAI

    return langchain_loop(prompt, ChatOpenAI(model=model))


def langchain_stream(prompt, model, **options):
    from langchain_openai import ChatOpenAI

    return langchain_loop(prompt, ChatOpenAI(model=model, **options), streams=True)


def langchain_stream_usage(prompt, model):
    return langchain_stream(prompt, model, stream_usage=True)


def langchain_azure(prompt, model):
    from langchain_openai import AzureChatOpenAI

    chat = AzureChatOpenAI(azure_deployment="clerk", model=model, api_version=AZURE_VERSION)
    return langchain_loop(prompt, chat)


def langchain_anthropic(prompt, model):
    from langchain_anthropic import ChatAnthropic

    return langchain_loop(prompt, ChatAnthropic(model=model))


def llama_index(prompt, model):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def ask():
        return await FunctionAgent(tools=[find_order], llm=OpenAI(model), streaming=False).run(
            prompt
        )

    return asyncio.run(ask())


def litellm(prompt, model):
    import litellm

    litellm.telemetry = False
    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "find_order", "parameters": schema}}]
    options = {"api_version": AZURE_VERSION} if model.startswith("azure/") else {}
    messages = [{"role": "user", "content": prompt}]
    while True:
        reply = litellm.completion(model, messages, tools=tools, **options).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = find_order(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def pydantic_ai(prompt, model):
    from pydantic_ai import Agent

    return Agent(model, tools=[find_order]).run_sync(prompt).output


def agents(prompt, model):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="clerk", model=model, tools=[function_tool(find_order)])
    return Runner.run_sync(agent, prompt).final_output


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.stdin.read(), sys.argv[2]))
