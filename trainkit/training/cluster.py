"""One device, several local devices, or several workers, behind one interface."""

from __future__ import annotations

import contextlib
import io
import json
import os
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import numpy as np

from hyper_parameters import Settings
from trainkit.console import note
from trainkit.errors import UserError, WorkerLost
from trainkit.runs.checkpoint import Checkpoint, Description, Private
from trainkit.runtime import gpu_count, session_config, tf
from trainkit.training import port

# A collective op has one fixed size. Flags use the small one, and weights the large one.
_CHUNK_WORDS = (1024, 2**20)


class Cluster:
    """Owns the graph, the strategy and the session of a training run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resolver = _read_tf_config()
        self.num_workers, self.worker = 1, 0
        if self._resolver:
            spec = self._resolver.cluster_spec().as_dict()
            chiefs = len(spec.get("chief", ()))
            self.num_workers = chiefs + len(spec.get("worker", ()))
            self.worker = self._resolver.task_id + chiefs * (self._resolver.task_type == "worker")
        self.is_chief = self.worker == 0

    def __enter__(self) -> Cluster:
        with contextlib.ExitStack() as stack:
            self.graph = stack.enter_context(tf.Graph().as_default())
            tf.set_random_seed(self._settings.seed)
            config, target = session_config(), ""
            if self._resolver:
                self.strategy, config, target = self._join_workers(self._resolver, config)
            else:
                self.strategy = _local_strategy(self._settings.num_replicas, config)
            self.num_replicas: int = self.strategy.num_replicas_in_sync
            each = self.num_replicas // self.num_workers
            self.local_replicas = range(self.worker * each, (self.worker + 1) * each)
            self.session = tf.Session(target, config=config)
            if self._resolver:  # The session stays open: closing would wait for a lost worker.
                self._sums = [self._build_sum(words) for words in _CHUNK_WORDS]
            else:
                stack.callback(self.session.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _join_workers(self, resolver: Any, config: tf.ConfigProto) -> tuple[Any, Any, str]:
        if self._settings.num_replicas != 1:
            raise UserError("--num_replicas is for one process. With TF_CONFIG, leave it out.")
        strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy(cluster_resolver=resolver)
        config = strategy.update_config_proto(config)
        spec, job, task = resolver.cluster_spec(), resolver.task_type, resolver.task_id
        address = spec.task_address(job, task)
        hosts = [port.host_of(member) for members in spec.as_dict().values() for member in members]
        port.bypass_proxy(hosts)
        members = port.addresses_of(hosts, self._settings.worker_timeout_secs)
        try:  # It listens at once, but runs nothing before it is started.
            self._server = tf.distribute.Server(spec, job, task, "grpc", config, start=False)
        except tf.errors.OpError as error:
            raise UserError(f"Cannot listen on {address}, from TF_CONFIG. Is it in use?") from error
        try:
            port.admit_only(members, int(address.rpartition(":")[2]))
        except OSError as error:
            risk = f"{address} cannot be closed to strangers ({error}). They could run code as you."
            if not self._settings.allow_open_port:
                raise UserError(
                    f"{risk} On a network that you trust, add --allow_open_port."
                ) from error
            note(risk)
        self._server.start()
        note(f"Worker {self.worker} of {self.num_workers}, on {address}. Waiting for the others.")
        return strategy, config, self._server.target

    def run(self, fetches: Any, feeds: dict[tf.Tensor, Any]) -> Any:
        """session.run, for ops that wait for the other workers."""
        if self.num_workers == 1:
            return self.session.run(fetches, feeds)
        # TensorFlow's own operation_timeout_in_ms does not end the wait for an absent chief.
        result: futures.Future[Any] = futures.Future()

        def work() -> None:
            try:
                result.set_result(self.session.run(fetches, feeds))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return result.result(self._settings.worker_timeout_secs)
        except (
            futures.TimeoutError,
            tf.errors.UnavailableError,
            tf.errors.DeadlineExceededError,
            tf.errors.FailedPreconditionError,  # A peer has been restarted.
            tf.errors.AbortedError,
            tf.errors.CancelledError,
        ) as error:
            raise WorkerLost(
                "Another worker has stopped, or did not answer within "
                f"--worker_timeout_secs={self._settings.worker_timeout_secs}.\n"
                "Start all workers again to continue from the last checkpoint."
            ) from error

    def describe(self) -> str:
        device = "GPU" if gpu_count() else "CPU"
        if self.num_workers > 1:
            return f"{self.num_workers} workers ({device})"
        return (
            f"the {device}" if self.num_replicas == 1 else f"{self.num_replicas} {device} replicas"
        )

    def arithmetic(self) -> str:
        """That of the graph as it was built. A user's network need not heed --precision."""
        types = {output.dtype.name for op in self.graph.get_operations() for output in op.outputs}
        return "bfloat16" if "bfloat16" in types else "float32"

    # Talk between workers. All must make the same calls in the same order. With one, they are free.

    def _build_sum(self, words: int) -> tuple[tf.Tensor, tf.Tensor]:
        chunk = tf.placeholder(tf.int64, [words])

        def add() -> tf.Tensor:
            mine = chunk if replica_index() == self.local_replicas[0] else tf.zeros_like(chunk)
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(mine))

        return chunk, tf.identity_n(
            self.strategy.experimental_local_results(self.strategy.run(add))
        )

    def merge(self, array: np.ndarray) -> np.ndarray:
        """Joins arrays of one shape, exactly. Each element is zero on all workers but one."""
        if self.num_workers == 1:
            return array
        is_small = array.nbytes <= 8 * 32 * _CHUNK_WORDS[0]
        chunk, total = self._sums[0 if is_small else 1]
        padded = array.tobytes() + bytes(-array.nbytes % (8 * chunk.shape[0]))
        rows = np.frombuffer(padded, np.int64).reshape(-1, chunk.shape[0])
        merged = b"".join(self.run(total, {chunk: row})[0].tobytes() for row in rows)
        return np.frombuffer(merged, array.dtype, array.size).reshape(array.shape)

    def concatenate(self, mine: np.ndarray) -> np.ndarray:
        """Every worker's values, the chief's first. All must give equally many."""
        rows = np.zeros((self.num_workers, len(mine)), mine.dtype)
        rows[self.worker] = mine
        return self.merge(rows).ravel()

    def gather_numbers(self, number: int) -> list[int]:
        return self.concatenate(np.array([number], np.int64)).tolist()

    def _gather_bytes(self, content: bytes) -> list[bytes]:
        starts = np.cumsum([0, *self.gather_numbers(len(content))])
        mine = bytes(starts[self.worker]) + content + bytes(starts[-1] - starts[self.worker + 1])
        merged = self.merge(np.frombuffer(mine, np.uint8))
        return [part.tobytes() for part in np.split(merged, starts[1:-1])]

    def gather(self, value: Any) -> list[Any]:
        """Returns every worker's value, through JSON. The chief's comes first."""
        return [json.loads(part) for part in self._gather_bytes(json.dumps(value).encode())]

    def from_chief(self, checkpoint: Checkpoint | None) -> Checkpoint:
        if checkpoint and self.num_workers == 1:
            return checkpoint
        buffer, texts = io.BytesIO(), None
        if checkpoint:
            np.savez(buffer, allow_pickle=False, **checkpoint.weights, **checkpoint.state)
            texts = checkpoint.source, vars(checkpoint.description), vars(checkpoint.private)
        source, description, private = self.gather(texts)[0]
        state = dict(np.load(io.BytesIO(self._gather_bytes(buffer.getvalue())[0])))
        weights = {name: state.pop(name) for name in description["weights"]}
        return Checkpoint(
            source, Description.from_json(description), weights, state, Private(**private)
        )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If any worker refuses inside this block, all of them stop with its message."""
        try:
            yield
        except (UserError, OSError) as error:
            self.gather(str(error))
            raise
        for worker, message in enumerate(self.gather("")):
            if message:
                raise UserError(f"Worker {worker} stopped: {message}")


def _read_tf_config() -> Any:
    """Returns None unless the user has described several workers."""
    if os.environ.get("TF_CONFIG", "").strip() in ("", "{}"):
        return None
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        spec = resolver.cluster_spec()
        if not spec or not resolver.task_type:
            raise ValueError('it needs a "cluster" and a "task"')
        spec.task_address(resolver.task_type, resolver.task_id)
        if set(spec.jobs) - {"chief", "worker"} or len(spec.as_dict().get("chief", ())) > 1:
            raise ValueError("it may list workers and at most one chief, and no other jobs")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not usable: {error}. See docs/distributed.md.") from error
    return resolver if sum(map(spec.num_tasks, spec.jobs)) > 1 else None


def _local_strategy(num_replicas: int, config: tf.ConfigProto) -> Any:
    if num_replicas == 1:
        return tf.distribute.get_strategy()  # TensorFlow places the graph on a GPU if it sees one.
    if 0 < gpu_count() < num_replicas:
        raise UserError(
            f"--num_replicas={num_replicas} is more than the {gpu_count()} visible GPUs."
        )
    if gpu_count():
        return tf.distribute.MirroredStrategy([f"/gpu:{index}" for index in range(num_replicas)])
    config.device_count["CPU"] = num_replicas
    devices = [f"/cpu:{index}" for index in range(num_replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def replica_index() -> int:
    """Inside strategy.run: this replica's number among those of all workers."""
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


def sum_over_replicas(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Inside strategy.run. All tensors travel as one, because each message has a fixed cost."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return tensors
    flat = tf.concat([tf.reshape(t, [-1]) for t in tensors], 0)
    # Not all_reduce: its custom gradient searches the graph, and trips over mirrored variables.
    total = context.merge_call(
        lambda strategy, v: strategy.extended.reduce_to("SUM", v, v), (flat,)
    )
    parts = tf.split(total, [t.shape.num_elements() for t in tensors])
    return [tf.reshape(part, t.shape) for part, t in zip(parts, tensors, strict=True)]


def set_own_copy(variable: tf.Variable, value: tf.Tensor) -> tf.Operation:
    """For a value that all replicas have. assign would send it round again."""
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
