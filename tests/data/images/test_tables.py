import unicodedata

import openpyxl
import pandas as pd
import pytest

from expkit.data import image_folder
from expkit.errors import UsageError
from tests.data.pictures import labelled, write

PLAIN = 'path,label\nimg/a 1.png,größe\nimg/é.png,"niño, 2"\n'
ON_DISK = unicodedata.normalize("NFD", "img/é.png")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n"), "utf-8-sig"),
        (PLAIN.replace("\n", "\r"), "cp1252"),
        (unicodedata.normalize("NFD", PLAIN), "utf-8"),
        ("Class\tFile name\ngröße\timg/a 1.png\nniño, 2\timg/é.png\n", "utf-16"),
        ("Study 4;;\n;;\nPath;Label;\n.\\img\\a 1.png; größe ;\n;;\nimg\\é.png;niño, 2;\n", "cp1252"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text, encoding):
    write(tmp_path, "img/a 1.png", ON_DISK)
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert labelled(image_folder(tmp_path, "all", encoding="cp1252")) == {"img/a 1.png": "größe", ON_DISK: "niño, 2"}


@pytest.mark.parametrize("name", ["train.csv", "train.txt"])
def test_a_code_page_is_refused_until_it_is_named(tmp_path, name):
    write(tmp_path, "1.png", "2.png")
    (tmp_path / name).write_bytes("1.png,кошка\n2.png,собака\n".encode("cp1251"))
    (tmp_path / "notes.txt").write_bytes("Größe".encode("cp1252"))
    with pytest.raises(UsageError, match=rf"{name}, line 1 .*dataset.image_folder.encoding"):
        image_folder(tmp_path, "all")
    assert labelled(image_folder(tmp_path, "all", encoding="cp1251")) == {"1.png": "кошка", "2.png": "собака"}


@pytest.mark.parametrize("name", ["train.xlsx", "train.parquet", "train.csv.gz", "train.csv"])
def test_every_format_gives_labels_and_rows_without_one_are_counted(tmp_path, name, caplog):
    write(tmp_path, "1.png", "2.png", "3.png")
    rows = pd.DataFrame({"file": ["1.png", "2.png", "3.png"], "breed": ["a", None, "b"]}, index=[5, 7, 8])
    {"xlsx": rows.to_excel, "parquet": rows.to_parquet}.get(name.partition(".")[2], rows.to_csv)(tmp_path / name)
    openpyxl.Workbook().save(tmp_path / "unrelated.xlsx")
    assert labelled(image_folder(tmp_path, "all")) == {"1.png": "a", "3.png": "b"}
    assert "Leaving out 1 row(s) without a label" in caplog.text


def test_named_columns_and_a_test_split_without_labels(tmp_path):
    write(tmp_path, "img/1.png", "img/2.png", "img/3.png")
    (table := tmp_path / "t.csv").write_text("id,dx,set\n1.png,NA,Train\n2.png,NA,val\n3.png,,test\n")
    options = {"path_column": "id", "label_column": "dx", "split_column": "set", "image_root": tmp_path / "img"}
    assert labelled(image_folder(table, **options)) == {"1.png": "NA"}
    assert {key: source.paths for key, source in image_folder(table, "held_out", **options).items()} == {"": ["2.png"]}


def test_groups_stay_in_one_split_whatever_the_order_of_rows(tmp_path):
    names = [f"{patient}-{view}.png" for patient in range(10) for view in range(3)]
    rows = [f"{name},{'ab'[int(name[0]) % 2]},P{name[0]}" for name in names]
    write(tmp_path, *names)
    seen = []
    for ordered in (rows, rows[::-1]):
        (tmp_path / "labels.csv").write_text("\n".join(["path,label,Patient ID", *ordered]))
        train, validation = (image_folder(tmp_path, split) for split in ("train", "validation"))
        assert validation.info.examples % 3 == 0 and train.info.examples + validation.info.examples == 30
        assert not {path[0] for path in train.paths} & {path[0] for path in validation.paths}
        seen.append((train.info, validation.info))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,group\n1.png,a,p\n2.png,a,P", "Spell one group"),
        ("path,label,group\n1.png,a,p\n2.png,a,", "line 3 has nothing under 'group'"),
        ("path,label,slide,patient\n1.png,a,s,p", "choose with group_column"),
        ("path,label\n1.png,a\n./1.png,b", "line 3 lists 1.png again"),
        ("path,label\n1.png,a\n2.png,a.", "classes 'a' and 'a.'"),
        ("path,weight\n1.png,1.5 kg\n2.png,20 g", "Use one unit"),
        ("path,weight\n1.png,1.5\n2.png,<0.5", "a bound"),
        ("path,label\n1.png,a\n2.png,#N/A", "line 3 has #N/A"),
        ("path,label\n1.png,1\n2.png,1.0", "classes '1' and '1.0'"),
        ("path,label\n1.png,a\n2.png,b,c", "line 3 has more cells"),
        ('path,label\n1.png,"a\n2.png,b', "unclosed quote"),
        ("path,label\n1.png,a\n3.png,b", "line 3: .*3.png does not exist"),
        ("path,label,split\n1.png,a,fold1", "line 2 has the split 'fold1'"),
        ("path,label\n1.png,\n2.png,", "has no labels"),
        ("path,label\n1.png,a\0", "plain text"),
        ("8.png,a\n9.png,b", "needs a header"),
        ("", "is empty"),
    ],
)
def test_refusals(tmp_path, text, message):
    (write(tmp_path, "1.png", "2.png") / "labels.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        image_folder(tmp_path)
