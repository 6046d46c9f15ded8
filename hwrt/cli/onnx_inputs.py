"""The inputs of an ONNX file: read from an `.npz` file, or made up for given shapes."""

import itertools
import re
import shlex
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.options import sizes_in
from hwrt.cli.running import several
from hwrt.values.dtypes import opaque
from hwrt.values.errors import describe, locate, printable
from hwrt.values.settings import suggest

if TYPE_CHECKING:
    from hwrt.onnx import Program
    from hwrt.onnx.ports import Input

MAX_BYTES = 2 << 30
_GUESSED_SIZES = (32, 224, 512, 3000, 16000)
_TOKEN_IDS = 100
"""Made-up ids stay below this, and so within any real vocabulary."""

InputFile = Annotated[
    Path | None, Option("--inputs", metavar="FILE", help="An .npz file with an ONNX file's inputs, by name.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=SIZES",
        help="Make up an ONNX file's inputs: an axis as batch=2, or an input as ids=2x64. May be repeated.",
    ),
]


async def load_with_inputs(
    rt: hwrt.Runtime,
    model: str,
    device: str | None,
    fallback: bool,
    file: Path | None,
    shapes: Sequence[str] | None,
) -> tuple["Program", dict[str, hwrt.Array]]:
    program = await hwrt.onnx.load(rt, model, device=several(device), fallback=fallback, progress=True)
    return program, await given_inputs(rt, program, file, shapes)


async def given_inputs(
    rt: hwrt.Runtime, program: "Program", file: Path | None, shapes: Sequence[str] | None
) -> dict[str, hwrt.Array]:
    require(not (file and shapes), "give --inputs or shapes, not both: the arrays have their own shapes")
    if file is None:
        return await rt.to_thread(_made_up, program.inputs, shapes or ())
    arrays = await rt.to_thread(_read, file, program.inputs)
    try:
        await rt.place(program, arrays)
    except hwrt.InvalidInputError as error:
        locate(error, str(file))
        raise
    return arrays


def guessed_inputs(ports: Sequence["Input"]) -> Iterator[dict[str, hwrt.Array]]:
    """Yield inputs that a model may well take, for a command that was given no sizes.

    A batch has one row. Integers and booleans are 1 at first, which suits ids, lengths and flags alike.
    """
    shapes = [port.shape for port in ports if port.shape is not None and port.dtype is not opaque]
    inner = {axis for shape in shapes for axis in shape[1:] if "batch" not in str(axis).lower()}

    def size_of(axis: int | str, usual: int) -> int:
        if isinstance(axis, int):
            return axis
        is_sum = (
            "+" in axis or "total" in axis.lower()
        )  # A decoder's mask covers the past and the new tokens.
        return 1 if axis not in inner else usual * (1 + is_sum)

    for usual, flag in itertools.product(_GUESSED_SIZES, (1, 0)) if len(shapes) == len(ports) else ():
        specs = {x.name: hwrt.Spec([size_of(axis, usual) for axis in x.shape or ()], x.dtype) for x in ports}
        if sum(spec.nbytes for spec in specs.values()) <= MAX_BYTES:
            yield {
                name: np.full(spec.shape, 1 if spec.dtype.is_float else flag, spec.dtype.storage)
                for name, spec in specs.items()
            }


