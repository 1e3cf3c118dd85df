"""The fork server imports this, and so does once what would take most of every tiny run's time."""

import atexit
import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

MODULES = [
    *("pytest", "peft", "bitsandbytes", "packaging.requirements", "jinja2.debug"),
    *("jax", "flax.nnx", "optax", "orbax.checkpoint"),
    *(f"surefit.{name}" for name in ("cli", "preflight", "run", "pipeline.rules", "zero.rules", "tpu.rules")),
    *("surefit.tpu.attention", "surefit.tpu.decoder", "surefit.tpu.state", "deepspeed"),
    *(f"surefit.{name}" for name in ("diagnosis.report", "diagnosis.postmortem", "diagnosis.self_test")),
    *("surefit.comparison.page", "sacrebleu"),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("gpt_neox", "gpt2", "gptj", "llama", "qwen3", "gemma3", "mixtral")
    ),
    # Every ZeRO engine imports these, and they import torch's compiler and setuptools.
    *("deepspeed.runtime.zero.muon.muon_optimizer", "torch.utils.cpp_extension"),
]


def warm_up():
    for name in MODULES:
        import_module(name)
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    gc.freeze()  # DeepSpeed collects garbage often, which would copy all that a fork shares


def run_script(argv):
    """As `python SCRIPT` or `python -m MODULE` would, under the variables that this process has now."""
    if sys.modules.get("jax"):  # it read its variables when it was imported
        config = sys.modules["jax"].config
        config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 1)))
        config.update("jax_log_compiles", "JAX_LOG_COMPILES" in os.environ)
        config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR"))
        config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "torch._dynamo" in sys.modules:
        # bitsandbytes would spend most of a minute on compiling its optimizer for the CPU.
        sys.modules["torch._dynamo"].config.disable = not any("torch_compile" in word for word in argv)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(argv)
        runpy.run_path(argv[0], run_name="__main__")


def fork_own_scripts():
    """When a script starts another, such as a rank or a rehearsal, that one is a fork too."""
    execute = subprocess.Popen._execute_child

    def fork(process, argv, *settings):
        is_python = not isinstance(argv, str) and argv[0] == sys.executable and len(argv) > 1
        is_script = is_python and argv[1].endswith(".py") and "site-packages" not in argv[1]
        if not (is_script or (is_python and argv[1] == "-m" and argv[2].startswith("surefit"))):
            return execute(process, argv, *settings)
        cwd, env = settings[4:6]
        stdin, _, _, stdout, _, stderr = pipes = settings[9:15]
        sys.stdout.flush()
        process.pid = os.fork()
        if not process.pid:
            _become(argv[1:], cwd, env, (stdin, stdout, stderr), new_session=settings[-2])
        process._child_created = True
        process._close_pipe_fds(*pipes)

    subprocess.Popen._execute_child = fork


def _become(argv, cwd, env, streams, new_session):
    code = 1
    try:
        for number, descriptor in enumerate(streams):
            if descriptor != -1:
                os.dup2(descriptor, number)
        _close_pipes()
        if new_session:
            os.setsid()
        os.chdir(cwd or ".")
        variables = dict(env or os.environ)
        os.environ.clear()
        os.environ.update(variables)
        sys.stdout = sys.__stdout__  # diagnose.py may have redirected it
        sys.stdout.reconfigure(line_buffering=True)
        atexit._clear()
        run_script(argv)
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)


def _close_pipes():
    """A rank learns of its launcher's death when their pipe closes, so it must not hold the other end."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and os.path.exists(link := f"/dev/fd/{descriptor}") and Path(link).is_fifo():
            os.close(descriptor)


if any("multiprocessing.forkserver" in word for word in sys.orig_argv):
    warm_up()
