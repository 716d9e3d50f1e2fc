"""Files of prompts with pictures, names and the user's own columns."""

import csv
import datetime

import openpyxl
import pytest

from launch.catalogue import bulk
from launch.catalogue.errors import BadLine
from launch.catalogue.manifest import write_manifest
from launch.catalogue.prompt_file import read_prompts
from tests.adapting import picture

HEADER = "SKU,prompt,image,strength,filename"
ROWS = ["007,red,photos/Café.jpg,0.5,shoes/a.jpg", "8,blue,photos/b.png,,b"]


@pytest.fixture(autouse=True)
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(("Café.jpg", "b.png")):
        picture(seed).save(tmp_path / "photos" / name)


def planned(file, *lines):
    if lines:
        file.write_text("\n".join(lines))
    return bulk.plan(read_prompts(file), {}, "default", beside=file.parent)


def essence(prompts):
    return [(p.fields, p.stems, p.suffix, p.digest, p.own) for p in prompts]


def test_a_row_names_its_photo_and_its_output_and_keeps_its_own_columns(tmp_path):
    first, second = planned(tmp_path / "a.csv", HEADER, *ROWS)

    assert first.fields["image"] == [tmp_path / "photos/Café.jpg"] and first.own == {"SKU": "007"}
    assert (first.stems, first.suffix, first.fields["output_format"]) == (
        ("shoes/a",),
        ".jpg",
        "jpeg",
    )
    assert (second.stems, second.suffix) == (("b",), "") and "output_format" not in second.fields


def test_a_new_row_changes_no_other_and_a_new_photo_changes_only_its_own(tmp_path):
    before = essence(planned(tmp_path / "a.csv", HEADER, *ROWS))

    assert (
        essence(planned(tmp_path / "a.csv", HEADER, "1,green,photos/b.png,,new", *ROWS))[1:]
        == before
    )
    picture(9).save(tmp_path / "photos/b.png")
    after = essence(planned(tmp_path / "a.csv", HEADER, *ROWS))
    assert after[0] == before[0] and after[1][3] != before[1][3]


def test_a_path_may_be_written_as_on_windows_or_macos(tmp_path):
    other = (
        ROWS[0].replace("photos/Café.jpg", "PHOTOS\\cafe\u0301.JPG").replace("shoes/", "shoes\\")
    )

    assert essence(planned(tmp_path / "b.csv", HEADER, other)) == essence(
        planned(tmp_path / "a.csv", HEADER, ROWS[0])
    )


def test_a_workbook_reads_as_its_csv(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the prompts"])
    sheet = book.create_sheet()
    rows = [["Spring"], [], [None, "SKU", "Prompt", "Image", "Strength", "File name"]]
    rows += [
        [None, 7, "red", "photos/Café.jpg", 0.7 - 0.2, "shoes/a.jpg"],
        [],
        [None, 8.0, " blue", "photos/b.png", None, "b"],
    ]
    for row in rows:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    book.save(file := tmp_path / "A.XLSX")

    assert essence(planned(file)) == essence(planned(tmp_path / "a.csv", HEADER, *ROWS))
    sheet["G3"], sheet["G4"] = "Due", datetime.date(2027, 1, 2)
    book.save(file)
    assert planned(file)[0].own["Due"] == "2027-01-02"
    sheet["C6"] = '=B6&" shoes"'
    book.save(file)
    with pytest.raises(BadLine, match="line 6: C6 has a formula without its result"):
        planned(file)
    with pytest.raises(BadLine, match=r"not an \.xlsx workbook"):
        planned(file, HEADER)


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ("1,a,photos/c.png,,c", "image: 'photos/c.png'"),
        ("1,a,photos,,c", "is not a file"),
        ("1,a,https://shop/c.png,,c", "not fetched"),
        ("1,a,,,../c", "filename: must be"),
        ("1,a,,,/tmp/c", "filename: must be"),
        ("1,a,,,C:\\c", "filename: must be"),
        ("1,a,,,B.png", "line 3 has 'B' too"),
    ],
)
def test_a_mistake_is_told_with_its_line(tmp_path, row, says):
    with pytest.raises(BadLine) as caught:
        planned(tmp_path / "a.csv", HEADER, *ROWS, row)

    assert str(caught.value).startswith("line 4: ") and says in str(caught.value)


def test_no_output_takes_the_place_of_a_photo(tmp_path):
    with pytest.raises(BadLine, match=r"line 3: .*b\.png is an input"):
        bulk.refuse_overwriting(planned(tmp_path / "a.csv", HEADER, *ROWS), tmp_path / "photos")


def test_the_manifest_has_every_output_and_no_formula(tmp_path):
    rows = "=1+1,-5,@a,2,10,s", "x,,b,,3", "y,,c,,4"
    prompts = planned(tmp_path / "a.csv", "Status,Cost,prompt,n,seed,filename", *rows)
    outcomes = {
        2: bulk.Outcome("succeeded", ["s-0.png", "s-0.1.png", "s-1.png"]),
        3: bulk.Outcome("failed", error="no"),
    }

    write_manifest(file := tmp_path / "manifest.csv", prompts, outcomes)

    assert list(csv.reader(file.read_text("utf-8-sig").splitlines())) == [
        ["Status (yours)", "Cost", "line", "file", "seed", "status", "error", "warnings", "prompt"],
        ["'=1+1", "-5", "2", "s-0.png", "10", "succeeded", "", "", "'@a"],
        ["'=1+1", "-5", "2", "s-0.1.png", "10", "succeeded", "", "", "'@a"],
        ["'=1+1", "-5", "2", "s-1.png", "11", "succeeded", "", "", "'@a"],
        ["x", "", "3", "", "3", "failed", "no", "", "b"],
        ["y", "", "4", "", "4", "pending", "", "", "c"],
    ]
