"""No row of a table is lost or merged, and a cell's text stays as it is."""

import csv
import io
import random

import pyarrow
import pytest

from corpora import prepare
from data_files import FORMS, parquet, read, zipped
from treadle import Refused
from treadle_plugins.datasets import Text


def unquoted(texts):
    return "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize("width", [1, 40])  # With 40, the second quote is beyond the file's head.
def test_a_quote_that_opens_in_an_unquoted_tsv_is_text(tmp_path, width):
    texts = ['"Wide board', *(f"row {n} " * width for n in range(498)), 'He said "no" twice', "end"]
    assert read(tmp_path, {"a.tsv": unquoted(texts)}, skip_bad=True) == (texts, {})


def test_a_tsv_that_reads_both_ways_asks_which(tmp_path):
    texts = ['"We should stop, she said.', "Second.", 'The end."', "Last."]
    files = {"a.tsv": unquoted(texts)}
    with pytest.raises(Refused, match=r"line 2: a quote opens.*quoting=none.*quoting=standard"):
        read(tmp_path, files, skip_bad=True)
    assert read(tmp_path, files, quoting="none")[0] == texts
    fused = "We should stop, she said.\n1\tSecond.\n2\tThe end."
    assert read(tmp_path, files, quoting="standard")[0] == [fused, "Last."]


def test_a_tsv_with_bare_quotes_keeps_all_its_quotes(tmp_path):
    texts = ['"Hello"', 'a 5" nail']
    assert read(tmp_path, {"a.tsv": unquoted(texts)})[0] == texts


def test_a_stray_quote_costs_only_its_own_row(tmp_path):
    rows = ['"Wide board', *(f"row {n}" for n in range(50)), 'He said "no" twice']
    files = {"a.csv": unquoted(rows).replace("\t", ",")}
    assert read(tmp_path, files, skip_bad=True) == (rows[1:], {"malformed rows": 1})


@pytest.mark.parametrize("seed", range(40))
def test_what_the_csv_module_writes_comes_back_or_is_questioned(tmp_path, seed):
    chance = random.Random(seed)
    texts = ["x" + "".join(chance.choices('a"\n\t, ', k=chance.randint(0, 6))) for _ in range(3)]
    out = io.StringIO()
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    writer = csv.writer(out, delimiter=",\t"[seed % 2], quoting=quoting, lineterminator="\n")
    writer.writerows([("id", "text"), *enumerate(texts)])
    try:
        assert read(tmp_path, {"a.csv": out.getvalue()}) == (texts, {})
    except Refused as error:
        assert "data.quoting=standard" in str(error)
    assert read(tmp_path, {"a.csv": out.getvalue()}, quoting="standard") == (texts, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,id\nwhole,1\nstu", "line 3: the row has 1 cells.*ends in mid-row"),
        ("id,text,x\n1,whole,\n2,one line\nand another,3\n", "line 3: .*holds a line break"),
        ("1,first\n2,text\n3,third\n", "line 1: this looks like a row.*no header"),
        ("first\ntext\nthird\n", "line 1: this looks like a row.*no header"),
        ("id,text\n1,who\0\0\0\0le\n", "line 2: a NUL byte"),
    ],
)
def test_what_would_lose_text_is_refused(tmp_path, content, message):
    with pytest.raises(Refused, match=message):
        read(tmp_path, {"a.csv": content})


def test_titles_and_repeated_headers_are_counted(tmp_path):
    assert read(tmp_path, {"a.csv": "An export;\n\nid;text\n1;a\nid;text\n2;b\n"}) == (
        ["a", "b"],
        {"lines above a header": 1, "rows that repeat the header": 1},
    )


def test_a_last_row_that_may_be_cut_is_pointed_out(tmp_path):
    assert read(tmp_path, {"a.csv": "id,text\n1,whole\n2,stu"})[0] == ["whole", "stu"]
    (note,) = prepare(Text(paths=[str(tmp_path / "a.csv")]), tmp_path / "cache")[1].notes
    assert "a.csv. If the file was cut short, so was that row" in note


def test_nested_fields_of_parquet_read_as_those_of_json(tmp_path):
    pairs = pyarrow.map_(pyarrow.string(), pyarrow.string())
    columns = {
        "turns": [[{"by": 1, "say": {"en": "a"}}, {"by": 2, "say": {"en": "b"}}], [], None],
        "names": pyarrow.array([[("en", "c")], [("de", "x"), ("en", "d")], None], pairs),
    }
    files = {"a.parquet": parquet(columns, dict)}
    assert read(tmp_path, files, field="turns.say.en")[0] == ["a", "b", None, None]
    assert read(tmp_path, files, field="names.en")[0] == ["c", "d", None]
    with pytest.raises(Refused, match=r"fields found are 'turns\.by', 'turns\.say\.en'"):
        read(tmp_path, files)


def test_sparks_backslashes_are_named_and_then_read(tmp_path):
    files = {"a.csv": 'id,text\n1,"say \\"no\\", twice"\n2,C:\\\\a\n3,"\\"a\nb, c\\\\"\n4,"\\""\n'}
    with pytest.raises(Refused, match=r"line 2: .*data\.quoting=backslash"):
        read(tmp_path, files)
    texts = ['say "no", twice', "C:\\\\a", '"a\nb, c\\', '"']
    assert read(tmp_path, files, quoting="backslash") == (texts, {})


@pytest.mark.parametrize("second", ["\ufeffid,text\n2,b\n", '\ufeff"text","id"\nb,2\n'])
def test_each_of_several_joined_files_is_read_by_its_own_header(tmp_path, second):
    found = read(tmp_path, {"a.csv": "id,text\n1,a\n" + second})
    assert found == (["a", "b"], {"rows that repeat the header": 1})


@pytest.mark.parametrize("name", ["excel.txt", "a.tab", "a.tsv.1", "part-00000"])
def test_a_table_under_another_name_is_not_taken_for_prose(tmp_path, name):
    table = unquoted(["a", "b"])
    assert read(tmp_path, {name: table.encode("utf-16")}, path="")[0] == ["a", "b"]
    assert read(tmp_path, {name: table}, format="text")[0] == [table]
    prose = "Sound, text, pictures\nAll of them\nare media, of a kind.\n"
    assert read(tmp_path, {name: prose})[0] == [prose]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("pandas.json", '{"text": {"0": "a", "1": "b"}}', "orient='records'"),
        ("columns.json", '{"text": ["a", "b"]}', "a row of its own"),
        ("ids.jsonl", '{"text": [1, 2]}', "data=tokens"),
        ("r.tsv", '"n"\t"text"\n"1"\t5\t"a"\n', "row names"),
        ("old.feather", b"FEA1\0\0\0\0", "version 1 of Feather"),
        ("a.jsonl.gz.aa", FORMS["a.jsonl.gz"](["a", "b", "c"])[:20], "join them with `cat`"),
        ("russian.txt", "Привет, читатель".encode("utf-16-le"), "encoding=utf-16-le"),
        ("saved.zip", zipped({"d/dataset_dict.json": '{"splits": ["test"]}'}), "Unpack it"),
    ],
    ids=["pandas", "columns", "ids", "R", "feather", "pieces", "utf-16", "save_to_disk"],
)
def test_a_sound_file_in_another_shape_gets_advice_for_that_shape(tmp_path, name, content, advice):
    with pytest.raises(Refused, match=advice):
        read(tmp_path, {name: content})
