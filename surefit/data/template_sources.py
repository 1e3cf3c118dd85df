"""The Jinja text of a chat template: ours, and the defaults that are written into one."""

import json
import re
from datetime import date
from typing import Any

# Before a user's turn, after it, the cue for the answer, before the answer, between turns.
# A space belongs to the word after it, so koalpaca's cue stops at the colon.
LAYOUTS = {
    "alpaca": ("### Instruction:\n", "\n\n", "### Response:\n", "", "\n\n"),
    "koalpaca": ("### 질문: ", "\n\n", "### 답변:", " ", "\n\n"),
    "raw": ("", "", "", "", ""),
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def built_in(name: str, starts: bool) -> str:
    """One of our templates as a chat template, so that it is saved with the tokenizer."""
    ask, asked, cue, lead, gap = (json.dumps(part, ensure_ascii=False) for part in LAYOUTS[name])
    start = (
        "{% if not messages[0].content.startswith(bos_token) %}{{ bos_token }}{% endif %}" if starts else ""
    )
    return (
        start + "{% for m in messages %}"
        f"{{% if m.role == 'system' %}}{{{{ m.content + {gap} }}}}"
        f"{{% elif m.role == 'user' %}}{{{{ {ask} + m.content + {asked} }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {cue} + {lead} + m.content + eos_token }}}}"
        f"{{% if not loop.last %}}{{{{ {gap} }}}}{{% endif %}}"
        "{% else %}{{ raise_exception('the role ' + m.role + ' is unknown to it') }}{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {cue} }}}}{{% endif %}}"
    )


# A system prompt becomes part of the template, so that whatever serves the model gives it the same one.
_BEFORE_SYSTEM = "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': "
_AFTER_SYSTEM = "}] + messages %}{% endif %}{{ '' }}"


def with_system(source: str, prompt: str) -> str:
    return (
        _BEFORE_SYSTEM + json.dumps(prompt, ensure_ascii=False) + _AFTER_SYSTEM + source if prompt else source
    )


def split_system(source: str) -> tuple[str, str]:
    """A saved template without its system prompt, and that prompt."""
    pattern = rf'{re.escape(_BEFORE_SYSTEM)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER_SYSTEM)}'
    found = re.match(pattern, source)
    return (source[found.end() :], json.loads(found[1], strict=False)) if found else (source, "")


def with_defaults(source: str, defaults: dict[str, Any]) -> str:
    """Likewise its own variables. Whoever renders it can still give others."""
    settings = (
        f"{{% if {name} is not defined or {name} is none %}}"
        f"{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in defaults.items()
    )
    return "".join(settings) + "{{ '' }}" * bool(defaults) + source


def saved_thinking(source: str) -> dict[str, bool]:
    """The default that `with_defaults` has given to enable_thinking, if any. The first one holds."""
    found = re.search(r"enable_thinking is none %\}\{% set enable_thinking = (true|false) %\}", source)
    return {"enable_thinking": found[1] == "true"} if found else {}


def on_day(source: str, day: date) -> str:
    """With a clock that stands still. transformers lets no function into a template, so this is a macro."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({_literal(code)}, {_literal(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
