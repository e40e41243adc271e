"""Builds virtual environments, which see the node's own packages and never change them."""

from __future__ import annotations

import glob
import os
import shutil
import site
import sys
import venv
from importlib.util import find_spec
from typing import Any

from raylite._client.runtime_env import requirements
from raylite._worker.runtime_env.commands import Commands, SetupError

_PIP_OPTIONS = ["--disable-pip-version-check", "--no-cache-dir"]
_UV_OPTIONS = ["--no-cache"]


def site_folder(folder: str) -> str:
    return "{}/lib/python{}.{}{}/site-packages".format(
        folder, *sys.version_info[:2], "t" * ("t" in sys.abiflags)
    )


def node_packages() -> list[str]:
    """List the node's packages: an install skips those that it finds, so it depends on them."""
    found = [glob.glob(f"{glob.escape(folder)}/*.*-info") for folder in _node_folders()]
    return [sys.executable, sys.version, *sorted(each for paths in found for each in paths)]


def _node_folders() -> list[str]:
    own = {*site.getsitepackages(), site.getusersitepackages()}
    return [each for each in sys.path if each in own or each.endswith("-packages")]


class Installer:
    def __init__(self, spec: dict[str, Any], commands: Commands) -> None:
        self._tool = tool = "uv" if "uv" in spec else "pip"
        self._config: dict[str, Any] = spec.get(tool, {"packages": []})
        self._commands = commands
        options = self._config.get(
            "uv_pip_install_options", self._config.get("pip_install_options")
        )
        if options is None:
            options = _UV_OPTIONS if tool == "uv" else _PIP_OPTIONS
        self._options: list[str] = options
        self._python = ""

    def scope(self) -> requirements.Scope:
        return requirements.scope(self._config["packages"], self._options)

    def build(self, folder: str, wheels: list[str]) -> None:
        wanted = [line.split()[0] for line in self._config["packages"] if not line.startswith("-")]
        wanted += map(os.path.basename, wheels)
        listed = ", ".join(wanted[:5]) + (f" and {len(wanted) - 5} more" if wanted[5:] else "")
        self._commands.begin(f"installing {listed or 'packages'} with {self._tool}")
        self._create(folder)
        command = self._find_uv() if self._tool == "uv" else self._find_pip()
        arguments = list(wheels)
        for option, field in (("-r", "packages"), ("-c", "constraints")):
            if self._config.get(field):
                arguments += [option, self._write(f"{folder}/{field}.txt", self._config[field])]
        self._run(command, "install", *arguments, *self._expanded_options())
        for wheel in wheels:
            name = "-".join(os.path.basename(wheel).split("-")[:2]).lower()
            if f"{name}.dist-info" not in map(str.lower, os.listdir(site_folder(folder))):
                # pip skipped the wheel because the node has that version, whose files may differ.
                self._run(command, "install", "--force-reinstall", "--no-deps", "--no-index", wheel)
        if self._config.get(f"{self._tool}_check"):
            self._run(command, "check")

    def _create(self, folder: str) -> None:
        venv.EnvBuilder(symlinks=True).create(folder)
        self._python = f"{folder}/bin/python"
        # addsitedir reads the folders' .pth files too, on which editable installs depend.
        lines = [f"import site; site.addsitedir({each!a})\n" for each in _node_folders()]
        with open(f"{site_folder(folder)}/~raylite-node.pth", "w") as file:
            file.writelines(lines)

    def _write(self, path: str, lines: list[str]) -> str:
        with open(path, "w", encoding="utf-8-sig") as file:  # With no BOM, pip uses the locale.
            file.writelines(f"{line}\n" for line in lines)
        return path

    def _expanded_options(self) -> list[str]:
        return [requirements.expand(each, self._commands.variables) for each in self._options]

    def _run(self, command: list[str], action: str, *arguments: str) -> None:
        folder = os.path.dirname(os.path.dirname(self._python))
        own = {"VIRTUAL_ENV": folder, "PIP_NO_INPUT": "1", "PIP_USER": "0", "NO_COLOR": "1"}
        tool = "pip" if command[0] == self._python else "uv"
        self._commands.run(f"`{tool} {action}`", [*command, action, *arguments], **own)

    def _find_pip(self) -> list[str]:
        python = [self._python, "-I", "-u", "-m"]  # Isolated from the user's modules.
        if find_spec("pip") is None:
            if find_spec("ensurepip") is None:
                raise SetupError(
                    f"the node's Python, {sys.executable}, has neither pip nor ensurepip. Install "
                    "pip there, or use 'uv'."
                )
            self._commands.run("`ensurepip`", [*python, "ensurepip"])
        if version := self._config.get("pip_version"):
            self._install_tool([*python, "pip"], version)
        return [*python, "pip"]

    def _find_uv(self) -> list[str]:
        own = f"{os.path.dirname(self._python)}/uv"
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        found = shutil.which("uv", path=path)
        version = self._config.get("uv_version", "")
        if version or found is None:
            try:
                self._install_tool([found, "pip"] if found else self._find_pip(), version)
            except SetupError as error:
                raise SetupError(
                    f"uv{version} could not be installed. Install it on the node, or use 'pip'. "
                    f"{error}"
                ) from None
        return [own if found is None or os.path.exists(own) else found, "pip"]

    def _install_tool(self, command: list[str], version: str) -> None:
        sources = [line for line in self._config["packages"] if line.startswith(("--", "-f", "-i"))]
        sources = [line for line in sources if not line.startswith(("--req", "--ed", "--con"))]
        wanted = f"{self._tool}{'==' * version[:1].isdigit()}{version}"
        path = self._write(f"{os.path.dirname(self._python)}/../tool.txt", [*sources, wanted])
        options = self._expanded_options() if self._tool == "pip" else []
        self._run(command, "install", "-r", path, *options)
