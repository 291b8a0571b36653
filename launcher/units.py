"""Counts, sizes and durations as people read them."""


def count_text(count: float) -> str:
    """134515008 is "134.5M"."""
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= limit * 0.99995:
            return f"{count / limit:.1f}{suffix}"
    return f"{count:.0f}" if count >= 10 or count == int(count) else f"{count:.2g}"


def counted(count: float, noun: str, plural: str = "") -> str:
    """As in "1 row" and "1,024 rows"."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:g}"
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def bytes_text(size: float) -> str:
    """1536 is "1.5 KiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size:.0f} B"


def duration_text(seconds: float) -> str:
    """The two largest units: 3725 is "1h 02m"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
