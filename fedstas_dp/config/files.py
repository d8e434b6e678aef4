"""Configurations from TOML files and KEY=VALUE pairs, with short errors that name the key."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedstas_dp.config.data import is_names_file
from fedstas_dp.config.features import anchored_encoder, is_encoder
from fedstas_dp.config.presets import PRESETS
from fedstas_dp.config.schema import Config, merged
from fedstas_dp.errors import ConfigError

Source = Config | Mapping[str, Any] | str | os.PathLike[str] | None
"""A configuration, its settings, or the path of a TOML file. None means the defaults."""

_MAX_BYTES = 1 << 24
_EXPECTED = {
    "model": "linear, mlp, cnn or 'package.module:factory'",
    "features": "none, dct, edges, scattering, textures, 'hf:NAME' or 'hf:FOLDER'",
    "device": "cpu, cuda or cuda:N",
    "selection.rule": "fedstas, uniform, stratified, size, rotation, published or 'module:name'",
    "server.optimizer": "momentum, adam or 'package.module:function'",
}


def _keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field.annotation


KEYS = dict(_keys())
PATH_KEYS = [key for key, kind in KEYS.items() if Path in get_args(kind)]


def load_config(source: Source = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Validate `source` with `overrides` laid over it. Their keys may be dotted.

    A relative path in a file counts from that file's folder, and any other from the current one.
    """
    if isinstance(source, Config):
        settings = _anchored(source.model_dump(exclude_unset=True), Path.cwd())
        if (overrides or {}).get("preset", source.preset) != source.preset:
            settings = _without(settings, PRESETS[source.preset])
    elif source is None or isinstance(source, Mapping):
        settings = _anchored(_nested(source or {}), Path.cwd())
    else:
        settings = _anchored(read_toml(file := Path(source).expanduser()), file.parent)
    try:
        return Config.model_validate(merged(settings, _anchored(_nested(overrides or {}), Path())))
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()[:5]))) from None


def parse_setting(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is read as TOML, or else taken as text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ConfigError(f"--set takes KEY=VALUE, not {text!r}")
    number = re.sub(r"^([-+]?)\.(?=\d)", r"\g<1>0.", value)  # TOML wants the 0 of 0.5.
    try:
        parsed = tomllib.loads(f"value = {number}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    return key, value if key in PATH_KEYS and not isinstance(parsed, str) else parsed


def flattened(config: Config) -> dict[str, Any]:
    """Every setting under its dotted key, as JSON values."""
    settings = config.model_dump(mode="json")
    return {
        key: settings[section][name] if name else settings[section]
        for key in KEYS
        for section, _, name in [key.partition(".")]
    }


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ConfigError(
                f"{path} is over {_MAX_BYTES >> 20} MiB, too large for a configuration"
            )
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text, which TOML requires") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in settings.items():
        first, *rest = key.split(".")
        for part in reversed(rest):
            value = {part: value}
        result = merged(result, {first: value})
    return result


def _without(settings: dict[str, Any], preset: dict[str, Any]) -> dict[str, Any]:
    """`settings` less the values that `preset` put there."""
    return {
        key: _without(value, preset.get(key, {})) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in preset or value != preset[key]
    }


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    if is_encoder(settings.get("features")):
        settings = settings | {"features": anchored_encoder(settings["features"], folder)}
    data = settings.get("data")
    names_file = isinstance(data, Mapping) and is_names_file(data.get("client_names"))
    for key in PATH_KEYS + ["data.client_names"] * names_file:
        section, name = key.split(".")
        values = settings.get(section)
        if isinstance(values, Mapping) and isinstance(values.get(name), str | os.PathLike):
            path = os.path.abspath(folder / os.path.expanduser(values[name]))  # noqa: PTH100, PTH111
            settings = merged(settings, {section: {name: path}})
    return settings


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        last = key.rpartition(".")[2].lower()
        sections = {known.partition(".")[0] for known in KEYS}
        close = [known for known in KEYS if known.rpartition(".")[2] == last]
        close = close or difflib.get_close_matches(key.lower(), [*KEYS, *sections], 1)
        return f"{key}: unknown key" + (f". Did you mean {close[0]}?" if close else "")
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ")
        return message if key in message else f"{key}: {message}"
    if error["type"] == "string_pattern_mismatch" and key in _EXPECTED:
        return f"{key}: should be {_EXPECTED[key]}, not {error['input']!r:.80}"
    if error["type"] == "path_type":
        return f"{key}: should be a path. In Python, pass a data frame as run(table=...)"
    if error["type"] == "model_type":
        return f"{key}: is a section, so set its keys, as in {key}.KEY = VALUE"
    return f"{key}: {error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}"
