"""The disposable file of outcomes for one kind of GPU, one set of libraries and one version of our kernels."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
import structlog
import torch
import triton
from filelock import FileLock, Timeout

from splitfire.files import cache_folder
from splitfire.kernels.cuda.tuning.outcomes import Key, Outcome, Outcomes
from splitfire.kv.keys import digest

_PACKAGES = ("flash-attn", "nvidia-cublas", "nvidia-cublas-cu12", "nvidia-nccl-cu12", "nvidia-nccl-cu13")

log = structlog.get_logger()


class _Entry(msgspec.Struct):
    platform: str
    outcomes: list[Outcome]
    checksum: str


def describe_platform(device: torch.device) -> str:
    """Names all that decides an outcome, apart from the problem."""
    kind = "Triton's interpreter"
    if device.type == "cuda":  # a MIG slice has its card's name, and fewer multiprocessors
        gpu = torch.cuda.get_device_properties(device)
        kind = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)"
    return f"{kind}, {_software()}"


class TuningCache:
    """Never fails: a file that cannot be read or written costs only the time of tuning again."""

    def __init__(self, platform: str, folder: Path | None = None) -> None:
        self.platform = platform
        self.path = (folder or cache_folder() / "tuning") / f"{digest(platform.encode()).hex()[:16]}.json"
        self._has_warned = False

    def read(self) -> Outcomes:
        try:
            entry = msgspec.json.decode(self.path.read_bytes(), type=_Entry)
            if entry.checksum != self._checksum(entry.outcomes):
                raise ValueError("its checksum is wrong")
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            self._warn("ignoring a damaged tuning cache", error)
            return {}
        return {each.key: each for each in entry.outcomes}

    def add(self, outcomes: Outcomes) -> None:
        """Adds outcomes to the file, which readers see either before or after. Hold the `lock`."""
        self._write(list((self.read() | outcomes).values()))

    def forget(self, keys: Collection[Key]) -> None:
        """Takes outcomes out of the file. Hold the `lock`."""
        self._write([each for each in self.read().values() if each.key not in keys])

    def _write(self, outcomes: list[Outcome]) -> None:
        unfinished = self.path.with_suffix(".partial")
        try:
            unfinished.write_bytes(msgspec.json.encode(_Entry(self.platform, outcomes, self._checksum(outcomes))))
            unfinished.replace(self.path)
        except OSError as error:
            self._warn("cannot write the tuning cache, so the next start will tune again", error)

    @contextmanager
    def lock(self, timeout_s: float) -> Iterator[bool]:
        """Waits for the turn to tune, and says whether it came. Trials that shared a GPU would slow each other down."""
        with ExitStack() as stack:
            has_turn = True
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock"), timeout=max(timeout_s, 0)))
            except Timeout:
                has_turn = False
            except OSError as error:
                self._warn("cannot write the tuning cache, so the next start will tune again", error)
            yield has_turn

    def _checksum(self, outcomes: list[Outcome]) -> str:
        return digest(self.platform.encode(), msgspec.json.encode(outcomes)).hex()

    def _warn(self, problem: str, error: Exception) -> None:
        if not self._has_warned:
            log.warning(problem, file=str(self.path), reason=str(error))
        self._has_warned = True


@cache
def _software() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    parts = [f"torch {torch.__version__}", f"CUDA {torch.version.cuda}", f"triton {triton.__version__}"]
    for name in _PACKAGES:
        try:
            parts.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return ", ".join([*parts, f"kernels {digest(*sources).hex()[:12]}"])
