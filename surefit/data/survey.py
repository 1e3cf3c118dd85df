"""What the checks need to know about the text, noted while it streams past the tokenizer."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from surefit.data import symptoms
from surefit.data.schema import Example
from surefit.data.spans import Layout
from surefit.data.symptoms import Symptom
from surefit.data.tally import TOKENIZED, Tally, place
from surefit.data.templates import Template, Tokenized

SAMPLES, SAMPLE_LENGTH = 300, 600
MOST_KINDS = 1000  # of answers, and of fields, that are counted
MOST_CHARACTERS = 5000
# Bytes 80 to BF, as Latin-1 or Windows-1252 and as Windows-1251 show them.
_WESTERN = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_CYRILLIC = "[" + bytes(range(0x80, 0xC0)).decode("cp1251", "ignore") + "]"
_FLAWS = {
    "entities": re.compile(
        r"&(?:#\d{2,6}|#x[0-9a-fA-F]{2,5}|amp|lt|gt|quot|nbsp|apos|[lr]aquo|[mn]dash|hellip);"
    ),
    "replaced": re.compile("\ufffd"),
    "decomposed": re.compile("[\u1100-\u1112][\u1161-\u1175]"),
    "double-encoded": re.compile(
        f"(?:[ÐÑ]{_WESTERN}){{2}}|(?:[ê-í]{_WESTERN}{{2}}){{2}}|Ã[\xa0-\xbf]|â€{_WESTERN}|(?:[РС]{_CYRILLIC}){{3}}"
    ),
}
_END_MARKER = re.compile(r"(</s>|<eos>|<end_of_turn>|<\|[a-z_]*(?:end|eot|eos)[a-z_]*\|>)\s*$")


class Survey:
    """Flaws go to `tally`. The rest is in `summary`."""

    def __init__(self, template: Template, tally: Tally) -> None:
        self.template, self.tally = template, tally
        self.own_markers = set(template.tokenizer.get_added_vocab())
        self.unknown_id = template.tokenizer.unk_token_id
        self.samples: list[tuple[int, str, int, str]] = []  # a hash, a path, a line and a text
        self.characters: Counter[str] = Counter()  # of texts in which the unknown token came up
        self.largest = (-1, "", 0)  # id, with its path and line
        self.answers: Counter[str] = Counter()

    def read(self, example: Example, result: Tokenized) -> None:
        self.tally.add(TOKENIZED)
        found = self._of_fields(example, result.layout)
        for ids, labels in result.documents:
            found += self._of_tokens(example, ids, labels)
        marker = _END_MARKER.search(example.texts[-1][-64:]) if example.texts and example.last else None
        if marker and marker[1] not in self.own_markers:
            found.append(("foreign-marker", marker[1]))
        for flaw, seen in found:
            if ":" not in flaw or flaw in self.tally.entries or len(self.tally.entries) < MOST_KINDS:
                self.tally.add(flaw, example.path, example.line, seen)
        self._read_texts(example, result.documents[-1][0])

    def _of_fields(self, example: Example, layout: Layout) -> list[Symptom]:
        found = [*symptoms.of_texts(example, is_wrapped=self.template.name != "raw")]
        for name, value in example.unread.items():
            if type(value) is int and value not in (0, 1) and "label" in name:
                found.append(("classes", ""))
            meaning = symptoms.meaning_of(name, value, example)
            found.append((f"{'meaningful' if meaning else 'unread'}:{name[:200]}", meaning or ""))
        found += [(f"unshown:{what}", "") for what in sorted(layout.unshown)]
        found += [(f"cut:{side}", "") for side in layout.cut]
        if any(turn.get("weight") == 0 and "in_prompt" not in turn for turn in example.messages):
            found.append(("marked-unlearned", ""))
        if layout.mismatch:
            seen = "ends in {!r}, and in training {!r} stood there".format(*layout.mismatch)
            found.append(("prompt-mismatch", seen))
        roles = {turn["role"] for turn in example.messages} - symptoms.ROLES
        found += [(f"role:{role[:40]}", "") for role in sorted(roles)]
        if example.messages and not example.is_unanswered:
            asked, said = example.messages[example.last_answer - 1], example.messages[example.last_answer]
            answer = (said["content"] + str(said.get("tool_calls", ""))).strip()
            found += symptoms.of_answer(asked["content"].strip(), answer)
            if answer[:200] in self.answers or len(self.answers) < MOST_KINDS:
                self.answers[answer[:200]] += 1
        return found

    def _of_tokens(self, example: Example, ids: np.ndarray, labels: np.ndarray) -> Iterable[Symptom]:
        if (largest := int(max(ids.max(initial=-1), labels.max(initial=-1)))) > self.largest[0]:
            self.largest = (largest, str(example.path), example.line)
        if example.ids is None:
            return []
        padding = (self.template.eos_id, self.template.tokenizer.pad_token_id)
        return symptoms.of_ids(ids, labels, padding, self.template.stop_ids)

    def _read_texts(self, example: Example, ids: np.ndarray) -> None:
        has_unknown = self.unknown_id not in (None, self.template.eos_id) and (ids == self.unknown_id).any()
        for text in example.texts:
            self._find_flaws(example, text)
            if has_unknown and len(self.characters) < MOST_CHARACTERS:
                self.characters.update(text)
            # The texts with the highest hashes are a fair sample of all, and the same one every time.
            order = xxhash.xxh3_64_intdigest(text.encode())
            sample = (order, str(example.path), example.line, text[:SAMPLE_LENGTH])
            (heapq.heappush if len(self.samples) < SAMPLES else heapq.heappushpop)(self.samples, sample)

    def _find_flaws(self, example: Example, text: str) -> None:
        for flaw, pattern in _FLAWS.items():
            if (flaw == "entities" or not text.isascii()) and (first := pattern.search(text)):
                line = example.line + (text.count("\n", 0, first.start()) if example.whole_file else 0)
                self.tally.add(flaw, example.path, line, first[0], len(pattern.findall(text)))

    def summary(self) -> dict[str, Any]:
        return {
            "samples": [sample for sample in self.samples if sample[-1].strip()],
            "characters": "".join(character for character, _ in self.characters.most_common()),
            "largest": self.largest,
            "answers": dict(self.answers.most_common(1)),
        }


@dataclass
class Summary:
    """Of the surveys of all the parts of a corpus."""

    samples: list[tuple[int, str, str]] = field(default_factory=list)  # a hash, a place and a text
    characters: str = ""
    largest: tuple[int, str] = (-1, "")  # id, with its place
    answers: Counter[str] = field(default_factory=Counter)  # the commonest of each part

    def join(self, saved: dict[str, Any], paths: dict[str, str]) -> None:
        """`paths` gives the present path of each file."""
        own = [(order, place(paths[path], line), text) for order, path, line, text in saved["samples"]]
        self.samples = sorted(self.samples + own)[-SAMPLES:]
        self.characters = "".join(dict.fromkeys(self.characters + saved["characters"]))[:MOST_CHARACTERS]
        largest, path, line = saved["largest"]
        if largest > self.largest[0]:
            self.largest = largest, place(paths[path], line)
        self.answers.update(saved["answers"])
