"""The machine under test, as the checks see it: what it has, and a way to run probes on it."""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, Self

from launcher.doctor.pool import RankPool
from launcher.doctor.results import CheckFailedError, CheckSkippedError
from launcher.doctor.settings import Settings
from launcher.launch.processes import UnwindingSignals, rank_variables
from launcher.options.values import Values, with_keys
from launcher.schema import Config

# Heads as wide as the vendors' kernels need.
SMALL_RUN = {
    "model.num_layers": 2,
    "model.hidden_size": 64,
    "model.num_heads": 4,
    "model.num_query_groups": 2,
    "model.head_size": 64,
    "model.ffn_hidden_size": 128,
    "dataset.seq_length": 32,
    "train.steps": 10,
    "train.micro_batch_size": 2,
    "train.global_batch_size": 4,
    "train.eval_batches": 1,
    # Each model would take a minute to compile. The checks of compiling and of speed turn it on.
    "train.compile": False,
}
CPU_RANKS = 2
# A device with less than either gets the real widths, but fewer rows and a smaller model.
FULL_SIZE_TERAFLOPS, FULL_SIZE_BYTES = 2.0, 14 * 2**30


def value_type(precision: str) -> str:
    return "bf16" if precision == "fp8" else precision


class Machine:
    """A context manager. `look` comes before all else."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device, self.ranks = settings.device, 1
        self.devices: list[dict[str, Any]] = []
        # The kind of device that this machine has a driver for.
        self.driver = "cpu"
        self.device_versions: dict[str, str] = {}
        # What train.precision=auto comes to, unless one was given.
        self.usual_precision = settings.precisions[0]
        self.lacking_precisions: dict[str, str] = {}
        self.is_full_size = False
        # The outcome of each fast kernel, by precision.
        self.kernels: dict[str, list[dict[str, Any]]] = {}
        self.collectives_hang = False
        self._answers: dict[str, Any] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        # Leave by an exception, so that the ranks are ended and their folder is removed.
        self._cleanup.enter_context(UnwindingSignals())
        scratch = tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True)
        self.folder = Path(self._cleanup.enter_context(scratch))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def look(self) -> None:
        """Find the devices, in a process that has the user's variables, and start a rank."""
        settings, pool = self.settings, self._new_pool(1)
        request = self._request("device:describe", {}, [settings.nproc or 1], as_rank=False)
        (found,) = pool.call(1, request)
        pool.close()
        self.device, self.devices = found["device"], found["devices"]
        self.driver, self.device_versions = found["driver"], found["versions"]
        self.ranks = settings.nproc or (CPU_RANKS if self.device == "cpu" else len(self.devices))
        self.usual_precision, self.lacking_precisions = found["precision"], found["lacking"]
        self._pool, self._reference = self._new_pool(self.ranks), self._new_pool(self.ranks)
        (teraflops,) = self.run("device:start", {})
        self.is_full_size = (
            self.device != "cpu"
            and teraflops >= FULL_SIZE_TERAFLOPS
            and min(each["memory_bytes"] for each in self.devices) >= FULL_SIZE_BYTES
        )

    @property
    def precisions(self) -> list[str]:
        return [name for name in self.settings.precisions if name not in self.lacking_precisions]

    @property
    def value_types(self) -> list[str]:
        """Those of the weights and activations in these precisions."""
        return list(dict.fromkeys(map(value_type, self.precisions)))

    def require(self, precision: str) -> None:
        if precision in self.lacking_precisions:
            raise CheckSkippedError(self.lacking_precisions[precision])

    @property
    def working_ranks(self) -> int:
        """The most ranks that can train together."""
        return 1 if self.collectives_hang else self.ranks

    @property
    def split_ranks(self) -> int:
        """The ranks of a layout that splits the model: the largest power of two."""
        return 1 << (self.ranks.bit_length() - 1)

    def new_folder(self) -> str:
        return str(self.folder / uuid.uuid4().hex)

    def run(self, probe: str, keys: Mapping[str, Any], *arguments: Any) -> list[Any]:
        """Each rank's answer. `keys` change the small run's config."""
        ranks = keys.get("parallel.nproc", 1)
        if ranks > self.working_ranks:
            raise CheckSkippedError("the ranks hang when they talk to each other: see all_reduce")
        return self._call(self._pool, ranks, self._request(probe, keys, arguments))

    def run_on_each_device(self, probe: str, *arguments: Any) -> list[Any]:
        count = 1 if self.device == "cpu" else self.ranks
        return self._call(self._pool, count, self._request(probe, {}, arguments))

    def run_on_reference(self, probe: str, keys: Mapping[str, Any]) -> Any:
        """On one CPU rank, in fp32 and plain torch. Its patches need a process of their own."""
        keys = {**keys, "train.device": "cpu", "train.precision": "fp32"}
        request = self._request(probe, keys, ()) | {"plain_torch": True}
        return self._call(self._reference, 1, request)[0]

    def _call(self, pool: RankPool, count: int, request: Values) -> list[Any]:
        """Several checks share a run, so each is made once, even one that fails."""
        key = json.dumps(request, sort_keys=True)
        if key not in self._answers:
            values = {"run_dir": self.new_folder(), **request["values"]}
            try:
                self._answers[key] = pool.call(count, request | {"values": values})
            except CheckFailedError as error:
                self._answers[key] = error
        if isinstance(self._answers[key], CheckFailedError):
            raise self._answers[key]
        return list(self._answers[key])

    def _request(
        self, probe: str, keys: Mapping[str, Any], arguments: Any, as_rank: bool = True
    ) -> Values:
        """`probe` is "module:function", with the module relative to the package of probes."""
        module = resolve_name(probe if probe[0] == "." else f".{probe}", "launcher.doctor.probes")
        return {
            "probe": module,
            "values": self.values_with(keys),
            "arguments": list(arguments),
            "as_rank": as_rank,
            "plain_torch": False,
        }

    def values_with(self, keys: Mapping[str, Any]) -> Values:
        settings = self.settings
        common = {
            "train.device": self.device,
            "train.precision": settings.precision,
            "dataset.cache_dir": str(self.folder / "cache"),
            # The pool notices a hang first, and says where it is.
            "parallel.timeout_minutes": 2 * settings.timeout_minutes,
        }
        changes = SMALL_RUN | common | settings.passed_on | dict(keys)
        return with_keys({"optimizer": settings.optimizer}, changes)

    def _new_pool(self, ranks: int) -> RankPool:
        values = {"env": self.settings.passed_on["env"], "parallel": {"nproc": ranks}}
        variables = rank_variables(Config(**values), os.environ)
        pool = RankPool(self.folder, variables, 60 * self.settings.timeout_minutes)
        self._cleanup.callback(pool.close)
        return pool
