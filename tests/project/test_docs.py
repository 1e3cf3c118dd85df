"""The manual's commands, as written, on a tiny model that goes by the real one's name."""

import re
import shlex
from pathlib import Path

import pytest
import tiny
from running import ROOT, basics, command, run, words

from surefit import checks, pasted
from surefit.base.errors import UserError
from surefit.base.flags import read_flags
from surefit.job import Job

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.replace("\\\n", "").splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_commands(page):
    tiny.save(Path("EleutherAI/pythia-70m"), tiny.make_model("gpt_neox", num_hidden_layers=3))
    for line in commands(page):
        at = next(index for index, word in enumerate(line) if word.endswith(".py"))
        env = dict(word.split("=") for word in line[: at - 1])
        ranks = re.search(r"--nproc_per_node.(\d)", " ".join(line)) if line[at].startswith("train") else None
        run(line[at], line[at + 1 :], env=env, ranks=ranks and int(ranks[1])).expect(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = target or page.name
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(".", "") for heading in headings]


def test_the_code_names_only_pages_that_exist():
    for path in [
        *ROOT.glob("*.py"),
        *ROOT.glob("surefit/**/*.py"),
        *ROOT.glob("recipes/*"),
        *ROOT.glob("benchmarks/*.py"),
    ]:
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8")):
            assert (ROOT / page).exists(), path


def features():
    section = (ROOT / "docs/training.md").read_text("utf-8").split("## Which script takes what")[1]
    header, _, *rows = (line.split("|")[1:-1] for line in section.split("\n\n")[1].splitlines())
    for flags, *cells in rows:
        for script, cell in zip(header[1:], cells, strict=True):
            yield script.strip(), flags.strip(" `"), cell.strip() == "yes"


def test_the_table_of_features_is_what_the_scripts_take(zoo, seq2seq_zoo):
    rows = [row | {"chosen": row["completion"], "rejected": "no"} for row in tiny.pair_rows(8)]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    needed = {"grpo": "--reward_funcs chrf", "distill": f"--teacher_model_name_or_path {zoo['llama']}"}
    wrong = []
    for script, flags, is_listed in features():
        model = seq2seq_zoo("bart") if script == "seq2seq" else zoo["llama"]
        command = [f"train_{script}.py", *words(basics(model, data), needed.get(script, ""), flags)]
        command += ["--validation_split_percentage", "25"]
        try:
            read = pasted.read(command[:1], {})
            job = Job(read.options(read_flags(read.declared_options, command[1:], script, ""), []), devices=1)
            job.load_data()
            errors = checks.before_loading(job, ["flags", "parallel-layout"]).errors
            # That a CPU cannot run DeepSpeed's float16 says nothing of the script.
            is_taken = all(error.id == "precision-unsupported" for error in errors)
        except UserError:
            is_taken = False
        if is_taken != is_listed:
            wrong.append((script, flags, is_listed))
    assert not wrong and len(list(features())) > 100


@pytest.mark.parametrize(
    "name",
    [script.stem.replace("_", "-") for script in sorted(ROOT.glob("*.py"))],
)
def test_installed_commands(name):
    command(f"surefit-{name} --help").expect(0, f"{name.replace('-', '_')}.py")


def test_an_installed_command_advises_itself():
    command("surefit-train-tp").expect(2, "fix: surefit-train-tp --model_name_or_path")


def test_the_python_example(capsys):
    tiny.save(Path("EleutherAI/pythia-70m"), tiny.make_model("gpt_neox"))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/editing.md").read_text(), re.DOTALL)[1], {})
    assert re.search(r"\nruns/python \d\.\d+\n$", capsys.readouterr().out)
