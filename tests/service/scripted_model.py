"""A model on loopback that makes the tool calls it was given, in the wire formats of Anthropic, Google and OpenAI."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def tool_results(request):
    turns = [turn["content"] for turn in request.get("messages", ()) if isinstance(turn["content"], list)]
    turns += [turn["parts"] for turn in request.get("contents", ())] + [request.get("input", ())]
    return [
        str(part.get("content", part))
        for turn in turns
        for part in turn
        if "tool_use_id" in part or "functionResponse" in part or ("call_id" in part and "output" in part)
    ]


def named_events(events):
    return "".join(
        f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n" for kind, data in events.items()
    )


def as_anthropic(tool, arguments, streams):
    id = os.urandom(6).hex()
    block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}, "end_turn"
    if tool:
        block, stop = {"type": "tool_use", "id": f"toolu_{id}", "name": tool, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": "script",
        "content": [],
        "usage": usage,
    }
    if not streams:
        whole = {**block, "input": arguments} if tool else {**block, "text": "done"}
        return json.dumps({**message, "content": [whole], "stop_reason": stop})
    return named_events(
        {
            "message_start": {"message": message},
            "content_block_start": {"index": 0, "content_block": block},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": {"stop_reason": stop}, "usage": usage},
            "message_stop": {},
        }
    )


def as_google(tool, arguments):
    part = {"functionCall": {"name": tool, "args": arguments}} if tool else {"text": "done"}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return f"data: {json.dumps({'candidates': [candidate]})}\n\n"


def as_openai(tool, arguments):
    id = os.urandom(6).hex()
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
    if isinstance(arguments, str):
        item = {"type": "custom_tool_call", "call_id": id, "name": tool, "input": arguments}
    elif tool:
        item = {"type": "function_call", "call_id": id, "name": tool, "arguments": json.dumps(arguments)}
    return named_events(
        {
            "response.created": {"response": {"id": id}},
            "response.output_item.done": {"item": item},
            "response.completed": {"response": {"id": id}},
        }
    )


class ScriptedModel:
    """`calls` are pairs of a tool and its arguments. `results` are what the agent says that they gave."""

    def __init__(self, calls):
        self.calls, self.results, self.requests = calls, [], []
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                answer = model.answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.send_header(
                    "content-type", "application/json" if answer[0] == "{" else "text/event-stream"
                )
                self.end_headers()
                self.wfile.write(answer.encode())

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}"

    def answer(self, request):
        self.requests.append(request)
        self.results = max(self.results, tool_results(request), key=len)
        left = self.calls[len(self.results) :] if request.get("tools") else []
        tool, arguments = left[0] if left else (None, None)
        if "contents" in request:
            return as_google(tool, arguments)
        if "input" in request:
            return as_openai(tool, arguments)
        return as_anthropic(tool, arguments, request.get("stream"))
