"""Turns, tools and chat templates."""

from pathlib import Path

import tiny

from benchmarks.templates import tokenizer_for

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The next high tide"}}]


_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)


_CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


# Answers after the last question have a think block. Earlier ones lose theirs.
THINKING = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('no such role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + _CALLS + "<|im_end|>\n{% endfor %}" + _CUE
)


def model_with(source, folder=Path("model")):
    tokenizer = tokenizer_for(source)
    model = tiny.make_model("llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    return tiny.save(folder, model, tokenizer)
