import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.experiments.fake_runs import write_run
from trl_marl.experiments.report import write_report
from trl_marl.experiments.statistics import Estimate
from trl_marl.experiments.tables import Table, show

pytest.importorskip("scipy")

ODD = '=1+1 <script>x</script> "&" $\\frac{$ 50%_#^~'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs") / "<b>sweep"
    for seed in range(3):
        write_run(root, "plain", "x", seed, [0, seed], settings={"threads": 1 + seed})
        write_run(root, "plain", ODD, seed, [0, seed], settings={"algo.lr": 0.5})
        for task in ("x", ODD):
            write_run(root, ODD, task, seed, [0, -1 - seed])
    write_run(root, "plain", "x", 3, [99], status="failed")
    write_run(root, "never", "x", 0, [99], status="unfinished")
    return write_report(root).parent


def test_the_page_needs_no_other_file_and_names_stay_text(report):
    page = Parsed((report / "index.html").read_text(encoding="utf-8"))
    assert ODD in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert all(source.startswith("data:image/png;base64,") for source in sources)
    figures = {"curves-frames", "curves-seconds", "scores", "profiles", "improvement"}
    assert len(sources) == len(figures)
    for kind in ("png", "pdf"):
        assert {path.stem for path in report.glob(f"*.{kind}")} == figures


def test_the_page_says_what_was_left_out_and_what_was_pooled(report):
    text = Parsed((report / "index.html").read_text(encoding="utf-8")).text
    assert "2 of 14 runs are left out" in text
    assert "diverged" in text
    assert "pooled although they differ in threads" in text
    assert [
        (row["Method"], row["Setting"]) for row in read_csv(report / "settings-by-task.csv")
    ] == [("plain", "algo.lr")]


def test_the_tables_hold_the_results(report):
    rows = {row["Method"]: row for row in read_csv(report / "returns.csv") if row["Task"] == "x"}
    columns = ["Seeds", "Left out", "Return", "Return low", "Return high", "Frames"]
    assert [float(rows["plain"][column]) for column in columns] == [3, 1, 1, 0, 2, 200]
    assert [rows["never"][column] for column in columns] == ["0", "1", "", "", "", ""]
    assert float(rows["'" + ODD]["Return"]) == -2
    chances = read_csv(report / "improvement.csv")
    assert {row["Method"]: row["Probability of improvement"] for row in chances} == {
        "plain": "1.0",
        "'" + ODD: "0.0",
    }


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_tables_compile(report, tmp_path):
    tables = "\n\n".join(path.read_text() for path in report.glob("*.tex"))
    tables += Table("t", ["a"], [["[x]"], ["*"], ["\\end{tabular}\n\n"]]).latex()
    document = rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "all.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()


def test_a_report_with_no_results_replaces_an_earlier_one(report, tmp_path):
    write_run(tmp_path, "a", "x", 0, [], status="failed")
    out = shutil.copytree(report, tmp_path / "report")
    (out / "mine.csv").touch()
    assert "diverged" in write_report(tmp_path).read_text()
    assert {path.stem for path in out.glob("*.*")} == {
        "index",
        "left-out",
        "runs",
        "mine",
        ".files",
    }


@given(st.text("a \n\t\\{}$&#^_~%<>|[]*=+-@\",'", min_size=1))
def test_any_name_stays_one_cell_of_text(name):
    table = Table("t", ["Name", "Value"], [[name, -1.5]])
    assert name in Parsed(table.html()).text
    _, (text, number) = csv.reader(io.StringIO(table.csv(), newline=""))
    assert text in (name, "'" + name) and text.lstrip()[:1] not in list("=+-@")
    assert number == "-1.5"
    cell = table.latex().splitlines()[4].removesuffix(r" & $-1.50$ \\")
    harmless = r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*-]\}"
    assert not set(re.sub(harmless, "", cell)) & set("\\{}$&#^_~%<>|[]*")


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((0.98765, 0.9, 1.0123), "0.988 [0.900, 1.012]"),
        ((-185.26, -1190.1, -0.2), "-185 [-1190, 0]"),
        ((0.0012345, np.nan, np.nan), "0.00123"),
        ((0, 0, 0), "0.00 [0.00, 0.00]"),
    ],
)
def test_estimates_show_three_digits(numbers, text):
    assert show(Estimate(*numbers)) == text
