"""The flags that generate.py and compare.py share."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from surefit.base import console
from surefit.base.errors import Finding, UsageError
from surefit.base.flags import flag, read_flags
from surefit.flag_rules import OF_TEXT, Rule, check, template_defaults
from surefit.options import DTYPES, TEMPLATES

_SAMPLING = ("temperature", "top_p", "top_k")
_RULES = [
    *OF_TEXT,
    Rule(lambda opts: len({*opts.labels}) == 1, "--labels needs two labels or more", "write --labels yes no"),
]


@dataclass(frozen=True)
class AnswerOptions:
    template: str | None = flag(
        None, "Model", "default: the saved template, or raw if none", choices=TEMPLATES
    )
    torch_dtype: str | None = flag(
        None,
        "Model",
        "default: on a GPU, the type that the models share; else float32",
        choices=DTYPES,
        alias="dtype",
    )
    load_in_4bit: bool = flag(False, "Model", "hold the linear layers in NF4, as QLoRA does")
    trust_remote_code: bool = flag(False, "Model", "run Python code that comes with the model")
    chat_template_path: str | None = flag(None, "Model", "a Jinja file, or a tokenizer whose template to use")
    chat_template_kwargs: str | None = flag(None, "Model", "the template's own variables, as a JSON object")

    validation_file: str | None = flag(
        None, "Input", "rows with references, to generate for and score", is_path=True, first=True
    )
    metric: tuple[str, ...] = flag(
        (),
        "Input",
        "a score's name, or FILE.py:FUNCTION; repeatable (default: chosen from the references)",
        first=True,
    )
    prompt_column: str | None = flag(None, "Input", "column of prompts (default: as in training)")
    response_column: str | None = flag(None, "Input", "column of references (default: as in training)")
    text_column: str | None = flag(None, "Input", "column of running text (default: as in training)")
    max_eval_samples: int | None = flag(None, "Input", "score this many rows, chosen by --seed", low=1)
    encoding: str | None = flag(None, "Input", "encoding of the file (default: detected)")
    skip_bad_rows: bool = flag(False, "Input", "leave broken rows of --validation_file out")
    system_prompt: str | None = flag(None, "Input", "default: the one that it was trained with; '' for none")
    source_prefix: str | None = flag(None, "Input", "for an encoder-decoder (default: as in training)")
    source_lang: str | None = flag(None, "Input", "likewise, for mBART and its kin")
    target_lang: str | None = flag(None, "Input", "and the language of their answers")
    tools: str | None = flag(None, "Input", "a JSON file of the tools that the model may call", is_path=True)
    labels: tuple[str, ...] = flag(
        (), "Input", "hold each answer to these, and give their probabilities", several=True
    )
    batch_size: int | None = flag(
        None,
        "Input",
        "prompts at once (default: as memory allows)",
        low=1,
        alias="per_device_eval_batch_size",
    )
    seed: int = flag(42, "Input", "for sampling, and for the choice of rows")

    max_new_tokens: int = flag(256, "Decoding", "longest answer", low=1, high=10**9, first=True)
    min_new_tokens: int | None = flag(None, "Decoding", "shortest answer", high=10**9)
    do_sample: bool | None = flag(None, "Decoding", "sample; the next three flags imply it")
    temperature: float | None = flag(None, "Decoding", "below 1 is more cautious", low=1e-6)
    top_p: float | None = flag(None, "Decoding", "sample within this share of the probability", high=1)
    top_k: int | None = flag(None, "Decoding", "sample among this many tokens (default: all)")
    num_beams: int = flag(1, "Decoding", "beams to search with", low=1, high=4096)
    early_stopping: bool = flag(False, "Decoding", "end the search once that many beams have finished")
    length_penalty: float | None = flag(None, "Decoding", "above 0 favours longer beams", low=-100, high=100)
    no_repeat_ngram_size: int | None = flag(None, "Decoding", "never repeat this many tokens in a row")
    repetition_penalty: float | None = flag(
        None, "Decoding", "above 1 discourages tokens already used", low=1e-6
    )

    def decoding(self) -> dict[str, Any]:
        """The decoding flags that have a value, under the names of transformers' GenerationConfig."""
        names = [field.name for field in fields(self) if field.metadata["flag"].group == "Decoding"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


AnswerOptionsT = TypeVar("AnswerOptionsT", bound=AnswerOptions)


def read_answer_options(
    kind: type[AnswerOptionsT], argv: list[str], script: str, about: str | None
) -> AnswerOptionsT:
    notes: list[str] = []
    return make_answer_options(kind, read_flags(kind, argv, script, about or "", notes), notes)


def make_answer_options(
    kind: type[AnswerOptionsT], given: dict[str, Any], notes: list[str]
) -> AnswerOptionsT:
    """Build and check the options from the flags that were given, on a command line or by a program."""
    opts = kind(**given)
    template_defaults(opts.chat_template_kwargs)
    check(opts, _RULES)
    require(opts, _SAMPLING, "sampling", given.get("do_sample", True))
    several = given.get("num_return_sequences", 1) > 1  # generate.py's own flag
    if several and (opts.labels or opts.num_beams > 1 or given.get("do_sample") is False):
        fix = "drop --labels, --num_beams and --do_sample false"
        raise UsageError("--num_return_sequences draws random samples of each prompt", fix)
    require(opts, ("early_stopping", "length_penalty"), "--num_beams 2 or more", opts.num_beams > 1)
    idle = [name for name, value in given.items() if name in opts.decoding() and value is not False]
    if opts.labels and idle:
        raise UsageError(f"--labels picks the likeliest label, so --{idle[0]} has no effect", "drop it")
    if not given.get("json"):
        console.show_findings(Finding("flags", "note", note) for note in notes)
    do_sample = bool(opts.do_sample) or several or any(name in given for name in _SAMPLING)
    return replace(opts, do_sample=do_sample)


def require(opts: AnswerOptions, names: tuple[str, ...], what: str, is_present: object) -> None:
    """Refuse each of the flags `names` that is set, unless `what` is present."""
    for name in names:
        if getattr(opts, name) and not is_present:
            raise UsageError(f"--{name} needs {what}", f"add that, or drop --{name}")
