"""Write the export's model card: what the model was made from, how it did, and how to prompt it."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from yaml import YAMLError

from surefit import __version__
from surefit.architectures import adapters, hub
from surefit.architectures.parts import auto_class, is_multimodal
from surefit.base import console
from surefit.base.errors import UserError
from surefit.base.flags import as_arguments, flags_of
from surefit.data.seq2seq import Seq2SeqTemplate
from surefit.job import Job
from surefit.options import Options, criterion_of
from surefit.output.description import BASE_CARD, CARD, starting_files
from surefit.output.history import History
from surefit.output.identity import data_hash
from surefit.output.lineage import Stage

_MAY_BE_PATHS = (
    "model_name_or_path",
    "tokenizer_name",
    "config_name",
    "base_model",
    "dataset_name",
    "mix",
    "chat_template_path",
    "metric",
    "metric_for_best_model",
)


def write(
    folder: Path,
    job: Job,
    step: int,
    history: History,
    rows: list[dict[str, Any]],
    own_loss: float | None,
    earlier: list[Stage],
) -> None:
    """`step` is the exported step, and `rows` are those of metrics.jsonl.

    `own_loss` is the held-out loss of the weights as they were exported, if it was measured.
    """
    opts = job.opts
    is_adapter = (folder / adapters.CONFIG).exists()
    base = _inline(shortened(opts.model_name_or_path)) if opts.model_name_or_path else "random weights"
    if commit := hub.commit_of(opts.model_name_or_path, opts.model_revision):
        base += f" at commit `{commit}`"
    if opts.adapter:
        base += f", with the adapter {_inline(shortened(opts.adapter))}"
    method = ("QLoRA" if opts.load_in_4bit else "LoRA") + f" of rank {opts.lora_rank}"
    method += "; this is the adapter alone" if is_adapter else ", merged"
    logged = {row["step"]: row["loss"] for row in rows if row.get("loss") is not None}
    held_out = dict(history.held_out)
    if own_loss is not None:
        held_out[step] = own_loss
    data = _inline(" ".join(map(shortened, opts.mix or opts.data_names)))
    facts = {
        "Base": base,
        "Method": method if opts.lora_rank else "all weights trained",
        "Data": f"{data}: {int(job.train.lengths.sum()):,} tokens, hash `{data_hash(job.train)}`",
        "Steps": f"{step:,} of {job.steps:,}, with {job.global_batch:,} sequences in each",
        "Training loss": _first_and_last(logged, step),
        "Held-out loss": _first_and_last(held_out, step),
    }
    if own_loss is not None:
        facts["Held-out loss"] += f", of these {job.export_dtype} weights"
    elif step in held_out and opts.load_in_4bit:
        facts["Held-out loss"] += ", with the base in 4 bits"
    for metric in opts.metric:
        name = criterion_of(metric).name
        facts[f"Held-out {_inline(name)}"] = _first_and_last(history.series(name), step)
    parts = [
        _metadata(job, is_adapter),
        "# " + re.sub(r"[^\w .-]", lambda match: f"&#{ord(match[0])};", job.output_dir.resolve().name),
        "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items()),
        f"Trained with surefit {__version__}:",
        _code(_command(opts), "sh"),
        "The run's output folder keeps a copy of that script, `training_script.py`." if opts.source else "",
        *_earlier_runs(earlier),
        "## Loading",
        _code(_loading(job, is_adapter), "python"),
        "## Prompting",
        *_prompting(job),
    ]
    if BASE_CARD in starting_files(job):
        parts.append(f"The base model's card, with its terms, is in [{BASE_CARD}]({BASE_CARD}).")
    (folder / CARD).write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8", "backslashreplace")


def shortened(path: str) -> str:
    """A path outside the working folder may name the user, so only its last part is shown."""
    return Path(path).name if path.startswith(("/", "~", "..")) else path


def public(stage: Stage) -> Stage:
    """The stage with its paths shortened, for other people to read."""
    names = {name: shortened(stage[name]) for name in ("base", "adapter") if stage[name]}
    return stage | names | {"data": list(map(shortened, stage["data"]))}


def _earlier_runs(earlier: list[Stage]) -> list[str]:
    if not earlier:
        return []
    items = []
    for stage in earlier:
        start = _inline(stage["adapter"] or stage["base"]) if stage["base"] else "Random weights"
        if stage["commit"] and not stage["adapter"]:
            start += f" at commit {_inline(stage['commit'])}"
        data = f"{_inline(' '.join(stage['data']))} (hash {_inline(stage['data_hash'])})"
        items.append(f"1. {start}, trained by {_inline(stage['script'])} on {data}")
    return ["## Earlier runs", "\n".join(items)]


def _loading(job: Job, is_adapter: bool) -> str:
    """Python code that loads the export and generates with it."""
    name = job.opts.hub_model_id if "/" in (job.opts.hub_model_id or "") else shortened(job.opts.output_dir)
    kind = auto_class(job.config).__name__
    library = "transformers"
    if is_adapter and not is_multimodal(job.config):
        kind = kind.replace("Auto", "AutoPeft")
        library = "peft"
    trust = ", trust_remote_code=True" if job.opts.trust_remote_code else ""
    answer = "output[0, inputs.input_ids.shape[1] :]"
    if isinstance(job.serving, Seq2SeqTemplate):
        source = job.serving.settings.get("source_prefix", "") + "YOUR TEXT"
        inputs = f'tokenizer({source!r}, return_tensors="pt")'
        answer = "output[0]"
    elif job.serving is job.template:
        turns = '[{"role": "user", "content": "YOUR PROMPT"}]'
        inputs = (
            f'tokenizer.apply_chat_template(\n    {turns}, add_generation_prompt=True, return_tensors="pt"\n)'
        )
    else:
        inputs = 'tokenizer("YOUR TEXT", return_tensors="pt")'
    lines = [
        f"from {library} import {kind}\nfrom transformers import AutoTokenizer, GenerationConfig\n",
        f"name = {name!r}  # this model's folder, or its name on the Hub",
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
        f'model = {kind}.from_pretrained(name, device_map="auto"{trust})',
        f"inputs = {inputs}",
        # The generation config is loaded by name, because peft would use the base model's.
        "settings = GenerationConfig.from_pretrained(name, max_new_tokens=100)",
        "output = model.generate(**inputs.to(model.device), generation_config=settings)",
        f"print(tokenizer.decode({answer}, skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def without_paths(opts: Options, values: dict[str, Any]) -> dict[str, Any]:
    """Shorten the paths among these flags' values, for other people to read.

    A prompt may start with a slash too, so only flags that may hold a path are shortened.
    """
    described = flags_of(type(opts))

    def public(name: str, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(public(name, each) for each in value)
        if not isinstance(value, str | Path):
            return value
        is_of_the_script = name not in flags_of(Options) and len(Path(value).parts) > 1
        is_path = name in _MAY_BE_PATHS or described[name].is_path or is_of_the_script
        return shortened(str(value)) if is_path else value

    return {name: public(name, value) if name in described else value for name, value in values.items()}


def _command(opts: Options) -> str:
    script = shortened(opts.source.path) if opts.source else opts.script
    return shlex.join(["python", script, *as_arguments(without_paths(opts, opts.typed()))])


def _metadata(job: Job, is_adapter: bool) -> str:
    base = job.opts.model_name_or_path
    data = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=None if job.config.is_encoder_decoder else "text-generation",
        base_model=base if hub.commit_of(base, job.opts.model_revision) else None,  # the Hub refuses a path
    )
    with suppress(KeyError, TypeError, ValueError, YAMLError):  # the base may have no card, or a broken one
        text = starting_files(job)[BASE_CARD].decode("utf-8-sig", "replace")
        theirs = ModelCard(text, ignore_metadata_errors=True).data
        for name in ("license", "license_name", "license_link"):
            data[name] = theirs.get(name)
    return f"---\n{data.to_yaml()}\n---"


def _first_and_last(losses: dict[int, float], last: int) -> str:
    steps = sorted(step for step in losses if step <= last)
    if len(steps) > 2:
        steps = [steps[0], steps[-1]]
    return ", ".join(f"{losses[step]:.4f} at step {step:,}" for step in steps) or "not measured"


def _prompting(job: Job) -> list[str]:
    template = job.serving
    if isinstance(template, Seq2SeqTemplate):
        prefix = template.settings.get("source_prefix")
        how = f"Put {_inline(prefix)} before each source." if prefix else "Give it the source as it is."
        languages = [
            _inline(template.settings[name])
            for name in ("source_lang", "target_lang")
            if name in template.settings
        ]
        if languages:
            return [how, "It translates from {} to {}.".format(*languages)]
        return [how]
    stops = " or ".join(_inline(template.decode([stop])) for stop in template.stop_ids)
    if template is not job.template:
        return [f"It continues text, and ends with {stops}."]
    try:
        prompt = template.decode(template.prompt_ids("YOUR PROMPT"))
    except UserError:  # the template needs more than one turn
        return [f"Use the tokenizer's chat template. An answer ends with {stops}."]
    how = "Use the tokenizer's chat template, with `add_generation_prompt=True`."
    if template.system_prompt:
        how += " It adds the system prompt of training, if you give none."
    return [
        f"{how} A prompt becomes:",
        _code(prompt, "text"),
        f"An answer ends with {stops}.",
    ]


def _fence(text: str, shortest: int) -> str:
    """A run of backticks that is longer than any in the text, so that the text cannot close it."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _inline(text: str) -> str:
    """The text as Markdown inline code, whatever backticks and line breaks it holds."""
    text = console.visible(text).replace("\n", "\\n")
    fence = _fence(text, 1)
    if "`" in text:
        text = f" {text} "
    return f"{fence}{text}{fence}"


def _code(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"
