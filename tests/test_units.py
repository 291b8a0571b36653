from launcher.units import bytes_text, count_text, duration_text


def test_counts_round_into_the_next_unit():
    counts = (0, 0.25, 7, 999, 999_999, 134_515_008, 70_553_706_496)
    assert list(map(count_text, counts)) == ["0", "0.25", "7", "999", "1.0M", "134.5M", "70.6B"]


def test_sizes_are_binary():
    assert list(map(bytes_text, (12, 1536, 80 * 2**30))) == ["12 B", "1.5 KiB", "80.0 GiB"]


def test_durations_show_two_units():
    seconds = (0.2, 59.7, 3725, 200_000)
    assert list(map(duration_text, seconds)) == ["0s", "1m 00s", "1h 02m", "2d 07h"]
