"""The default prompts, and the chat format of Granite's instruct models."""

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Name three rivers in Europe, and say which sea each of them flows into.",
    "A train leaves at 9:40 and arrives at 13:05. How long does the journey take? Explain your steps.",
]
CHAT = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
