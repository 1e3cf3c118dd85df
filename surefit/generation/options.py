"""The flags of generate.py."""

from dataclasses import dataclass, fields, replace
from typing import Any

from surefit.base import console, libraries
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError
from surefit.base.flags import flag, read_flags
from surefit.options import DTYPES, TEMPLATES, check_template_flags, refuse_revision_of_folder

_SAMPLING = ("temperature", "top_p", "top_k")


@dataclass(frozen=True)
class GenerateOptions:
    model_name_or_path: str = flag(None, "Model", "a trained output folder, a checkpoint or a Hub name")
    tokenizer_name: str | None = flag(None, "Model", "tokenizer, if not the model's own")
    compare: str | None = flag(None, "Model", "a base model whose answers are shown beside the model's")
    template: str | None = flag(
        None, "Model", "default: the saved template, or raw if none", choices=TEMPLATES
    )
    torch_dtype: str | None = flag(
        None, "Model", "default: as saved on a GPU, else float32", choices=DTYPES, alias="dtype"
    )
    trust_remote_code: bool = flag(False, "Model", "run Python code that comes with the model")

    prompt: tuple[str, ...] = flag((), "Input", "a prompt; repeatable. With no input at all, a chat starts")
    prompt_file: str | None = flag(
        None,
        "Input",
        "a prompt per line, or a table with --prompt_column",
        alias="prompts_file",
        is_path=True,
    )
    validation_file: str | None = flag(
        None, "Input", "rows with references, to generate for and score", is_path=True
    )
    prompt_column: str | None = flag(None, "Input", "column of prompts")
    response_column: str | None = flag(None, "Input", "column of references")
    max_eval_samples: int | None = flag(None, "Input", "score this many rows, chosen by --seed", low=1)
    encoding: str | None = flag(None, "Input", "encoding of the file (default: detected)")
    output_file: str | None = flag(
        None, "Input", "a new JSON Lines file for the outputs (scoring: scored.jsonl)", is_path=True
    )
    batch_size: int = flag(
        8, "Input", "prompts generated for at once", low=1, alias="per_device_eval_batch_size"
    )
    seed: int = flag(42, "Input", "for sampling, and for the choice of rows")

    max_new_tokens: int = flag(256, "Decoding", "longest answer", low=1, high=10**9)
    min_new_tokens: int | None = flag(None, "Decoding", "shortest answer", high=10**9)
    do_sample: bool = flag(False, "Decoding", "sample; the next three flags imply it")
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

    model_revision: str | None = flag(None, "Model", "the model's branch, tag or commit on the Hub")
    base_model: str | None = flag(None, "Model", "the base of an adapter, if not the one that it names")
    load_in_4bit: bool = flag(False, "Model", "hold the linear layers in NF4, as QLoRA does")
    system_prompt: str | None = flag(None, "Input", "default: the one that it was trained with; '' for none")
    chat_template_path: str | None = flag(None, "Model", "a Jinja file, or a tokenizer whose template to use")
    chat_template_kwargs: str | None = flag(None, "Model", "the template's own variables, as a JSON object")
    tools: str | None = flag(None, "Input", "a JSON file of the tools that the model may call", is_path=True)

    def decoding(self) -> dict[str, Any]:
        """Arguments for transformers' `generate`, which would otherwise cut sampling to 50 tokens unasked."""
        asked = {f.name: getattr(self, f.name) for f in fields(self) if f.metadata["group"] == "Decoding"}
        return ({"top_k": 0} if self.do_sample else {}) | {
            name: value for name, value in asked.items() if value is not None
        }


def read_options(argv: list[str], about: str | None) -> GenerateOptions:
    notes: list[str] = []
    given = read_flags(GenerateOptions, argv, "generate.py", about or "", notes)
    console.show_findings(Finding("flags", "note", note) for note in notes)
    opts = GenerateOptions(**given)
    if not opts.model_name_or_path:
        raise UsageError(
            "a model is needed", f"{how_to_run('generate.py')} --model_name_or_path runs/first --prompt Hello"
        )
    refuse_revision_of_folder(opts.model_name_or_path, opts.model_revision)
    check_template_flags(opts)
    if len(inputs := [name for name in ("prompt", "prompt_file", "validation_file") if name in given]) > 1:
        raise UsageError(f"--{inputs[0]} and --{inputs[1]} exclude each other", "drop one of them")
    has_file = bool(opts.prompt_file or opts.validation_file)
    needs = dict.fromkeys(_SAMPLING, ("sampling", given.get("do_sample", True)))
    needs |= dict.fromkeys(
        ("early_stopping", "length_penalty"), ("--num_beams 2 or more", opts.num_beams > 1)
    )
    needs |= dict.fromkeys(("prompt_column", "encoding"), ("--prompt_file or --validation_file", has_file))
    needs["max_eval_samples"] = ("--validation_file", opts.validation_file)
    needs["response_column"] = (
        "--validation_file and --prompt_column",
        opts.validation_file and opts.prompt_column,
    )
    needs["output_file"] = ("prompts, and not a chat", inputs)
    for name, (what, present) in needs.items():
        if given.get(name) and not present:
            raise UsageError(f"--{name} needs {what}", f"add that, or drop --{name}")
    if opts.validation_file:
        libraries.require("scoring", "sacrebleu")
    return replace(opts, do_sample=opts.do_sample or any(name in given for name in _SAMPLING))
