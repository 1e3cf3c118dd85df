"""Measure a trained model, and then its base, on ordinary text and on a few of its training rows."""

import gc
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from surefit import models, sampling
from surefit.architectures import merging, pretrained, vocabulary
from surefit.architectures.weights import empty_model
from surefit.base import machine
from surefit.base.errors import UserError
from surefit.data import templates
from surefit.data.schema import IGNORED, Example
from surefit.data.templates import Conversation, Messages, Template, Tokens, settings_of
from surefit.diagnosis.subject import Subject
from surefit.generation.speaker import summed_loss

# Ordinary text and questions, to measure a model on. They are model-written.
# Each language has the same passages, so that the lowest total loss shows which one a model knows best.
TEXTS = {
    "English": (
        "It was late in the evening when they came back to the house, and nobody had thought to close the "
        "door. Her brother put the kettle on, and they sat in the kitchen for a long time without a word.",
        "The city council said on Tuesday that the new bridge will open next spring. The project has cost "
        "more than was planned, but officials hope that it will reduce traffic in the centre.",
        "Water is essential for all living things. Plants take it from the soil through their roots, and "
        "use the energy of the sun to turn it into food.",
    ),
    "Korean": (
        "그들이 집에 돌아왔을 때는 늦은 저녁이었고, 아무도 문을 닫을 생각을 하지 않았다. "
        "오빠가 주전자에 물을 올렸고, 두 사람은 오랫동안 말없이 부엌에 앉아 있었다.",
        "시의회는 화요일에 새 다리가 내년 봄에 개통될 것이라고 밝혔다. "
        "사업비는 계획보다 많이 들었지만, 관계자들은 도심의 교통량이 줄어들 것으로 기대하고 있다.",
        "물은 모든 생물에게 꼭 필요하다. 식물은 뿌리를 통해 흙에서 물을 흡수하고, "
        "태양 에너지를 이용해 양분을 만든다.",
    ),
    "Russian": (
        "Был уже поздний вечер, когда они вернулись домой, и никто не подумал закрыть дверь. "
        "Брат поставил чайник, и они долго сидели на кухне, не говоря ни слова.",
        "Городской совет сообщил во вторник, что новый мост откроется следующей весной. Проект обошёлся "
        "дороже, чем планировалось, но власти надеются, что он разгрузит центр.",
        "Вода необходима всему живому. Растения берут её из почвы корнями и с помощью энергии солнца "
        "превращают в пищу.",
    ),
}
QUESTIONS = ("What is the capital of France?", "Name three fruits.")
OPENINGS = ("It was late in the evening when", "The city council said on Tuesday that")
LONGEST = 768  # the most tokens of a row that are scored
OPENING = 8  # the tokens at the start of an answer by which templates are compared
NEW_TOKENS = 32  # the length of a generated answer
SAMPLED_WEIGHTS = 4096  # how many weights of each matrix are compared with the base's
FAR_BETTER = 2.5  # by how many nats another template must beat the saved one, on the start of an answer
SAVED, BASE = "the saved template", "the base model's template"
PLAIN = {"no template": "", "a space": " ", "a line break": "\n"}  # what stands between prompt and answer


class Score(NamedTuple):
    """What a model predicts at each target of one document."""

    losses: np.ndarray
    skipping: np.ndarray  # the loss of the token after next, as if the labels had been shifted twice
    guesses: np.ndarray
    targets: np.ndarray
    last: np.ndarray  # every token's probability, at the last target
    is_whole: bool  # whether the document was scored to its end, so that its last target is the stop token


def total(scores: list[Score]) -> float:
    """The summed loss, without the stop tokens. Unlike a loss per token, it compares across tokenizers."""
    return float(sum((score.losses[:-1] if score.is_whole else score.losses).sum() for score in scores))


def per_token(scores: list[Score]) -> float:
    """The mean loss, without the stop tokens."""
    targets = sum(len(score.losses) - 1 if score.is_whole else len(score.losses) for score in scores)
    return total(scores) / max(1, targets)


def as_in_training(scores: list[Score]) -> float:
    """The mean loss, with the stop tokens, as training computes it."""
    return float(np.concatenate([score.losses for score in scores]).mean())


