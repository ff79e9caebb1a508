"""`qgen eval`."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import webencodings

from qgen.cli.output import AsJson, print_json, print_table, progress, show_bytes
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir.dtypes import float_dtype
from qgen.kvcache.policy import PRESETS, policy_for

if TYPE_CHECKING:
    from qgen.integrations.transformers.quality import Quality

_LEAST_TOKENS = 32


def evaluate(
    model: Annotated[str, typer.Argument(help="A causal language model: its name on Hugging Face, or a folder.")],
    kv: Annotated[
        list[str] | None,
        typer.Option(help="A preset or a format; may repeat. By default every preset.", metavar="POLICY"),
    ] = None,
    more_kv: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    text: Annotated[Path | None, typer.Option(help="By default, Python's language reference.", metavar="FILE")] = None,
    tokens: Annotated[int, typer.Option(min=_LEAST_TOKENS, help="The most of the text to use.")] = 1024,
    chunk: Annotated[int, typer.Option(min=1, help="Tokens fed at a time.")] = 8,
    dtype: Annotated[str, typer.Option(help="The model's. Rounding in 16 bits adds to KL.")] = "float32",
    plot: Annotated[Path | None, typer.Option(help="Draw KL against size, as .png or .svg.", metavar="FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure what each policy costs a model: KL from the unquantized one, top-1 agreement, bytes and speed."""
    if more_kv and not kv:
        raise ArgumentError(f"{more_kv[0]!r} is one argument too many; name policies after --kv")
    policies, dtype = [*(kv or PRESETS), *(more_kv or ())], float_dtype("--dtype", dtype)
    for policy in policies:
        policy_for(policy, 64, 64)
    if plot and (plot.suffix not in (".png", ".svg") or not plot.parent.is_dir()):
        raise ArgumentError(f"--plot is {plot}; it must be a .png or .svg file in a folder that exists")
    content = read_text(text) if text else default_text()
    for package in ("torch", "transformers", *(["matplotlib"] if plot else [])):
        if importlib.util.find_spec(package) is None:
            raise BackendUnavailableError(f'eval needs {package}; run: pip install ".[transformers]" in qgen\'s folder')
    from qgen.integrations.transformers import quality

    network, tokenizer = _load(model, dtype)
    most = min(tokens, getattr(network.config, "max_position_embeddings", None) or tokens)
    ids = tokenizer(content, return_tensors="pt", verbose=False).input_ids[0]
    ids = ids[: min(most, len(ids))].to(network.device)
    if len(ids) < max(_LEAST_TOKENS, 2 * chunk):
        raise ArgumentError(f"the text is too short: {len(ids)} tokens, of at least {max(_LEAST_TOKENS, 2 * chunk)}")
    with progress() as bar:
        task = bar.add_task("Reading the text", total=len(ids) * len(policies))
        true = quality.true_logits(network, ids)
        results = [quality.measure(network, ids, true, p, chunk, lambda n: bar.advance(task, n)) for p in policies]

    if as_json:
        sizes = {"model": model, "dtype": dtype, "tokens": len(ids), "chunk": chunk}
        print_json({**sizes, "results": [asdict(result) for result in results]})
    else:
        print(f"{model} in {dtype} on {network.device}: {len(ids):,} tokens, {chunk} at a time\n")
        cells = [
            (r.policy, f"{r.kl:.2g}", f"{r.top1_agreement:.1%}", show_bytes(r.cache_bytes), f"{r.tokens_per_s:.0f}")
            for r in results
        ]
        print_table(("policy", "KL", "top-1 agreement", "cache", "tokens/s"), cells)
    if plot:
        _draw(results, model, plot)


def default_text() -> str:
    from pydoc_data.topics import topics

    first = ("objects", "exceptions")
    return "\n".join(topics[name] for name in (*first, *sorted(topics.keys() - set(first))))


def read_text(file: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, and with any line ends."""
    advice = "save it as UTF-8, or as UTF-16 with a byte order mark"
    try:
        content: str = webencodings.decode(file.read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{file} is not {error.encoding} text ({error.reason}); {advice}") from None
    if "\0" in content:
        raise ArgumentError(f"{file} holds a NUL, as binary files, UTF-32 and unmarked UTF-16 do; {advice}")
    if not content.strip():
        raise ArgumentError(f"{file} is empty")
    return content.replace("\r\n", "\n").replace("\r", "\n")


def _load(name: str, dtype: str) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    except Exception as error:  # Each of the libraries that read a model's files has errors of its own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ArgumentError(f"cannot load the model {name!r}: {cause}") from None
    has_gpu = torch.cuda.is_available() and importlib.util.find_spec("cupy")
    return network.to("cuda" if has_gpu else "cpu").eval(), tokenizer


def _draw(results: list["Quality"], model: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        point = result.cache_bytes / 1e6, max(result.kl, 1e-9)
        axes.scatter(*point)
        axes.annotate(result.policy, point, xytext=(5, 5), textcoords="offset points")
    axes.set_title(model, parse_math=False)
    axes.set(xlabel="cache, MB", ylabel="KL from the unquantized model, nats", yscale="log")
    axes.margins(0.15)
    figure.savefig(file, dpi=150)
