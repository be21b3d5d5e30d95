"""Imports TensorFlow, quietly and on its fast path. Everything else takes `tf` from here."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# TensorFlow reads these once, on import. oneDNN doubles the speed, but is off on many CPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@contextlib.contextmanager
def native_logs_hidden() -> Iterator[None]:
    """Hides what native code writes to standard error in spite of TF_CPP_MIN_LOG_LEVEL."""
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as sink:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
            os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


with native_logs_hidden():
    import tensorflow.compat.v1 as tf

if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
    tf.logging.set_verbosity(tf.logging.ERROR)

__all__ = ["tf"]


def session_config() -> tf.ConfigProto:
    # Two ops at a time let the small ones hide behind the convolutions, which use every core.
    config = tf.ConfigProto(inter_op_parallelism_threads=2, allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    return config


def gpu_count() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def compute_dtype(precision: str) -> tf.DType:
    """Turns --precision into a type. Emulated bfloat16 is several times slower than float32."""
    if precision != "auto":
        return tf.as_dtype(precision)
    cpu_info = Path("/proc/cpuinfo")
    features = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    native = features & {"avx512_bf16", "amx_bf16"} and os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1"
    return tf.bfloat16 if native and not gpu_count() else tf.float32
