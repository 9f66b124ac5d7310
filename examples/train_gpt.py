"""Train a GPT on a text file and sample from it, alone or across the ranks of mpiexec."""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import shared_code  # noqa: F401
from cli import Parser, brief_errors, fail
from finetune_flags import from_zero
from finetune_results import History, write_metrics
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from ranks import Rank, make_strategy
from text_common import (
    configure,
    describe,
    fingerprint,
    load_tokenizer,
    output_folder,
    read_text,
    save_model,
    text_flags,
    tokenizer_settings,
)
from tqdm import tqdm

from singa import autograd, checkpoint, datasets, dist, opt, zoo
from singa.tensor import Tensor

Windows = tuple[NDArray[Any], NDArray[Any]]
"""Rows of tokens, and for each token the one that follows it."""


def gpt_flags() -> Parser:
    parser = text_flags(__doc__, out="gpt", lr=3e-3, batch_size=16)
    add = parser.add_argument
    add("text", type=Path, metavar="FILE", help="the text to learn; its end is for validation")
    parser.add_count("--steps", 1000, "training steps in all")
    parser.add_count("--eval-every", 100, "steps between evaluations")
    parser.add_count("--eval-windows", 512, "the most windows that an evaluation reads")
    parser.add_count("--length", 128, "tokens in a window")
    parser.add_count("--layers", 4, "of a new model")
    parser.add_count("--width", 128, "of a new model")
    parser.add_count("--heads", 4, "of a new model")
    parser.add_count("--vocabulary", 1024, "of a new model's tokenizer; at least the 256 bytes")
    add("--dropout", type=from_zero(1), default=0.0, help="of a new model")
    meaning = "fine-tune this folder or Hugging Face name, with an --lr near 0.0001"
    add("--model", metavar="SOURCE", help=f"{meaning}; None: a new model")
    add("--prompt", default="\n", help="the start of the sample (default: %(default)r)")
    parser.add_count("--sample-tokens", 200, "the length of the sample")
    add("--temperature", type=from_zero(), default=0.8, help="0: always the likeliest token")
    parser.add_count("--top-k", 50, "sample among this many tokens")
    parser.add_no_graph()
    return parser