def _read(file: Path, ports: Sequence["Input"]) -> dict[str, hwrt.Array]:
    names, name = [port.name for port in ports], None
    try:
        with zipfile.ZipFile(file.expanduser()) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            _require_names(file, list(members), ports)
            size = sum(each.file_size for each in members.values())
            require(size <= MAX_BYTES, f"{file} unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
            arrays = {}
            for name in names:
                with archive.open(members[name]) as member:
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                dtype = arrays[name].dtype
                is_text = dtype.kind == "U" and ports[names.index(name)].dtype is opaque
                require(
                    is_text or dtype.kind in "biuf",
                    f"the array {name!r} of {file} holds {dtype}, and not numbers",
                )
            return arrays
    except hwrt.HwrtError:
        raise
    except Exception as error:  # Damage surfaces as errors of zipfile, zlib, NumPy and the tokenizer.
        if name is not None:
            cause = "it holds Python objects" if "allow_pickle" in str(error) else describe(error)
            raise hwrt.InvalidInputError(f"cannot read the array {name!r} of {file}: {cause}") from None
        if isinstance(error, OSError) and error.filename:
            raise hwrt.InvalidInputError(f"cannot read {file}: {error.strerror}") from None
        raise hwrt.InvalidInputError(
            f"{file} is damaged, or is no .npz file. Write one with {_how_to_save(ports)}"
        ) from None


def _require_names(file: Path, found: Sequence[str], ports: Sequence["Input"]) -> None:
    wanted = dict.fromkeys(port.name for port in ports)
    missing, unknown = sorted(wanted.keys() - found), sorted(found - wanted.keys())
    faults = [f"lacks {missing!r:.500}"] * bool(missing) + [f"has the unknown {unknown!r:.500}"] * bool(
        unknown
    )
    require(
        not faults,
        f"{file} {', and '.join(faults)}. The model takes {_listed(ports)}. "
        f"Write it with {_how_to_save(ports)}",
    )


def _how_to_save(ports: Sequence["Input"]) -> str:
    keywords = (
        f"{port.name}=..." if port.name.isidentifier() else f"**{{{port.name!r}: ...}}" for port in ports
    )
    return f"numpy.savez(FILE, {', '.join(keywords)})"


def _listed(ports: Sequence["Input"]) -> str:
    return "; ".join(map(str, ports)) or "no input"


def _made_up(ports: Sequence["Input"], given: Sequence[str]) -> dict[str, hwrt.Array]:
    for port in ports:
        require(
            port.dtype is not opaque,
            f"no values can be made up for {port}. Strings can come from --inputs FILE.npz",
        )
    shapes = _shapes(ports, _assignments(ports, given))
    size = sum(hwrt.Spec(shapes[port.name], port.dtype).nbytes for port in ports)
    require(size <= MAX_BYTES, f"inputs of these shapes take {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return {port.name: _values(port, shapes[port.name]) for port in ports}


def _assignments(ports: Sequence["Input"], given: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Assign the given shapes to inputs. Shapes without a name go to the inputs in their order."""
    inputs = [port.name for port in ports]
    known = {*inputs, *(axis for port in ports for axis in port.shape or () if isinstance(axis, str))}
    unnamed, assigned = iter(inputs), dict[str, tuple[int, ...]]()
    for option in given:
        is_one = option.rpartition("=")[0] in known
        for part in [option] if is_one else re.split(r"[,\s]\s*(?=[^\d,\s=][^,\s=]*\s*=)", option.strip()):
            label, has_name, text = part.rpartition("=")
            name = (label if label in known else label.strip()) if has_name else next(unnamed, None)
            if name is None:
                raise hwrt.InvalidInputError(f"there are more shapes than inputs: {_listed(ports)}")
            if name not in known:
                advice = printable(suggest(name, known))
                raise hwrt.InvalidInputError(f"{name!r} is no input or dynamic axis of the model. {advice}")
            sizes = sizes_in(text)
            require(sizes is not None, f"{part!r} is not a size such as batch=2, or a shape such as ids=2x64")
            require(all(sizes or ()), f"{part!r} leaves an input empty")
            require(assigned.setdefault(name, sizes or ()) == sizes, f"{name!r} is given twice")
    return assigned


def _shapes(ports: Sequence["Input"], assigned: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Work out every input's shape. An input's shape also settles the other inputs that share its axes."""
    shapes = {port.name: assigned[port.name] for port in ports if port.name in assigned}
    axes = {}
    for name in assigned.keys() - shapes.keys():
        require(len(assigned[name]) == 1, f"{name!r} is an axis, so it takes one number")
        axes[name] = assigned[name][0]
    for port in ports:
        if port.name in shapes and port.shape is not None:
            shape = shapes[port.name]
            fault = f"{port} cannot have the shape {'x'.join(map(str, shape)) or '()'}"
            require(len(shape) == len(port.shape), fault)
            for axis, size in zip(port.shape, shape, strict=True):
                if isinstance(axis, str):
                    require(axes.setdefault(axis, size) == size, f"{fault}, as {axis!r} is {axes[axis]}")
                else:
                    require(axis == size, fault)
    lacking = dict[str, str]()
    for port in (port for port in ports if port.name not in shapes):
        if port.shape is None:
            lacking[port.name] = "1x128"
            continue
        for at, axis in enumerate(port.shape):
            if isinstance(axis, str) and axis not in axes:
                lacking.setdefault(axis, "128" if at else "1")
        shapes[port.name] = tuple(axes.get(axis, 0) if isinstance(axis, str) else axis for axis in port.shape)
    flags = " ".join(f"--shape {shlex.quote(f'{printable(name)}={size}')}" for name, size in lacking.items())
    require(
        not lacking, f"the model takes {_listed(ports)}. Give --inputs FILE.npz, or sizes such as: {flags}"
    )
    return shapes


def _values(port: "Input", shape: tuple[int, ...]) -> hwrt.Array:
    """Make up an input's values, the same on every run. Only its name says what the input means."""
    name, dtype = port.name.lower(), port.dtype.storage
    chance = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    if "mask" in name:
        return np.ones(shape, dtype)
    if dtype.kind == "b":
        return chance.integers(2, size=shape, dtype=np.bool_)
    if dtype.kind not in "iu":
        return chance.standard_normal(shape, np.float32).astype(dtype, copy=False)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    if "type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    if dtype.itemsize == 1:
        return chance.integers(256, size=shape, dtype=np.uint8).view(dtype)
    return chance.integers(_TOKEN_IDS, size=shape, dtype=dtype)
