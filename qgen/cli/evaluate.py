"""`qgen eval`."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import webencodings

from qgen.cli.output import AsJson, print_json, print_table, progress, show_bytes
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.formats.catalogue import get, names
from qgen.ir.dtypes import float_dtype
from qgen.kvcache.policy import PRESETS, KVPolicy, ModelPolicy, checked, naming, read_json

if TYPE_CHECKING:
    from qgen.integrations.transformers.quality import Quality

_LEAST_TOKENS = 32


def evaluate(
    model: Annotated[str, typer.Argument(help="A causal language model: its name on Hugging Face, or a folder.")],
    kv: Annotated[
        list[str] | None,
        typer.Option(
            help="A preset, a format, K/V or a JSON file; may repeat. By default every preset.", metavar="POLICY"
        ),
    ] = None,
    more_kv: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    text: Annotated[Path | None, typer.Option(help="By default, Python's language reference.", metavar="FILE")] = None,
    tokens: Annotated[int, typer.Option(min=_LEAST_TOKENS, help="The most of the text to use.")] = 1024,
    chunk: Annotated[int, typer.Option(min=1, help="Tokens fed at a time.")] = 8,
    dtype: Annotated[str, typer.Option(help="The model's. Rounding in 16 bits adds to KL.")] = "float32",
    recall: Annotated[bool, typer.Option(help="Plant a fact and ask for it, in a second pass.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw KL against bits, as .png or .svg.", metavar="FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure what each policy costs a model: KL from the unquantized one, top-1 agreement, recall, size and speed."""
    if more_kv and not kv:
        raise ArgumentError(f"{more_kv[0]!r} is one argument too many; name policies after --kv")
    labels, dtype = [*(kv or PRESETS), *(more_kv or ())], float_dtype("--dtype", dtype)
    policies = {label: read_policy(label) for label in labels}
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
        task = bar.add_task("Reading the text", total=1)
        results = quality.evaluate(
            network, ids, policies, tokenizer=tokenizer if recall else None, chunk=chunk,
            progress=lambda share: bar.update(task, completed=share),
        )  # fmt: skip

    if as_json:
        sizes = {"model": model, "dtype": dtype, "tokens": len(ids), "chunk": chunk}
        print_json({**sizes, "results": [asdict(result) for result in results]})
    else:
        print(f"{model} in {dtype} on {network.device}: {len(ids):,} tokens, {chunk} at a time\n")
        _print_results(results)
    if plot:
        _draw(results, model, plot)


def read_policy(word: str) -> ModelPolicy:
    """A name wins over a file that is called the same."""
    if word in PRESETS or word in names():
        return word
    if word.lower().endswith(".json") or (Path(word).exists() and not Path(word).is_dir()):
        with naming(word):
            return read_json(Path(word).read_bytes())
    k, slash, v = word.partition("/")
    if not slash:
        return checked(word)
    with naming(f"{word} is no file, so it is read as K/V"):
        get(k), get(v)
        return KVPolicy(k, v)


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


def _print_results(results: list["Quality"]) -> None:
    def recall(recalled: bool | None, logprob: float | None) -> str:
        return f"{'yes' if recalled else 'no'}, {logprob:.2f}"

    first = results[0]
    columns: dict[str, list[str]] = {
        "policy": [r.policy for r in results],
        "KL": [f"{r.kl:.2g}" for r in results],
        "KL,\n2nd half": [f"{r.kl_second_half:.2g}" for r in results],
        "top-1": [f"{r.top1_agreement:.1%}" for r in results],
        "top-1,\n2nd half": [f"{r.top1_agreement_second_half:.1%}" for r in results],
        "bits,\nquantized": [f"{r.bits_per_quantized_value:.2f}" for r in results],
        "bits,\nin all": [f"{r.bits_per_value:.2f}" for r in results],
        "cache": [show_bytes(r.cache_bytes) for r in results],
        "tokens/s": [f"{r.tokens_per_s:.0f}" for r in results],
    }
    if first.recalled is not None:
        columns["recalled,\nlog p"] = [recall(r.recalled, r.answer_logprob) for r in results]
    print_table(list(columns), zip(*columns.values(), strict=True))
    if first.recalled is not None:
        unquantized = recall(first.unquantized_recalled, first.unquantized_answer_logprob)
        print(f"\nRecalled by the unquantized model: {unquantized}")


def _draw(results: list["Quality"], model: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        point = result.bits_per_value, max(result.kl_second_half, 1e-9)
        axes.scatter(*point)
        axes.annotate(result.policy, point, xytext=(5, 5), textcoords="offset points", parse_math=False)
    axes.set_title(model, parse_math=False)
    axes.set(xlabel="bits a value, with everything counted", ylabel="KL over the second half, nats", yscale="log")
    axes.margins(0.15)
    figure.savefig(file, dpi=150)
