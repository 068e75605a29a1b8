from dpclip.utils import progress


def test_a_log_gets_a_share_or_with_no_total_a_count(capsys):
    list(progress.bar(range(1200), "Known"))
    list(progress.bar(iter(range(1200)), "Unknown"))
    log = capsys.readouterr().err
    assert "Known: 100%" in log and "Unknown: 1,200 so far" in log
