import numpy as np
import pytest
from ffmpeg import ffmpeg
from pyAudioAnalysis import ShortTermFeatures
from pyAudioAnalysis.ShortTermFeatures import feature_extraction

from capmill.video import sound
from capmill.video.plan import plan_windows
from capmill.video.sound import compute_sound_features, read_sound


def test_features_equal_pyaudioanalysis_on_real_clips(data):
    for path in data.glob("msrvtt-audio/*.mp4"):
        (plan,) = plan_windows(str(path), 8)
        samples = read_sound(plan, 0, plan.end, [])
        reference = np.frombuffer(
            ffmpeg("-i", path, "-ac", 1, "-ar", 16000, "-f", "s16le", "-"), np.int16
        )
        shared = min(len(samples), len(reference)) - 100
        assert np.abs(samples[:shared].astype(int) - reference[:shared]).max() <= 2, path
        features, _ = feature_extraction(samples, 16000, 800, 400, deltas=False)
        starts = np.arange(features.shape[1]) * 0.025
        actual = compute_sound_features(plan, [])
        assert actual[:, -1].sum() >= 6
        for row, time in zip(actual, plan.times, strict=True):
            first = (
                starts[np.abs(starts - time).argmin()]
                if time * 40 % 1 != 0.5
                else round(time * 40) / 40
            )
            second = features[:, (starts >= first - 1e-6) & (starts + 0.05 <= first + 1 + 1e-6)]
            if row[-1]:
                np.testing.assert_allclose(
                    row[:-1], [*second.mean(1), *second.std(1)], rtol=1e-5, atol=1e-7
                )


@pytest.mark.parametrize(
    ("name", "audible_count"),
    [
        ("no_audio.mp4", 0),
        ("silent_audio.mp4", 0),
        ("short_audio.mp4", 2),
        ("audio_5_1.mp4", 8),
        ("start_offset.mkv", 8),
    ],
)
def test_points_without_sound_are_zeros_and_a_flag(data, name, audible_count):
    features = compute_sound_features(plan_windows(str(data / "awkward" / name), 8)[0], [])
    assert features[:, -1].tolist() == [1] * audible_count + [0] * (8 - audible_count)
    assert not features[audible_count:].any()


@pytest.mark.parametrize(
    ("codec", "rate", "channels"),
    [("aac", 44100, 2), ("libopus", 48000, 1), ("ac3", 48000, 6), ("pcm_s16le", 8000, 1)],
)
@pytest.mark.parametrize("max_seconds", [600, 1])
def test_sound_lines_up_with_the_points(tmp_path, monkeypatch, codec, rate, channels, max_seconds):
    monkeypatch.setattr(sound, "MAX_FULL_AUDIO_SECONDS", max_seconds)
    path = tmp_path / "a.mkv"
    tones = "aevalsrc='0.3*sin(2*PI*t*if(lt(t,6),400,1600))':d=12"
    inputs = "-f lavfi -i color=s=32x32:d=12 -f lavfi -i".split()
    ffmpeg(*inputs, tones, "-c:a", codec, "-ar", rate, "-ac", channels, path)
    crossings = compute_sound_features(plan_windows(str(path), 4)[0], [])[:, 0]
    np.testing.assert_allclose(crossings, np.array([400, 400, 1600, 1600]) * 2 / 16000, rtol=0.05)


def format_tone(hertz):
    return f"0.3*sin(2*PI*t*{hertz})"


def estimate_pitches(plan):
    return compute_sound_features(plan, [])[:, 0] * 16000 / 2


@pytest.mark.parametrize("codec", ["pcm_s16le", "libopus -mapping_family 255", "libvorbis"])
def test_nine_channels_with_no_layout_are_averaged(tmp_path, codec):
    channels = "|".join(["0"] * 8 + [format_tone(500)])
    inputs = f"-f lavfi -i color=s=32x32:d=2 -f lavfi -i aevalsrc={channels}:d=2:s=48000"
    ffmpeg(*inputs.split(), "-c:a", *codec.split(), tmp_path / "a.mkv")
    (plan,) = plan_windows(str(tmp_path / "a.mkv"), 2)
    assert estimate_pitches(plan) == pytest.approx(500, rel=0.05)
    loudness = read_sound(plan, 0, 2, []).std() / 32768
    assert loudness == pytest.approx(0.3 / 9 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(("default", "hertz"), [(0, 400), (1, 1600)])
def test_the_default_audio_track_is_decoded(tmp_path, default, hertz):
    inputs = "-f lavfi -i color=s=32x32:d=2 -f lavfi -i sine=400:d=2 -f lavfi -i sine=1600:d=2"
    tracks = f"-map 0 -map 1 -map 2 -disposition:a:{1 - default} 0 -disposition:a:{default} default"
    ffmpeg(*inputs.split(), *tracks.split(), tmp_path / "a.mkv")
    (plan,) = plan_windows(str(tmp_path / "a.mkv"), 2)
    assert estimate_pitches(plan) == pytest.approx(hertz, rel=0.05)
    assert bool(plan.fixes) == bool(default)


@pytest.mark.parametrize("second_offset", [0, 5000])
def test_audio_stays_aligned_across_a_splice(tmp_path, monkeypatch, second_offset):
    joined = tmp_path / "joined.ts"
    for hertz, offset in [(400, 0), (1600, second_offset)]:
        inputs = f"-f lavfi -i testsrc2=s=32x32:d=12 -f lavfi -i sine={hertz}:d=12"
        with joined.open("ab") as file:
            file.write(ffmpeg(*inputs.split(), "-output_ts_offset", offset, "-f", "mpegts", "-"))
    pitch = np.concatenate(
        [estimate_pitches(plan) for plan in plan_windows(str(joined), 1, every=3)]
    )
    assert pitch == pytest.approx([400] * 4 + [1600] * 4, rel=0.05)
    monkeypatch.setattr(sound, "MAX_FULL_AUDIO_SECONDS", 1)
    assert estimate_pitches(plan_windows(str(joined), 4)[0]) == pytest.approx(
        [400, 400, 1600, 1600], rel=0.05
    )


def test_the_cached_chroma_table_changes_no_feature(monkeypatch):
    samples = np.random.default_rng(0).integers(-9000, 9000, 16000).astype(np.int16)
    actual = sound._pool_features(samples, np.zeros(1))
    original = ShortTermFeatures.chroma_features_init.__wrapped__
    monkeypatch.setattr(ShortTermFeatures, "chroma_features_init", original)
    np.testing.assert_array_equal(actual, sound._pool_features(samples, np.zeros(1)))
