"""Texts and their labels, from two columns of a CSV file."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from singa.errors import DataError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
_LONGEST_FIELD = 1 << 24


class Example(NamedTuple):
    text: str
    label: str
    line: int


def read_examples(content: str, file: str, text_column: str, label_column: str) -> list[Example]:
    """The header is the first line that names both columns, and it shows the delimiter.

    Titles above it, empty rows and repeated headers are passed over. Any other row that is not a
    text with a label is an error, since leaving it out could hide a misread file.
    """
    csv.field_size_limit(_LONGEST_FIELD)
    wanted = _folded(text_column), _folded(label_column)
    if wanted[0] == wanted[1]:
        raise DataError("--text-column and --label-column name the same column")
    lines = io.StringIO(content, newline=None).readlines()
    first, delimiter = _find_header(lines, wanted, file)
    rows = _rows(lines, first, delimiter, file)
    header = [_folded(each) for each in next(rows)[1]]
    for name in wanted:
        if header.count(name) != 1:
            raise DataError(
                f"{file}, line {first + 1}: {header.count(name)} columns are named {name!r}"
            )
    width = max(index for index, name in enumerate(header, 1) if name)
    examples = []
    for line, cells in rows:
        if any(cells[width:]):
            raise DataError(
                f"{file}, line {line}: there are more fields than the header names."
                f" A text that has {delimiter!r} in it needs double quotes around it"
            )
        cells += [""] * (len(header) - len(cells))
        text, label = (cells[header.index(name)] for name in wanted)
        if not any(cells) or (_folded(label) == wanted[1] and _folded(text) == wanted[0]):
            continue
        if not (text and label):
            raise DataError(
                f"{file}, line {line}: {label_column if text else text_column!r} is empty in the"
                f" row that has {next(filter(None, cells))!r:.60}. Fill it in, or remove the row"
            )
        examples.append(Example(text, " ".join(label.split()), line))
    if not examples:
        raise DataError(f"{file} has no rows below its header")
    _check_spellings(examples, file)
    _check_quotes(examples, lines, delimiter, header.index(wanted[1]), file)
    return examples


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def _find_header(lines: list[str], wanted: tuple[str, str], file: str) -> tuple[int, str]:
    for index, line in enumerate(islice(lines, _MOST_TITLE_LINES)):
        for delimiter in _DELIMITERS if len(line) < _LONGEST_FIELD else "":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if set(wanted) <= set(map(_folded, cells)):
                return index, delimiter
    start = next((line.strip() for line in lines if line.strip()), "")
    raise DataError(
        f"{file} has no header with the columns {wanted[0]!r} and {wanted[1]!r}; it begins"
        f" {start!r:.100}. Add a header, or give --text-column and --label-column"
    )


def _rows(
    lines: list[str], first: int, delimiter: str, file: str
) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of the line on which it starts."""
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first + 1
    try:
        for cells in reader:
            yield line, [unicodedata.normalize("NFC", each).strip() for each in cells]
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file}, line {line}: {error}. A quote that opens a field must close it just before"
            ' the delimiter, and a quote inside is written ""'
        ) from None


def _check_quotes(
    examples: list[Example], lines: list[str], delimiter: str, column: int, file: str
) -> None:
    """In a file that quotes nothing, a text that begins with a quote swallows the next rows."""
    labels = {each.label for each in examples}
    for text, _, first in (each for each in examples if "\n" in each.text):
        spanned = filter(str.strip, lines[first - 1 : first + text.count("\n")])
        rows = [[cell.strip() for cell in line.split(delimiter)] for line in spanned]
        if all(column < len(cells) and cells[column] in labels for cells in rows):
            raise DataError(
                f"{file}, line {first}: a quote joins {len(rows)} lines that each look like a row."
                ' Put the text in double quotes, and write each quote inside it as ""'
            )


def _check_spellings(examples: list[Example], file: str) -> None:
    """Whether "Spam" and "spam", or "1" and "1.0", are one class is for the user to say."""
    first: dict[object, Example] = {}
    for each in examples:
        try:
            meaning: object = float(each.label.replace(",", "."))
        except ValueError:
            meaning = _folded(each.label)
        if (other := first.setdefault(meaning, each)).label != each.label:
            raise DataError(
                f"{file}, line {each.line}: the label {each.label!r} is like {other.label!r} of"
                f" line {other.line}. Spell them alike, or rename one"
            )
