"""TensorFlow, quiet and on its fast path. Everything else takes `tf` from here."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

# TensorFlow reads these once, on import. oneDNN doubles the speed, but is off on many CPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # A strategy ignores the session's.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

CPU_INFO = Path("/proc/cpuinfo")


@contextlib.contextmanager
def native_logs_hidden() -> Iterator[None]:
    """Hides what native code writes to standard error in spite of TF_CPP_MIN_LOG_LEVEL."""
    sys.stderr.flush()
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as sink:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
            os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


@contextlib.contextmanager
def _garbage_kept() -> Iterator[None]:
    """The collector would walk through TensorFlow's objects again and again as they are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _tensorflow() -> Any:
    with native_logs_hidden(), _garbage_kept():
        import tensorflow.compat.v1 as module
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
        module.logging.set_verbosity(module.logging.ERROR)
    return module


class _TensorFlow:
    """tensorflow.compat.v1, imported on first use: that takes seconds, and --help needs none."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_tensorflow(), name)

    def __dir__(self) -> list[str]:
        return dir(_tensorflow())


if TYPE_CHECKING:
    import tensorflow.compat.v1 as tf
else:
    tf = _TensorFlow()


def session_config() -> "tf.ConfigProto":
    # Or a recent GPU would compute "float32" with ten bits of mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    # Two ops at a time let the small ones hide behind the convolutions, which use every core.
    return tf.ConfigProto(inter_op_parallelism_threads=2, allow_soft_placement=True)


def gpu_count() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def arithmetic(precision: str) -> str:
    """Turns --precision into a type. Emulated bfloat16 is several times slower than float32."""
    if precision != "auto":
        return precision
    features = set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()
    native = features & {"avx512_bf16", "amx_bf16"} and os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1"
    return "bfloat16" if native and not gpu_count() else "float32"
