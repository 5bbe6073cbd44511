"""The notes that a planned row can have, and what each means."""

DROPPED = {
    "dropped_tool_call": "the chat template left out a tool call",
    "dropped_turn": "the chat template left out a turn's text",
    "dropped_reasoning": "the chat template left out reasoning",
}
NOTES = DROPPED | {"truncated": "cut to --max-seq-len"}