@dataclass
class Measures:
    vocabulary_size: int
    ordinary: dict[str, list[Score]]
    data: list[Score] = field(default_factory=list)
    held_out: list[Score] = field(default_factory=list)
    with_base_tokenizer: dict[str, list[Score]] = field(default_factory=dict)
    openings: dict[str, float] = field(default_factory=dict)  # the loss of answers' starts, by template
    stop_chances: list[float] = field(default_factory=list)  # of any stop token, where answers end
    answers: list[list[int]] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    broken: list[str] = field(default_factory=list)  # weights that are not finite
    adapter_is_zero: bool = False
    on_validation: float | None = None  # the loss on its run's own held-out tokens

    @property
    def chance(self) -> float:
        """The loss of guessing."""
        return math.log(self.vocabulary_size)


@dataclass
class Examination:
    subject: Subject
    templates: dict[str, Template]
    prompts: list[Any]
    stored_dtype: torch.dtype
    fitting: str = ""  # the name of the template under which the model predicts its answers best
    own: Measures = None  # type: ignore[assignment]
    base: Measures | None = None
    origin: dict[str, list[Score]] | None = None  # the first base on ordinary text, if runs lie between

    @property
    def served(self) -> str:
        """The name of the template that a server would use."""
        return SAVED if SAVED in self.templates else "no template"

    @property
    def language(self) -> str:
        """The language that the base knows best."""
        scores = self.origin or (self.base or self.own).ordinary
        return min(scores, key=lambda name: np.nan_to_num(total(scores[name]), nan=math.inf))


def _plain(gap: str) -> str:
    answer = "{{ m.content + (eos_token if m.role == 'assistant' else GAP) }}".replace("GAP", repr(gap))
    return "{% for m in messages %}" + answer + "{% endfor %}"


def _templates(subject: Subject) -> dict[str, Template]:
    """By name, the saved template and the others that the model may have been trained with."""
    tokenizer = subject.tokenizer
    sources: dict[str, Any] = {}
    starts = bool(Template(tokenizer, "raw").start)
    if tokenizer.chat_template:
        sources[SAVED] = tokenizer.get_chat_template()
    if subject.base_tokenizer.chat_template:
        sources[BASE] = subject.base_tokenizer.get_chat_template()
    sources |= {f"the {name} template": templates.built_in(name, starts) for name in ("alpaca", "koalpaca")}
    if "<|im_start|>" in tokenizer.get_added_vocab():
        sources["ChatML"] = templates.CHATML
    bos = "{{ bos_token }}" if starts else ""
    sources |= {name: bos + _plain(gap) for name, gap in PLAIN.items()}
    # A template that has several names is kept under the first one.
    first_names = {source: name for name, source in reversed(sources.items())}
    return {
        name: Template(tokenizer, "chat", None, source)
        for name, source in sources.items()
        if first_names[source] == name or name in PLAIN
    }


def _prompts(subject: Subject) -> list[Any]:
    if subject.flags.prompt:
        return list(subject.flags.prompt)
    if subject.has_examples:
        shortest = sorted(subject.rows, key=lambda row: sum(map(len, row.texts[:-1])))[:2]
        return [Conversation(_before_the_answer(row.messages), settings_of(row)) for row in shortest]
    starts = [row.text[:60].rpartition(" ")[0] for row in subject.rows if row.text]
    starts = [start for start in starts if start]
    if starts:
        return starts[:2]
    return list(QUESTIONS if subject.tokenizer.chat_template else OPENINGS)


def _before_the_answer(turns: Messages) -> Messages:
    answer = next(index for index, turn in enumerate(turns) if index > 0 and turn["role"] == "assistant")
    return turns[:answer]


