"""What a dashboard or an alert can rely on in a scrape."""

_FIXED_LABELS = ("role", "le", "gen_ai_operation_name", "gen_ai_provider_name", "error_type")


def series_of(samples):
    """By sample name, its labels, with the values of those that no deployment chooses. An empty label is none."""
    series = {}
    for name, labels, *_ in samples:
        own = (f"{key}={value}" if key in _FIXED_LABELS else key for key, value in labels.items() if value)
        series.setdefault(name, set()).update(own)
    return {name: sorted(labels) for name, labels in series.items()}
