import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def archive_directory(tmp_path_factory):
    """Extract the models and data that `test_reference_values.py` describes."""
    directory = tmp_path_factory.mktemp("reference")
    with tarfile.open(Path(__file__).with_name("reference_models.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory
