import json

import cv2

from examples.rgbt_tracker.__main__ import main


def test_the_demo_runs_every_stage(backbone, tmp_path, capsys):
    main(["demo", f"--output={tmp_path}", f"--backbone={backbone}", "--scale=0.003"])
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert f"{scores['gola']['attributes']['LI']['sr']:.1f}" in capsys.readouterr().out
    assert scores["visible"]["frames"] == scores["gola"]["frames"] == 240
    assert cv2.imread(tmp_path / "demo.png")[..., 0].std() > 50
