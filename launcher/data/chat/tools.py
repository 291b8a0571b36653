"""Tool calls and replies, put as a template needs them."""

from dataclasses import replace

from launcher.data.chat.conversation import Conversation
from launcher.data.chat.template import Message
from launcher.data.chat.turns import Turn, to_json

TOOLS_HINT = "Give a tokenizer.chat_template that knows tools, or set dataset.tools_as_text=true"


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """Only system, user and assistant text is left, with tags as Hermes and Qwen write them."""
    turns: list[Turn] = []
    previous_role = ""
    for turn in conversation.turns:
        if turn.role != "tool":
            turns.append(_with_calls_as_text(turn))
        elif previous_role == "tool":
            text = turns[-1].text + "\n" + _tagged("tool_response", turn.text)
            turns[-1] = replace(turns[-1], text=text)
        else:
            turns.append(Turn("user", _tagged("tool_response", turn.text), turn.origin))
        previous_role = turn.role
    if conversation.tools:
        tools = _tagged("tools", "\n".join(map(to_json, conversation.tools)))
        if turns[0].role == "system":
            turns[0] = replace(turns[0], text=f"{turns[0].text}\n\n{tools}")
        else:
            turns.insert(0, Turn("system", tools, "tools"))
    return replace(conversation, turns=turns, tools=[])


def _with_calls_as_text(turn: Turn) -> Turn:
    calls = [
        _tagged("tool_call", to_json({key: call["function"][key] for key in ("name", "arguments")}))
        for call in turn.calls
    ]
    text = "\n".join(filter(None, [turn.text, *calls]))
    added = len(text) - len(turn.text)
    untrained = tuple((start + added, end + added) for start, end in turn.untrained)
    return replace(turn, text=text, calls=(), is_null=False, untrained=untrained)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine letters or digits, and others a reply's name."""
    adapted = []
    unanswered: list[tuple[str | None, Message]] = []
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered = [
                (call.get("id"), call | {"id": f"c{place:05d}{number:03d}"})
                for number, call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            ids = [written for written, _ in unanswered]
            wanted = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        adapted.append(message)
    return adapted


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def adapt(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": to_json(function["arguments"])}}

    return [
        message | {"tool_calls": list(map(adapt, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]
