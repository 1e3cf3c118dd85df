"""The manual's commands, as written, on a tiny model that goes by the real one's name."""

import re
import shlex
from pathlib import Path

import pytest
import tiny
from running import ROOT, command, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(".", "") for heading in headings]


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
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1], {})
    assert re.search(r"\nruns/python \d\.\d+\n$", capsys.readouterr().out)