def new_tokenizer(text: str, vocabulary: int) -> Any:
    """Byte-level BPE, as GPT-2 has it, so that any text can be encoded. All ranks get rank 0's."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if dist.rank() == 0:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(pieces(text), trainer)
    return Tokenizer.from_str(dist.broadcast_object(tokenizer.to_str()))


def pieces(text: str, size: int = 1 << 16) -> list[str]:
    """Cut at the ends of lines, since a tokenizer needs far more memory than its input."""
    found, start = [], 0
    while start < len(text):
        end = text.find("\n", start + size) + 1 or len(text)
        found.append(text[start:end])
        start = end
    return found


def windows(text: str, tokenizer: Any, length: int, part: str, least: int) -> Windows:
    """One starts at every token, so that each token is seen at every position."""
    ids = (tokenizer.encode(each, add_special_tokens=False).ids for each in pieces(text))
    tokens = np.concatenate([np.zeros(0, np.int32), *(np.array(each, np.int32) for each in ids)])
    if len(tokens) < length + least:
        fail(
            f"the {part} text has {len(tokens)} tokens, and needs {length + least}."
            " Give a longer text, or change --length, --batch-size or --val-share"
        )
    return sliding_window_view(tokens[:-1], length), sliding_window_view(tokens[1:], length)


def model_and_tokenizer(args: argparse.Namespace, text: str) -> tuple[Any, Any]:
    if args.model:
        network = zoo.from_pretrained(args.model, head="language_model")
        if network.config["model_type"] == "bert":
            fail(f"{args.model} sees the tokens that it would predict; name a GPT-2 or a Llama")
        return network, load_tokenizer(args.model)
    if args.width % args.heads:
        fail(f"--heads {args.heads} must divide --width {args.width}")
    tokenizer = new_tokenizer(text, args.vocabulary)
    config = {
        "model_type": "gpt2", "vocab_size": tokenizer.get_vocab_size(), "n_positions": args.length,
        "n_layer": args.layers, "n_embd": args.width, "n_head": args.heads,
        "bos_token_id": None, "eos_token_id": None,
    }  # fmt: skip
    config |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), args.dropout)
    return zoo.from_config(config, head="language_model"), tokenizer


def evaluate(network: Any, batches: datasets.DataLoader, rank: Rank) -> float:
    """The mean loss of a token, over all ranks."""
    losses = [(autograd.softmax_cross_entropy(network(x), y), len(x)) for x, y in batches]
    total, seen = rank.total(sum(n * loss.item() for loss, n in losses), sum(n for _, n in losses))
    return total / seen


@brief_errors()
def train(args: argparse.Namespace) -> None:
    adamw = opt.DistOpt(opt.AdamW(beta_2=0.95), strategy=make_strategy(args))
    rank, out = Rank(adamw, args), output_folder(args)
    text = read_text(args.text, args.encoding)
    cut = round(len(text) * (1 - args.val_share))
    network, tokenizer = model_and_tokenizer(args, text[:cut])
    if not (prompt := tokenizer.encode(args.prompt).ids):
        fail("--prompt needs at least one token")
    training = windows(text[:cut], tokenizer, args.length, "training", args.batch_size * rank.count)
    inputs, targets = windows(text[cut:], tokenizer, args.length, "validation", 1)
    spread = slice(None, None, max(args.length, math.ceil(len(inputs) / args.eval_windows)))
    loader = datasets.DataLoader(
        training, args.batch_size, rank.device, train=True, seed=args.seed, drop_last=True
    )
    held_out = datasets.DataLoader((inputs[spread], targets[spread]), args.batch_size, rank.device)
    sizes = [len(each) + args.length for each in (training[0], inputs)]
    rank.announce(f"{sizes[0]} training and {sizes[1]} validation tokens")
    rank.print(f"Parameters: {sum(each.size() for each in network.get_params().values())}")

    @rank.graphed
    def step(x: Tensor, y: Tensor) -> Tensor:
        with autograd.record():
            loss = autograd.softmax_cross_entropy(network(x), y)
        rank.backward_and_update(loss)
        return loss

    settings = tokenizer_settings(args.model)
    history: History = []
    losses: list[Tensor] = []  # Reading each at once would make the host wait for a GPU.
    run = fingerprint(network, bool(args.model), text, cut, args.length, tokenizer.get_vocab())
    configure(adamw.opt, args, args.steps)
    with checkpoint.Checkpointer(
        out / "checkpoint", network, adamw, seconds=600, keep=1,
        loader=loader, run=run, history=lambda: history, losses=losses.copy,
    ) as saver:  # fmt: skip
        if saver.resumed is not None:
            if saver.resumed.get("run") != run:
                fail(f"{out} has a run with another text or model; give another --out")
            history, losses[:] = saver.resumed["history"], saver.resumed["losses"]
            configure(adamw.opt, args, args.steps)
            rank.print(f"Resuming from {out} at step {adamw.opt.iter}")
        hidden, start = rank.index > 0 or not sys.stderr.isatty(), time.perf_counter()
        bar = tqdm(total=args.steps, initial=adamw.opt.iter, leave=False, disable=hidden)
        while adamw.opt.iter < args.steps:
            for x, y in loader:
                losses.append(step(x, y).detach().clone())
                bar.update()
                if (done := adamw.opt.iter) % args.eval_every == 0 or done == args.steps:
                    rank.reunite(network)
                    total, count = rank.total(sum(each.item() for each in losses), len(losses))
                    row = {"step": done, "train_loss": total / count}
                    row["val_loss"] = evaluate(network, held_out, rank)
                    row["lr"], row["seconds"] = adamw.opt.setting("lr"), time.perf_counter() - start
                    history.append(row)
                    losses.clear()
                    if rank.index == 0:
                        bar.clear()
                        rank.print(describe(row))
                        write_metrics(history, out)
                    start = time.perf_counter()
                saver.step()
                if done == args.steps:
                    break
        bar.close()
        saver.save()
    rank.report_traffic()

    if rank.index == 0:
        save_model(network, tokenizer, settings, out)
        sample = network.generate(
            prompt, args.sample_tokens, temperature=args.temperature, top_k=args.top_k,
            seed=args.seed,
        )  # fmt: skip
        text, encoding = tokenizer.decode(prompt + sample), sys.stdout.encoding
        print(text.encode(encoding, "replace").decode(encoding))  # The terminal may lack letters.


if __name__ == "__main__":
    try:
        train(gpt_flags().parse_args())
    except (ImportError, OSError) as error:
        fail(error)
