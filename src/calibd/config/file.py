"""Loading of the configuration file, with errors that name the key and the correction."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from calibd.config.settings import Config
from calibd.config.validation import validate_config
from calibd.errors import InputError

# A thousand instruments with every key set take a tenth of this.
MAX_CONFIG_BYTES = 4 * 2**20
_WINDOWS_PATH_HINT = "put a Windows path in 'single quotes'"


def load_config(path: Path) -> Config:
    """Load and validate a TOML configuration file. Paths in it are relative to its directory.

    Raises
    ------
    InputError
        For a syntax error, an unknown key or an invalid value.
    OSError
        If the file cannot be read.
    """

    def decode_path(_: type, value: object) -> Path:
        if not isinstance(value, str) or not value or not value.isprintable():
            raise TypeError(f"expected a path, not {value!r}; {_WINDOWS_PATH_HINT}")
        return path.absolute().parent / value

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes; is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
        document = {"state_dir": "state"} | tomllib.loads(text)
        _check_keys(document, inspect.type_info(Config), "")
        config = msgspec.convert(document, Config, dec_hook=decode_path, strict=False)
        validate_config(config)
    except UnicodeDecodeError:
        raise InputError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_format_syntax_hint(error)}") from None
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: {str(error).replace('`$.', '`')}") from None
    return config


def _format_syntax_hint(error: tomllib.TOMLDecodeError) -> str:
    """Suggest a correction, or name the line's first unusual character, which may be invisible.

    The line itself is not shown, since it could hold a password. tomllib has no error codes, so
    its message is the only indication of the cause.
    """
    if "Unescaped" in error.msg or "hex value" in error.msg:
        return f"; {_WINDOWS_PATH_HINT}"
    if character := re.search("[^ -~\t]|`", error.doc.split("\n")[error.lineno - 1]):
        return f"; the line has a {unicodedata.name(character[0], 'control character').lower()}"
    return "; is text missing its quotes?" if "Invalid value" in error.msg else ""


def _check_keys(value: Any, schema: inspect.Type, key_path: str) -> None:
    """Raise InputError for the first unknown key or choice, suggesting the closest known one."""
    match schema, value:
        case inspect.UnionType(members), _:
            for member in members:
                _check_keys(value, member, key_path)
        case inspect.VarTupleType(inspect.StructType()), dict():
            raise InputError(f"write [[{key_path}]] with double brackets, once for each")
        case inspect.VarTupleType(item_schema), list():
            for position, item in enumerate(value, 1):
                _check_keys(item, item_schema, f"{key_path}[{position}]")
        case inspect.DictType(inspect.LiteralType(choices), _), dict():
            for key in value.keys() - set(choices):
                raise InputError(f"unknown key `{key_path}.{key}`; {_suggest_choice(key, choices)}")
        case inspect.EnumType(enum), _:
            choices = tuple(member.value for member in enum)
            _check_keys(value, inspect.LiteralType(choices), key_path)
        case inspect.LiteralType(choices), str() if value not in choices:
            raise InputError(f"`{key_path}` cannot be {value!r}; {_suggest_choice(value, choices)}")
        case inspect.StructType(_, fields), dict():
            schemas = {field.encode_name: field.type for field in fields}
            for key, item in value.items():
                item_path = f"{key_path}.{key}".lstrip(".")
                if key in schemas:
                    _check_keys(item, schemas[key], item_path)
                elif key == "state_dir":
                    raise InputError(
                        f"`state_dir` is inside `{key_path}`; move it above the first table"
                    )
                else:
                    raise InputError(f"unknown key `{item_path}`; {_suggest_choice(key, schemas)}")


def _suggest_choice(text: str, choices: Iterable[object]) -> str:
    names = list(map(str, choices))
    matches = difflib.get_close_matches(text.lower(), names, n=1)
    return f"did you mean `{matches[0]}`?" if matches else f"use one of {', '.join(names)}"
