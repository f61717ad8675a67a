"""Turns a vLLM command line, and the file of `--config`, into a service's own flags, or refuses every fault at once.

A command line that already has only our flags, with good values, never imports this.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Self

import typer
from typer.core import TyperGroup, TyperOption

from splitfire.chat.tools.formats import check_parser
from splitfire.cli import vllm_flags as vllm
from splitfire.cli.commands import SERVICES, build_cli, variable_of
from splitfire.cli.environment import NEVER_EMPTY
from splitfire.cli.options import PER_MODEL_FLAGS
from splitfire.cli.settings import ModelArguments, ModelEntry, Setting, Takes, split_command_line, with_key_set
from splitfire.cli.values import NAME_SEPARATOR
from splitfire.errors import ConfigError, FlagErrors
from splitfire.process.credentials import KEY_FLAG, spread_keys
from splitfire.telemetry.escapes import escape_controls

MODEL, CONFIG, NAMES = "--model", "--config", "--served-model-name"
_NO_EFFECT = "No effect here, since they only tune vLLM"
_FOR_OTHERS = "Left to the other services"
_BEATEN = "Set by a variable, which beats the config file"
_DOMAINS = "--allowed-media-domains"
_ADAPTERS = "--lora-modules"
_BETWEEN_COMMAS = ("--allowed-hosts", _DOMAINS, "--prefill", "--decode", "--kvstore")
_LONG_DASHES = ("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")  # as web pages and word processors write hyphens
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")


def translate(cli: TyperGroup, command: str, arguments: Sequence[str]) -> tuple[list[str], list[ModelArguments]]:
    """Returns the command's own arguments, and if it has several models, those of each. Raises FlagErrors.

    It also sets the variables that flags stand for.
    """
    return _Translation(cli, command).run(arguments)


def _options_of(cli: TyperGroup, command: str) -> dict[str, TyperOption]:
    options = (each for each in cli.commands[command].params if isinstance(each, TyperOption))
    return {flag: option for option in options for flag in option.opts if flag.startswith("--")}


class _Translation:
    def __init__(self, cli: TyperGroup, command: str, parent: "_Translation | None" = None) -> None:
        """With a `parent`, it is of one entry of `models:`, whose settings beat all of the parent's."""
        self._cli, self._command, self._parent = cli, command, parent
        self._context = typer.Context(cli.commands[command])
        self._own = _options_of(cli, command)
        self._faults: list[str] = parent._faults if parent else []
        self._given: dict[str, Setting] = {}  # by flag, as it was asked for. A switch's value is "true" or "false"
        self._result: dict[str, Setting] = {}  # by our own flag, or by variable
        self._notes: dict[str, list[str]] = parent._notes if parent else {}  # the labels that each note is about

    def run(self, arguments: Sequence[str]) -> tuple[list[str], list[ModelArguments]]:
        settings, words = split_command_line(arguments, self._takes, vllm.ALIASES)
        in_file, listed = self._read_file(settings)
        for setting in [*in_file, *settings]:
            self._attempt(self._gather, setting)
        named = self._named_models(words, [str(each.value) for each in settings if each.flag == MODEL and each.value])
        entries = self._choose_models(named, listed)
        if entries:
            self._given[MODEL] = Setting(MODEL, entries[0].model, "MODEL")
        self._resolve_all()
        own = [_Translation(self._cli, self._command, self)._of_entry(entry) for entry in entries]
        if self._faults:
            raise FlagErrors(list(dict.fromkeys(self._faults)))
        for note, labels in self._notes.items():
            print(escape_controls(f"{note}: {', '.join(dict.fromkeys(labels))}"), file=sys.stderr)
        common = self._arguments()
        if not entries:
            return [*common, "--", *_values(self._result[MODEL])] if MODEL in self._result else common, []
        models = [
            ModelArguments([*common, *each._arguments(), "--", entry.model], frozenset(each._result))
            for entry, each in zip(entries, own, strict=True)
        ]
        return (common, models) if models[1:] else (models[0].words, [])

    def _of_entry(self, entry: ModelEntry) -> Self:
        for setting in (Setting(MODEL, entry.model, "MODEL"), *entry.settings):
            self._attempt(self._gather, setting)
        self._resolve_all()
        return self

    def _resolve_all(self) -> None:
        for setting in sorted(self._given.values(), key=lambda each: not each.in_file):
            self._attempt(self._resolve, setting)
        for setting in list(self._result.values()):
            self._attempt(self._check, setting)

    def _attempt(self, step: Callable[[Setting], None], setting: Setting) -> None:
        try:
            step(setting)
        except (ValueError, ConfigError, typer.BadParameter) as error:
            self._faults.append(f"{setting.label}: {getattr(error, 'message', error)}")

    def _note(self, note: str, setting: Setting) -> None:
        self._notes.setdefault(note, []).append(setting.label.rpartition(": ")[2])

    @cached_property
    def _services(self) -> dict[str, dict[str, TyperOption]]:
        cli = build_cli(sorted(SERVICES))
        return {command: _options_of(cli, command) for command in sorted(SERVICES)}

    def _option(self, flag: str) -> TyperOption | None:
        """Returns the option of this command, or else of another service's."""
        return self._own.get(flag) or next((each[flag] for each in self._services.values() if flag in each), None)

    def _takes(self, flag: str) -> Takes:
        flag = vllm.ALIASES.get(flag, flag)
        if flag.startswith("--no-"):
            return Takes.NONE
        if flag in (KEY_FLAG, NAMES, _DOMAINS, _ADAPTERS):
            return Takes.SEVERAL
        if option := self._option(flag):
            return Takes.NONE if option.is_flag else Takes.ONE
        if flag == MODEL or flag in vllm.ONLY or flag in vllm.CONVERTED:
            return Takes.ONE
        # The words after a flag that will be refused are taken with it, so that they cause no second error.
        return Takes.NONE if flag in vllm.ALWAYS_ON else vllm.NO_EFFECT.get(flag, Takes.SEVERAL)

    def _read_file(self, settings: Sequence[Setting]) -> tuple[list[Setting], list[ModelEntry]]:
        names = [each.value for each in settings if each.flag == CONFIG] or [os.getenv(variable_of(CONFIG)) or None]
        if len(names) > 1:
            self._faults.append(f"{CONFIG}: it is given twice, and takes one file")
        if not isinstance(name := names[-1], str):
            return [], []
        from splitfire.cli.config_file import read_config_file  # and so YAML

        return read_config_file(name, self._faults)

    def _gather(self, setting: Setting) -> None:
        """Records a setting under its flag's usual name. A later one replaces an earlier one, as in vLLM."""
        flag, value = vllm.ALIASES.get(setting.flag, setting.flag), setting.value
        if setting.in_file:
            flag = vllm.ALIASES.get(flag[1:], flag)  # as in `tp: 2`
            if flag == CONFIG:
                raise ValueError("a config file cannot name another")
            if value is None and flag not in NEVER_EMPTY:
                return
        if self._takes(flag) is Takes.NONE:
            if (value := _TRUTH.get(str("true" if value is None else value).lower())) is None:
                raise ValueError("it takes true or false, or on the command line no value")
            if flag.startswith("--no-") and flag not in self._own and flag not in vllm.OTHER_SERVERS:
                flag, value = f"--{flag.removeprefix('--no-')}", "false" if value == "true" else "true"
                if self._takes(flag) is not Takes.NONE and not vllm.refusal(flag):
                    raise ValueError(self._unknown(setting))
        setting, earlier = replace(setting, flag=flag, value=value), self._given.get(flag)
        if setting.keys:
            setting = with_key_set(earlier, setting)
        elif earlier and earlier.in_file and setting.in_file:
            raise ValueError(f"it is the same setting as {earlier.label.rpartition(', ')[2]}: remove one")
        elif flag == KEY_FLAG and not setting.in_file:
            setting.check_has_value()
            keys = _values(setting)
            spread_keys([KEY_FLAG, *keys])  # which refuses a key that looks like a model
            setting = replace(setting, value=[*(_values(earlier) if earlier and not earlier.in_file else ()), *keys])
        self._given[flag] = setting

    def _named_models(self, words: list[str], by_flag: list[str]) -> list[str]:
        """Returns the models that the command line names."""
        names, models = self._given.get(NAMES), list(dict.fromkeys([*words, *by_flag]))
        if not models and MODEL not in self._given and names and not names.in_file and _values(names)[1:]:
            # In `--served-model-name NAME MODEL` the last word is the model, unless the variable names that.
            *kept, last = _values(names)
            if not os.getenv(variable_of(MODEL)) or "/" in last or Path(last[:200]).exists():
                models, self._given[NAMES] = [last], replace(names, value=kept)
        if pasted := [word for word in models if word.startswith(_LONG_DASHES)]:
            self._faults += [f"{word.partition('=')[0]}: it begins with a long dash: type hyphens" for word in pasted]
        elif models[1:] and (stray := [word for word in models if word.lower() in _TRUTH]):
            self._faults.append(f"{stray[0]!r} is not a MODEL, and a switch takes no value: write --NAME or --no-NAME")
        elif models[1:] and by_flag:
            self._faults.append(f"there are several MODELs ({', '.join(models)}), but {MODEL} takes one: leave it out")
        else:
            return models
        return []

    def _choose_models(self, named: list[str], listed: list[ModelEntry]) -> list[ModelEntry]:
        """Returns the file's entries, or if models are `named`, only those, each with its entry if it has one."""
        if listed and self._command == "kvstore":
            self._notes.setdefault(_FOR_OTHERS, []).append("models")
            listed = []
        if listed and not named and (variable := os.getenv(variable_of(MODEL))):
            self._notes.setdefault(_BEATEN, []).append("models")
            named = [variable]
        chosen: list[ModelEntry] = []
        for name in named:
            by_own_name = [each for each in listed if name in (each.names[1:] or each.names)]
            chosen += by_own_name or [each for each in listed if each.model == name] or [ModelEntry(name)]
        entries = chosen or listed
        if entries[1:] and self._command not in ("serve", "gateway"):
            names = ", ".join(each.names[:2][-1] for each in entries)
            self._faults.append(f"there are several MODELs ({names}), but a worker runs one: give its name as MODEL")
            return []
        return entries

    def _value_of(self, flag: str) -> str | None:
        """Returns the value that one of our flags will have, if it is set anywhere."""
        setting, variable = self._given.get(flag), os.getenv(variable_of(flag))
        if self._parent and not setting:
            return self._parent._value_of(flag)
        if variable and not self._parent and (not setting or setting.in_file):
            return _TRUTH.get(variable.lower()) if self._takes(flag) is Takes.NONE else variable
        return setting.value if setting and isinstance(setting.value, str) else None

    def _resolve(self, setting: Setting) -> None:
        """Keeps, converts, drops or refuses one setting."""
        flag = setting.flag
        if flag == MODEL or self._option(flag):
            if flag not in (KEY_FLAG, NAMES, _ADAPTERS):
                setting = replace(setting, value=vllm.own_value(flag, _one_value(setting)))
                if setting.value is None:
                    return self._note(_NO_EFFECT, setting)
            self._keep(setting)
        elif flag in vllm.CONVERTED:
            if flag == "--hf-token" and setting.value is None:  # on its own, it asks for the token of `hf auth login`
                setting = replace(setting, value="true")
            for name, value in vllm.CONVERTED[flag](_one_value(setting), self._value_of).items():
                self._keep(replace(setting, flag=name, value=value))
        elif flag in vllm.ONLY:
            values, reason = vllm.ONLY[flag]
            if (asked := _one_value(setting)).replace(" ", "").removesuffix(".0") not in values.split():
                raise ValueError(f"it can only be {' or '.join(values.split())}, not {asked!r}: {reason}")
        elif flag in vllm.NO_EFFECT or flag in vllm.ALWAYS_ON:
            setting.check_has_value()
            if setting.value == "false" and flag in vllm.NEVER_OFF:
                raise ValueError(f"that cannot be turned off: {vllm.NEVER_OFF[flag]}")
            if flag in vllm.NO_EFFECT or (setting.value == "false" and flag != "--trust-remote-code"):
                self._note(_NO_EFFECT, setting)
        elif not (why := vllm.refusal(flag)):
            raise ValueError(self._unknown(setting))
        elif str(setting.value).lower() != "false":  # a feature that we lack may be turned off
            raise ValueError(why)
        return None

    def _keep(self, setting: Setting) -> None:
        flag = setting.flag
        if self._parent and flag not in PER_MODEL_FLAGS:
            raise ValueError("it is for the whole server: move it out of `models`, to the file's top level")
        is_ours = flag in self._own or not flag.startswith("--") or (flag == MODEL and self._command != "kvstore")
        if not is_ours:
            readers = [name for name, options in self._services.items() if flag in options or flag == MODEL]
            if setting.in_file and self._command != "serve" and readers != ["serve"]:  # they may share one file
                return self._note(_FOR_OTHERS, setting)
            commands = ", ".join(f"`{name}`" for name in readers if name != self._command)
            raise ValueError(f"it is a setting of {commands}, not of `{self._command}`")
        variable = variable_of(flag) if flag.startswith("--") else flag
        if setting.in_file and os.getenv(variable) and not self._parent:
            return self._note(_BEATEN, setting)
        other = self._result.get(flag)
        if other and other.in_file == setting.in_file and other.value != setting.value:
            raise ValueError(f"it sets {flag}, and so does {other.label}: remove one")
        self._result[flag] = setting
        return None

    def _check(self, setting: Setting) -> None:
        """Parses a value as the command will, so that its fault is reported with the others."""
        setting.check_has_value()
        flag, values = setting.flag, _values(setting)
        if not values or (flag in (*NEVER_EMPTY, "--host", MODEL) and not all(map(str.strip, values))):
            raise ValueError("it is empty: give it a value, or leave it out")
        if flag == "--tool-call-parser":
            check_parser(values[0])
        elif flag == "--chat-template" and not re.search(r"\{[{%]", values[0]):
            with suppress(OSError):  # the gateway says more about a file that cannot be read
                if not Path(values[0]).exists():
                    raise ValueError(f"the file {values[0]} does not exist: leave it out to use the model's own")
        elif (option := self._own.get(flag)) and not option.is_flag and flag != KEY_FLAG:
            option.process_value(self._context, NAME_SEPARATOR.join(values))

    def _unknown(self, setting: Setting) -> str:
        ours = {flag for option in self._own.values() for flag in (*option.opts, *option.secondary_opts)} | {MODEL}
        typed = setting.flag.lstrip("-").lower()[:80]
        names = [flag.lstrip("-") for flag in sorted(ours | vllm.known_flags()) if flag.startswith("--")]
        begun = [name for name in names if name.startswith(typed)]  # which vLLM would take for that flag
        [nearest] = begun if len(begun) == 1 else get_close_matches(typed, names, n=1, cutoff=0)
        if setting.in_file:
            return f"there is no such setting (the nearest is {nearest})"
        return f"there is no such flag (the nearest is --{nearest})"

    def _arguments(self) -> list[str]:
        """Returns the flags, without the model."""
        arguments = []
        for flag, setting in self._result.items():
            values = _values(setting)
            if flag == MODEL:
                continue
            if not flag.startswith("--"):
                os.environ[flag] = values[0]
            elif self._own[flag].is_flag:
                arguments += [flag] if values == ["true"] else self._own[flag].secondary_opts[:1]
            else:
                arguments += [
                    f"{flag}={each}" for each in (values if flag == KEY_FLAG else [NAME_SEPARATOR.join(values)])
                ]
        return arguments


def _values(setting: Setting) -> list[str]:
    return [setting.value] if isinstance(setting.value, str) else setting.value or []


def _one_value(setting: Setting) -> str:
    """Returns a setting's value as its flag takes it. A config file may have given a list."""
    setting.check_has_value()
    if not isinstance(setting.value, list):
        return setting.value or ""
    if setting.flag in ("--allowed-origins", "--allowed-methods", "--allowed-headers"):
        return json.dumps(setting.value)
    if setting.flag in _BETWEEN_COMMAS:
        return ",".join(setting.value)
    raise ValueError(vllm.refusal("--models") if setting.flag == MODEL else "it takes one value, not a list")
