"""What the checks need to know about the text, noted while it streams past the tokenizer."""

import heapq
import re
from collections import Counter
from typing import Any

import numpy as np
import xxhash

from surefit.data import symptoms
from surefit.data.schema import Example
from surefit.data.spans import Layout
from surefit.data.templates import Template, Tokenized

SAMPLES, SAMPLE_LENGTH = 300, 600
MOST_KINDS = 1000  # of answers, and of fields, that are counted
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

EMPTY: dict[str, Any] = {"flaws": {}, "samples": [], "sample_order": [], "characters": "", "rows": 0}
EMPTY |= {"largest": {"id": -1, "file": 0, "line": 0}, "commonest_answer": []}


class Survey:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.own_markers = set(template.tokenizer.get_added_vocab())
        self.unknown_id = template.tokenizer.unk_token_id
        self.flaws: dict[str, dict[str, Any]] = {}
        self.samples: list[tuple[int, int, str]] = []
        self.characters: Counter[str] = Counter()  # of texts in which the unknown token came up
        self.largest = {"id": -1, "line": 0}
        self.rows = 0
        self.answers: Counter[str] = Counter()

    def note(self, flaw: str, line: int, example: str = "", count: int = 1) -> None:
        if flaw not in self.flaws and len(self.flaws) > MOST_KINDS and ":" in flaw:
            return
        entry = self.flaws.setdefault(flaw, {"count": 0, "line": line, "example": example})
        entry["count"] += count

    def read(self, example: Example, result: Tokenized) -> None:
        self._read_fields(example, result.layout)
        for ids, labels in result.documents:
            self._read_tokens(example, ids, labels)
        self._read_texts(example, result.documents[-1][0])

    def _read_fields(self, example: Example, layout: Layout) -> None:
        """Flaws of the row's fields and layout. Some are named as KIND:SUBJECT, such as "unread:url"."""
        self.rows += 1
        found = [*symptoms.of_texts(example, is_wrapped=self.template.name != "raw")]
        for name, value in example.unread.items():
            found += [("classes", "")] * (type(value) is int and value not in (0, 1) and "label" in name)
            meaning = symptoms.meaning_of(name, value, example)
            found.append((f"{'meaningful' if meaning else 'unread'}:{name[:200]}", meaning or ""))
        found += [(f"unshown:{what}", "") for what in sorted(layout.unshown)]
        found += [(f"cut:{side}", "") for side in layout.cut]
        if any(turn.get("weight") == 0 and "in_prompt" not in turn for turn in example.messages):
            found.append(("marked-unlearned", ""))
        if layout.mismatch:
            found.append(
                ("prompt-mismatch", "ends in {!r}, and in training {!r} stood there".format(*layout.mismatch))
            )
        roles = {turn["role"] for turn in example.messages} - symptoms.ROLES
        found += [(f"role:{role[:40]}", "") for role in sorted(roles)]
        if example.messages:
            asked, said = example.messages[example.last_answer - 1], example.messages[example.last_answer]
            answer = (said["content"] + str(said.get("tool_calls", ""))).strip()
            found += symptoms.of_answer(asked["content"].strip(), answer)
            if answer[:200] in self.answers or len(self.answers) < MOST_KINDS:
                self.answers[answer[:200]] += 1
        for flaw, seen in found:
            self.note(flaw, example.line, seen)

    def _read_tokens(self, example: Example, ids: np.ndarray, labels: np.ndarray) -> None:
        if (largest := int(max(ids.max(initial=-1), labels.max(initial=-1)))) > self.largest["id"]:
            self.largest = {"id": largest, "line": example.line}
        if example.ids is not None:
            padding = (self.template.eos_id, self.template.tokenizer.pad_token_id)
            for flaw, seen in symptoms.of_ids(ids, labels, padding, self.template.stop_ids):
                self.note(flaw, example.line, seen)

    def _read_texts(self, example: Example, ids: np.ndarray) -> None:
        has_unknown = self.unknown_id not in (None, self.template.eos_id) and (ids == self.unknown_id).any()
        for text in example.texts:
            self._find_flaws(example, text)
            if has_unknown and len(self.characters) < 5000:
                self.characters.update(text)
            # The texts with the highest hashes are a fair sample of all, and the same one every time.
            sample = (xxhash.xxh3_64_intdigest(text.encode()), example.line, text[:SAMPLE_LENGTH])
            (heapq.heappush if len(self.samples) < SAMPLES else heapq.heappushpop)(self.samples, sample)
        marker = _END_MARKER.search(example.texts[-1][-64:]) if example.texts and example.last else None
        if marker and marker[1] not in self.own_markers:
            self.note("foreign-marker", example.line, marker[1])

    def _find_flaws(self, example: Example, text: str) -> None:
        for flaw, pattern in _FLAWS.items():
            if (flaw == "entities" or not text.isascii()) and (first := pattern.search(text)):
                line = example.line + (text.count("\n", 0, first.start()) if example.whole_file else 0)
                self.note(flaw, line, first[0], len(pattern.findall(text)))

    def summary(self) -> dict[str, Any]:
        samples = [sample for sample in sorted(self.samples) if sample[2].strip()]
        return {
            "flaws": self.flaws,
            "samples": [sample[1:] for sample in samples],
            "sample_order": [sample[0] for sample in samples],
            "characters": "".join(character for character, _ in self.characters.most_common()),
            "largest": self.largest,
            "rows": self.rows,
            "commonest_answer": self.answers.most_common(1),
        }


def joined(whole: dict[str, Any], own: dict[str, Any], file: int) -> dict[str, Any]:
    """The summary of some files, with that of the next one."""
    flaws = dict(whole["flaws"])
    for name, flaw in own["flaws"].items():
        first = flaws.get(name, flaw | {"file": file, "count": 0})
        flaws[name] = first | {"count": first["count"] + flaw["count"]}
    samples = whole["samples"] + [[file, line, text] for line, text in own["samples"]]
    highest = sorted(zip(whole["sample_order"] + own["sample_order"], samples, strict=True))[-SAMPLES:]
    answers = Counter(dict(whole["commonest_answer"])) + Counter(dict(own["commonest_answer"]))
    return {
        "flaws": flaws,
        "samples": [sample for _, sample in highest],
        "sample_order": [order for order, _ in highest],
        "characters": "".join(dict.fromkeys(whole["characters"] + own["characters"]))[:5000],
        "largest": max(whole["largest"], own["largest"] | {"file": file}, key=lambda each: each["id"]),
        "rows": whole["rows"] + own["rows"],
        "commonest_answer": answers.most_common(1),
    }
