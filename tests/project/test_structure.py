"""The shape of the package and of the scripts."""

import ast
import graphlib
import re

from running import ROOT

import train_tp
from surefit.architectures.families import FAMILIES

# From the bottom up. A part of the package imports only from its own layer and from those before it.
LAYERS = (
    "base __init__ __version__ cli options flag_rules layouts pasted remedies schedule mathematics",
    "architectures data kernels record releases scores from_python "
    "forward fast_path speedups decoding sampling optim distributed",
    "start job models planning",
    "preflight checks run state output generation comparison",
    "tasks fsdp tensor_parallel pipeline zero tpu",
    "diagnosis",
)
LAYER = {part: number for number, row in enumerate(LAYERS) for part in row.split()}
MODULES = sorted((ROOT / "surefit").rglob("*.py"))


def imports(path, anywhere=True):
    """But for those that only mypy makes."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree) if anywhere else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(ROOT / "surefit").parts[0].removesuffix(".py")


def test_imports_run_one_way():
    for path in MODULES:
        parts = {name.split(".")[1] for name in imports(path) if name.startswith("surefit.")}
        upward = [part for part in parts if LAYER[part] > LAYER[part_of(path)]]
        assert not upward, f"{path} imports {upward}"


def test_no_files_import_each_other_in_a_circle():
    def module(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    known = set(map(module, MODULES))
    needs = {
        module(path): {name if name in known else name.rpartition(".")[0] for name in imports(path)} & known
        for path in MODULES
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(MODULES)


def test_the_command_line_and_the_data_need_no_torch():
    for path in (path for path in MODULES if LAYER[part_of(path)] == 0 or part_of(path) == "data"):
        assert not {name.split(".")[0] for name in imports(path, anywhere=False)} & {"torch", "transformers"}


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("test_*.py"):
        assert not [name for name in imports(path) if name.startswith("test_")], path


def test_the_script_s_plans_are_those_that_jax_and_released_copies_use():
    plans = train_tp.PLANS
    assert plans.keys() == FAMILIES.keys()
    for name, family in FAMILIES.items():
        expected = dict.fromkeys(family.columnwise, "ColwiseParallel")
        expected |= dict.fromkeys(family.rowwise, "RowwiseParallel")
        assert {layer: type(style).__name__ for layer, style in plans[name].items()} == expected


def definitions(path):
    return {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}


def test_no_trainer_imports_another():
    for path in ROOT.glob("train_*.py"):
        assert not [name for name in imports(path) if name.startswith("train_")], path


def test_train_fsdp_spells_out_what_the_task_scripts_call():
    def lines(node):
        return [line.strip() for line in ast.unparse(node).replace("fsdp.", "").splitlines()]

    script, package = definitions(ROOT / "train_fsdp.py"), definitions(ROOT / "surefit/fsdp/__init__.py")
    for own, shared in ("load_sharded", package["load"].body[1:]), ("train", package["update"].body[1:-1]):
        expected = "\n".join(line for statement in shared for line in lines(statement))
        assert expected.replace("job.opts.max", "opts.max") in "\n".join(lines(script[own]))


def test_a_script_has_every_speed_up_of_train_single_or_says_why_not():
    def speedups(text):
        return set(re.findall(r"speedups\.\w+\((?:model|device)\).*", text))

    every = speedups((ROOT / "train_single.py").read_text())
    for path in ROOT.glob("train_*.py"):
        text = path.read_text()
        if own := speedups(text):
            assert own == every or (own < every and "The other speed-ups of train_single.py" in text), path


def test_no_other_decorator_hides_a_check():
    for path in MODULES:
        for name, function in definitions(path).items():
            assert not any(ast.unparse(each).startswith("check(") for each in function.decorator_list[1:]), (
                name
            )
