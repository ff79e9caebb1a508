"""`qgen formats`."""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from qgen import formats as catalogue
from qgen import reference
from qgen.cli.output import AsJson, print_json, print_table, progress
from qgen.errors import ArgumentError
from qgen.ir.dtypes import FLOATS, NUMPY, float_dtype
from qgen.ir.layout import misfit

_SAMPLE_SHAPE = (512, 128)
_CHUNK_VALUES = 1 << 20
_HEADINGS = {"bits_per_value": "bits", "mse": "MSE", "mae": "MAE", "psnr": "PSNR dB", "relative_error": "rel. error"}


def formats(
    file: Annotated[Path | None, typer.Argument(help="A .npy file of floats, with channels on the last axis.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Quantize from this type: the file's, or float16.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the formats, with their size and their error on unit-normal data or on your own."""
    dtype = None if dtype is None else float_dtype("--dtype", dtype)
    data = _read(file, dtype) if file else np.random.default_rng(0).standard_normal(_SAMPLE_SHAPE).astype(np.float16)
    dtype = dtype or float_dtype("the file's dtype", data.dtype.name.replace("float64", "float32"))
    with progress() as bar:
        rows = [_measure(name, data, dtype) for name in bar.track(catalogue.names(), description="Quantizing")]
    if as_json:
        print_json({"shape": data.shape, "dtype": dtype, "formats": rows})
        return
    print(f"{file or 'Unit-normal data'}: {dtype} {list(data.shape)}\n")
    cells = [[row["name"], *(f"{row[key]:.4g}" for key in _HEADINGS)] for row in rows if "mse" in row]
    print_table(("format", *_HEADINGS.values()), cells)
    if skipped := [row["name"] for row in rows if "mse" not in row]:
        print(f"\nThese cannot store rows of {data.shape[-1]}: {', '.join(skipped)}")


def _read(file: Path, dtype: str | None) -> np.ndarray[Any, Any]:
    try:
        data: np.ndarray[Any, Any] = np.lib.format.open_memmap(file, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy passes on whatever Python's parser makes of a damaged header.
        raise ArgumentError(f"{file} is not a .npy array of numbers ({error}); save one with numpy.save") from None
    if data.dtype == "V2":  # The format has no name for bfloat16.
        if dtype != "bfloat16":
            raise ArgumentError(f"{file} holds 2-byte values of no named type; for bfloat16, give --dtype bfloat16")
        data = data.view(NUMPY[dtype])
    if data.dtype.name not in (*FLOATS, "float64") or data.ndim == 0 or data.size == 0:
        raise ArgumentError(f"{file} holds {data.dtype} of shape {data.shape}; it must hold at least one row of floats")
    return np.atleast_2d(data)


def _measure(name: str, data: np.ndarray[Any, Any], dtype: str) -> dict[str, Any]:
    if reason := misfit(catalogue.get(name), data.shape[-1]):
        return {"name": name, "skipped": f"the last axis {reason}"}
    heads, tokens = data.reshape(-1, *data.shape[-2:]), max(_CHUNK_VALUES // data.shape[-1] // 256, 1) * 256
    step = max(tokens // data.shape[-2], 1)
    sums, peak, nbytes = np.zeros(3), 0.0, 0
    for head in range(0, len(heads), step):
        for token in range(0, data.shape[-2], tokens):
            with np.errstate(over="ignore"):
                chunk = np.asarray(heads[head : head + step, token : token + tokens], NUMPY[dtype])
            values = chunk.astype(np.float64)
            if not np.isfinite(values).all():
                raise ArgumentError(f"the data has values that are not finite in {dtype}")
            packed = reference.quantize(chunk, name)
            errors = np.abs(reference.dequantize(packed, "float64") - values)
            sums += np.square(errors).sum(), errors.sum(), np.square(values).sum()
            peak, nbytes = max(peak, np.abs(values).max()), nbytes + packed.nbytes
    mse, mae, power = (sums / data.size).tolist()
    return {
        "name": name,
        "bits_per_value": 8 * nbytes / data.size,
        "mse": mse,
        "mae": mae,
        "psnr": 10 * math.log10(peak**2 / mse) if mse and peak else math.inf,
        "relative_error": math.sqrt(mse / power) if power else 0.0,
    }
