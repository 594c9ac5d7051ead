import pytest

from capmill.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model --out a.csv -- -x.mp4", ["model", "-x.mp4"]),
        ("model --json a.mp4 -- -x.mp4 --shots", ["model", "a.mp4", "-x.mp4", "--shots"]),
        ("--json -- -x.mp4", ["-x.mp4"]),
    ],
)
def test_arguments_after_a_double_dash_are_videos(monkeypatch, arguments, expected):
    calls = []
    monkeypatch.setattr("capmill.cli.caption.run", lambda **options: calls.append(options))
    assert main(["caption", *arguments.split()]) == 0
    assert calls[0]["names"] == expected and not calls[0]["shots"]


def test_an_unknown_option_before_a_double_dash_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["caption", "model", "--unknown", "--", "-x.mp4"])
    assert "unrecognized arguments: --unknown" in capsys.readouterr().err
