"""Writing rows, reading them back, and seeing what a run makes of them."""

from pathlib import Path

import tiny
from running import basics, make_job

from surefit import checks
from surefit.data.files import find_files
from surefit.data.reading import read_examples
from surefit.data.schema import Columns


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read(path, encoding=None, notes=None, **columns):
    notes = [] if notes is None else notes
    return [
        e.texts
        for file in find_files(str(path))
        for e in read_examples(file, Columns(**columns), encoding, notes)
    ]


ROW_CHECKS = ["unread-fields", "labels", "never-stops", "prompt-mismatch", "answers", "markup", "bad-data"]


def job_of(model, rows, *flags):
    data = rows if isinstance(rows, str) else tiny.write_rows(Path("d.jsonl"), rows)
    return make_job(basics(model, data), *flags)


def texts(job):
    """Each document, and what is learned of it."""
    documents = job.train.batch(range(len(job.train))).documents()
    return [
        (job.template.decode(ids), job.template.decode(labels[labels != -100])) for ids, labels in documents
    ]


def told(job, only=ROW_CHECKS):
    findings = checks.before_loading(job, only).findings
    return "\n".join(f"{each.severity} {each.id}: {each.message} | {each.fix}" for each in findings)


def first(row, **columns):
    return next(read_examples(tiny.write_rows(Path("one.jsonl"), [row]), Columns(**columns), None, []))
