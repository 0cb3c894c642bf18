"""An agent that uses tools, through the official clients, with one planted cache break at a time.

usage: client.py BASE_URL PROTOCOL:SCENARIO...

The test model cannot call tools, so the agent's answers are scripted. Each turn adds as many tokens
in every conversation.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import anthropic
import openai

TURNS = 4
BREAKING_TURN = 2
RULES = " ".join(f"Rule {number}: read a file before you change it." for number in range(12))
TASK = "Find out why the build fails, and fix it. Start with the file of settings."


@dataclass(frozen=True)
class Step:
    """A tool call with its result."""

    number: int
    reasoning: str
    result: str

    @property
    def call_id(self) -> str:
        return f"call_{self.number}"

    @property
    def arguments(self) -> dict[str, str]:
        return {"path": f"src/part{self.number}.rs"}


@dataclass
class Prompt:
    system: str
    tools: list[str]
    task: str = TASK
    steps: list[Step] = field(default_factory=list)


def step(number: int) -> Step:
    return Step(
        number,
        reasoning=f"I have not read part {number} yet, so I will read that next. " * 3 + "Good.",
        result=f"Part {number} has a function that returns the wrong value. " * 6 + "End.",
    )


def plant(scenario: str, prompt: Prompt, turn: int) -> None:
    if scenario == "timestamp":
        head, _, *rest = prompt.system.split("\n")
        prompt.system = "\n".join([head, f"The time is 10:0{turn}.", *rest])
    if turn != BREAKING_TURN:
        return
    if scenario == "reordered":
        prompt.tools = ["read", "search", "write"]
    elif scenario == "changed":
        prompt.tools = ["read", "search"]
    elif scenario == "reasoning":
        prompt.steps[0] = replace(prompt.steps[0], reasoning="")
    elif scenario == "edited":
        prompt.task = TASK.replace("build", "test")
    elif scenario == "compacted":
        prompt.task = "Summary of the conversation so far: " + "the first part was read. " * 12
        del prompt.steps[0]


def schema(name: str) -> dict[str, Any]:
    path = {"type": "string", "description": f"The file to {name}, from the root of the project"}
    return {"type": "object", "properties": {"path": path}, "required": ["path"]}


def definition(name: str) -> dict[str, Any]:
    return {
        "name": name,
        "description": f"Use this to {name} one file.",
        "parameters": schema(name),
    }


class Agent:
    def __init__(self, url: str) -> None:
        key = "sk-not-for-the-file"
        self.openai: Any = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
        base_url = url.removesuffix("/v1")
        self.anthropic: Any = anthropic.Anthropic(base_url=base_url, api_key=key, max_retries=0)
        self.model = self.openai.models.list().data[0].id
        self.response_id: str | None = None

    def chat(self, prompt: Prompt, streams: bool) -> None:
        messages: list[Any] = [
            {"role": "system", "content": prompt.system},
            {"role": "user", "content": prompt.task},
        ]
        for done in prompt.steps:
            function = {"name": "read", "arguments": json.dumps(done.arguments)}
            calls = [{"id": done.call_id, "type": "function", "function": function}]
            answer = {"role": "assistant", "content": "", "tool_calls": calls}
            reasoning = {"reasoning_content": done.reasoning} if done.reasoning else {}
            messages.append(answer | reasoning)
            messages.append({"role": "tool", "tool_call_id": done.call_id, "content": done.result})
        tools = [{"type": "function", "function": definition(name)} for name in prompt.tools]
        ask = {
            "model": self.model,
            "messages": messages,
            "tools": tools,
            "max_tokens": 4,
            "temperature": 0,
        }
        if streams:
            usage = {"include_usage": True}
            list(self.openai.chat.completions.create(**ask, stream=True, stream_options=usage))
        else:
            self.openai.chat.completions.create(**ask)

    def responses(self, prompt: Prompt, streams: bool) -> None:
        items: list[Any] = [{"role": "user", "content": prompt.task}]
        for done in prompt.steps:
            if done.reasoning:
                content = [{"type": "reasoning_text", "text": done.reasoning}]
                reasoning = {"id": f"rs_{done.number}", "summary": [], "content": content}
                items.append({"type": "reasoning", **reasoning})
            call = {
                "call_id": done.call_id,
                "name": "read",
                "arguments": json.dumps(done.arguments),
            }
            items.append({"type": "function_call", **call})
            output = {"call_id": done.call_id, "output": done.result}
            items.append({"type": "function_call_output", **output})
        self.respond(prompt, streams, input=items)

    def stored(self, prompt: Prompt, streams: bool) -> None:
        """The Responses API, with the history left to the engine."""
        if prompt.steps:
            new = prompt.steps[-1].result
            self.respond(prompt, streams, input=new, previous_response_id=self.response_id)
        else:
            self.respond(prompt, streams, input=prompt.task)

    def respond(self, prompt: Prompt, streams: bool, **fields: Any) -> None:
        tools = [{"type": "function", **definition(name)} for name in prompt.tools]
        ask = {"model": self.model, "instructions": prompt.system, "tools": tools, "temperature": 0}
        response = self.openai.responses.create(
            **ask, **fields, max_output_tokens=4, stream=streams
        )
        self.response_id = list(response)[-1].response.id if streams else response.id

    def messages(self, prompt: Prompt, streams: bool) -> None:
        messages: list[Any] = [{"role": "user", "content": prompt.task}]
        for done in prompt.steps:
            thinking = {"type": "thinking", "thinking": done.reasoning, "signature": ""}
            call = {"type": "tool_use", "id": done.call_id, "name": "read", "input": done.arguments}
            blocks = [thinking, call] if done.reasoning else [call]
            messages.append({"role": "assistant", "content": blocks})
            result = {"type": "tool_result", "tool_use_id": done.call_id, "content": done.result}
            messages.append({"role": "user", "content": [result]})
        tools = [definition(name) for name in prompt.tools]
        for tool in tools:
            tool["input_schema"] = tool.pop("parameters")
        ask = {"model": self.model, "system": prompt.system, "messages": messages, "tools": tools}
        self.anthropic.messages.count_tokens(**ask)
        greedy = {"temperature": 0}
        answer = self.anthropic.messages.create(
            **ask, max_tokens=4, stream=streams, extra_body=greedy
        )
        if streams:
            list(answer)


def main(url: str, conversations: list[str]) -> None:
    agent = Agent(url)
    for number, conversation in enumerate(conversations):
        protocol, scenario = conversation.split(":")
        send: Callable[[Prompt, bool], None] = getattr(agent, protocol)
        # Each conversation starts differently, so that the engine has cached none of it.
        system = f"{number:02} is the number of this agent.\nThe time is 10:00.\n{RULES}"
        prompt = Prompt(system, ["read", "write", "search"])
        for turn in range(TURNS):
            plant(scenario, prompt, turn)
            send(prompt, (number + turn) % 2 == 0)
            prompt.steps.append(step(turn))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
