import argparse
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from examples.rgbt_tracker.evaluate import Benchmark, add_arguments, evaluate, run

from .helpers import write

HIT, MISS = "10,10,20,20\n", "200,200,20,20\n"


def command(*arguments):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    run(parser.parse_args(map(str, arguments)))


@pytest.fixture
def lasher(tmp_path, monkeypatch):
    """Two sequences. `good` is perfect; `poor` loses "woman" after the first of its four frames."""
    monkeypatch.chdir(tmp_path)
    write(Path("data/testingsetList.txt"), "man\nwoman\n")
    for name, frames, flags in [("man", 2, "1,0"), ("woman", 4, "0,1")]:
        write(Path(f"data/testingset/{name}/init.txt"), HIT * frames)
        write(Path(f"download/AttriSeqsTxt/{name}.txt"), flags + ",0" * 17)
        write(Path(f"good/{name}.txt"), HIT * frames)
        write(Path(f"poor/v2_{name}.txt"), (HIT if name == "man" else MISS) * frames)
    return ["--dataset", "lasher", "--root", "data"]


def test_one_tracker_has_its_scores_at_the_top_level(lasher, capsys):
    command(*lasher, "--results", "poor", "--json")
    report = json.loads(capsys.readouterr().out)
    assert report == evaluate("lasher", "data", "poor")
    assert [report[key] for key in ("pr", "npr", "sr", "frames")] == pytest.approx([62.5, 62.5, 62.5 * 20 / 21, 6])


@pytest.mark.parametrize("attributes", ["download", "download/AttriSeqsTxt", None])
def test_several_trackers_by_attribute(lasher, capsys, attributes):
    if attributes is None:
        shutil.move("download/AttriSeqsTxt", "data")
    command(*lasher, "--results", "good", "poor", "--json", *(["--attributes", attributes] if attributes else []))
    trackers = json.loads(capsys.readouterr().out)["trackers"]
    precision = {name: {a: s["pr"] for a, s in report["attributes"].items()} for name, report in trackers.items()}
    assert precision == {"good": {"NO": 100, "PO": 100}, "poor": {"NO": 100, "PO": 25}}


def test_tables(lasher, capsys):
    command(*lasher, "--results", "good", "poor", "--names", "A", "{B}", "--attributes", "download")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["{B}", "62.50", "62.50", "59.52"] in rows
    assert ["PO", "1", "100.0/100.0/95.2", "25.0/25.0/23.8"] in rows
    command(*lasher, "--results", "good")
    assert "AttriSeqsTxt directory with --attributes" in capsys.readouterr().out


def test_trackers_never_share_a_name(lasher, capsys):
    shutil.copytree("poor", "old/good")
    command(*lasher, "--results", "good", "--results", "old/good", "--json")
    assert list(json.loads(capsys.readouterr().out)["trackers"]) == ["good", str(Path("old/good"))]
    for names in (["A"], ["A", "A"]):
        with pytest.raises(ValueError, match="as many different names"):
            command(*lasher, "--results", "good", "poor", "--names", *names)


def test_a_short_file_is_an_error_unless_padded_to_every_frame(lasher, capsys):
    write(Path("good/woman.txt"), HIT + MISS + "\n\n")
    with pytest.raises(ValueError, match=r"woman\.txt has 2 boxes for 4 frames"):
        command(*lasher, "--results", "good")
    command(*lasher, "--results", "good", "--json", "--pad-short")
    output = capsys.readouterr()
    assert [json.loads(output.out)[key] for key in ("pr", "frames")] == [62.5, 6]
    assert "1 short file(s) by 2 frame(s)" in output.err


def test_other_files_are_ignored(lasher):
    write(Path("good/man_time.txt"), "0.01\n")
    assert evaluate("lasher", "data", "good")["pr"] == 100


@pytest.mark.parametrize("surplus", [1, 18])
def test_a_long_file_is_an_error_unless_trimmed(lasher, capsys, surplus):
    write(Path("good/man.txt"), HIT * 2 + MISS * surplus)
    with pytest.raises(ValueError, match=rf"man\.txt has {2 + surplus} boxes for 2 frames.*--trim-long"):
        evaluate("lasher", "data", "good", pad_short=True)
    command(*lasher, "--results", "good", "--json", "--trim-long")
    output = capsys.readouterr()
    assert json.loads(output.out)["pr"] == 100 and f"1 long file(s) by {surplus} frame(s)" in output.err


@pytest.fixture
def vtuav(tmp_path):
    """Scores a text against three annotated frames of a target that moves 30 pixels a frame."""
    write(tmp_path / "data" / "car" / "rgb.txt", "0 10 20 20\n300 10 20 20\n900 900 20 20\n")
    write(tmp_path / "data" / "car" / "ir.txt", "0 10 20 20\n900 900 20 20\n600 10 20 20\n")

    def score(positions, **options):
        write(tmp_path / "results" / "car.txt", "".join(f"{x},10,20,20\n" for x in positions))
        return evaluate("vtuav", tmp_path / "data", tmp_path / "results", **options)

    return score


@pytest.mark.parametrize("frames", [range(21), range(30), range(0, 21, 10)])
def test_vtuav_scores_every_tenth_box(vtuav, frames):
    report = vtuav(30 * frame for frame in frames)
    assert (report["mpr"], report["msr"], report["frames"]) == pytest.approx((100, 2000 / 21, 3))


@pytest.mark.parametrize("frames", [2, 20, 31])
def test_vtuav_refuses_other_counts(vtuav, frames):
    with pytest.raises(ValueError, match=f"has {frames} boxes for 3 frames annotated 10 apart"):
        vtuav(range(frames))


