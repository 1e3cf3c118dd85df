"""The flags of `diagnose.py MODEL`."""

from dataclasses import dataclass

from surefit.base.flags import flag
from surefit.options import DataFlags


@dataclass(frozen=True)
class ModelFlags(DataFlags):
    model_name_or_path: str = flag(None, "Model", "the trained model or adapter: a folder or a Hub name")
    base_model: str | None = flag(None, "Model", "the model that it was tuned from")
    model_revision: str | None = flag(None, "Model", "its branch, tag or commit on the Hub")
    trust_remote_code: bool = flag(False, "Model", "run Python code that comes with the model")
    prompt: tuple[str, ...] = flag((), "Diagnosis", "show the answers to this one; repeatable")
    json: bool = flag(False, "Diagnosis", "print one JSON object and nothing else")
