"""Fine-tune a pretrained encoder on a CSV file of texts and labels, alone or under mpiexec."""

import argparse
import math
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import shared_code  # noqa: F401
from cli import Parser, brief_errors, fail
from finetune_results import History, write_metrics
from labelled_csv import Example, read_examples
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
from training import Score

from singa import autograd, checkpoint, datasets, opt, zoo


def classify_flags() -> Parser:
    parser = text_flags(__doc__, out="classifier", lr=1e-4, batch_size=16)
    add = parser.add_argument
    add("table", type=Path, metavar="CSV", help="has a header, and a text and a label in each row")
    add("--val", type=Path, metavar="CSV", help="to validate on; None: --val-share of each class")
    add("--text-column", default="text", metavar="NAME", help="in any case")
    add("--label-column", default="label", metavar="NAME", help="in any case")
    meaning = "a folder or a Hugging Face name"
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", metavar="SOURCE", help=meaning)
    parser.add_count("--length", 128, "a longer text is cut to this many tokens")
    parser.add_count("--epochs", 3, "passes over the data")
    return parser


def read_data(args: argparse.Namespace) -> tuple[list[str], list[Example], list[Example]]:
    """The classes, the examples to train on, and those to validate on."""

    def read(path: Path) -> list[Example]:
        content = read_text(path, args.encoding)
        return read_examples(content, str(path), args.text_column, args.label_column)

    examples, classes = read(args.table), defaultdict(list)
    for each in examples:
        classes[each.label].append(each)
    if len(classes) < 2:
        fail(f"{args.table} has only the label {examples[0].label!r}")
    for label, members in classes.items():
        if len(members) == 1:  # A misspelling, a row of totals, or the wrong column.
            fail(
                f"{args.table}, line {members[0].line}: no other row has the label {label!r:.60}."
                " Correct or remove it, or check --label-column"
            )
    if args.val:
        for each in (val := read(args.val)):
            if each.label not in classes:
                fail(f"{args.val}, line {each.line}: {args.table} has no label {each.label!r:.60}")
        return sorted(classes), examples, val
    random, val = np.random.default_rng(args.seed), []
    for _, members in sorted(classes.items()):
        count = min(max(1, round(args.val_share * len(members))), len(members) - 1)
        val += [members[index] for index in random.permutation(len(members))[:count]]
    aside = set(val)
    return sorted(classes), [each for each in examples if each not in aside], val


@brief_errors()
def train(args: argparse.Namespace) -> None:
    adamw = opt.DistOpt(opt.AdamW(), strategy=make_strategy(args))
    rank, out = Rank(adamw, args), output_folder(args)
    classes, training, validation = read_data(args)
    rank.announce(f"{len(classes)} classes, {len(training)} train, {len(validation)} val texts")
    counts = Counter(each.label for each in training).most_common(20)
    rank.print("Largest classes:", ", ".join(f"{label!a} {count}" for label, count in counts))
    network = zoo.from_pretrained(args.model, labels=classes, head="classifier")
    if network.config["model_type"] != "bert":
        fail(f"{args.model} is a {network.config['model_type']}, and --model must be a BERT")
    tokenizer, pad = load_tokenizer(args.model), network.config.get("pad_token_id") or 0
    length = min(args.length, network.max_length)
    if length <= tokenizer.num_special_tokens_to_add(False):
        fail(f"--length {length} leaves no room for text beside the special tokens")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(pad_id=pad, pad_token=tokenizer.id_to_token(pad))
    numbers = {label: number for number, label in enumerate(classes)}

    def collate(examples: list[Example]) -> tuple[NDArray[Any], ...]:
        """Token ids, padded to the longest text, their mask, and the classes."""
        encoded = tokenizer.encode_batch([each.text for each in examples])
        ids, mask = [each.ids for each in encoded], [each.attention_mask for each in encoded]
        return np.array(ids), np.array(mask), np.array([numbers[each.label] for each in examples])

    size, device = args.batch_size, rank.device
    loader = datasets.DataLoader(
        training, size, device, train=True, seed=args.seed, collate=collate
    )
    held_out = datasets.DataLoader(validation, size, device, collate=collate)

    settings = tokenizer_settings(args.model)
    history: History = []
    run = fingerprint(network, True, [each[:2] for each in training])
    configure(adamw.opt, args, args.epochs * len(loader))
    with checkpoint.Checkpointer(
        out / "checkpoint", network, adamw, seconds=600, keep=1,
        loader=loader, run=run, history=lambda: history,
    ) as saver:  # fmt: skip
        if saver.resumed is not None:
            if saver.resumed.get("run") != run:
                fail(f"{out} has a run with other data or another model; give another --out")
            history = saver.resumed["history"]
            configure(adamw.opt, args, args.epochs * len(loader))
            # Another number of ranks, or batch size, gives an epoch another number of steps.
            done = math.ceil(loader.position / (size * rank.count))
            adamw.opt.iter = loader.epoch * len(loader) + done
            rank.print(f"Resuming from {out} at step {adamw.opt.iter}")
        hidden = rank.index > 0 or not sys.stderr.isatty()
        while (epoch := len(history) + 1) <= args.epochs:
            start, trained, validated = time.perf_counter(), Score(), Score()
            done = adamw.opt.iter - loader.epoch * len(loader)
            for ids, mask, labels in tqdm(loader, initial=done, leave=False, disable=hidden):
                with autograd.record():
                    logits = network(ids, mask)
                    loss = autograd.softmax_cross_entropy(logits, labels)
                rank.backward_and_update(loss)
                trained.add(logits, labels, loss)
                saver.step()

            rank.reunite(network)
            for ids, mask, labels in tqdm(held_out, leave=False, disable=hidden):
                logits = network(ids, mask)
                validated.add(logits, labels, autograd.softmax_cross_entropy(logits, labels))
            row: dict[str, float] = {"epoch": epoch}
            for part, score in ("train", trained), ("val", validated):
                loss_sum, hits, seen = score.totals(rank)
                row[f"{part}_loss"] = loss_sum / (seen or np.nan)
                row[f"{part}_accuracy"] = hits / (seen or np.nan)
            row["lr"], row["seconds"] = adamw.opt.setting("lr"), time.perf_counter() - start
            history.append(row)
            saver.save()
            if rank.index == 0:
                rank.print(describe(row))
                write_metrics(history, out)
    rank.report_traffic()

    if rank.index == 0:
        save_model(network, tokenizer, settings, out)


if __name__ == "__main__":
    try:
        train(classify_flags().parse_args())
    except (ImportError, OSError) as error:
        fail(error)