def examine(subject: Subject) -> Examination:
    flags = subject.flags
    name, revision = subject.name, flags.model_revision
    if subject.is_adapter:  # an adapter has no config of its own
        name, revision = subject.base or "", subject.base_revision
    config = pretrained.load_config(name, flags.trust_remote_code, revision)
    stored = torch.float32 if subject.is_adapter else config.dtype or torch.float32
    found = Examination(subject, _templates(subject), _prompts(subject), stored)
    device, dtype = _place(config, flags.trust_remote_code)

    def load(name: str, revision: str | None, base: str | None = None) -> Runner:
        gc.collect()  # free the model that ran before this one
        trust = flags.trust_remote_code
        return Runner(models.load_for_generation(name, dtype, trust, revision, base, device=device))

    with torch.no_grad():
        adapter_s_base = flags.base_model if subject.is_adapter else None
        found.own = _of_the_model(load(subject.name, flags.model_revision, adapter_s_base), found)
        if subject.base:
            found.base = _of_the_base(load(subject.base, subject.base_revision), found)
        if subject.origin:
            tokenizer = pretrained.load_tokenizer(
                subject.origin[0], flags.trust_remote_code, subject.origin[1]
            )
            found.origin = load(*subject.origin).on_ordinary_text(tokenizer)
    return found


def _place(config: Any, trust_remote_code: bool) -> tuple[torch.device, str]:
    """Choose the GPU with the most free memory if the model fits there, and float32 if that fits."""
    parameters = empty_model(config, trust_remote_code).num_parameters()
    cards = machine.gpus() if torch.cuda.is_available() else []
    rooms = [(torch.device("cuda", gpu.index), gpu.total - gpu.used - 2**31) for gpu in cards]
    rooms = [
        *sorted(rooms, key=lambda room: -room[1])[:1],
        (torch.device("cpu"), int(0.7 * machine.host_memory())),
    ]
    half = "float16" if config.dtype == torch.float16 else "bfloat16"
    for device, room in rooms:
        for dtype, size in (("float32", 4), (half, 2)):
            if size * parameters < room:
                return device, dtype
    raise UserError(
        "the model fits neither a free GPU nor this host's memory", "use a larger machine", "memory"
    )


