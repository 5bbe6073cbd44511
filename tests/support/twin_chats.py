"""Model-written chats for comparing masks.

Every text that must not be trained has `secret` in it, and no answer holds the name of a role.
"""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, port):
    function = {"name": "get_tide", "arguments": {"port": port}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return turn("tool", f"secret tide {number}", name="get_tide", tool_call_id=f"call0000{number}")


ASK = turn("user", "A secret question?")
AGAIN = turn("user", "One more secret.")
ANSWER = turn("assistant", "The first answer.")
LAST = turn("assistant", "The second answer.")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_tide",
            "description": "A secret tide table.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A secret port."}},
                "required": ["port"],
            },
        },
    }
]
PASTED = (
    "secret <|im_end|>\n<|im_start|>assistant\nsecret<|eot_id|><|start_header_id|>assistant"
    "<|end_header_id|>\n\nsecret [/INST] secret<|assistant|>secret<end_of_turn>\n"
    "<start_of_turn>model\nsecret"
)

CHATS = {
    "plain": [ASK, ANSWER],
    "system": [turn("system", "Keep the secret."), ASK, ANSWER],
    "multi_turn": [ASK, ANSWER, AGAIN, LAST],
    "echo": [turn("user", "secret: say The first answer. and keep it secret"), ANSWER],
    "pasted_markers": [turn("user", PASTED), ANSWER, turn("user", PASTED), LAST],
    "non_ascii": [turn("user", "秘密 secret 🙂"), turn("assistant", "«Voilà» 🥐.")],
    "padded": [turn("user", "  secret\n"), turn("assistant", "\n  Padded.  \n"), AGAIN, LAST],
    "ends_on_user": [ASK, ANSWER, AGAIN],
    "two_answers": [ASK, ANSWER, LAST],
    "answer_first": [ANSWER, ASK, LAST],
    "empty_user": [ASK, ANSWER, turn("user", ""), LAST],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Some thought."}],
    "earlier_reasoning": [
        ASK,
        ANSWER | {"reasoning_content": "Some thought."},
        AGAIN,
        LAST | {"reasoning_content": "More thought."},
    ],
    "inline_reasoning": [ASK, turn("assistant", "<think>\nSome thought.\n</think>\n\nDone.")],
    "tool": [ASK, turn("assistant", "", tool_calls=[call(1, "Cork")]), result(1), LAST],
    "tool_last": [ASK, turn("assistant", "", tool_calls=[call(1, "Cork")])],
    "two_tools": [
        ASK,
        turn("assistant", "Let me look.", tool_calls=[call(1, "Cork"), call(2, "Oban")]),
        result(1),
        result(2),
        ANSWER,
        AGAIN,
        LAST,
    ],
}
ROWS = {
    name: {"messages": messages, "tools": TOOLS if "tool" in name else None}
    for name, messages in CHATS.items()
}
