"""train_gpt.py, classify_text.py and its reader of CSV files."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import jobs
from support.devices import require_module

from singa import tensor, zoo
from singa.errors import DataError

EXAMPLES = Path(__file__).parents[2] / "examples"
tokenizers = require_module("tokenizers")

ROWS = [("Très bon, vraiment", "good"), ('He said "no"; twice', "bad"), ("Two\nlines", "good")]
PLAIN = 'text,label\n"Très bon, vraiment",good\n"He said ""no""; twice",bad\n"Two\nlines",good\n'


@pytest.fixture
def read(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    reader = __import__("labelled_csv").read_examples
    return lambda content: [each[:2] for each in reader(content, "a.csv", "text", "label")]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("è", "e\u0300"),
        f"Reviews, 2024\n\n{PLAIN}\n,\ntext,label\n",
        " Label ;id;TEXT\n good ;1;Très bon, vraiment\n"
        'bad;2; "He said ""no""; twice"\ngood;3;"Two\nlines";\n',
        'text\tlabel\nTrès bon, vraiment\tgood\nHe said "no"; twice\tbad\n"Two\nlines"\tgood',
    ],
)
def test_ordinary_forms_of_a_table_read_alike(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,score\na,b\n", "no header with the columns 'text' and 'label'; it begins 'review"),
        ("text,label\n", "no rows"),
        ("text,label,Text\na,b,c\n", "2 columns are named 'text'"),
        (f"{PLAIN}Well, well,bad\n", "line 6: there are more fields"),
        ("text,label,\nWell, well,bad\n", "line 2: there are more fields"),
        (f'{PLAIN}"Open,bad\nNext,good\n', "line 6: unexpected end of data"),
        (f"{PLAIN}Unlabelled\n", "line 6: 'label' is empty"),
        (f"{PLAIN}Fine,Good\n", "line 6: the label 'Good' is like 'good' of line 2"),
        (
            'text\tlabel\n"Wow\tgood\nAwful\tbad\nMy 55"\tbad\nFine\tgood\n',
            "line 2: .* joins 3 lines",
        ),
        ("text,label\na,1\nb,1.0\n", "'1.0' is like '1'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def run(script, *flags, ranks=1):
    launcher = jobs.mpiexec(ranks) if ranks > 1 else []
    command = [*launcher, sys.executable, EXAMPLES / script, *flags, "--device", "cpu"]
    return jobs.run(command, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


def metrics(folder):
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    with open(folder / "metrics.csv", encoding="ascii") as file:
        return [{name: float(row[name]) for name in row} for row in csv.DictReader(file)]


def test_a_gpt_learns_on_two_ranks_and_goes_on_alone(tmp_path):
    (text := tmp_path / "text").write_text("abcdefg\n" * 200, "ascii")
    flags = [text, "--out", tmp_path, "--vocabulary", 256, "--length", 8, "--layers", 1]
    flags += ["--width", 16, "--lr", 0.03, "--eval-every", 20, "--prompt", "cd", "--temperature", 0]
    status, output = run("train_gpt.py", *flags, "--steps", 40, ranks=2)
    assert status == 0, output
    assert output.count("cdefg\n" + "abcdefg\n" * 20) == 1
    assert output.count("Rank 0 sent") == 1
    status, output = run("train_gpt.py", *flags, "--steps", 45)
    assert status == 0, output
    assert [row["step"] for row in metrics(tmp_path)] == [20, 40, 45]
    assert metrics(tmp_path)[-1]["val_loss"] < 0.2
    status, output = run("train_gpt.py", *flags, "--heads", 2)
    assert status == 1
    assert "another text or model" in output


def test_a_classifier_learns_on_two_ranks(tmp_path):
    words = ["[PAD]", "[CLS]", "tea", "was", "very", "fine", "awful"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = {"model_type": "bert", "vocab_size": 7, "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    zoo.from_config(config).save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"cls_token": "[CLS]", "other": 1}', "ascii")
    rows = [f"{words[5 + i % 2]}{' very' * (i % 5)} tea,{('yes', 'no')[i % 2]}" for i in range(45)]
    (table := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]), "ascii")

    flags = [table, "--model", tmp_path, "--out", tmp_path / "out", "--batch-size", 4, "--lr", 0.01]
    status, output = run("classify_text.py", *flags, ranks=2)
    assert status == 0, output
    assert [row["epoch"] for row in metrics(tmp_path / "out")] == [1, 2, 3]
    assert metrics(tmp_path / "out")[-1]["val_accuracy"] == 1
    network = zoo.from_pretrained(tmp_path / "out")
    network.eval()
    guesses = np.argmax(tensor.to_numpy(network([[5, 2], [6, 2]])), 1)
    assert [network.labels[each] for each in guesses] == ["yes", "no"]
    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_bytes())
    assert (settings["cls_token"], settings["pad_token"]) == ("[CLS]", "[PAD]")

    zoo.from_config(config).save_pretrained(tmp_path)
    for others, message in ([], "another model"), (["--out", tmp_path], "would overwrite"):
        status, output = run("classify_text.py", *flags, *others)
        assert status == 1
        assert message in output
