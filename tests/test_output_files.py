import errno
import os

import pytest

import unmask
from unmask.output_files import write_output_file

PAIRS = [{"source": "a", "target": "b c d e"}]


@pytest.mark.parametrize(("option", "name"), [("save", "train.jsonl"), ("save", "notes.txt"), ("report", "index.html")])
def test_eval_never_replaces_a_file_that_it_did_not_write(tmp_path, option, name):
    content = '{"source": "a", "target": "the only copy"}\n'
    (tmp_path / name).write_text(content)
    with pytest.raises(unmask.UnmaskError, match="already exists"):
        unmask.evaluate(PAIRS, outputs=["b"], **{option: tmp_path / name})
    assert (tmp_path / name).read_text() == content


@pytest.mark.parametrize(("option", "name"), [("save", "outputs.jsonl"), ("report", "report.html")])
def test_eval_replaces_its_own_output_until_that_is_edited(tmp_path, option, name):
    path = tmp_path / name
    path.touch()
    for output in ("first", "second"):
        unmask.evaluate(PAIRS, outputs=[output], **{option: path})
        assert output in path.read_text()
    path.write_text(path.read_text() + "an annotation")
    with pytest.raises(unmask.UnmaskError, match="already exists"):
        unmask.evaluate(PAIRS, outputs=["third"], **{option: path})


@pytest.mark.parametrize("has_previous_output", [False, True])
def test_full_disk_leaves_the_previous_state(tmp_path, monkeypatch, has_previous_output):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if has_previous_output:
        write_output_file(tmp_path / "a.txt", b"previous")
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(unmask.UnmaskError, match="No space left"):
        unmask.evaluate(PAIRS, outputs=["b"], save=tmp_path / "a.txt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ([b"previous"] if has_previous_output else [])


def test_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link.txt").symlink_to(tmp_path / "a.txt")
    write_output_file(tmp_path / "link.txt", b"content")
    assert ((tmp_path / "link.txt").is_symlink(), (tmp_path / "a.txt").read_bytes()) == (True, b"content")
