import os

os.environ |= {"WANDB_MODE": "offline", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "JAX_NUM_CPU_DEVICES": "8", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "WANDB_ERROR_REPORTING": "false",
}

import pytest  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("running")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch, request):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if "gpu" not in request.keywords:  # the comparisons are of CPU runs, with more ranks than most have GPUs
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny models by name, built when first asked for."""
    return tiny.Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """19 rows of uneven length: at 4 a step, the fifth step is short."""
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.pair_rows(19))