def test_vtuav_pads_with_the_very_last_box_and_does_not_round(vtuav):
    assert vtuav([0] * 10 + [300, 600], pad_short=True)["mpr"] == 100
    assert vtuav([0, 300, 620.4])["mpr"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("path", ["good/man.txt", "poor/v2_man.txt"])
def test_a_missing_result_is_named_and_never_replaced_by_a_similar_name(lasher, path):
    Path(path).unlink()
    with pytest.raises(FileNotFoundError, match=rf"lacks 1 of 2 result files \({Path(path).name}\)"):
        evaluate("lasher", "data", Path(path).parent, pad_short=True)


def test_results_must_be_a_directory_of_one_tracker(lasher):
    for name in ("man", "woman"):
        shutil.copy(f"good/{name}.txt", f"poor/v3_{name}.txt")
    with pytest.raises(ValueError, match=r"prefixes \['v2_', 'v3_'\]"):
        evaluate("lasher", "data", "poor")
    with pytest.raises(FileNotFoundError, match="not a directory"):
        evaluate("lasher", "data", "good/man.txt")


def test_results_and_lashers_truth_are_rounded(lasher):
    write(Path("data/testingset/man/init.txt"), "9.6,10,20,20\n" * 2)
    write(Path("good/man.txt"), "30.5,10,20,20\n" * 2)
    assert evaluate("lasher", "data", "good")["pr"] == 100


@pytest.mark.parametrize(
    ("dataset", "files", "options", "msr"),
    [
        ("rgbt234", {"visible.txt": MISS, "infrared.txt": HIT}, [], 2000 / 21),
        ("gtot", {"groundTruth_v.txt": "90 90 99 99", "groundTruth_i.txt": "10 10 30 30"}, [], 97.5),
        ("gtot", {"groundTruth_v.txt": "10 10 29 29", "groundTruth_i.txt": "1 1 2 2"}, ["--inclusive-corners"], 97.5),
    ],
)
def test_the_closer_of_two_truths_counts(tmp_path, capsys, dataset, files, options, msr):
    for name, text in files.items():
        write(tmp_path / "data" / "car" / name, text)
    write(tmp_path / "results" / "car.txt", HIT)
    command("--dataset", dataset, "--root", tmp_path / "data", "--results", tmp_path / "results", "--json", *options)
    report = json.loads(capsys.readouterr().out)
    assert (report["mpr"], report["msr"]) == pytest.approx((100, msr))


def test_plots_are_written_whatever_the_names(lasher):
    pytest.importorskip("matplotlib")
    names = ["_first", r"$\unknown{$"]
    command(*lasher, "--results", "good", "poor", "--names", *names, "--attributes", "download", "--plots", "a/b")
    files = {path.name: path.read_bytes()[1:4] for path in Path("a/b").iterdir()}
    assert files == {f"{name}.png": b"PNG" for name in ("precision", "normalized_precision", "success", "attributes")}


def test_plots_pair_each_name_with_its_scores(lasher):
    pytest.importorskip("matplotlib")
    from examples.rgbt_tracker.scoring.plots import plot_attributes, plot_curves

    benchmark = Benchmark("lasher", "data", attributes="download")
    trackers, metrics = {"_poor": benchmark.score("poor"), "good": benchmark.score("good")}, benchmark.protocol.metrics
    (axes,) = plot_curves("", metrics[0], trackers).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["100.0  good", "62.5  _poor"]
    assert [line.get_ydata()[20] for line in axes.lines[:2]] == [100, 62.5]
    panels = plot_attributes("", metrics, trackers, benchmark.attributes).axes
    assert [text.get_text() for text in panels[-1].get_legend().get_texts()] == ["_poor", "good"]
    assert [list(line.get_xdata()) for line in panels[0].lines] == [[100, 25], [100, 100]]


def test_scoring_imports_neither_torch_nor_matplotlib():
    code = "import sys, examples.rgbt_tracker.evaluate; print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip() == b"set()"


@pytest.fixture(scope="module")
def released(shared_data, tmp_path_factory):
    """The four benchmarks' annotations, and result files released by the authors of APFNet and JMMAC."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(shared_data / "metrics" / "benchmarks.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.mark.parametrize(
    ("dataset", "tracker", "expected"),
    [
        ("LasHeR", "APFNet", {"pr": 50.01, "npr": 43.93, "sr": 36.25}),
        ("RGBT234", "JMMAC", {"mpr": 79.02, "msr": 57.35}),  # one file lacks its last line
        ("GTOT", "APFNet", {"mpr": 90.62, "msr": 73.78}),
        ("GTOT", "JMMAC", {"mpr": 90.17, "msr": 73.17}),
    ],
)
def test_the_toolkits_scores(released, dataset, tracker, expected):
    root, results = released / "groundtruth" / dataset, released / "results" / dataset / tracker
    report = evaluate(dataset.lower(), root, results, pad_short=dataset == "RGBT234")
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=0.05)


def test_the_toolkits_rgbt210_scores_on_the_frames_it_scores(released, tmp_path):
    """RGBT210 has more frames than these RGBT234 files. The toolkit drops them; we refuse, so cut the truth here."""
    root, results = released / "groundtruth" / "RGBT210", released / "results" / "RGBT234" / "JMMAC"
    with pytest.raises(ValueError, match="boxes for"):
        evaluate("rgbt210", root, results)
    for truth in root.glob("groundtruth/*/init.txt"):
        frames = len((results / f"JMMAC_234_final_{truth.parent.name}.txt").read_text().splitlines())
        write(tmp_path / truth.parent.name / "init.txt", "\n".join(truth.read_text().splitlines()[:frames]))
    report = evaluate("rgbt210", tmp_path, results)
    assert (report["sequences"], report["pr"], report["sr"]) == pytest.approx((210, 77.15, 53.45), abs=0.05)
