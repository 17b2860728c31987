import pytest

from examples.rgbt_tracker.data.ordering import sort_by_frame_number


@pytest.mark.parametrize(
    "stems",
    [
        "i8 i9 i10 i011",
        "0.0 0.04 0.08 0.1 0.12 0.2 9.96 10.0",
        "1 1.25 1.5 2",
        "1_ir 1.25_ir 1.5_ir 2_ir",
        "1699999999.9 1699999999.900000001 1699999999.95 1700000000.033",
        "0.050 0.100 0.950 1.000",
        "t=0,25s t=0,5s t=1s",
        "t_-1.5 t_-1.25 t_-0.5 t_0.0 t_0.25",
        "clip-0.25 clip-0.5 clip-1.0",
        "2024-01-02T09:59:59.75 2024-01-02T09:59:59.8 2024-01-02T10:00:00 2024-01-02T10:00:00.05",
        "09.59.59.75 09.59.59.8 10.00.12 10.00.12.05 10.00.13",
        "take1.1 take1.2 take1.9 take1.10 take1.11 take2.1",
        "v1.10_0.25 v1.10_0.5",
        "7.5000000 7.40000000 7.120000000 8.1000",
    ],
)
def test_counters_and_timestamps_are_put_in_time_order(stems):
    names = [f"{stem}.png" for stem in stems.split()]
    assert sort_by_frame_number(names[::-1]) == sort_by_frame_number(sorted(names)) == names
