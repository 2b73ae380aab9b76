"""Runs in LiteLLM's own environment: `litellm_client.py URL SHORT_URL`. It prints what it saw, as JSON.

The server at SHORT_URL has a small context. Both serve the scripted model as `scripted`.
"""

import json
import sys

import litellm

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}}


def routes(url):
    """The ways in which LiteLLM reaches a server, one for each of its three APIs."""
    key = {"api_key": "unused"}
    return {
        "chat": key | {"model": "openai/scripted", "api_base": f"{url}/v1"},
        "responses": key | {"model": "openai/responses/scripted", "api_base": f"{url}/v1"},
        "messages": key | {"model": "anthropic/scripted", "api_base": url},
    }


def tool_loop(route, stream):
    messages = [{"role": "user", "content": "Weather?"}]
    cities = []
    for _ in range(3):
        reply = litellm.completion(**route, messages=messages, tools=[TOOL], max_tokens=64, stream=stream)
        message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            cities.append(json.loads(call.function.arguments)["city"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "21"})
    return {"cities": cities, "answer": message.content}


def fallback(short, long):
    models = [{"model_name": "short", "litellm_params": short}, {"model_name": "long", "litellm_params": long}]
    router = litellm.Router(model_list=models, context_window_fallbacks=[{"short": ["long"]}], num_retries=0)
    reply = router.completion(model="short", messages=[{"role": "user", "content": "x" * 500}], max_tokens=64)
    return reply.choices[0].message.content


if __name__ == "__main__":
    litellm.telemetry = False
    litellm.suppress_debug_info = True
    long_routes, short_routes = map(routes, sys.argv[1:])
    seen = {
        api: {
            "whole": tool_loop(route, stream=False),
            "streamed": tool_loop(route, stream=True),
            "fallback": fallback(short_routes[api], route),
        }
        for api, route in long_routes.items()
    }
    print(json.dumps(seen))
