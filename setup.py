"""The two build steps that pyproject.toml cannot declare: the gRPC stubs and the native kernels."""

import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

KERNELS = Path("splitfire/kernels/cpu")


class BuildStep(Command):
    """Writes into the wheel, or beside the sources for an editable install."""

    def initialize_options(self) -> None:
        self.build_lib: str | None = None
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    @property
    def root(self) -> Path:
        return Path("src" if self.editable_mode else str(self.build_lib))


class BuildStubs(BuildStep):
    def run(self) -> None:
        for stale in self.root.glob("splitfire/v1/*_pb2*"):
            stale.unlink()
        outputs = [f"--{kind}_out={self.root}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        protos = sorted(Path("protos").rglob("*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *outputs, *protos], check=True)


class BuildKernels(BuildStep):
    def run(self) -> None:
        # Loaded by path, since the package's dependencies are not installed during a build.
        spec = importlib.util.spec_from_file_location("kernel_build", "src" / KERNELS / "build.py")
        builder = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(builder)

        library = self.root / KERNELS / builder.LIBRARY_NAME
        library.parent.mkdir(parents=True, exist_ok=True)
        try:
            builder.build(library.absolute())
        except builder.BuildError as error:
            library.unlink(missing_ok=True)  # one from older sources would no longer match the Python side
            shout(
                f"WARNING: Splitfire's native kernels were not built: {error}\n"
                "It will run on the much slower reference back end. Install a C++ compiler, then reinstall."
            )


def shout(message: str) -> None:
    banner = f"\n{'*' * 100}\n{message}\n{'*' * 100}\n"
    print(banner, file=sys.stderr)
    if not sys.stderr.isatty():  # pip hides the output of a build that succeeds
        with contextlib.suppress(OSError):
            Path("/dev/tty").write_text(banner)


class Build(build):
    sub_commands = (*build.sub_commands, ("build_stubs", None), ("build_kernels", None))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The library has a plain C interface, so one wheel serves every Python version.
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=PlatformDistribution,
    cmdclass={"build": Build, "build_stubs": BuildStubs, "build_kernels": BuildKernels, "bdist_wheel": PlatformWheel},
)
