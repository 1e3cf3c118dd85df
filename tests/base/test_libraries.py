"""Machines that lack a library, a clone that was never installed, and the wheel."""

import json
import re
import shutil
import sys
import tomllib
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from running import ROOT, basics, command, make_job, metrics, run

import surefit
from surefit.base import libraries
from surefit.base.errors import UserError

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = PROJECT["dependencies"] + [
    line for extra in PROJECT["optional-dependencies"].values() for line in extra
]
OPTIONAL = (
    "datasets",
    "deepspeed",
    "wandb",
    "tensorboard",
    "openpyxl",
    "peft",
    "pyarrow",
    "sacrebleu",
    "matplotlib",
    "pynvml",
)


def hide(*modules):
    for name in modules:
        sys.modules[name] = None


def test_advice_and_the_oldest_stack_agree_with_pyproject():
    for requirement in libraries.REQUIREMENTS.values():
        assert any(line.startswith(requirement) for line in DECLARED), requirement
    assert libraries.INSTALL_TPU_DRIVER.replace("[tpu]", "").split('"')[1] in DECLARED
    oldest = dict(re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "requirements-oldest.txt").read_text(), re.M))
    for name, floor in (re.match(r"([\w-]+)[>=]=([\d.]+)", line).groups() for line in DECLARED):
        assert name in ("numpy", "packaging") or oldest[name] in (floor, f"{floor}.0"), name


@pytest.mark.parametrize(
    ("script", "flags", "absent", "advice"),
    [
        ("train_deepspeed.py", "", "deepspeed", "deepspeed==0.20.3"),
        ("train_tpu.py", "", "jax", "'jax>=0.10,<0.12'"),
        ("train_single.py", "--lora_rank 4", "peft", "peft"),
        ("diagnose.py", "--lora_rank 4", "peft", "peft"),
        ("train_single.py", "--report_to wandb", "wandb", "wandb"),
        ("train_single.py", "--report_to tensorboard", "tensorboard", "tensorboard"),
        ("train_single.py", "--dataset_name someone/something", "datasets", "datasets"),
        ("train_single.py", "--train_file d.xlsx", "openpyxl", "openpyxl"),
        ("train_single.py", "--train_file d.parquet", "pyarrow", "pyarrow"),
        ("train_single.py", "", "xxhash", "xxhash"),
    ],
)
def test_a_feature_whose_library_is_absent_says_what_to_install(zoo, pairs, script, flags, absent, advice):
    openpyxl.Workbook().save("d.xlsx")
    pq.write_table(pa.table({"text": ["a"]}), "d.parquet")
    result = run(script, basics(zoo["gpt2"], pairs), flags, prelude=partial(hide, absent))
    result.expect(1, f"needs {absent}", f"fix: pip install {advice}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("module", "version", "is_refused"),
    [("torch", "2.8.0", True), ("torch", "2.11.0a0+git1", False), ("deepspeed", "0.18.0", True)],
)
def test_a_release_that_cannot_work_is_named(monkeypatch, module, version, is_refused):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    assert bool(libraries.lacking(module)) == is_refused
    if is_refused:
        with pytest.raises(UserError, match=rf"this is {version}\)\n  fix: pip install '?{module}[>=]="):
            libraries.require("it", module)


def test_a_python_with_no_libraries_gets_one_install_command():
    bare = command("python -S", ROOT / "train_single.py", env={"PYTHONPATH": ""})
    bare.expect(1, "fix: pip install 'torch>=2.11' 'transformers>=")


@pytest.mark.slow
def test_a_clone_works_with_nothing_optional_and_nothing_installed(zoo, pairs):
    """A fresh interpreter that reads no .pth file, and so knows nothing of the editable install."""
    Path("site").mkdir()
    for folder in {Path(entry) for entry in sys.path if entry.endswith("site-packages")}:
        for path in folder.iterdir():
            if not path.name.startswith((*OPTIONAL, "surefit", "__editable__", "jax", "pytest")):
                Path("site", path.name).symlink_to(path)
    python = partial(command, "python -S", env={"PYTHONPATH": str(Path("site").absolute())})
    python(ROOT / "diagnose.py").expect(0, "needs: pip install deepspeed==0.20.3")
    trained = python(ROOT / "train_single.py", basics(zoo["gpt2"], pairs), "--max_steps 2")
    trained.expect(0, "done", "loss.png failed", "pip install matplotlib")
    assert json.loads(Path("out/run.json").read_text())["versions"]["surefit"] == surefit.__version__
    generate = (ROOT / "generate.py", "--model_name_or_path out --max_new_tokens 2")
    python(*generate, "--prompt the").expect(0, "> the")
    python(*generate, "--metric bleu --validation_file", pairs).expect(1, "pip install sacrebleu")


@pytest.mark.parametrize("script", ["train_single.py", "generate.py", "diagnose.py"])
def test_version(script):
    command("python", ROOT / script, "--version").expect(0, f"surefit {surefit.__version__}\n")


def test_a_user_s_own_file_comes_before_the_shipped_one(zoo):
    arguments = basics(zoo["gpt2"], "examples/lighthouse.jsonl")
    assert len(make_job(arguments).train.rows) == 32
    Path("examples").mkdir()
    tiny.write_rows(Path("examples/lighthouse.jsonl"), tiny.pair_rows(3))
    assert len(make_job(arguments).train.rows) == 3
    with pytest.raises(UserError, match="examples/absent.jsonl: no such file"):
        make_job(basics(zoo["gpt2"], "examples/absent.jsonl"))


@pytest.mark.slow
def test_the_wheel_is_whole(zoo):
    shutil.copytree(
        ROOT, "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    )
    command("python -m pip wheel --no-deps --no-build-isolation --no-index ./clone").expect(0)
    (wheel,) = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    for path in [*Path("clone").glob("*.py"), *Path("clone/surefit").rglob("*.py")]:
        assert Path("site", path.relative_to("clone")).exists()
    for path in [*Path("clone/ds_configs").iterdir(), *Path("clone/examples").iterdir()]:
        assert Path("site/surefit", path.relative_to("clone")).exists()
    flags = (
        basics(zoo["gpt2"], "examples/lighthouse.jsonl"),
        "--deepspeed ds_configs/zero2.json --max_steps 1",
    )
    command("python site/train_deepspeed.py", *flags).expect(0, "ZeRO-2", "32 documents")
    assert list(metrics()) == [1]
    flags = (
        basics(zoo["gpt2"], "examples/lighthouse.jsonl", "swept"),
        "--max_steps 4 --learning_rates 1e-4 1e-3",
    )
    command("python site/sweep.py train_single.py", *flags).expect(0)
    assert list(metrics("swept")) == [1, 2, 3, 4]