class Runner:
    """Take the measurements of one loaded model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.vocabulary_size = model.config.get_text_config().vocab_size
        self.longest = min(LONGEST, pretrained.position_limit(model.config) or LONGEST)

    def score(self, document: Tokens, most_targets: int = LONGEST, is_whole: bool = False) -> Score:
        ids, labels = (torch.tensor(np.array(part), device=self.model.device).long() for part in document)
        places = torch.nonzero(labels[1:] != IGNORED)[:, 0] + 1
        kept = places[:most_targets]
        start = 0
        if len(kept) and kept[-1] >= self.longest:  # drop the start of a long prompt
            start = max(0, int(kept[0]) - self.longest // 2)
        kept = kept[kept < start + self.longest]
        if not len(kept):
            empty = np.zeros(0)
            return Score(empty, empty, empty, empty, empty, False)
        ids = ids.clamp(max=self.vocabulary_size - 1)  # `tokenizer-mismatch` reports larger ids
        logits = self.model(input_ids=ids[None, start : kept[-1]], use_cache=False).logits[0]
        logps = logits[kept - start - 1].float().log_softmax(-1)
        targets = ids[kept]
        after = ids[(kept + 1).clamp(max=len(ids) - 1)]
        return Score(
            losses=-logps.gather(1, targets[:, None])[:, 0].cpu().numpy(),
            skipping=-logps.gather(1, after[:, None])[:, 0].cpu().numpy(),
            guesses=logps.argmax(-1).cpu().numpy(),
            targets=targets.cpu().numpy(),
            last=logps[-1].exp().cpu().numpy(),
            is_whole=is_whole and len(kept) == len(places),
        )

    def on_ordinary_text(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Score]]:
        template = Template(tokenizer, "raw")
        # Each text follows a line break, so that the same letters are scored whatever the tokenizer.
        before = template.start + template.encode(["\n"])[0]
        return {
            language: [
                self.score((np.array(before + ids), np.array([IGNORED] * len(before) + ids)))
                for ids in template.encode(list(texts))
            ]
            for language, texts in TEXTS.items()
        }

    def on_rows(self, template: Template, rows: list[Example], most_targets: int = LONGEST) -> list[Score]:
        """Rows that the template refuses are left out."""
        scores = []
        for row, result in zip(rows, template.tokenize_rows(rows, False), strict=True):
            if not isinstance(result, UserError) and result.documents:
                scores.append(self.score(result.documents[-1], most_targets, row.last and row.ids is None))
        return [score for score in scores if len(score.losses)]

    def answer(self, template: Template, prompts: list[Any], stops: list[int]) -> list[list[int]]:
        rows = [[min(i, self.vocabulary_size - 1) for i in template.prompt_ids(prompt)] for prompt in prompts]
        rows = [row[-max(1, self.longest - NEW_TOKENS) :] for row in rows]
        completions = sampling.generate(self.model, rows, stops=stops, max_new_tokens=NEW_TOKENS)
        return [own[0].ids for own in completions]

    def on_validation(self, subject: Subject) -> float | None:
        """The held-out loss, computed as the run's own evaluation computed it."""
        batch = subject.validation
        if not batch or batch.input_ids.max() >= self.vocabulary_size:
            return None
        return sum(summed_loss(self.model, document) for document in batch.documents()) / batch.step_targets

    def sampled_weights(self) -> dict[str, torch.Tensor]:
        """Evenly spaced weights of each matrix. The stride is made odd, and so is never 0."""
        matrices = ((name, p.flatten()) for name, p in self.model.named_parameters() if p.ndim > 1)
        return {name: p[:: (len(p) // SAMPLED_WEIGHTS) | 1].float().cpu().clone() for name, p in matrices}


def _of_the_model(runner: Runner, found: Examination) -> Measures:
    subject = found.subject
    model = runner.model
    own = Measures(runner.vocabulary_size, runner.on_ordinary_text(subject.tokenizer))
    own.broken = [name for name, weight in model.named_parameters() if not weight.isfinite().all()]
    if subject.is_adapter:
        factors = [p for name, p in model.named_parameters() if merging.is_of_adapter(name) and "_B" in name]
        own.adapter_is_zero = bool(factors) and not any(factor.any() for factor in factors)
    else:
        own.weights = runner.sampled_weights()
    if vocabulary.moved_ids(subject.base_tokenizer, subject.tokenizer):
        own.with_base_tokenizer = runner.on_ordinary_text(subject.base_tokenizer)

    found.fitting = found.served
    served = found.templates[found.served]
    # A run may have left out the rows that its template refuses.
    results = zip(subject.rows, served.tokenize_rows(subject.rows, False), strict=True)
    rows = [row for row, result in results if not isinstance(result, UserError) and result.documents][:5]
    if subject.has_examples and rows:
        for name, template in found.templates.items():
            scores = runner.on_rows(template, rows, OPENING)
            if len(scores) == len(rows):
                own.openings[name] = float(np.mean([score.losses.sum() for score in scores]))
    if own.openings and own.openings.get(found.fitting, np.inf) > min(own.openings.values()) + FAR_BETTER:
        found.fitting = min(own.openings, key=own.openings.__getitem__)

    template = found.templates[found.fitting]
    stops = [i for i in {*subject.stops, *template.stop_ids} if i is not None and i < runner.vocabulary_size]
    own.data = runner.on_rows(template, subject.rows)
    own.held_out = runner.on_rows(template, subject.held_out)
    own.on_validation = runner.on_validation(subject)
    own.stop_chances = [float(score.last[stops].sum()) for score in own.data if score.is_whole]
    with suppress(UserError):  # the template may refuse the prompts
        own.answers = runner.answer(served, found.prompts, subject.stops)
    return own


def _of_the_base(runner: Runner, found: Examination) -> Measures:
    subject = found.subject
    tokenizer = subject.base_tokenizer
    # Round the base to the dtype in which the model was saved, so that rounding does not count as a change.
    for weight in runner.model.parameters():
        if weight.is_floating_point():
            weight.copy_(weight.to(found.stored_dtype))
    base = Measures(runner.vocabulary_size, runner.on_ordinary_text(tokenizer))
    base.weights = runner.sampled_weights()
    template = Template(tokenizer, "chat", None, found.templates[found.fitting].source)
    base.data = runner.on_rows(template, subject.rows)
    base.held_out = runner.on_rows(template, subject.held_out)
    if tokenizer.get_vocab() == subject.tokenizer.get_vocab():
        base.on_validation = runner.on_validation(subject)
    served = Template(tokenizer, "chat", None, found.templates[found.served].source)
    stops = [i for i in served.stop_ids if i < runner.vocabulary_size]
    with suppress(UserError):
        base.answers = runner.answer(served, found.prompts, stops)
    return base
