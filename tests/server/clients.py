"""One agent, written on each client. Each takes a base URL, adds 2 + 3 + 4 with a tool, and returns its answer."""

import json
from functools import partial

from agentrl import Session
from tests.chat.kit import chat_format
from tests.server.kit import ADD, QUESTION, TOOLS, add, adding, anthropic_client, openai_client


async def in_process(session):
    messages = list(QUESTION)
    for result in ("5", "9"):
        messages.append(await session.chat(messages, TOOLS))
        messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": result})
    return (await session.chat(messages, TOOLS))["content"]


async def reference():
    """The episode's trajectory with no HTTP in between."""
    await in_process(session := Session(adding(), chat_format("qwen3")))
    return session.trajectory()


async def chat_completions(url, stream, drop_reasoning=False):
    messages = list(QUESTION)
    async with openai_client(url) as client:
        while True:
            if stream:
                async with client.chat.completions.stream(model="any", messages=messages, tools=_strict()) as events:
                    reply = (await events.get_final_completion()).choices[0].message
            else:
                completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
                reply = completion.choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply.model_dump(exclude={"reasoning_content"} if drop_reasoning else None))
            for call in messages[-1]["tool_calls"]:
                arguments = json.loads(call["function"]["arguments"])
                call["function"]["arguments"] = json.dumps(arguments, sort_keys=True, indent=1)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(add(**arguments))})


def _strict():
    return [{"type": "function", "function": ADD | {"strict": True}}]


async def responses(url, stream, chained=False):
    request = {"model": "any", "input": QUESTION[0]["content"], "tools": [{"type": "function", **ADD}]}
    history = list(QUESTION)
    async with openai_client(url) as client:
        while True:
            if stream:
                events = [event async for event in await client.responses.create(stream=True, **request)]
                response = events[-1].response
                assert [event.sequence_number for event in events] == list(range(len(events)))
                assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
                assert (
                    "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
                )
            else:
                response = await client.responses.create(**request)
            results = [
                {"type": "function_call_output", "call_id": c.call_id, "output": str(add(**json.loads(c.arguments)))}
                for c in response.output
                if c.type == "function_call"
            ]
            if not results:
                return response.output_text
            history += [*response.output, *results]
            request |= {"input": results, "previous_response_id": response.id} if chained else {"input": history}


async def anthropic_messages(url, stream):
    messages = list(QUESTION)
    tools = [{"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]}]
    request = {"model": "any", "max_tokens": 256, "messages": messages, "tools": tools}
    async with anthropic_client(url) as client:
        while True:
            if stream:
                async with client.messages.stream(**request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(**request)
            assert reply.usage.input_tokens > 0 and reply.usage.output_tokens > 0
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": str(add(**c.input))} for c in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


async def agents_sdk(url, stream, api):
    import agents

    async with openai_client(url) as client:
        model = getattr(agents, f"OpenAI{api}Model")("any", client)
        agent = agents.Agent(name="adder", tools=[agents.function_tool(add)], model=model)
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return (await agents.Runner.run(agent, list(QUESTION), run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, list(QUESTION), run_config=config)
        assert any([event.type == "raw_response_event" async for event in result.stream_events()])
        return result.final_output


async def langgraph(url, stream, use_responses_api):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    options = {"streaming": stream, "use_responses_api": use_responses_api, "max_retries": 0}
    model = ChatOpenAI(model="any", base_url=url, api_key="none", **options).bind_tools([add])

    async def reply(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(reply).add_node("tools", ToolNode([add]))
    graph.add_edge(START, "reply").add_conditional_edges("reply", tools_condition).add_edge("tools", "reply")
    return (await graph.compile().ainvoke({"messages": list(QUESTION)}))["messages"][-1].text


PLAIN = {
    "chat": chat_completions,
    "chat without reasoning": partial(chat_completions, drop_reasoning=True),
    "responses": responses,
    "responses by id": partial(responses, chained=True),
    "anthropic": anthropic_messages,
}
FRAMEWORKS = {
    "agents sdk chat": partial(agents_sdk, api="ChatCompletions"),
    "agents sdk responses": partial(agents_sdk, api="Responses"),
    "langgraph chat": partial(langgraph, use_responses_api=False),
    "langgraph responses": partial(langgraph, use_responses_api=True),
}
