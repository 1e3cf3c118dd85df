import os
from importlib import import_module
from types import SimpleNamespace

os.environ |= {"WANDB_MODE": "offline", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "JAX_NUM_CPU_DEVICES": "8", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "WANDB_ERROR_REPORTING": "false",
}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every new process would compile the package again
# Tiny programs take longer to optimize than to run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
# Python 3.11's fork server does not inherit sys.path, and must find forks.py.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)])
)

import pynvml  # noqa: E402
import pytest  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
from tiny_seq2seq import seq2seq_zoo  # noqa: E402, F401

pytest.register_assert_rewrite("running", "with_peft")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests of that mark")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if "exhaustive" not in item.keywords]
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch, request):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if "gpu" not in request.keywords:  # the comparisons are of CPU runs, with more ranks than most have GPUs
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # this process has already looked
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def caches_of_the_libraries(tmp_path_factory):
    os.environ["MPLCONFIGDIR"] = str(tmp_path_factory.mktemp("matplotlib"))  # or the first test would get it
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("jax"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny models by name, built when first asked for."""
    return tiny.Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """19 rows of uneven length: at 4 a step, the fifth step is short."""
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.pair_rows(19))


@pytest.fixture
def card(monkeypatch):
    """The one thing that is faked: NVIDIA's driver, with as many cards as are asked for."""

    def install(count=1, capability=(8, 6), holders=None):
        answers = {
            "nvmlInit": None,
            "nvmlDeviceGetCount": count,
            "nvmlDeviceGetName": "Test Card",
            "nvmlDeviceGetTemperature": 61,
            "nvmlDeviceGetCudaComputeCapability": capability,
            "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=24 << 30, used=sum((holders or {}).values())),
            "nvmlDeviceGetComputeRunningProcesses": [
                SimpleNamespace(pid=p, usedGpuMemory=m) for p, m in (holders or {}).items()
            ],
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-{handle}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture
def usable(monkeypatch):
    """What a GPU build of torch would say of its cards."""
    import_module("bitsandbytes")  # which would look for the pretended driver, and stay half imported

    def install(*uuids, name="Test Card", capability=(8, 6), gib=24, built="sm_75 sm_80 sm_90", amd=None):
        major, minor = capability
        shared = {"name": name, "major": major, "minor": minor, "total_memory": gib << 30, "gcnArchName": amd}
        cards = [SimpleNamespace(uuid=uuid, **shared) for uuid in uuids or "0"]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.version, "hip", amd and "7.0")

    return install
