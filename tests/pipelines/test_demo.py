from imaging_io import open_dataset
from pipelines import demo


def test_the_demo_writes_both_datasets_and_its_advice_runs(tmp_path, capsys):
    assert demo.main([f"--output={tmp_path}"]) == 0
    advice = [line.strip() for line in capsys.readouterr().out.partition("load the records:")[2].splitlines()]
    names = {}
    exec("\n".join(advice), names)
    assert names["record"]["image"].shape == (256, 256, 3) and names["record"]["diagnosis"] in ("benign", "tumour")
    assert open_dataset(tmp_path / "ct")[0]["image"].shape == (224, 224, 3)
