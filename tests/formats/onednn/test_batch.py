import pytest

import jaxref
from jaxref.errors import JaxrefError
from jaxref.formats.onednn import list_cases

from .dumps import make_op, write_dump


def read_case_options(directory, text):
    (directory / "batch").write_bytes(text.encode())
    return [dict(case.options) for case in list_cases(directory / "batch")]


def test_options_persist_until_reset(tmp_path):
    text = "--mb=2 --case=a.json\n--dt=f16 --case=a.json --reset --case=a.json"
    assert read_case_options(tmp_path, text) == [{"mb": "2"}, {"mb": "2", "dt": "f16"}, {}]


def test_lists_expand_to_their_product_and_an_empty_entry_applies_no_rewrite(tmp_path):
    assert read_case_options(tmp_path, "--dt=f32,f16 --op-attrs=,0:axis:1 --case=a.json") == [
        {"dt": "f32"},
        {"dt": "f16"},
        {"op_attrs": "0:axis:1", "dt": "f32"},
        {"op_attrs": "0:axis:1", "dt": "f16"},
    ]


def test_comments_backslashes_and_crlf_are_parsed(tmp_path):
    text = "\ufeff# --mb=9\r\n--mb=1,\\\r\n   2, \\ 3 # --dt=f16\r\n--case=a.json\r\n"
    assert read_case_options(tmp_path, text) == [{"mb": "1"}, {"mb": "2"}, {"mb": "3"}]


def test_nested_files_share_state_and_find_graphs_from_the_root(tmp_path):
    (tmp_path / "op").mkdir()
    graph = write_dump(tmp_path / "op", make_op("ReLU", ["2x3"]))
    (tmp_path / "op" / "inner").write_text("--case=op/graph.json --mb=4")
    text = "--dt=f16 --batch=op/inner --case=graph.json"
    assert read_case_options(tmp_path, text) == [{"dt": "f16"}, {"dt": "f16", "mb": "4"}]
    last = list_cases(tmp_path / "batch")[-1]
    assert str(jaxref.load(last.path, **last.options).outputs[0]) == "float16[4, 3]"
    assert list_cases(tmp_path / "op" / "inner")[0].path == graph


def test_a_graph_is_a_case_for_each_rewrite(tmp_path):
    actual = list_cases(tmp_path / "a.json", {"mb": "1,2"})
    assert [case.name.split()[0] for case in actual] == ["--mb=1", "--mb=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n--in-shape=0:1", "line 2: .* did you mean --in-shapes"),
        ("--case a.json", "--case needs a value"),
        ("# nothing", "has no --case"),
        ("--batch=batch", "includes itself"),
        ("--batch=absent", "absent: No such file"),
        (f"--mb={'1,' * 999} --dt={'f32,' * 999} --case=a.json", "more than 200,000 cases"),
    ],
)
def test_an_invalid_batch_file_is_rejected(tmp_path, text, message):
    with pytest.raises(JaxrefError, match=message):
        read_case_options(tmp_path, text)


@pytest.mark.filterwarnings("ignore:--in-shapes")
def test_the_cases_of_the_corpus_load(corpus):
    assert len(list_cases(corpus / "onednn" / "test_graph_ci")) == 211
    all_cases = list_cases(corpus / "onednn" / "test_graph_all")
    assert len(all_cases) == 2908
    # Neighbouring cases mostly vary one graph's shapes or types.
    assert all(jaxref.load(case.path, **case.options).outputs for case in all_cases[::4])
