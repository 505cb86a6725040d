"""A LangChain chat model that says what it is told to."""

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage


class ScriptedChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted(*turns):
    """Each turn is a list of (tool, arguments). After the last, the model says that it is done."""
    messages = [
        AIMessage(
            "",
            tool_calls=[
                {"name": name, "args": args, "id": f"{t}.{n}"} for n, (name, args) in enumerate(turn)
            ],
        )
        for t, turn in enumerate(turns)
    ]
    return ScriptedChatModel(messages=iter([*messages, AIMessage("Done.")]))


def answers(state):
    return [message for message in state["messages"] if isinstance(message, ToolMessage)]
