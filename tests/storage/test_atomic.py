import pytest

from expkit.storage import atomic


def write(target, text):
    with atomic.staged(target) as draft:
        draft.mkdir()
        (draft / "file").write_text(text)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_RENAME_EXCHANGE", -1)
    write(tmp_path / "model", "old")
    write(tmp_path / "model", "new")
    assert (tmp_path / "model/file").read_text() == "new"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    write(tmp_path / "model", "old")
    with pytest.raises(TypeError):
        write(tmp_path / "model", None)
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["old"]


def test_a_kill_between_two_renames_is_undone(tmp_path):
    write(tmp_path / ".model.previous", "old")
    atomic.recover(tmp_path)
    assert (tmp_path / "model/file").read_text() == "old"
