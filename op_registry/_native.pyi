from collections.abc import Callable
from typing import Any, Self

from oarlock.op_registry.schema import Schema, Variant

ABI_VERSION: int
DTYPES: list[tuple[Any, ...]]
TARGETS: list[str]
"""The CPU targets of this architecture that every library has, best first."""

def cpu_targets(dot: bool = False) -> list[str]:
    """Those that this CPU runs and OARLOCK_MAX_ISA allows. `dot` admits the dot target too."""

def cpu_features() -> list[str]: ...
def cpu_model() -> str: ...
def usable_cpus() -> int:
    """The CPUs that affinity and the cgroup's quota leave to this process."""

def cgroup_cpu_limit(root: str, membership: str, mountinfo: str = "") -> int: ...
def cuda_driver() -> tuple[int, list[tuple[str, str, int, int, float]]]:
    """Its version and its cards. Raises BuildError with what is missing."""

def cuda_allocate(card: int, bytes: int) -> tuple[int, object]:
    """The address, and what owns the memory. This and the copies are on the default stream."""

def cuda_upload(card: int, to: int, source: int, bytes: int) -> None: ...
def cuda_download(card: int, to: int, source: int, bytes: int) -> None: ...
def cuda_copy(card: int, to: int, source: int, bytes: int) -> None: ...
def cuda_is_captured(card: int, stream: int) -> bool: ...
def cuda_keep_for_replays(card: int, stream: int, owner: object) -> None: ...

class CudaEvent:
    def __init__(self, card: int, stream: int, timed: bool) -> None: ...
    def has_passed(self) -> bool: ...
    def hold_back(self, card: int, stream: int) -> None: ...
    def seconds_since(self, start: CudaEvent) -> float: ...

def export_device_memory(
    address: int, model: Any, card: int, owner: object, versioned: bool
) -> Any:
    """A DLPack capsule of dense memory with the shape and dtype of the array `model`."""

def describe_device_tensor(
    tensor: Any, label: str
) -> tuple[int, tuple[int, ...], Any, int, object, bool, int]:
    """Its address, shape, dtype, card, owner, whether it is dense, and its framework's stream."""

def get_num_threads() -> int: ...
def set_num_threads(threads: int) -> None: ...
def parse_schema(text: str) -> tuple[str, Schema]:
    """The name before the schema, which may be empty, and the schema."""

class Services: ...

class Probe(Services):
    most_chunks: int
    def __init__(self, chunking: str, placement: str, poison: int, seed: int) -> None: ...
    def place(self, name: str, shape: tuple[int, ...], dtype: Any, alignment: int = 0) -> Any: ...
    def damage(self) -> str: ...

def fits(
    op: Op, name: str, address: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> bool: ...

class Keeper(Services):
    def __init__(self, varying: set[str]) -> None: ...

class Op:
    name: str
    qualified_name: str
    unit: str
    text: str
    gradient: str
    pinned: str
    def schema(self) -> Schema: ...
    def variants(self, target: str | None = None) -> list[Variant]: ...
    def using(self, variant: str | None, knobs: dict[str, int]) -> Op: ...
    def gradient_pin(self, gradient: Op) -> tuple[str | None, dict[str, int]] | None: ...
    card: int | None
    def on_card(self, card: int) -> Op:
        """The op, with arrays in host memory counting as that card's."""
    def time_on_card(self, arguments: dict[str, Any], repeats: int) -> float: ...
    def explain(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, dict[str, int], int, str]: ...
    def infer(self, arguments: dict[str, Any]) -> dict[str, Any]: ...
    def run(
        self,
        arguments: dict[str, Any],
        outputs: dict[str, Any],
        threads: int,
        services: Services | None,
    ) -> dict[str, Any]: ...

class Library:
    name: str
    unit: str
    fingerprint: str
    targets: list[str]
    device_targets: list[str]
    device_fingerprint: str
    macros: tuple[tuple[str, tuple[int, ...]], ...]
    held: list[str] | None
    def ops(self) -> list[Op]: ...

class Caller:
    def __new__(cls, handle: Op, /, *rest: Any) -> Self: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

def open_library(
    name: str,
    unit: str,
    fingerprint: str,
    targets: list[str],
    locate: Callable[[str], bytes],
    declarer: str,
    device_fingerprint: str,
    macros: str,
    held: list[str] | None,
) -> Library: ...
def define_library(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    shape: Callable[..., Any] | None,
    selection: str | None,
    gradient: Callable[..., Any] | None,
) -> Library: ...
def lend_op(op: Op, stem: str) -> str:
    """Keeps the op for good, for XLA's handler to find under the name that this returns."""

def run_on_buffers(
    op: Op,
    words: bytes,
    buffers: list[tuple[int, str, tuple[int, ...], bool, tuple[int, ...]]],
    cuda: tuple[int, int] | None,
) -> None: ...

XLA_HANDLERS: dict[str, Any]

def register_library(library: Library) -> None: ...
def find_op(name: str) -> Op | None: ...
def registered_names() -> list[str]: ...
def relabel_capsule(capsule: Any, dtype: str) -> Any: ...
def tuning_path() -> bytes:
    """Empty while OARLOCK_TUNING is off."""

def tuning_device(library: Library, card: int | None = None) -> str: ...
def card_of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None: ...
def copy_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]: ...
def layouts_of(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, tuple[int, tuple[int, ...]]]:
    """By label, the address and the strides of each tensor that the kernel would get as it is."""

def tuning_key(op: Op, arguments: dict[str, Any], threads: int) -> str: ...
def format_record(
    key: str, variant: str, knobs: dict[str, int], threads: int, gain: str
) -> str: ...
def recorded_choices(fingerprint: str) -> list[list[tuple[str, int]]]:
    """The knobs of each record for this source."""

def merge_records(path: bytes, lines: list[str]) -> tuple[bytes, bool]:
    """The file's text with these records in it, and whether damaged lines were left out."""

def remember_records(lines: list[str]) -> None: ...
def follow_tuning_file() -> None: ...
