"""Runs Compose's services from a built image, as Docker would but with no engine.

A container has its own network, mounts and process ids, the image's user and entry point, no capabilities, and the
service's environment, volumes and read-only root. It has no cgroup and no seccomp filter.
"""

import shlex
import shutil
import subprocess
from pathlib import Path

import psutil

from support.compose import container_environment
from support.stack import wait_for


class Engine:
    def __init__(self, image, network, folder):
        self.image, self.network, self._folder = image, network, folder

    def volume(self, name, target):
        """The volume's folder. A new one is a copy of the image's folder that it is first mounted on."""
        if not (folder := self._folder / f"volume-{name}").exists():
            subprocess.run(["cp", "--archive", self.image.root / target.lstrip("/"), folder], check=True)
        return folder

    def start(self, service, host):
        return Container(self, service, host)

    def mount_commands(self, service):
        """The commands that make the service's file system under the image's root."""
        root = self.image.root
        commands = [["mount", "--bind", root, root], ["mount", "-t", "proc", "proc", root / "proc"]]
        commands += [["mount", "-t", "tmpfs", "tmpfs", root / "dev"], ["mkdir", root / "dev/shm"]]
        for device in ("dev/null", "dev/zero", "dev/random", "dev/urandom"):
            commands += [["touch", root / device], ["mount", "--bind", f"/{device}", root / device]]
        for target in ("/dev/shm", *service.get("tmpfs", ())):
            commands.append(["mount", "-t", "tmpfs", "-o", "noexec,nosuid,nodev", "tmpfs", root / target.lstrip("/")])
        binds = [(Path(path), path, True) for path in ("/sys", "/etc/hosts", "/etc/resolv.conf")]
        for mount in service["volumes"]:
            source = self.volume(mount["source"], mount["target"]) if mount["type"] == "volume" else mount["source"]
            binds.append((Path(source), mount["target"], mount.get("read_only")))
        for source, target, read_only in binds:
            place = _mount_point(root / target.lstrip("/"), source)
            commands.append(["mount", "--bind", "-o", "ro" if read_only else "rw", source, place])
        return commands + [["mount", "-o", "remount,bind,ro", root]] * service.get("read_only", False)


def _mount_point(place, source):
    if not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.mkdir() if source.is_dir() else place.touch()
    return place


class Container:
    def __init__(self, engine, service, host):
        self.host, self._service = host, service
        config = engine.image.config
        environment = container_environment(service, dict(entry.split("=", 1) for entry in config["Env"]))
        user, group = config["User"].split(":")
        self._as_user = [
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"),
            *("--bounding-set=-all", "--pdeathsig=keep", "env", "--ignore-environment"),
            *(f"{name}={value}" for name, value in ({"HOME": _home(engine.image, user)} | environment).items()),
        ]
        entry = [*config["Entrypoint"], *(service.get("command") or config["Cmd"])]
        steps = [*engine.mount_commands(service), ["exec", "chroot", engine.image.root, *self._as_user, *entry]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        self._command = engine.network.start(host, ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script])
        self.log, self.process = self._command.log, self._command.process

    def execute(self, *command):
        """Runs a command inside, as `docker exec` does."""
        enter = [shutil.which("nsenter"), f"--target={self._init().pid}", "--mount", "--net", "--pid", "--root", "--wd"]
        return subprocess.run([*enter, *self._as_user, *command], capture_output=True, text=True)

    def is_healthy(self):
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        return self.execute(*command).returncode == 0

    def stop(self):
        """Sends SIGTERM to its first process, and returns its exit status."""
        self._init().terminate()
        return self.process.wait(120)

    def _init(self):
        def found():
            assert self.process.poll() is None, f"it exited with status {self.process.returncode}:\n{self.log()}"
            return [child for child in psutil.Process(self.process.pid).children() if child.uids().real]

        return wait_for(found)[0]


def _home(image, user):
    entries = [line.split(":") for line in (image.root / "etc/passwd").read_text().splitlines()]
    return next(entry[5] for entry in entries if entry[2] == user)
