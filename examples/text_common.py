"""What train_gpt.py and classify_text.py share: flags, tokenizers and saving."""

import argparse
import hashlib
import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import shared_code  # noqa: F401
from cli import Parser, fail, flags
from finetune_flags import from_zero

from singa import opt, zoo
from singa.errors import DataError
from singa.zoo.sources import Files, read_json

for package in "matplotlib", "safetensors", "tokenizers":  # Fail now, and not after the training.
    if find_spec(package) is None:
        fail(f"{package} is not installed; in singa's folder, run: pip install '.[finetune]'")


def text_flags(description: str | None, out: str, lr: float, batch_size: int) -> Parser:
    parser = flags(description, lr, batch_size)
    add = parser.add_argument
    meaning = "gets the checkpoint, metrics, plot and model; a run resumes from what is there"
    add("--out", type=Path, default=Path(out), metavar="DIR", help=meaning)
    add("--encoding", type=_encoding, default="utf-8-sig", help="of the input, such as cp1252")
    add("--val-share", type=from_zero(1), default=0.1, help="what is set aside for validation")
    add("--weight-decay", type=from_zero(), default=0.01, help="of AdamW")
    add("--warm-up", type=from_zero(1), default=0.1, help="the share of steps with a rising rate")
    add("--clip-norm", type=from_zero(), default=1.0, help="of the mean gradient; 0: no clipping")
    parser.add_exchange()
    return parser


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not an encoding of text") from None
    return name


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.expanduser().read_text(encoding)
    except UnicodeError as error:
        fail(f"cannot read {path}: {error}. Save it as UTF-8, or give its --encoding")
    if "\0" in text:
        fail(f"{path} has NUL characters. If it is text, give its --encoding, such as utf-16-le")
    return text


def configure(adamw: Any, args: argparse.Namespace, steps: int) -> None:
    """Call it after resuming, so that the flags win over the checkpoint."""
    rise = int(args.warm_up * steps)
    adamw.lr = opt.WarmUp(opt.CosineDecay(args.lr, steps - rise, args.lr / 10), rise)
    adamw.weight_decay = args.weight_decay
    adamw.set_clip_norm(args.clip_norm or None)


def load_tokenizer(source: str) -> Any:
    """That of a folder or of a Hugging Face name, set neither to pad nor to truncate."""
    from tokenizers import Tokenizer

    folder, (name, _, revision) = Path(source).expanduser(), source.partition("@")
    try:
        if folder.is_dir():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            tokenizer = Tokenizer.from_pretrained(name, revision or "main")
    except Exception as error:  # It raises no narrower kind.
        fail(f"cannot load the tokenizer.json of {source}: {' '.join(str(error).split())}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenizer_settings(source: str | None) -> dict[str, Any]:
    """A pretrained model's special tokens and chat template, which `transformers` needs."""
    settings: dict[str, Any] = {}
    if source:
        with suppress(DataError):  # Both files are optional.
            settings = read_json(Files(source).path("tokenizer_config.json"))
        with suppress(DataError, FileNotFoundError):
            template = Path(Files(source).path("chat_template.jinja"))
            settings["chat_template"] = template.read_text("utf-8")
    return {k: v for k, v in settings.items() if k.endswith("_token") or k == "chat_template"}


def output_folder(args: argparse.Namespace) -> Path:
    out: Path = args.out.expanduser()
    if args.model and Path(args.model).expanduser().resolve() == out.resolve():
        fail(f"the result would overwrite --model {args.model}; give another --out")
    return out


def fingerprint(network: Any, is_pretrained: bool, *data: object) -> str:
    """Of the model and the data, by which a run knows its own checkpoint."""
    digest = hashlib.sha256(json.dumps([dict(network.config), *data], sort_keys=True).encode())
    for block in network.blocks if is_pretrained else ():  # Many models share one config.
        for weights in zoo.get_weights(block).values():
            digest.update(weights.tobytes())
    return digest.hexdigest()


def save_model(network: Any, tokenizer: Any, settings: dict[str, Any], folder: Path) -> None:
    network.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    # Or `transformers` would take the model's usual tokenizer class, and override parts of this.
    settings = settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if tokenizer.padding:
        settings["pad_token"] = tokenizer.padding["pad_token"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "ascii")
    print(f"Wrote the model and its tokenizer to {folder}", flush=True)


def describe(row: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {value if isinstance(value, int) else format(value, '.4g')}"
        for name, value in row.items()
    )
